"""Noisy links, limits on averages, and senders that see less than the state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, LARGE, RATE, SMALL, SQUARED, channels, gains, normals, reloaded
from scipy import stats

import doqjax as doq
from doqjax.channels import binary_symmetric

GRID = (np.arange(LARGE) + 0.5) / LARGE
ONE_BAND = doq.problems.sum_rate(1, noise=1, max_power=10)


def assert_survives_saving(quantizer, inputs, folder, **options):
    np.testing.assert_array_equal(reloaded(quantizer, folder, **options).encode(inputs), quantizer.encode(inputs))


@pytest.mark.parametrize(
    ("size", "error", "designed", "unaware"),
    [(4, 0.01, 0.1629, 0.1670), (4, 0.05, 0.3023, 0.3625), (8, 0.01, 0.0876, 0.1034), (8, 0.05, 0.2106, 0.3736)],
)
def test_binary_symmetric_link(size, error, designed, unaware, tmp_path):
    link, test = binary_symmetric(size, error), stats.norm.ppf(GRID)
    quantizer = doq.design(SQUARED, normals(LARGE), size, link=link)
    assert doq.evaluate(quantizer, test, link=link).mean_regret < designed * 1.01
    half = {4: [0.4528, 1.510], 8: [0.2451, 0.7560, 1.344, 2.152]}[size]
    natural = doq.Quantizer(SQUARED, np.sort([*half, *np.negative(half)]))
    assert doq.evaluate(natural, test, link=link).mean_regret == pytest.approx(unaware, rel=0.003)
    assert_survives_saving(quantizer, test, tmp_path)


@pytest.mark.parametrize(("bits", "uniform"), [(1, 0.3483), (2, 0.0889)])
def test_entropy_limit(bits, uniform, tmp_path):
    quantizer = doq.design(SQUARED, normals(LARGE), 16, max_entropy=bits)
    report = doq.evaluate(quantizer, test := stats.norm.ppf(GRID))
    assert report.entropy < bits + 0.01 and report.mean_regret < uniform * 1.01
    assert_survives_saving(quantizer, test, tmp_path)


def test_average_power_limit(tmp_path):
    quantizer = doq.design(ONE_BAND, gains(LARGE, 1), 4, constraint=(lambda x, g: x.sum(), 0.1))
    report = doq.evaluate(quantizer, test := -np.log(GRID))
    assert report.mean_utility == pytest.approx(0.1665, rel=0.01)
    assert report.constraint == pytest.approx(float(quantizer(test).mean()), rel=1e-4)
    assert report.constraint < 0.1 + 4 * report.constraint_error and "limit 0.1" in repr(report)
    assert_survives_saving(quantizer, test, tmp_path)

    loose = doq.design(ONE_BAND, gains(LARGE, 1), 1, constraint=(lambda x, g: x.sum(), 20))
    assert loose.decisions[0, 0] == pytest.approx(10)
    with pytest.raises(ValueError, match="no decisions meet the limit -1 of constraint: the nearest reach 0$"):
        doq.design(ONE_BAND, gains(LARGE, 1), 2, constraint=(lambda x, g: x.sum(), -1))


def test_a_cost_that_reads_the_state_under_the_relative_objective(tmp_path):
    def received(x, g):
        return x @ g

    states = gains(SMALL)
    quantizer = doq.design(RATE, states, 4, objective="relative", constraint=(received, 2.0))
    assert 1.98 < doq.evaluate(quantizer, states).constraint <= 2.0001
    assert_survives_saving(quantizer, states, tmp_path, cost=received)
    with pytest.raises(ValueError, match=r"load\(path, cost="):
        reloaded(quantizer, tmp_path).encode(states)


@pytest.mark.slow
def test_delayed_feedback(tmp_path):
    def draw(count, seed):
        seen = channels(count, seed=seed)
        return abs(0.9 * seen + 0.19**0.5 * channels(count, seed=seed + 1)) ** 2, seen

    problem = doq.Problem(lambda rate, gain: rate * (rate <= jnp.log2(1 + 10 * gain)), doq.spaces.Box(0, 10))
    (train, seen), (test, seen_in_test) = draw(100_000, 0), draw(1_000_000, 2)
    quantizer = doq.design(problem, train, 4, observations=seen)
    assert doq.evaluate(quantizer, test, observations=seen_in_test).mean_utility == pytest.approx(1.8115, rel=0.01)
    unaware = doq.Quantizer(problem, np.sort(doq.design(problem, train, 4).decisions))
    earned = doq.evaluate(unaware, test, observations=abs(seen_in_test) ** 2).mean_utility
    assert earned == pytest.approx(1.697, rel=0.015)
    assert_survives_saving(quantizer, seen, tmp_path)
    with pytest.raises(ValueError, match="pass observations="):
        doq.evaluate(quantizer, test)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": [[0.9, 0.1], [0.3, 0.3]]}, "row 1 sums to 0.6"),
        ({"link": np.eye(3)}, r"shape \(2, 2\), got shape \(3, 3\)"),
        ({"observations": gains(7)}, "7 observations for 9 states"),
        ({"max_entropy": -1}, "max_entropy must be"),
        ({"constraint": 0.1}, "pair"),
        ({"link": np.eye(2), "method": doq.methods.Alternating()}, "Alternating cannot be combined with link"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        doq.design(EE, gains(9), 2, **options)


@pytest.mark.slow
def test_the_value_of_a_limited_design_has_derivatives_by_the_limit_and_the_parameters():
    states = gains(50_000, 1)

    def value(numbers):
        band = doq.problems.sum_rate(1, noise=numbers[1], max_power=numbers[2])
        constraint = (lambda power, gain: numbers[3] * power.sum(), numbers[0])
        report = doq.evaluate(doq.design(band, states, 4, constraint=constraint, link=0.01), states)
        return report.mean_utility, report.limits[0].price

    point = np.array([0.3, 1.0, 0.6, 1.0], "f4")  # The limit binds, and so does the largest power.
    slopes, price = jax.grad(value, has_aux=True)(point)
    differences = [(value(point + step)[0] - value(point - step)[0]) / 0.06 for step in 0.03 * np.eye(4, dtype="f4")]
    np.testing.assert_allclose(slopes, differences, rtol=0.05, atol=0.003)
    assert slopes[0] == pytest.approx(float(price), rel=1e-4) and slopes[2] > 0.01


@pytest.mark.slow
def test_two_limits_are_met_together_or_named():
    states, band = gains(50_000, 1), doq.problems.sum_rate(1, noise=1, max_power=10)
    power, on = (lambda p, g: p.sum()), (lambda p, g: (p**2).sum())
    quantizer = doq.design(band, states, 8, constraint=[(power, 0.5), (on, 0.35)], max_entropy=1.5)
    p, shares = np.asarray(quantizer(states), float), np.bincount(quantizer.encode(states)) / len(states)
    assert 0.49 < p.mean() <= 0.50001 and 0.34 < (p**2).mean() <= 0.35001
    assert -(shares[shares > 0] * np.log2(shares[shares > 0])).sum() <= 1.5001
    # Sending 0.7 for the best 5/7 of the gains meets all three limits.
    assert np.log1p(p * states).mean() > (np.log1p(0.7 * states) * (states > -np.log(5 / 7))).mean() - 1e-3
    with pytest.raises(ValueError, match=r"limit 0.5 of constraint\[0\] and the limit -2 of constraint\[1\]"):
        doq.design(band, states, 8, constraint=[(power, 0.5), (lambda p, g: -p.sum(), -2)])


def test_many_levels_over_flipped_bits_beat_natural_binary_and_survive_a_file(tmp_path):
    """Even levels in natural binary are the best without an aware encoder; they lose p (1 - p) 4 / 12 or more."""
    states, matrix = np.random.default_rng(0).random((50_000, 1)), doq.channels.binary_symmetric(128, 0.02)
    quantizer = doq.design(SQUARED, states, 128, link=0.02)
    errors = (np.asarray(quantizer.decisions, float).T - states) ** 2 @ np.asarray(matrix, float)
    assert errors.min(1).mean() < 0.02 * 0.98 / 3
    for each in (quantizer, reloaded(quantizer, tmp_path)):
        assert doq.evaluate(each, states).mean_regret == pytest.approx(errors.min(1).mean(), rel=1e-3)
