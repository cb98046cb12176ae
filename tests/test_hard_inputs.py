"""Inputs that break similar libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, LARGE, RATE, SMALL, SQUARED, channels, compilations, gains, normals

import doqjax as doq

SHIFT = np.zeros(1)


def levels(quantizer):
    return np.sort(np.ravel(quantizer.decisions))


def test_a_changed_global_is_seen_by_the_next_design_only():
    problem = doq.Problem(lambda x, g: -((x - g - SHIFT) ** 2).sum(), doq.spaces.Reals(1))
    states = np.array([[0.0], [0], [4], [4]])
    first = doq.design(problem, states, 2)
    cells = first.encode(states)
    SHIFT[0] = 1e3
    with compilations() as compiled:
        second = doq.design(problem, states, 2)
    assert not compiled
    np.testing.assert_allclose(levels(second), levels(first) + 1e3, atol=1e-3)
    np.testing.assert_array_equal(first.encode(states), cells)


def test_a_changed_number_in_a_closure_is_seen():
    def cells(price):
        problem = doq.Problem(lambda x, g: x * (g - price), doq.spaces.Box(0, 1))
        return doq.Quantizer(problem, [0.0, 1.0]).encode(np.array([1.0000002, 3])).tolist()

    assert (cells(1.0), cells(1.0000005)) == ([1, 1], [0, 1])


def test_new_parameters_states_keys_and_sizes_compile_nothing(book):
    doq.evaluate(book, gains(LARGE))
    key, arrays = jax.random.key(1), len(jax.live_arrays())
    with compilations() as compiled:
        for index, noise in enumerate(np.geomspace(0.1, 10, 20)):
            problem = doq.problems.multiband_ee(2, noise=noise, max_power=index + 1)
            states = gains(LARGE, seed=index)
            doq.evaluate(doq.design(problem, states, 3 + index % 4, objective="relative", key=key), states)
    assert not compiled and len(jax.live_arrays()) <= arrays + 5


@pytest.mark.parametrize(("gain", "power"), [(1e-12, 1), (1, 1e-3), (1e-12, 1e-3), (1e3, 1e6)])
def test_units_change_nothing(book, gain, power):
    problem = EE.replace(noise=gain * power, max_power=5 * power)
    test = gains(LARGE, seed=1)
    same = doq.Quantizer(problem, book.decisions * power).encode(test * gain) == book.encode(test)
    assert same.mean() > 0.9999
    scaled = doq.design(problem, gains(LARGE) * gain, 16, objective="relative")
    expected = doq.evaluate(book, test).relative_loss
    assert doq.evaluate(scaled, test * gain).relative_loss == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(("scale", "unit"), [(1e6, 1), (1e-6, 1), (1e12, 1e-9), (1, 1e5)])
def test_units_of_an_own_utility_on_an_unbounded_space(scale, unit):
    problem = doq.Problem(lambda x, g, scale: -scale * (x - g) ** 2, doq.spaces.Reals(), params={"scale": scale})
    states = normals(SMALL)[:, 0]
    expected = levels(doq.design(SQUARED, states, 4))
    np.testing.assert_allclose(levels(doq.design(problem, states * unit, 4)) / unit, expected, atol=0.01)


def test_a_searched_optimum_of_zero_counts_as_zero():
    problem = doq.Problem(lambda x, g, scale: -scale * (x - g) ** 2, doq.spaces.Reals(), params={"scale": 1})
    states = normals(SMALL)[:, 0]
    assert np.isnan(doq.evaluate(doq.Quantizer(problem, [-9.0, 9.0]), states).relative_loss)
    with pytest.raises(ValueError, match='use objective="mean"'):
        doq.design(problem, states, 4, objective="relative")


def test_one_decision_for_heavy_tailed_optima_on_any_key():
    problem, states = doq.problems.multiband_ee(1, noise=1, max_power=1e7), gains(LARGE, 1)
    for key in map(jax.random.key, range(8)):
        assert doq.design(problem, states, 1, objective="relative", key=key).info.history[-1] < 0.35


def test_one_complex_state():
    assert doq.design(SQUARED, np.array([1 + 2j]), 1).decisions[0, 0] == 1 + 2j


def test_weights():
    states = np.array([1, 1, 5, 5, 100, 100])
    np.testing.assert_allclose(
        levels(doq.design(SQUARED, states, 2, weights=[1, 1, 1, 1, 1e-12, 1e-12])), [1, 5], atol=1e-4
    )
    states, counts = np.array([0.0, 1, 3, 7, 8, 20]), [3, 1, 2, 1, 4, 1]
    weighted = doq.design(SQUARED, states, 2, weights=counts)
    repeated = np.repeat(states, counts)
    np.testing.assert_allclose(levels(weighted), levels(doq.design(SQUARED, repeated, 2)), rtol=1e-4)
    assert doq.evaluate(weighted, states, weights=counts).mean_regret == pytest.approx(
        doq.evaluate(weighted, repeated).mean_regret
    )


def test_a_few_heavy_states_among_many():
    states, weights = normals(LARGE), np.ones(LARGE)
    states[7], weights[7] = 50, LARGE
    np.testing.assert_allclose(levels(doq.design(SQUARED, states, 2, weights=weights)), [0, 50], atol=0.02)


@pytest.mark.parametrize("count", [LARGE, 3_000_000])
def test_a_few_far_states_among_many(count):
    states = normals(count)
    states[1234:1237] = 1e4
    np.testing.assert_allclose(levels(doq.design(SQUARED, states, 3)), [-0.798, 0.798, 1e4], atol=0.02)


def test_duplicate_and_useless_starting_decisions_end_in_use():
    states = gains(SMALL)
    quantizer = doq.design(RATE, states, 5, init=[[1, 1], [1, 1], [1, 1], [0, 0], [9, 9]])
    assert (doq.evaluate(quantizer, states).shares > 0).all()
    assert quantizer.decisions.min() >= 0 and quantizer.decisions.sum(1).max() <= 5 + 1e-5


def test_as_many_decisions_as_states():
    states = np.array([1, 2, 4, 8, 1000.0])
    np.testing.assert_array_equal(levels(doq.design(SQUARED, states, 5)), states)


def test_more_decisions_than_distinct_states():
    states = np.resize([1.0, 2, 7], LARGE)
    with pytest.warns(UserWarning, match="fewer decisions suffice: . of these 5"):
        quantizer = doq.design(SQUARED, states, 5)
    assert np.isfinite(quantizer.decisions).all() and doq.evaluate(quantizer, states).mean_regret == 0


def test_a_constant_utility():
    with pytest.warns(UserWarning, match="fewer decisions suffice"):
        quantizer = doq.design(doq.Problem(lambda x, g: 1.0, doq.spaces.Box(0, 1)), np.arange(10.0), 3)
    assert np.isfinite(quantizer.decisions).all() and doq.evaluate(quantizer, np.arange(10.0)).relative_loss == 0


def test_decisions_whose_utility_is_nan_never_win():
    problem = doq.Problem(lambda x, g: jnp.log(x * g) - x * g, doq.spaces.Box(-5, 5))
    states = np.array([0.5, 0.5, 2, 2])
    assert doq.Quantizer(problem, [-1.0, 1.0]).encode(states).tolist() == [1] * 4
    np.testing.assert_allclose(levels(doq.design(problem, states, 2)), [0.5, 2], rtol=0.01)
    with pytest.raises(ValueError, match="every decision is NaN for row 2"):
        doq.Quantizer(problem, [1.0, 2.0]).encode(np.array([1.0, 1, -1, 1]))
    with pytest.raises(ValueError, match="NaN or infinite at every decision"):
        doq.design(problem, np.array([1.0, 0, 1, 1]), 2)


@pytest.mark.parametrize("problem", [EE, RATE])
def test_null_channels_are_counted_and_left_out(problem):
    states = gains(SMALL)
    states[::10] = 0
    quantizer = doq.design(problem, states, 4, objective="relative")
    live = states.any(1) * 1.0
    alone = doq.design(problem, np.where(states > 0, states, 1), 4, objective="relative", weights=live)
    report = doq.evaluate(quantizer, states)
    assert report.null_states == SMALL // 10 and "200" in repr(report)
    assert report.relative_loss == pytest.approx(doq.evaluate(alone, states, weights=live).relative_loss, rel=0.002)


def test_an_optimum_near_zero_is_pointed_out():
    problem = doq.Problem(lambda x, g: g[0] - ((x - g) ** 2).sum(), doq.spaces.Reals(1), optimum=lambda g: g)
    states = normals(SMALL)
    states[0] = 1e-7
    with pytest.warns(UserWarning, match='objective="mean"'):
        doq.design(problem, states, 2, objective="relative")


def test_sorted_states(book):
    states = gains(3_000_000)
    quantizer = doq.design(EE, states[states[:, 0].argsort()], 16, objective="relative")
    test = gains(LARGE, seed=1)
    assert doq.evaluate(quantizer, test).relative_loss < 1.01 * doq.evaluate(book, test).relative_loss


def test_any_leading_axes(book):
    states = gains(24)
    cells = book.encode(states)
    assert book.encode(states[5]).shape == () and book.encode(states[5]) == cells[5]
    np.testing.assert_array_equal(book.encode(states.reshape(2, 3, 4, 2)), cells.reshape(2, 3, 4))
    assert book.encode(states[:0]).shape == (0,) and book(states[0]).shape == (2,)
    beams = doq.Quantizer(doq.problems.beamforming(tx=3, rx=2), np.eye(3))
    assert beams.encode([[0, 2j, 0], [1, 0, 0]]) == 1
    own = doq.Quantizer(doq.Problem(lambda x, g: jnp.log1p(x * g).sum(), doq.spaces.Budget(2, 5)), 5 * np.eye(2))
    assert own.encode(states).shape == (24,) and own.encode(states[0]).shape == (2,)  # Axis 0 is the samples.
    with pytest.raises(ValueError, match="state_shape"):
        own.encode(states.reshape(4, 6, 2))


def test_a_codebook_outside_the_space_is_pointed_out():
    with pytest.warns(UserWarning, match="outside the problem's space"):
        doq.evaluate(doq.Quantizer(RATE, [[5, 5], [5, 0]]), gains(SMALL))


def spoiled(row, value):
    states = gains(20)
    states[row:, 1] = value
    return states


BEAMS = doq.problems.beamforming(tx=3, rx=2)
REALS = doq.spaces.Reals(2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((EE, spoiled(7, np.nan), 2), {}, "row 7 of the states holds NaN"),
        ((EE, spoiled(3, np.inf), 2), {}, "row 3 of the states holds NaN or infinity"),
        ((EE, spoiled(4, -3.0), 2), {}, "row 4 .* dB"),
        ((EE, channels(20, 2), 2), {}, r"complex.*abs\(h\) \*\* 2"),
        ((EE, gains(3), 5), {}, "5 decisions from 3 states"),
        ((EE.restrict(np.eye(2)), gains(9), 3), {}, "3 decisions from 2 members"),
        ((EE, gains(9), 0), {}, "size must be .* got 0"),
        ((EE, gains(0), 1), {}, r"one or more states.*\(0, 2\)"),
        ((EE, gains(3), 1), {"weights": [1, -2, 1]}, "from -2 to 1"),
        ((EE, gains(3), 1), {"weights": [1, 1]}, r"each of 3 states, got shape \(2,\)"),
        ((EE, gains(9), 1), {"objective": "best"}, "'mean', 'relative', 'squared'"),
        ((EE, gains(9), 1), {"init": np.eye(2)}, "2 decisions, more than the size 1"),
        ((EE, gains(9), 1), {"key": 3}, "JAX key"),
        ((EE, gains(9), 1), {"method": "lloyd"}, "method must be"),
        ((SQUARED, normals(SMALL), 2), {"objective": "relative"}, 'use objective="mean"'),
        ((BEAMS, channels(2, 3, 50), 2), {}, r"\(n, 2, 3\), got \(2, 3, 50\).*last axis"),
        ((BEAMS, channels(50, 3, 2), 2), {}, r"\(n, 2, 3\), got \(50, 3, 2\).*swapped"),
        ((doq.Problem(lambda x, g: x * g, REALS), gains(9), 1), {}, r"one number.*\(2,\)"),
        ((doq.Problem(lambda x, g: x @ g, REALS), channels(9, 2), 1), {}, "complex number"),
        ((doq.Problem(lambda x, g: np.log(x) @ g, REALS), gains(9), 1), {}, "black_box=True"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        doq.design(*arguments, **options)


@pytest.mark.parametrize("index", [16, -1, [0, 16]])
def test_an_index_out_of_range_is_not_clamped(book, index):
    with pytest.raises(ValueError, match="outside 0 to 15"):
        book.decode(index)
    assert np.isnan(jax.jit(book.decode)(np.array(index))).any()
