"""Several senders, against closed forms, exhaustive search and NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import channels, normals, reloaded
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st

import doqjax as doq
from doqjax.channels import binary_symmetric
from doqjax.teams import one_by_one
from doqjax.teams.binning import best_labels
from doqjax.teams.views import bins_of

KEYS = [jax.random.key(seed) for seed in range(5)]
BETTER = doq.Problem(lambda x, g: x @ g, doq.spaces.Finite(np.eye(2)))
GAINS = np.random.default_rng(0).random((100_000, 2))
GRID = (np.indices((600, 600)).reshape(2, -1).T + 0.5) / 600


def views(states):
    return list(np.moveaxis(states, 1, 0))


@pytest.fixture(scope="module")
def team():
    return doq.design(BETTER, GAINS, (2, 2), senders=views(GAINS))


def test_the_better_of_two_gains_needs_unequal_thresholds():
    for key in KEYS:
        team = doq.design(BETTER, GAINS, (2, 2), senders=views(GAINS), key=key)
        assert (team(views(GRID)) * GRID).sum(1).mean() > 0.999 * 35 / 54
        thresholds = np.sort(np.concatenate([sender.encoder.thresholds for sender in team.senders]))
        np.testing.assert_allclose(thresholds, [1 / 3, 2 / 3], atol=0.03)


def test_the_report(team):
    report, indices = doq.evaluate(team, GRID, senders=views(GRID)), np.asarray(team.encode(views(GRID)))
    assert report.mean_utility == pytest.approx(float((team.decode(indices) * GRID).sum(1).mean()), rel=1e-5)
    shares = indices.mean(0)
    np.testing.assert_allclose(report.entropies, -shares * np.log2(shares) - (1 - shares) * np.log2(1 - shares), 1e-5)
    assert report.central_regret == pytest.approx(0, abs=1e-7) and "lost by the team" in repr(report)

    table, link = np.asarray(team.parts[0]), np.asarray(binary_symmetric(2, 0.1))
    expected = np.einsum("nj,njx,nx->n", link[indices[:, 1]], table[indices[:, 0]], GRID).mean()
    assert doq.evaluate(team, GRID, senders=views(GRID), link=[0, 0.1]).mean_utility == pytest.approx(expected, 1e-5)


def test_each_sender_works_and_is_saved_alone(team, tmp_path):
    indices = team.encode(views(GRID))
    for at, sender in enumerate(team.senders):
        np.testing.assert_array_equal(reloaded(sender, tmp_path).encode(GRID[:, at]), indices[:, at])
    np.testing.assert_array_equal(reloaded(team, tmp_path)(views(GRID)), team.decode(indices))
    np.testing.assert_array_equal(jax.jit(lambda team, seen: team.encode(seen))(team, views(GRID)), indices)
    assert team.encode([0.1, 0.9]).tolist() == [0, 1] and team.bits == 2


def test_a_solver_resumes(team):
    solver = doq.Solver(BETTER, GAINS, (2, 2), senders=views(GAINS))
    state = serialization.from_bytes(solver.init(), serialization.to_bytes(solver.update(solver.init())))
    while not state.done:
        state = solver.update(state)
    np.testing.assert_array_equal(solver.quantizer(state)(views(GRID)), team(views(GRID)))


def test_one_by_one_cuts_each_gain_in_half():
    alone = one_by_one(BETTER, GAINS, (2, 2), senders=views(GAINS))
    assert float((alone(views(GRID)) * GRID).sum(1).mean()) == pytest.approx(5 / 8, rel=0.003)


def error_of(labels, laws):
    """The least error of a receiver, if sender k sends labels[k][draw]. `laws` has shape (senders, 2, draws)."""
    chances = np.full((2, 1), 0.5)
    for own, law in zip(labels, laws, strict=True):
        chances = (chances[:, :, None] * (law @ np.eye(2)[list(own)])[:, None]).reshape(2, -1)
    return chances.min(0).sum()


@pytest.mark.parametrize(
    "senders", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_telling_two_laws_apart_matches_exhaustive_search(senders):
    laws = np.random.default_rng(senders).dirichlet(np.ones(4), (senders, 2))
    laws = np.array([[[0.8, 0.2, 0], [1 / 3] * 3]] * 2) if senders == 2 else laws
    draws = laws.shape[-1]
    choices = [(0, *rest) for rest in itertools.product((0, 1), repeat=draws - 1)]
    least = min(error_of(labels, laws) for labels in itertools.product(choices, repeat=senders))
    assert senders > 2 or least == pytest.approx(19 / 90)

    truth, *seen = np.indices((2, *[draws] * senders)).reshape(senders + 1, -1)
    weights = np.prod([law[truth, own] for law, own in zip(laws, seen, strict=True)], 0)
    problem = doq.Problem(lambda x, g: -abs(x - g), doq.spaces.Finite([0.0, 1.0]))
    for key in KEYS:
        team = doq.design(problem, truth, (2,) * senders, senders=seen, weights=weights, key=key)
        assert np.average(team(seen) != truth, weights=weights) < 1.003 * least


@given(st.integers(0, 2**16))
def test_labels_without_a_toll_are_each_bins_best(seed):
    sums = np.random.default_rng(seed).normal(size=(12, 3)).astype(np.float32)
    labels = jax.jit(best_labels)(sums, np.zeros(12, np.int32), 9, 12, False)
    np.testing.assert_array_equal(labels[:9], sums[:9].argmax(1))


@given(st.integers(0, 2**16), st.sampled_from([3, 50, 5000]), st.sampled_from([0.0, 1e5]))
def test_thresholds_reproduce_the_bins(seed, values, offset):
    random = np.random.default_rng(seed)
    view = random.choice(offset + random.normal(size=values), 4000).astype(np.float32)
    bins, labels = bins_of(view, 64), random.integers(3, size=64)
    encoder = bins.encoder(labels)
    sent = encoder.indices[np.searchsorted(encoder.thresholds, view, "right")]
    np.testing.assert_array_equal(sent, labels[bins.of_states])


@pytest.mark.slow
def test_categories_get_a_lookup_and_an_index_may_serve_two_intervals(tmp_path):
    random = np.random.default_rng(0)
    flags, reading = random.integers(2, size=(20_000, 2)), random.normal(size=20_000)
    states = 2.0 * (flags[:, 0] ^ flags[:, 1]) + (abs(reading) > 1)
    problem = doq.Problem(lambda x, g: -((x - g) ** 2), doq.spaces.Box(0, 3))
    team = reloaded(doq.design(problem, states, (2, 2), senders=[flags, reading]), tmp_path)
    assert [type(each.encoder).__name__ for each in team.senders] == ["Lookup", "Thresholds"]
    np.testing.assert_allclose(team.senders[1].encoder.thresholds, [-1, 1], atol=0.01)
    assert np.mean((team([flags, reading]) - states) ** 2) < 0.003


@pytest.mark.slow
def test_eight_senders_with_a_table_each_reach_lloyd_max(tmp_path):
    problem = doq.Problem(lambda x, g: -((x - g) ** 2).sum(), doq.spaces.Box([-6] * 8, [6] * 8))
    train, test = normals(100_000, 8), normals(50_000, 8, seed=1)
    team = doq.design(problem, train, doq.codes.Product([16] * 8), senders=views(train))
    assert np.mean((reloaded(team, tmp_path)(views(test)) - test) ** 2) < 1.04 * 0.009497
    assert [part.shape for part in team.parts] == [(16, 1)] * 8


@pytest.mark.slow
def test_a_noisy_link_for_each_sender_is_designed_for():
    problem = doq.Problem(lambda x, g: -((x - g) ** 2).sum(), doq.spaces.Box([-6, -6], [6, 6]))
    train, test = normals(100_000, 2), normals(200_000, 2, seed=1)
    team = doq.design(problem, train, (4, 8), senders=views(train), link=[0.05, binary_symmetric(8, 0.01)])
    assert doq.evaluate(team, test, senders=views(test)).mean_regret < 1.015 * (0.3023 + 0.0876)


@pytest.mark.slow
@pytest.mark.xfail(reason="a design does not try one table for all the senders, which is 5% better here", strict=True)
def test_users_with_a_rule_beat_users_who_share_the_best_beams(tmp_path):
    def zero_forcing(a, b):
        overlap = jnp.vdot(a, b) / 1.001
        precoders = jnp.stack([a - overlap.conj() * b, b - overlap * a])
        return precoders / jnp.linalg.norm(precoders, axis=1, keepdims=True) / 2**0.5

    def sum_rate(precoders):
        received = abs(np.einsum("nkt,njt->nkj", test, precoders)) ** 2
        signal = np.einsum("nkk->nk", received)
        return np.log2(1 + signal / (0.1 + received.sum(2) - signal)).sum(1).mean()

    problem, rule = (
        doq.problems.multiuser(users=2, tx=2, noise=0.1),
        doq.codes.Rule(zero_forcing, [doq.spaces.Sphere(2, complex)] * 2, (4, 4)),
    )
    train, test = channels(30_000, 2, 2), channels(30_000, 2, 2, seed=1)
    team = reloaded(doq.design(problem, train, rule, senders=views(train)), tmp_path, rule=rule)
    beams = np.array([[1, 0], *([3**-0.5, (2 / 3) ** 0.5 * np.exp(2j * np.pi * k / 3)] for k in range(3))])
    shared = jax.vmap(zero_forcing)(*views(beams[abs(test @ beams.T).argmax(-1)]))  # The best packing of four lines.
    assert sum_rate(team(views(test))) > 1.01 * sum_rate(shared)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ((2, 2), {"senders": [GAINS[:, 0], GAINS[:7, 1]]}, "7 views of sender 1 for 100000 states"),
        ((2, 2), {"senders": [GAINS[:, 0], GAINS[:, 1] * np.nan]}, "row 0 of the views of sender 1 holds NaN"),
        ((2, 2), {"senders": GAINS}, "a list with what each sender sees"),
        ((2, 2, 2), {"senders": views(GAINS)}, "3 sizes for 2 senders"),
        ((16,) * 8, {"senders": views(GAINS) * 4}, "4,294,967,296 decisions.*codes.Product"),
        ((2, 2), {"senders": views(GAINS), "link": [0.1] * 3}, "one for each; got 3"),
        ((2, 2), {"senders": views(GAINS), "observations": GAINS}, "takes the place of observations"),
    ],
)
def test_bad_designs(size, options, message):
    with pytest.raises(ValueError, match=message):
        doq.design(BETTER, GAINS, size, **options)


def test_bad_views(team):
    with pytest.raises(ValueError, match="2 senders, and got 1 views"):
        team.encode([GAINS[:, 0]])
    with pytest.raises(ValueError, match="a view of each state"):
        team.encode([GAINS[:5, 0], GAINS[:7, 1]])
    with pytest.raises(ValueError, match="pass observations= or senders="):
        doq.evaluate(team, GAINS)
    with pytest.raises(ValueError, match="sender 1"):
        doq.evaluate(team, GAINS, senders=[GAINS[:, 0], GAINS])
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda g: doq.design(BETTER, g, (2, 2), senders=[g[:, 0], g[:, 1]]))(GAINS)


@pytest.mark.slow
def test_the_accelerators_path(monkeypatch):
    monkeypatch.setenv("DOQJAX_AS_ACCELERATOR", "1")
    train, method = GAINS[:4000], doq.methods.Annealing(effort=0.05)
    team = doq.design(BETTER, train, (2, 2), senders=views(train), method=method)
    assert (team(views(GRID)) * GRID).sum(1).mean() > 0.99 * 35 / 54


@pytest.mark.slow
def test_too_many_bits_for_a_table_give_a_sum_whose_indices_keep_their_limits():
    problem = doq.Problem(lambda x, g: -((x - g.sum()) ** 2), doq.spaces.Box(-9, 9))
    train, limit = normals(2000, 3), doq.Limit(lambda x, g: abs(x), 2.0, per_index=True)
    team = doq.design(problem, train, bits=3, senders=views(train), constraint=limit)
    indices, decisions = np.asarray(team.encode(views(train))), np.asarray(team(views(train)))
    assert len(team.parts) == 3 and np.mean((decisions - train.sum(1)) ** 2) < 0.3
    assert max(abs(decisions[own == index]).mean() for own in indices.T for index in set(own)) < 2.001


@pytest.mark.slow
@pytest.mark.parametrize("observes", [False, True])
def test_the_value_under_a_limit_on_each_index_has_the_derivative_of_its_closed_form(observes):
    """A level x on a cell from a to b, with a mean of x - g of at most -d, loses (b - a)² / 12 + d²."""
    states = np.random.default_rng(0).random((20_000, 1))
    seen = {"observations": states} if observes else {}

    def report(margin, scale, offset):
        problem = doq.Problem(
            lambda x, g: -scale * ((x - g) ** 2).sum(), doq.spaces.Box([-1], [1]), optimum=lambda g: g
        )
        limit = doq.Limit(lambda x, g: (x - g).sum() + offset, -margin, per_index=True)
        return doq.evaluate(doq.design(problem, states, 2, constraint=limit, **seen), states, **seen)

    slopes = jax.grad(lambda *args: report(*args).mean_regret, (0, 1, 2))(0.1, 2.0, 0.0)
    np.testing.assert_allclose(slopes, [2 * 2 * 0.1, 1 / 48 + 0.01, 2 * 2 * 0.1], rtol=0.03)
    with pytest.raises(ValueError, match="cannot differentiate"):
        jax.grad(lambda margin: report(margin, 2.0, 0.0).constraint)(0.1)


@pytest.mark.slow
def test_the_value_of_a_team_follows_the_boundary_of_its_space():
    states = np.random.default_rng(0).random((20_000, 2))

    def value(power):
        problem = doq.Problem(
            lambda x, g, power: x @ g, lambda power: doq.spaces.Budget(2, power), params={"power": power}
        )
        return doq.evaluate(
            doq.design(problem, states, (2, 2), senders=views(states)), states, senders=views(states)
        ).mean_utility

    assert jax.grad(value)(3.0) == pytest.approx(35 / 54, rel=0.01)
