"""The default method against published tables, exact optima and the NumPy reference."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import EE, LARGE, RATE, SMALL, SQUARED, channels, gains, normals
from flax import serialization
from scipy import optimize, stats

import doqjax as doq
from benchmarks.reference import algorithm, exact
from benchmarks.reference import utilities as reference
from doqjax.methods import Alternating, Annealing
from doqjax.trees import replace

GRID = (np.arange(LARGE) + 0.5) / LARGE  # Evenly spaced quantiles make a mean a quadrature.


@pytest.mark.parametrize(
    ("objective", "field", "table"),
    [
        ("mean", "utility_loss", [21.343, 9.555, 3.509, 1.106, 0.3149, 0.0845]),
        ("relative", "relative_loss", [34.556, 17.899, 7.425, 2.549, 0.7647, 0.2112]),
    ],
)
def test_one_band_table(objective, field, table):
    problem = doq.problems.multiband_ee(1, noise=1, max_power=1e7)
    train, test = gains(LARGE, 1), -np.log(GRID)
    results = doq.sweep(problem, train, [1, 2, 4, 8, 16, 32], test=test, objective=objective)
    np.testing.assert_allclose([100 * getattr(report, field) for _, report in results], table, rtol=0.02)


def test_levels_of_max():
    states = stats.norm.ppf(GRID)
    results = doq.sweep(SQUARED, states, [2, 4, 8, 16, 32])
    errors = [report.mean_regret for _, report in results]
    np.testing.assert_allclose(errors, [0.36338, 0.11748, 0.034548, 0.009501, 0.002505], rtol=0.005)
    levels = np.sort(results[2].quantizer.decisions[:, 0])
    np.testing.assert_allclose(levels[4:], [0.2451, 0.7560, 1.344, 2.152], atol=0.005)


def test_two_bands_reach_the_best_known_loss(book):
    assert doq.evaluate(book, gains(LARGE, seed=1)).relative_loss == pytest.approx(0.00755, rel=0.02)
    assert book.info.converged and book.info.history[-1] == pytest.approx(0.00755, rel=0.03)


@pytest.mark.parametrize("size", [3, 12])
def test_few_states_reach_the_exact_optimum(size):
    states = np.exp(normals(SMALL, seed=size))
    loss = doq.evaluate(doq.design(SQUARED, states, size), states).mean_regret
    assert loss == pytest.approx(exact.kmeans_1d(states, size), rel=0.002)


def test_few_states_reach_the_exact_optimum_of_a_utility_that_jumps():
    problem = doq.Problem(lambda rate, capacity: rate * (rate <= capacity), doq.spaces.Box(0, 10))
    states = np.log2(1 + 10 * gains(300, 1)[:, 0]).astype(np.float32)
    earned = doq.evaluate(doq.design(problem, states, 8), states).mean_utility
    assert states.mean() - earned == pytest.approx(exact.outage_rates(states, 8), rel=0.002)


def test_ruspini(data):
    points = doq.read_states(data / "ruspini.csv")
    report = doq.evaluate(doq.design(doq.problems.squared_error(2), points, 8), points)
    assert 75 * report.mean_regret == pytest.approx(6149.639, rel=1e-6)


def test_squared_regret_has_its_own_optimum():
    states = np.exp(normals(SMALL))
    expected = optimize.minimize_scalar(lambda x: ((x - states) ** 4).mean()).x
    assert doq.design(SQUARED, states, 1, objective="squared").decisions[0, 0] == pytest.approx(expected, rel=2e-3)


def test_algorithm_1_matches_the_reference_and_the_default_is_no_worse():
    states, start = gains(SMALL), np.array([[4.0, 1], [1, 4], [2.5, 2.5]])
    expected = algorithm.design(reference.sum_rate, partial(reference.project_budget, total=5), states, start)
    published = doq.design(RATE, states, 3, init=start, method=Alternating())
    np.testing.assert_allclose(published.decisions, expected, atol=0.03)
    assert published.info.converged and (np.diff(published.info.history) <= 1e-7).all()
    assert doq.design(RATE, states, 3, init=start, method=Alternating(max_steps=2)).info.steps == 2
    warm = doq.design(RATE, states, 3, init=published)
    assert doq.evaluate(warm, states).mean_utility >= doq.evaluate(published, states).mean_utility - 1e-7


def test_cells_that_serve_few_states_are_placed_well():
    # All but 0.5% of the states are one point, so the loss is that of Max's 8 levels on the rest.
    states, rare = np.zeros((LARGE, 1)), np.arange(0, LARGE, 200)
    states[rare, 0] = 10 + stats.norm.ppf((np.arange(len(rare)) + 0.5) / len(rare))
    loss = doq.evaluate(doq.design(SQUARED, states, 9), states).mean_regret
    assert loss == pytest.approx(exact.kmeans_1d(states[rare], 8) / 200, rel=0.01)


def test_a_batch_without_weight_does_not_spoil_the_soft_steps():
    solver = doq.Solver(EE, gains(LARGE), 16, objective="relative")
    work = solver._rounds.inputs
    solver._rounds.inputs = replace(work, weights=work.weights.at[3].set(0))
    state = solver.init()
    while not state.done:
        state = solver.update(state)
    # The last round but one is the soft finish. Had it failed, it would have left the loss as it was.
    assert state.history[state.round - 2] != state.history[state.round - 3]


def test_the_history_of_a_searched_optimum_ends_at_the_true_loss():
    problem = doq.Problem(lambda x, g: -((x - g) ** 2).sum(), doq.spaces.Reals(4))
    states = normals(LARGE, 4)
    quantizer = doq.design(problem, states, 16)
    np.testing.assert_allclose(quantizer.info.history[-1], ((quantizer(states) - states) ** 2).sum(1).mean(), 0.05)


def test_one_bit_phases_against_exhaustive_search():
    problem = doq.Problem(lambda x, h: abs(h @ x) ** 2, doq.spaces.Phases(10, bits=1))
    states, signs = channels(500, 10), np.array(list(itertools.product([1, -1], repeat=10)))
    table = abs(states @ signs.T) ** 2
    chosen = np.asarray(doq.design(problem, states, 1).decisions[0])
    assert (abs(states @ chosen) ** 2).mean() == pytest.approx(table.mean(0).max(), rel=0.002)


def test_own_optimizer_and_step_limit():
    states = normals(LARGE)
    still, moving = (
        doq.design(SQUARED, states, 2, init=[0.1, 1.5], method=Annealing(optimizer=optax.adam(0.05), max_steps=steps))
        for steps in (1, 150)
    )
    assert not still.info.converged and still.info.steps <= 1 < moving.info.steps <= 150
    np.testing.assert_allclose(np.sort(moving.decisions[:, 0]), [-0.798, 0.798], atol=0.01)


def test_product_space_with_pytree_states_and_mixed_units():
    def utility(x, g):
        return jnp.log1p(1e6 * x["power"] * abs(g["h"] @ x["beam"]) ** 2) - 1e6 * g["price"] * x["power"]

    space = {"power": doq.spaces.Box(0, 1e-5), "beam": doq.spaces.Sphere(2, complex)}
    states = {"h": np.tile([[2, 0], [0, 1j]], (50, 1)), "price": np.tile([0.5, 0.25], 50)}
    quantizer = doq.design(doq.Problem(utility, space), states, 2)
    chosen = quantizer(jax.tree.map(lambda leaf: leaf[:2], states))
    assert chosen["power"].dtype.kind == "f"
    np.testing.assert_allclose(chosen["power"], [1.75e-6, 3e-6], rtol=0.01)
    np.testing.assert_allclose(abs(chosen["beam"]), np.eye(2), atol=0.01)


def test_own_space_and_a_utility_with_kinks():
    class Positive:
        def project(self, x):
            return jnp.maximum(x, 0)

        def sample(self, key):
            return jax.random.exponential(key, (2,))

    states = normals(SMALL, 2) + [-1, 3]
    quantizer = doq.design(doq.Problem(lambda x, g: -abs(x - g).sum(), Positive()), states, 1)
    np.testing.assert_allclose(quantizer.decisions[0], [0, np.median(states[:, 1])], atol=0.01)


def test_samplers_and_memory_maps(book, tmp_path):
    def sampler(key, count):
        return doq.channels.exponential(key, (count, 2))

    report = doq.evaluate(doq.design(EE, sampler, 16, objective="relative"), sampler, samples=LARGE)
    assert report.samples == LARGE and report.relative_loss == pytest.approx(0.00755, rel=0.025)
    np.save(tmp_path / "states.npy", gains(LARGE))
    mapped = doq.design(EE, np.load(tmp_path / "states.npy", mmap_mode="r"), 16, objective="relative")
    np.testing.assert_array_equal(mapped.decisions, book.decisions)


def test_pieces_add_up_to_the_whole(book, monkeypatch):
    states, weights = gains(3 * SMALL), gains(3 * SMALL, 1, seed=1)[:, 0]
    whole = doq.evaluate(book, states, weights=weights, metrics={"power": lambda x, g: x.sum()})
    assert whole.metrics["power"] == pytest.approx(np.average(book(states).sum(1), weights=weights), rel=1e-5)
    monkeypatch.setattr("doqjax.engine.states.CHUNK", 2 * SMALL)
    pieces = doq.evaluate(book, states, weights=weights)
    for name in ("mean_utility", "mean_utility_error", "relative_loss", "shares"):
        np.testing.assert_allclose(getattr(pieces, name), getattr(whole, name), rtol=1e-3 if "error" in name else 1e-6)
    states[5000, 1] = np.nan
    with pytest.raises(ValueError, match="row 5000 "):
        book.encode(states)


def test_scoring_under_other_parameters(book):
    states = gains(SMALL)
    report = doq.evaluate(book, states, problem=EE.replace(noise=2.0))
    expected = reference.multiband_ee(np.asarray(book(states), float), states, noise=2).mean()
    assert report.mean_utility == pytest.approx(expected, rel=1e-5)


def test_an_owned_loop_resumes_from_a_saved_state(book):
    solver = doq.Solver(EE, gains(LARGE), 16, objective="relative")
    saved = serialization.to_bytes(solver.update(solver.update(solver.init())))
    solver = doq.Solver(EE, gains(LARGE), 16, objective="relative")
    state = serialization.from_bytes(solver.init(), saved)
    while not state.done:
        state = solver.update(state)
    np.testing.assert_array_equal(solver.quantizer(solver.update(state)).decisions, book.decisions)


def test_sizes_for_one_percent():
    train, test = gains(LARGE), gains(LARGE, seed=1)
    results = doq.sweep(EE, train, [1, 2, 13, 14, 15], test=test, objective="relative")
    assert results.size_for(0.01) == 14 and results.compression_rate(0.3) == 7
    assert results.to_frame().loc[2, "relative_loss"] == pytest.approx(0.222, rel=0.01)
    assert len(doq.smallest(EE, train, relative_loss=0.035, test=test)) == 8
    with pytest.raises(ValueError, match="no size up to 4 loses 0.001 or less; 4 decisions lose 0.[01]"):
        doq.smallest(EE, train, relative_loss=0.001, max_size=4, test=test)


def test_comparison_with_the_baselines():
    table = doq.compare(EE, gains(LARGE), 8, test=gains(LARGE, seed=1), objective="relative", others={"<b>": [[1, 1]]})
    losses = table.to_frame()["relative_loss"]
    assert losses["doqjax"] == pytest.approx(0.0304, rel=0.02) and losses["doqjax"] <= losses.min() * 1.001
    assert losses["k-means, best for the centroid"] == pytest.approx(0.155, rel=0.06)
    assert losses["k-means, best for the cell"] < losses["k-means, best for the centroid"]
    assert "±" in repr(table) and "<b>" not in table._repr_html_()


def test_complex_beams_approach_the_lower_bound():
    problem = doq.problems.beamforming(tx=4)
    quantizer = doq.design(problem, channels(LARGE, 4), 16, objective="relative")
    assert 0.2976 < doq.evaluate(quantizer, channels(LARGE, 4, seed=1)).relative_loss < 0.3052 * 1.004


def test_decisions_of_one_number_come_in_order_unless_a_start_numbers_them():
    states = normals(SMALL)
    levels = np.asarray(doq.design(SQUARED, states, 5).decisions)
    assert (np.diff(levels[:, 0]) > 0).all()
    assert (np.diff(doq.design(SQUARED, states, 5, init=levels[::-1]).decisions[:, 0]) < 0).all()
