from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, RATE, channels, gains, normals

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
