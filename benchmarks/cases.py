"""The problems that the benchmarks share, each in the form that every contender needs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks import script
from benchmarks.reference import utilities as reference


class Case(NamedTuple):
    problem: doq.Problem
    draw: Callable  # (NumPy generator, count) -> states
    objective: str
    jax_utility: Callable
    numpy_utility: Callable
    numpy_project: Callable

    def states(self, count, seed=0):
        states = self.draw(np.random.default_rng(seed), count)
        return states.astype(np.complex64 if np.iscomplexobj(states) else np.float32)

    def design(self, states, size, **options):
        return doq.design(self.problem, states, size, objective=self.objective, **options)

    def loss(self, quantizer, states):
        return float(doq.evaluate(quantizer, states).loss(self.objective))


def gains(*shape):
    return lambda random, count: random.exponential(size=(count, *shape))


def normals(*shape):
    return lambda random, count: random.normal(size=(count, *shape))


def channels(*shape):
    return lambda random, count: random.normal(size=(count, *shape, 2)) @ [0.5**0.5, 0.5**0.5 * 1j]


def loads(random, count):
    """A day of 24 hours with a base load and two peaks."""
    hours, centres = np.arange(24), random.normal([8, 19], 2, (count, 1, 2))
    peaks = random.exponential(size=(count, 1, 2)) * np.exp(-((hours[:, None] - centres) ** 2) / 4)
    return 0.3 + 0.2 * random.random((count, 24)) + peaks.sum(-1)


def efficiency(bands, max_power=5):
    problem = doq.problems.multiband_ee(bands, noise=1, max_power=max_power)
    project = partial(reference.project_budget, total=max_power)
    return Case(problem, gains(bands), "relative", script.energy_efficiency, reference.multiband_ee, project)


def rate(bands):
    problem, project = (doq.problems.sum_rate(bands, noise=1, max_power=5), partial(reference.project_budget, total=5))
    return Case(problem, gains(bands), "relative", script.sum_rate, reference.sum_rate, project)


def mimo(rx, tx, power=10):
    problem = doq.problems.mimo_ee(rx=rx, tx=tx, noise=5, circuit_power=10, max_power=power)
    project = partial(reference.project_budget, total=power)
    return Case(problem, channels(rx, tx), "relative", script.mimo_ee, reference.mimo_ee, project)


def beams(rx, tx):
    utilities = script.beamforming, reference.beamforming, reference.project_sphere
    return Case(doq.problems.beamforming(rx=rx, tx=tx), channels(rx, tx), "relative", *utilities)


def line_beams(antennas):
    """Three paths to a line array, each about 10° from a direction within ±60°."""

    def draw(random, count):
        key = jax.random.key(random.integers(2**31))
        return np.asarray(doq.channels.multipath(key, count, antennas=antennas))

    return beams(None, antennas)._replace(draw=draw)


def scheduling():
    utilities = (script.load_scheduling, reference.load_scheduling, partial(reference.project_simplex, total=10))
    return Case(doq.problems.load_scheduling(24, energy=10, norm=20), loads, "relative", *utilities)


def squared(dim):
    utilities = script.squared_error, reference.squared_error, lambda x: x
    return Case(doq.problems.squared_error(dim), normals(dim), "mean", *utilities)


def interference(p, g, xp=jnp):
    """The sum-rate of three links that disturb each other. Not concave."""
    received = g * p[..., None, :]
    own = xp.einsum("...ii->...i", received)
    return xp.log1p(own / (0.1 + 0.3 * (received.sum(-1) - own))).sum(-1)


def fairness(p, g, xp=jnp):
    """The worst of three users' rates. Not smooth."""
    return xp.log1p(p * g).min(-1)


def stock(order, demand, xp=jnp):
    """A newsvendor with four goods and one store room. Piecewise linear."""
    return (3 * xp.minimum(order, demand) - order).sum(-1)


def portfolio(shares, forecast, xp=jnp):
    """Mean less variance, less a fee for leaving equal shares."""
    return (shares * forecast - 2 * shares**2 - 0.1 * xp.abs(shares - 0.2)).sum(-1)


def coverage(place, users, xp=jnp):
    """A drone's rate to two users on the ground. It has two peaks."""
    return xp.log1p(1 / (0.1 + ((users - place[..., None, :]) ** 2).sum(-1))).sum(-1)


def outage(rates, g, xp=jnp):
    """Two bands each earn their rate if the channel carries it. Discontinuous."""
    return (rates * (rates <= xp.log2(1 + 10 * g))).sum(-1)


def own(utility, space, draw, project):
    shape = draw(np.random.default_rng(0), 1).shape[1:]
    return Case(doq.Problem(utility, space, state_shape=shape), draw, "mean", utility, partial(utility, xp=np), project)


OWN = {
    "interference": own(interference, doq.spaces.Box([0] * 3, 1), gains(3, 3), lambda x: x.clip(0, 1)),
    "fairness": own(fairness, doq.spaces.Budget(3, 5), gains(3), partial(reference.project_budget, total=5)),
    "stock": own(stock, doq.spaces.Budget(4, 5), gains(4), partial(reference.project_budget, total=5)),
    "portfolio": own(portfolio, doq.spaces.Simplex(5, 1), normals(5), partial(reference.project_simplex, total=1)),
    "coverage": own(coverage, doq.spaces.Reals(2), normals(2, 2), lambda x: x),
    "outage": own(outage, doq.spaces.Box([0, 0], 8), gains(2), lambda x: x.clip(0, 8)),
}
CASES = {
    "efficiency, 1 band": efficiency(1, 1e7),
    "efficiency, 2 bands": efficiency(2),
    "efficiency, 8 bands": efficiency(8),
    "sum-rate, 2 bands": rate(2),
    "sum-rate, 8 bands": rate(8),
    "MIMO 2 × 3": mimo(2, 3),
    "beams, 4 tx": beams(1, 4),
    "loads, 24 slots": scheduling(),
    "squared error, 1-D": squared(1),
    "squared error, 4-D": squared(4),
} | OWN
