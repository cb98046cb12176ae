"""Seeded problems of many kinds: smooth, kinked and jumping, in 1 to 512 dimensions, on 200 to a million states.

The defaults were tuned on seeds below 100. Figures are reported on the others.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import doqjax as doq
from doqjax.spaces import Box, Budget, Reals, Simplex, Sphere


class Generated(NamedTuple):
    name: str
    problem: doq.Problem
    train: np.ndarray
    test: np.ndarray  # Few states are judged on themselves, since there the task is to fit them.
    size: int
    objective: str


def _distance(random, dim):
    scales = np.exp(random.normal(0, 0.5, dim))
    return doq.Problem(lambda x, g: -((scales * (x - g)) ** 2).sum(), Reals(dim), optimum=lambda g: g), "real", "mean"


def _beam(random, dim):
    snr = 10 ** random.uniform(-1, 1)

    def rate(w, h):
        return jnp.log1p(snr * abs(h @ w) ** 2)

    problem = doq.Problem(rate, Sphere(dim, complex), optimum=lambda h: h.conj() / jnp.linalg.norm(h))
    return problem, "complex", "relative"


def _rate(random, dim):
    return doq.problems.sum_rate(dim, noise=1, max_power=dim * random.uniform(0.3, 3)), "positive", "relative"


def _portfolio(random, dim):
    risk = random.uniform(1, 4)
    return doq.Problem(lambda x, g: (x * g - risk * x**2).sum(), Simplex(dim, 1)), "real", "mean"


def _stock(random, dim):
    price = random.uniform(1.5, 5, dim)
    problem = doq.Problem(lambda x, g: (price * jnp.minimum(x, g) - x).sum(), Box([0] * dim, 1e3), optimum=lambda g: g)
    return problem, "positive", "mean"


def _fairness(random, dim):
    return doq.Problem(lambda x, g: jnp.log1p(x * g).min(), Budget(dim, random.uniform(2, 9))), "positive", "mean"


def _outage(random, dim):
    problem = doq.Problem(lambda x, g: (x * (x <= g)).sum(), Box([0] * dim, 1e3), optimum=lambda g: g)
    return problem, "positive", "mean"


KINDS = [
    (_distance, 1, 512),
    (_beam, 2, 128),
    (_rate, 2, 64),
    (_stock, 1, 48),
    (_outage, 1, 3),
    (_portfolio, 2, 24),
    (_fairness, 2, 6),
]
"""Each with its least and greatest dimension."""


def _states(random, count, dim, kind):
    """A mixture with correlated coordinates, and heavy tails half of the time."""
    width = 2 * dim if kind == "complex" else dim
    rank, clusters = min(width, 12), random.choice([1, 5, 40])
    centres = random.normal(0, random.uniform(0.5, 3), (clusters, rank)) * (clusters > 1)
    draws = random.standard_t(6, (count, rank)) if random.random() < 0.5 else random.normal(size=(count, rank))
    latent = draws + centres[random.choice(clusters, count, p=random.dirichlet(np.ones(clusters)))]
    mixing = random.normal(size=(rank, width)) / (1 + np.arange(rank))[:, None] ** 0.5
    states = latent.astype("f4") @ mixing.astype("f4") + 0.3 * random.standard_normal((count, width), "f4")
    states /= states.std()
    return np.exp(0.7 * states) if kind == "positive" else states.view("c8") if kind == "complex" else states


def generate(seed):
    random = np.random.default_rng(seed)
    build, least, most = KINDS[seed % len(KINDS)]

    def between(low, high):
        return round(np.exp(random.uniform(np.log(low), np.log(high))))

    dim = between(least, most)
    count = between(200, 5000) if random.random() < 0.3 else between(20_000, min(10**6, 2**24 / dim))
    size = between(3, min(128, count / 20) if build is not _outage else 16)
    problem, kind, objective = build(random, dim)
    states = _states(random, 2 * count, dim, kind)
    train, test = states[:count], states[:count] if count <= 5000 else states[count:]
    return Generated(
        f"{build.__name__[1:]}, {dim}-D, {count:,} states, M = {size}", problem, train, test, size, objective
    )
