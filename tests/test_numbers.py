"""Every number is right, or refused."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import LARGE, RATE, SMALL, SQUARED, compilations, gains, normals
from matplotlib.figure import Figure
from scipy import optimize

import doqjax as doq
from doqjax.engine import hardware
from doqjax.spaces import Box, Budget, Reals, Simplex

BOOK = np.array([[5.0, 0], [0, 5], [2.5, 2.5]])


def own_rate(p, g):
    return jnp.log1p(p * g).sum()


def water(g, total=5.0):
    first = jnp.clip((total + 1 / g[1] - 1 / g[0]) / 2, 0, total)
    return jnp.stack([first, total - first])


def concave(kind, dim, random):
    """A utility, its space, states, and an exact solver for one state."""
    if kind == "conditioned":
        shape = np.linalg.qr(random.normal(size=(dim, dim)))[0] * np.logspace(0, 2.5, dim)
        states = random.normal(size=(64, dim))
        return lambda x, g: -((x @ shape - g) ** 2).sum(), Reals(dim), states, lambda g: 0
    if kind == "far":
        return (
            lambda x, g: -jnp.sqrt(1 + ((x - 500 - g) ** 2).sum()),
            Reals(dim),
            random.normal(size=(64, dim)),
            lambda g: -1,
        )
    if kind == "max-min":
        return (
            lambda x, g: (x * g).min(),
            Budget(dim, dim),
            0.2 + random.exponential(size=(64, dim)),
            lambda g: dim / (1 / g).sum(),
        )
    rows = random.normal(size=(2 * dim, dim))

    def solve(g):
        bounds, both = [(0, None)] * (3 * dim), np.block([[rows, -np.eye(2 * dim)], [-rows, -np.eye(2 * dim)]])
        simplex = np.r_[np.ones(dim), np.zeros(2 * dim)]
        return -optimize.linprog(1 - simplex, both, np.r_[g, -g], simplex[None], [dim**0.5], bounds).fun

    return lambda x, g: -abs(rows @ x - g).sum(), Simplex(dim, dim**0.5), random.normal(size=(64, 2 * dim)), solve


@pytest.mark.parametrize("kind", ["conditioned", "far", "max-min", "piecewise linear"])
@pytest.mark.parametrize("dim", [pytest.param(dim, marks=pytest.mark.slow) for dim in (7, 100)])
def test_a_searched_regret_is_within_one_percent_of_an_exact_solvers(kind, dim):
    utility, space, states, solve = concave(kind, dim, np.random.default_rng(dim))
    problem = doq.Problem(utility, space)
    good = doq.baselines.best_decisions(problem, states)[:4]
    report = doq.evaluate(doq.Quantizer(problem, good), states)
    assert report.mean_regret == pytest.approx(np.mean([solve(g) for g in states]) - report.mean_utility, rel=0.01)
    assert report.settled and not report.exact and "(searched)" in repr(report)


def test_a_search_that_finds_nothing_reports_lower_bounds():
    problem = doq.Problem(lambda x, g: 1.0 * (abs(x - 77 * g - 1234) < 1e-3).all(), Reals(2))
    report = doq.evaluate(doq.Quantizer(problem, BOOK), gains(100))
    assert not report.settled and "at least" in repr(report)


def test_optima_from_a_users_own_solver():
    states = gains(SMALL)
    problem, optima = doq.Problem(own_rate, Budget(2, 5)), jax.vmap(water)(states)
    report = doq.evaluate(doq.design(problem, states, 3, optima=optima, objective="relative"), states, optima=optima)
    assert report.exact and report.relative_loss == pytest.approx(0.0069, rel=0.1)
    assert report.optimal_utility == pytest.approx(np.log1p(np.asarray(optima) * states).sum(1).mean(), rel=1e-5)
    with pytest.raises(ValueError, match="outside the space"):
        doq.evaluate(doq.Quantizer(problem, BOOK), states, optima=1.1 * optima)
    with pytest.raises(ValueError, match="7 optima for 2000 states"):
        doq.evaluate(doq.Quantizer(problem, BOOK), states, optima=optima[:7])
    with pytest.raises(ValueError, match="optima="):
        doq.design(doq.Problem(own_rate, Budget(2, 5), optimum=lambda g: np.sort(g)), states, 3)


@pytest.mark.parametrize(
    ("optimum", "message"),
    [
        (lambda g: water(g) * jnp.sqrt(g[0] - 0.01), "optimum gives is NaN for row"),
        (lambda g: water(g, 5.1), "outside the space"),
        (lambda g: water(g[::-1]), "the quantizer beats"),
        (lambda g: own_rate(water(g), g) / np.log(2), "Check its units"),
        (lambda g: own_rate(water(g), g) / np.log(10), "the quantizer beats"),
    ],
)
def test_a_wrong_optimum_is_an_error_or_under_jit_no_number(optimum, message):
    quantizer = doq.Quantizer(doq.Problem(own_rate, Budget(2, 5), optimum=optimum), BOOK)
    with pytest.raises(ValueError, match=message):
        doq.evaluate(quantizer, gains(SMALL))
    assert np.isnan(jax.jit(lambda g: doq.evaluate(quantizer, g).mean_regret)(gains(SMALL)))


@pytest.mark.parametrize("optimum", [water, lambda g: own_rate(water(g), g)])
def test_a_right_optimum_passes_its_checks_under_jit(optimum):
    quantizer = doq.Quantizer(doq.Problem(own_rate, Budget(2, 5), optimum=optimum), BOOK)
    regret = jax.jit(lambda g: doq.evaluate(quantizer, g).mean_regret)(gains(SMALL))
    assert regret == pytest.approx(doq.evaluate(doq.Quantizer(RATE, BOOK), gains(SMALL)).mean_regret, rel=1e-4)


def test_one_number_from_optimum_is_read_as_the_states_prove():
    def utility(p, g):
        return jnp.log1p(p * g) - p

    def power(g):
        return jnp.maximum(1 - 1 / g, 0)

    def regret(optimum, **options):
        problem = doq.Problem(utility, Box(0, 10), optimum=optimum, **options)
        return doq.evaluate(doq.Quantizer(problem, [0, 0.5]), states).mean_regret

    states = gains(SMALL, 1)[:, 0]
    truth = float(np.mean(utility(power(states), states) - np.maximum(utility(0.5, states), 0)))
    for optimum in (power, lambda g: utility(power(g), g)):
        assert regret(optimum) == pytest.approx(truth, rel=1e-3)
    with pytest.raises(ValueError, match="optimum_is="):
        regret(lambda g: 3 + 0 * g)


def test_an_infeasible_codebook_shows_as_a_negative_regret():
    with pytest.warns(UserWarning, match="outside"):
        assert doq.evaluate(doq.Quantizer(RATE, 2 * BOOK), gains(SMALL)).mean_regret < -0.5
    with pytest.warns(UserWarning, match="outside"):
        in_parts = doq.design(RATE, gains(SMALL), bits=2)
        assert doq.evaluate(in_parts, gains(SMALL), problem=RATE.replace(max_power=1.0)).mean_regret < -0.5


@pytest.mark.slow
def test_two_standard_errors_cover_the_mean_over_all_the_states():
    problem = doq.Problem(lambda x, g: (3 * jnp.minimum(x, g) - x).sum(), Box([0] * 2, 1e9))
    quantizer, covered = doq.Quantizer(problem, [[0.5, 0.5], [2, 1], [1, 3], [6, 6]]), []
    errors = []
    for seed in range(int(os.environ.get("DOQJAX_SEEDS", 30))):
        random, count = np.random.default_rng(seed), 200_000
        states, weights = random.exponential(size=(count, 2)), np.ones(count)
        if seed % 3 == 0:
            states[:, 1] = random.pareto(1.3, count)
        elif seed % 3 == 1:
            states[random.integers(count, size=random.integers(1, 30)), random.integers(2)] = 10 ** random.uniform(2, 5)
        else:
            states, weights = 8 * states, np.exp(-7 * states.sum(1) * random.uniform(0.1, 1))
        x, report = np.asarray(quantizer(states), float), doq.evaluate(quantizer, states, weights=weights)
        truth = np.average((2 * states - 3 * np.minimum(x, states) + x).sum(1), weights=weights)
        assert report.loss_samples < count / 10
        # The estimate is random, and in a run of 200 seeds at least one trial is 6% off.
        assert seed >= 30 or report.mean_regret == pytest.approx(truth, rel=0.05)
        errors.append(abs(report.mean_regret / truth - 1))
        covered.append(abs(report.mean_regret - truth) < 2 * report.mean_regret_error)
    assert np.mean(covered) >= 0.9 and np.median(errors) < 0.01 and np.quantile(errors, 0.95) < 0.04


def test_rare_states_get_a_decision_in_any_column_and_weightless_ones_get_none():
    states, weights = normals(1_000_000, 6).astype("f4"), np.ones(1_000_000)
    states[[7, 500_000], 4], states[100:5000, 1], weights[100:5000] = 3e3, 1e5, 0
    decisions = np.asarray(doq.design(doq.problems.squared_error(6), states, 3, weights=weights).decisions)
    assert decisions[:, 4].max() == pytest.approx(3e3, rel=0.01) and decisions[:, 1].max() < 10


def test_a_limit_counts_states_whose_optimum_is_zero():
    states = gains(SMALL)
    states[::5] = 0
    quantizer = doq.design(
        RATE, states, 4, objective="relative", constraint=(lambda p, g: jnp.exp(-p @ g) + p.sum() / 10, 0.5)
    )
    powers = np.asarray(quantizer(states), float)
    assert 0.49 < np.mean(np.exp(-(powers * states).sum(1)) + powers.sum(1) / 10) <= 0.50001


def test_integers_do_not_wrap_and_masks_are_refused():
    states = np.array([[200], [250], [10]], np.uint8)
    problem = doq.Problem(lambda x, g: -((x - g * g) ** 2).sum(), Reals(1), optimum=lambda g: g * g)
    assert doq.Quantizer(problem, [[100], [40_000], [62_500]]).encode(states).tolist() == [1, 2, 0]
    assert doq.Quantizer(SQUARED, [0, 5e9]).encode(np.array([[2**32 + 1]])).tolist() == [1]
    with pytest.raises(ValueError, match="masked"):
        doq.design(SQUARED, np.ma.masked_less(normals(9), 0), 2)


@pytest.mark.parametrize(
    ("utility", "shift", "message"),
    [
        (lambda x, g: -((x - g) ** 2).sum(), 1e8, "float32 rounds"),
        (lambda x, g: 1e8 - ((x - g) ** 2).sum(), 0, "float32 rounds"),
        (lambda x, g: jnp.exp(-200 - ((x - g) ** 2).sum()), 0, "underflows.*log=True"),
        (lambda x, g: jnp.exp(100 - ((x - g) ** 2).sum()), 0, "overflows.*log=True"),
    ],
)
def test_what_float32_cannot_hold_is_refused(utility, shift, message):
    quantizer = doq.Quantizer(doq.Problem(utility, Reals(1), optimum=lambda g: g), shift + np.array([[-1.0], [1]]))
    with pytest.raises(ValueError, match=message):
        doq.evaluate(quantizer, shift + normals(SMALL))
    # An argument of `jit` is rounded before doqjax sees it, so here the states are closed over.
    assert np.isnan(jax.jit(lambda q: doq.evaluate(q, shift + normals(SMALL)).mean_regret)(quantizer))


def test_a_derivative_across_a_jump_is_refused_and_one_across_a_kink_is_right():
    def value(utility, price):
        problem = doq.Problem(utility, Box(0, 10), params={"a": price})
        return doq.evaluate(doq.Quantizer(problem.restrict([1.0, 2]), [1.0, 2]), states).mean_utility

    states = gains(SMALL, 1)[:, 0]
    with pytest.raises(ValueError, match="jumps"):
        jax.grad(functools.partial(value, lambda x, g, a: x * (x <= a * g)))(3.0)
    assert np.isnan(jax.jit(jax.grad(functools.partial(value, lambda x, g, a: x * (x <= a * g))))(3.0))
    kinked = functools.partial(value, lambda x, g, a: jnp.where(x < a * g, x, a * g) - x / 2)
    assert jax.grad(kinked)(3.0) == pytest.approx((kinked(3.01) - kinked(2.99)) / 0.02, rel=0.02)


@pytest.mark.parametrize(
    ("utility", "smooth", "differentiable"),
    [
        (lambda x, g: g[jnp.argsort(x)][0] + x.sum(), False, True),
        (lambda x, g: g[jax.lax.top_k(x, 1)[1][0]] + x.sum(), False, True),
        (lambda x, g: x @ jax.lax.while_loop(lambda g: g.sum() > 1, lambda g: g / 2, g), True, True),
        (lambda x, g: g @ jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x), False, False),
    ],
)
def test_what_counts_as_smooth(utility, smooth, differentiable):
    quantizer = doq.Quantizer(doq.Problem(utility, Budget(2, 5)), BOOK)
    traits = quantizer.model(quantizer.inputs_from(gains(3)).layout).traits
    assert (traits.smooth, traits.differentiable) == (smooth, differentiable)


def test_a_gradient_that_is_nan_at_the_optimum_does_no_harm():
    states = np.array([[0, 0], [0, 0], [0, 0], [1, 0], [0, 1], [9, 9], [9, 9.0]])
    quantizer = doq.design(doq.Problem(lambda x, g: -jnp.linalg.norm(x - g), Reals(2)), states, 2)
    assert doq.evaluate(quantizer, states).mean_regret == pytest.approx(2 / 7, rel=1e-3)


def five_decisions(states):
    return doq.design(SQUARED, states, 5).decisions


traced_decisions = jax.jit(five_decisions)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DOQJAX_SEEDS", 3))))
def test_shifting_scaling_reordering_retyping_and_jit_keep_the_quality(seed):
    random = np.random.default_rng(seed)
    states = (
        np.round(30 * random.standard_t(5, (SMALL, 1))) if seed % 2 else np.round(30 * random.normal(size=(LARGE, 1)))
    )

    def loss(changed, scale=1.0, shift=0.0, design=five_decisions):
        levels = (np.asarray(design(changed), float) - shift) / scale
        return ((states - levels.T) ** 2).min(1).mean()

    scale, shift = 10 ** random.uniform(-9, 9), random.choice([-1, 1]) * 3e5
    losses = [
        loss(states * scale, scale),
        loss(states + shift, 1, shift),
        loss(np.sort(states, 0)),
        loss(states.astype("i2")),
        loss(states, design=traced_decisions),
    ]
    np.testing.assert_allclose(losses, loss(states), rtol=0.002)


def test_a_quantizer_keeps_its_globals_for_any_type_of_state():
    price = [1.2]
    problem = doq.Problem(lambda x, g: (price[0] * jnp.minimum(x, g) - x).sum(), Box([0, 0], 50))
    quantizer, states = doq.Quantizer(problem, 4 * BOOK), np.round(10 * gains(SMALL))
    before, price[0] = quantizer.encode(states), 10.0
    np.testing.assert_array_equal(quantizer.encode(states.astype(int)), before)


def test_closed_over_numbers_compile_nothing_and_programs_are_bounded(monkeypatch):
    def cells(scale):
        return doq.Quantizer(doq.Problem(lambda x, g: -((x - scale * g) ** 2).sum(), Reals(2)), BOOK).encode(states)

    states = gains(SMALL)
    first = cells(1.5)
    with compilations() as compiled:
        second = cells(4.5)
    assert not compiled and (first != second).any()
    np.testing.assert_array_equal(second, ((4.5 * states[:, None] - BOOK) ** 2).sum(2).argmin(1))
    assert hardware._program.cache_info().maxsize == hardware.KEPT_PROGRAMS


def test_a_corrected_custom_derivative_is_a_new_program():
    def traced(slope):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, dx: (x[0] ** 2, slope * x[0] * dx[0]))
        quantizer = doq.Quantizer(doq.Problem(lambda x, g: -square(x - g).sum(), Reals(2)), BOOK)
        return jax.tree.structure(quantizer.model(quantizer.inputs_from(gains(3)).layout))

    assert traced(2.0) == traced(2.0) != traced(-2.0)


def test_a_design_for_a_link_is_scored_over_it():
    states = normals(SMALL)
    quantizer, link = doq.design(SQUARED, states, 4, link=0.05), np.asarray(doq.channels.binary_symmetric(4, 0.05))
    errors, cells = (np.asarray(quantizer.decisions, float).T - states) ** 2, np.asarray(quantizer.encode(states))
    assert doq.evaluate(quantizer, states).mean_regret == pytest.approx((link[cells] * errors).sum(1).mean(), rel=1e-4)
    assert doq.evaluate(quantizer, states, link=0).mean_regret == pytest.approx(
        errors[np.arange(SMALL), cells].mean(), rel=1e-4
    )


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("optimum", [None, lambda g: g])
def test_the_squared_regret_and_the_quantiles_are_of_the_decisions_that_arrive(log, optimum):
    problem = doq.Problem(lambda x, g: -((x - g) ** 2).sum(), Reals(1), optimum=optimum, log=log)
    quantizer, states = doq.Quantizer(problem, [[-1.5], [-0.5], [0.5], [1.5]]), normals(10_000)
    errors = (np.asarray(quantizer.decisions, float).T - states) ** 2
    regrets, chances = (
        -np.expm1(-errors) if log else errors,
        np.asarray(doq.channels.binary_symmetric(4, 0.1))[errors.argmin(1)],
    )
    report = doq.evaluate(quantizer, states, link=0.1)
    assert report.squared_regret == pytest.approx((chances * regrets**2).sum(1).mean(), rel=1e-3)
    reached = [(chances * (regrets <= limit)).sum(1).mean() for limit in report.regret_quantiles[[49, 89, 98]]]
    np.testing.assert_allclose(reached, [0.5, 0.9, 0.99], atol=0.012)


def test_a_history_says_whether_its_optima_were_exact():
    searched = doq.design(doq.Problem(own_rate, Budget(2, 5)), gains(SMALL), 3)
    assert doq.design(RATE, gains(SMALL), 3).info.exact and not searched.info.exact
    assert doq.plot.convergence(searched, ax=Figure().add_subplot()).get_ylabel() == "loss, at least"


def test_the_layer_keeps_leading_axes():
    layer, states = doq.networks.QuantizerLayer(RATE, BOOK, straight_through=True), gains(24)
    variables = layer.init(jax.random.key(0), states)
    np.testing.assert_allclose(
        layer.apply(variables, states.reshape(4, 6, 2)), doq.Quantizer(RATE, BOOK)(states).reshape(4, 6, 2), atol=1e-5
    )
