"""The parts that lean on JAX's and flax's internals, for a quick run on their newest versions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import doqjax as doq


def test_an_own_utility_is_designed_learned_and_differentiated(tmp_path):
    gains = doq.channels.exponential(jax.random.key(0), (200_000, 2))
    space = doq.spaces.Budget(2, 5)
    problem = doq.Problem(lambda p, g, noise: jnp.log1p(p * g / noise).sum(), space, params={"noise": 1.0})
    quantizer = doq.design(problem, gains, 4, objective="relative")
    assert doq.evaluate(quantizer, gains).relative_loss == pytest.approx(0.00342, rel=0.1)

    doq.save(doq.learn(quantizer, gains, trainer=doq.networks.Adam(max_steps=500)), tmp_path / "book.npz")
    assert (doq.load(tmp_path / "book.npz").encode(gains) == quantizer.encode(gains)).mean() > 0.97

    def value(noise):
        return doq.evaluate(doq.design(problem.replace(noise=noise), gains, 4), gains).mean_utility

    np.testing.assert_allclose(jax.jit(jax.grad(value))(1.0), (value(1.05) - value(0.95)) / 0.1, rtol=0.03)
