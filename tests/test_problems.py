from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, RATE, channels, gains, normals, reloaded
from scipy.optimize import linprog

import doqjax as doq
from benchmarks.reference import algorithm
from benchmarks.reference import utilities as reference
from doqjax import problems

mimo = partial(problems.mimo_ee, noise=5, circuit_power=10, max_power=10)


def beams(tx):
    return reference.project_sphere(channels(9, tx, seed=1))


CASES = {
    "efficiency": (EE, reference.multiband_ee, gains(9, seed=1) / 2, gains(500), reference.multiband_ee_optimum),
    "rate": (
        problems.sum_rate(5, noise=1, max_power=5),
        reference.sum_rate,
        gains(9, 5, seed=1) / 3,
        gains(500, 5),
        reference.sum_rate_optimum,
    ),
    "minors": (mimo(rx=3, tx=3), reference.mimo_ee, gains(9, 3, seed=1), channels(500, 3, 3), None),
    "cholesky": (mimo(rx=2, tx=12), reference.mimo_ee, gains(9, 12, seed=1) / 3, channels(500, 2, 12), None),
    "two rx": (
        problems.beamforming(tx=3, rx=2),
        reference.beamforming,
        beams(3),
        channels(500, 2, 3),
        reference.beamforming_optimum,
    ),
    "three rx": (
        problems.beamforming(tx=10, rx=3),
        reference.beamforming,
        beams(10),
        channels(500, 3, 10),
        reference.beamforming_optimum,
    ),
    "loads": (
        problems.load_scheduling(6, energy=3, norm=20),
        reference.load_scheduling,
        reference.project_simplex(gains(9, 6, seed=1), 3),
        gains(500, 6),
        lambda g: reference.project_simplex(-g, 3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_cells_and_report_match_the_reference(name):
    problem, utility, decisions, states, optimum = CASES[name]
    quantizer, table = doq.Quantizer(problem, decisions), algorithm.table(utility, decisions, states)
    cells = np.asarray(quantizer.encode(states))
    np.testing.assert_allclose(table[cells, np.arange(500)], table.max(0), rtol=1e-6)
    if optimum:
        report, earned, best = doq.evaluate(quantizer, states), table.max(0), utility(optimum(states), states)
        losses = (best - earned) / abs(best)
        ours = [report.mean_utility, report.optimal_utility, report.relative_loss, report.relative_loss_error]
        np.testing.assert_allclose(
            ours, [earned.mean(), best.mean(), losses.mean(), losses.std() / 500**0.5], rtol=1e-4
        )
        assert report.squared_regret == pytest.approx(((best - earned) ** 2).mean(), rel=1e-4)
        assert report.tail_regret == pytest.approx(np.sort(best - earned)[494], rel=1e-3)
        np.testing.assert_allclose(report.shares, np.bincount(cells, minlength=9) / 500)


def test_full_covariance_matches_a_determinant():
    h, root = channels(2, 3), channels(3, 3, seed=1)
    q = root @ root.conj().T
    expected = np.log2(np.linalg.det(np.eye(2) + h @ q @ h.conj().T / 5).real) / (np.trace(q).real + 10)
    assert jax.jit(mimo(rx=2, tx=3, full=True).utility)(q, h) == pytest.approx(expected, rel=1e-5)


def test_thresholds_are_where_encode_changes_power():
    powers = [1.0, 2.0, 3.0, 5.0]
    edges = problems.thresholds(powers, noise=10)
    assert edges[1] == pytest.approx(4.1105, abs=1e-4)
    quantizer = doq.Quantizer(problems.multiband_ee(1, noise=10, max_power=5), powers)
    assert quantizer.encode(edges * 1.001).tolist() == [0, 1, 2]
    assert quantizer.encode(edges * 0.999).tolist() == [1, 2, 3]


def test_utilities_that_underflow_are_still_ranked():
    quantizer = doq.Quantizer(problems.multiband_ee(1, noise=10, max_power=5), [2.0, 3.0])
    assert quantizer(0.01) == 3
    assert doq.evaluate(quantizer, [0.01]).relative_loss == pytest.approx(1)


@pytest.mark.parametrize("problem", [EE, RATE])
def test_silent_bands_have_finite_values_and_gradients(problem):
    corners = jnp.array([[0.0, 0], [0, 1], [1, 0], [1e-9, 2e-9]])
    both = jax.value_and_grad(problem.utility, (0, 1))
    results = jax.jit(jax.vmap(jax.vmap(both, (0, None)), (None, 0)))(corners, corners)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_water_filling_on_vanishing_gains():
    best = doq.baselines.best_decisions(RATE, [[0, 0], [1e-9, 2e-9]])
    np.testing.assert_allclose(best, [[2.5, 2.5], [0, 5]])


def test_a_zero_channel_has_a_beam():
    best = doq.baselines.best_decisions(problems.beamforming(tx=3, rx=2), np.zeros((1, 2, 3), complex))
    assert np.linalg.norm(best) == pytest.approx(1)


def test_squared_error_far_from_the_origin():
    levels = np.array([0, 1e5, 1e5 + 1, 1e5 + 2])
    assert doq.Quantizer(problems.squared_error(1), levels).encode(levels + 0.25).tolist() == [0, 1, 2, 3]


def test_numerical_optimum_of_a_utility_with_several_peaks():
    problem = doq.Problem(lambda x, g: jnp.sum(jnp.cos(3 * (x - g)) - 0.1 * (x - g) ** 2), doq.spaces.Box([-5, -5], 5))
    report = doq.evaluate(doq.Quantizer(problem, [[0.0, 0.0]]), normals(500, 2))
    assert report.optimal_utility == pytest.approx(2, abs=1e-3)


def test_numerical_optimum_over_64_one_bit_phases():
    problem, states = doq.Problem(lambda x, h: abs(h @ x) ** 2, doq.spaces.Phases(64, bits=1)), channels(200, 64)
    # The best signs follow the entries' projections on some direction in the plane.
    best = abs((states[..., None] * np.exp(1j * np.linspace(0, np.pi, 500))).real).sum(1).max(1) ** 2
    report = doq.evaluate(doq.Quantizer(problem, np.ones((1, 64))), states)
    assert report.optimal_utility == pytest.approx(best.mean(), rel=0.02)


def test_a_numerical_optimum_is_raised_to_what_a_decision_earns():
    needle = doq.Problem(lambda x, g: jnp.exp(-1e12 * (x - 0.123) ** 2) + 0 * g, doq.spaces.Box(-1, 1))
    report = doq.evaluate(doq.Quantizer(needle, [0.123]), np.ones(20))
    assert report.optimal_utility == pytest.approx(1) and report.relative_loss == 0


@pytest.mark.parametrize("optimum", [lambda g: 1 / g, lambda g: g / np.e])
def test_a_scalar_closed_form_may_be_the_decision_or_its_utility(optimum):
    problem = doq.Problem(lambda p, g: jnp.exp(-1 / (p * g)) / p, doq.spaces.Box(0.01, 100), optimum=optimum)
    states = 0.1 + gains(20_000, 1)[:, 0]
    report = doq.evaluate(doq.Quantizer(problem, [1.0]), states)
    assert report.optimal_utility == pytest.approx(states.mean() / np.e, rel=1e-5)
    assert report.loss_samples == 20_000


def test_equal_gain_sets():
    members = problems.equal_gain(3, 6.0)
    assert sorted(map(tuple, members)) == [(0, 0, 6), (0, 3, 3), (0, 6, 0), (2, 2, 2), (3, 0, 3), (3, 3, 0), (6, 0, 0)]
    nested = doq.paper.nested_sets(members)
    assert all((small == large[:-1]).all() for small, large in zip(nested, nested[1:], strict=False))
    assert len(np.unique(nested[-1], axis=0)) == 7


def test_parameters_are_checked_and_reach_the_space():
    assert EE.replace(max_power=2).space.total == 2
    with pytest.raises(ValueError, match=r"unknown parameters \['nois'\].*noise"):
        EE.replace(nois=1)
    with pytest.raises(ValueError, match="noise must be finite and positive, got -1"):
        EE.replace(noise=-1)
    with pytest.raises(ValueError, match=r"takes the parameters \['prise'\]"):
        doq.Problem(lambda x, g, price=1: price * x, doq.spaces.Box(0, 1), params={"prise": 2})
    with pytest.raises(AttributeError):
        EE.params = {}


def utilities_and_optima(problem, decisions, states):
    """Each decision's utility on its state, each state's best decision, and what that earns."""

    def one(x, g):
        best = problem.bind(problem.definition.optimum)(g) if problem.definition.optimum else x
        return problem.utility(x, g), best, problem.utility(best, g)

    return map(np.asarray, jax.jit(jax.vmap(one))(decisions, states))


@pytest.mark.parametrize(("rx", "rank"), [(4, 2), (2, 3)])
def test_precoding_matches_a_determinant_and_the_singular_values(rx, rank):
    h, w = channels(20, rx, 6), np.linalg.qr(channels(20, 6, rank, seed=1))[0]
    h[0], h[1, 1:] = 0, 0
    earned, best, most = utilities_and_optima(problems.precoding(rx=rx, tx=6, rank=rank, noise=0.1), w, h)
    gram = h @ w @ (h @ w).conj().mT
    np.testing.assert_allclose(earned, np.log2(np.linalg.det(np.eye(rx) + gram / rank / 0.1).real), rtol=1e-5)
    np.testing.assert_allclose(most, np.log2(1 + np.linalg.svdvals(h)[:, :rank] ** 2 / rank / 0.1).sum(1), rtol=1e-5)
    assert abs(best.conj().mT @ best - np.eye(rank)).max() < 1e-5


def test_wideband_is_the_mean_squared_cosine():
    v, w = channels(20, 3, 4), reference.project_sphere(channels(20, 3, 4, seed=1))
    earned, _, most = utilities_and_optima(problems.wideband(subbands=3, ports=4), w, v)
    np.testing.assert_allclose(earned, (abs(np.vecdot(v, w)) ** 2 / np.vecdot(v, v).real).mean(1), rtol=1e-5)
    np.testing.assert_allclose(most, 1, rtol=1e-6)


def test_multiuser_with_zero_forcing_earns_the_published_rate():
    h = np.asarray(
        doq.channels.multipath(jax.random.key(0), 5000, antennas=64, users=2, paths=2, max_angle=30, spread=None)
    )
    problem = problems.multiuser(users=2, tx=64, noise=0.1)
    forcing = jax.vmap(problem.space.project)(np.linalg.pinv(h).mT)
    assert next(utilities_and_optima(problem, forcing, h)).mean() == pytest.approx(15.32, abs=0.08)
    w = np.roll(forcing, 1, 0)
    received = abs(h @ w.mT) ** 2
    expected = np.log2((0.1 + received.sum(2)) / (0.1 + received[:, [0, 1], [1, 0]])).sum(1)
    np.testing.assert_allclose(next(utilities_and_optima(problem, w, h)), expected, atol=1e-4)


def test_two_interfering_links_against_a_grid():
    g, noise = gains(200, 4).reshape(200, 2, 2), np.array([0.1, 0.3])

    def rate(p):
        received = g * p[..., None, :]
        return np.log2((noise + received.sum(2)) / (noise + received[:, [0, 1], [1, 0]])).sum(1)

    p = gains(200, seed=1)
    earned, _, most = utilities_and_optima(problems.interference(2, noise=noise, max_power=[1, 2]), p, g)
    np.testing.assert_allclose(earned, rate(p), rtol=1e-5)
    grid = [rate(np.array([a, b])) for a in np.linspace(0, 1, 11) for b in np.linspace(0, 2, 11)]
    np.testing.assert_allclose(most, np.max(grid, 0), rtol=1e-5)


@pytest.mark.parametrize(
    "changes", [{}, {"buy": gains(48, 1)[:, 0] - 0.2, "sell": -0.2, "max_power": 0.7, "charge": 5}]
)
def test_battery_optimum_matches_a_linear_program(changes):
    problem, loads = problems.battery(**changes), 0.5 + 2 * normals(10, 48)
    hour = np.arange(48) / 2
    tariff = np.where((hour >= 14) & (hour < 20), 0.5, np.where((hour >= 7) & (hour < 22), 0.25, 0.12))
    buy, sell, power, charge = ({"buy": tariff, "sell": 0.05, "max_power": 2.5, "charge": 1} | changes).values()

    def bill(g):
        """Over the battery's power in each slot, what is bought and what is sold."""
        costs, stored = np.r_[np.zeros(48), buy, np.full(48, -sell)] / 2, np.c_[np.tri(48) / 2, np.zeros((48, 96))]
        balance = np.r_[np.c_[-np.eye(48), np.eye(48), -np.eye(48)], stored[-1:]]
        limits, bounds = np.repeat([5 - charge, charge], 48), [(-power, power)] * 48 + [(0, None)] * 96
        return linprog(costs, np.r_[stored, -stored], limits, balance, np.r_[g, 0], bounds).fun

    idle, best, most = utilities_and_optima(problem, np.full((10, 47), float(charge)), loads)
    np.testing.assert_allclose(idle, -np.where(loads > 0, buy * loads, sell * loads).sum(1) / 2, atol=2e-5)
    np.testing.assert_allclose(most, [-bill(g) for g in loads], atol=2e-5)
    projected = jax.jit(lambda problem, x: jax.vmap(problem.space.project)(x))(
        problem, np.r_[best, 9 * loads[:, 1:], -9 * best]
    )
    np.testing.assert_allclose(projected[:10], best, atol=1e-5)
    flows = np.diff(projected, prepend=charge, append=charge)
    np.testing.assert_allclose([projected.min(), projected.max(), abs(flows).max()], [0, 5, power / 2], atol=1e-6)


@pytest.mark.parametrize(
    ("problem", "shape"),
    [
        (problems.battery(6, hours=12, capacity=3), (5,)),
        (problems.wideband(subbands=2, ports=3), (2, 3)),
        (problems.precoding(rx=2, tx=3, rank=2, noise=1), (3, 2)),
        (problems.multiuser(users=2, tx=3, noise=1), (2, 3)),
        (problems.interference(3, noise=1, max_power=2), (3,)),
    ],
)
def test_a_saved_file_rebuilds_the_problem(problem, shape, tmp_path):
    rebuilt = reloaded(doq.Quantizer(problem, np.ones((2, *shape))), tmp_path).problem
    assert rebuilt.definition == problem.definition
    np.testing.assert_equal(rebuilt.params, problem.params)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: problems.battery(1), "slots must be a whole number of at least 2"),
        (lambda: problems.battery(buy=np.ones(24)), r"buy must be one number or have shape \(48,\)"),
        (lambda: problems.battery(sell=0.2), "sell must be at most buy"),
        (lambda: problems.battery().replace(capacity=0.5), "charge must be at most the capacity"),
        (lambda: problems.battery(max_power=-1), "max_power must be finite"),
        (lambda: problems.battery(hours=0), "hours must be"),
        (lambda: problems.precoding(rx=4, tx=2, rank=3, noise=1), "at least 3 transmit antennas"),
        (lambda: problems.wideband(ports=0), "ports must be"),
        (lambda: problems.multiuser(users=2, tx=4, noise=[1, 1, 1]), r"noise must be one number or have shape \(2,\)"),
        (lambda: problems.interference(2, noise=1, max_power=0), "max_power must be finite and positive"),
        (lambda: doq.Quantizer(problems.wideband(), np.ones((1, 8, 32))).encode(np.zeros((1, 8, 32))), "of zeros"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
