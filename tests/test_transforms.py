import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EE, LARGE, RATE, SMALL, SQUARED, gains, normals

import doqjax as doq


def test_jit_and_vmap_agree_with_plain_calls():
    states = gains(SMALL)

    def loss(noise, states, key):
        quantizer = doq.design(EE.replace(noise=noise), states, 4, objective="relative", key=key)
        return quantizer, doq.evaluate(quantizer, states).relative_loss

    keys = jax.random.split(jax.random.key(0))
    quantizers, losses = jax.jit(jax.vmap(loss, (0, None, 0)))(jnp.array([0.5, 2.0]), states, keys)
    np.testing.assert_allclose(losses, [loss(0.5, states, keys[0])[1], loss(2.0, states, keys[1])[1]], rtol=1e-3)
    second = jax.tree.map(lambda leaf: leaf[1], quantizers)
    assert doq.evaluate(second, states).relative_loss == pytest.approx(float(losses[1]), rel=1e-4)


def test_a_quantizer_passes_through_transforms(book):
    states = gains(SMALL)
    np.testing.assert_array_equal(jax.jit(lambda q, g: q(g))(book, states), book(states))
    np.testing.assert_array_equal(jax.vmap(book.encode)(states), book.encode(states))
    np.testing.assert_array_equal(jax.jit(lambda: book.encode(states))(), book.encode(states))
    gradient = jax.grad(lambda x: doq.Quantizer(EE, x).decode(np.array([1, 1])).sum())(book.decisions)
    assert gradient[1].tolist() == [2, 2] and gradient.sum() == 4


def differences(function, point, step=0.05):
    moves = step * point * np.eye(len(point))
    return np.array([(function(point + move) - function(point - move)) / (2 * move.sum()) for move in moves])


def test_gradients_of_the_designed_value_and_of_the_decisions():
    states = gains(LARGE)

    def outcome(numbers):
        quantizer = doq.design(EE.replace(noise=numbers[0], max_power=numbers[1]), states, 4, objective="relative")
        report = doq.evaluate(quantizer, states)
        return jnp.stack([report.relative_loss, report.mean_utility, quantizer.decisions.sum()])

    point = np.array([1.0, 1.2])  # The budget binds.
    # Differences of whole designs carry noise of about 0.001, which matters for the one entry near 0.
    np.testing.assert_allclose(jax.jit(jax.jacrev(outcome))(point), differences(outcome, point).T, 0.03, 1e-3)


@pytest.mark.slow
def test_gradients_with_a_numerical_optimum_and_a_kink():
    states = 1 + gains(50_000, 1)[:, 0]

    def outcome(numbers):
        problem = doq.Problem(
            lambda x, g, a: 9 - abs(x - a * g), doq.spaces.Box(0, numbers[1]), params={"a": numbers[0]}
        )
        quantizer = doq.design(problem, states, 2)
        report = doq.evaluate(quantizer, states)
        return jnp.stack([report.mean_utility, quantizer.decisions.sum(), report.optimal_utility])

    point = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jit(jax.jacfwd(outcome))(point), differences(outcome, point).T, rtol=0.03)


def test_derivatives_that_would_be_wrong_are_refused(book):
    states = gains(SMALL)

    def report(noise):
        quantizer = doq.Quantizer(EE.replace(noise=noise), book.decisions)
        return doq.evaluate(quantizer, states, metrics={"power": lambda x, g: x.sum()})

    for read in (lambda r: r.entropy, lambda r: r.metrics["power"]):
        with pytest.raises(ValueError, match="cannot differentiate .* cross between cells"):
            jax.grad(lambda noise, read=read: read(report(noise)))(1.0)
    tangent = jax.jvp(report, (1.0,), (1.0,))[1]
    assert np.isnan(tangent.entropy) and tangent.mean_utility < 0

    def linked(error):
        return doq.design(SQUARED, normals(SMALL), 2, link=doq.channels.binary_symmetric(2, error)).decisions.sum()

    with pytest.raises(ValueError, match="cannot differentiate the decisions of a design with a link"):
        jax.eval_shape(jax.grad(linked), 0.1)


def test_limits_and_finite_sets_trace():
    def both(states):
        limited = doq.design(RATE, states, 3, constraint=(lambda x, g: x.sum(), 1.0))
        return limited(states), doq.design(RATE.restrict(np.eye(2)), states, 1).decisions

    decisions, chosen = jax.jit(both)(gains(SMALL) * [1, 3])
    assert 0.99 < decisions.sum(1).mean() < 1.0001 and chosen.tolist() == [[0, 1]]


def test_x64():
    states = 1e9 + np.array([0, 0.002, 1, 1.002])
    with jax.enable_x64():
        quantizer = doq.design(SQUARED, states, 2)
        np.testing.assert_allclose(np.sort(quantizer.decisions[:, 0]) - 1e9, [0.001, 1.001], atol=1e-5)
        assert doq.evaluate(quantizer, states).mean_regret == pytest.approx(1e-6, rel=0.01)
        own = doq.Problem(lambda x, g: jnp.log1p(x * g["gain"]).sum(), doq.spaces.Budget(2, 5))
        chosen = doq.design(own.restrict(5 * np.eye(2)), {"gain": gains(50) * [1, 9]}, 1)
        assert chosen.decisions.dtype == np.float64 and chosen.decisions.tolist() == [[0, 5]]
