"""`encode` on a million states, against NumPy, a parallel numba loop and plain `jit(vmap(...))`."""

import jax
import numba
import numpy as np

import doqjax as doq
from benchmarks import cases, script
from benchmarks.harness import cold_and_warm, header, row
from benchmarks.reference import algorithm


@numba.njit(fastmath=True, inline="always")
def efficiency(p, g):
    successes = power = np.float32(0)
    for band in range(len(p)):
        successes += np.exp(np.float32(-1) / (p[band] * g[band]))
        power += p[band]
    return successes / power


@numba.njit(fastmath=True, inline="always")
def rate(p, g):
    total = np.float32(0)
    for band in range(len(p)):
        total += np.log1p(p[band] * g[band])
    return total


def numba_encoder(utility):
    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def encode(decisions, states):
        cells = np.zeros(len(states), np.int32)
        for n in numba.prange(len(states)):
            best = np.float32(-1)
            for k in range(len(decisions)):
                value = utility(decisions[k], states[n])
                if value > best:
                    best, cells[n] = value, k
        return cells

    return encode


def measure(name, case, size, loop=None):
    states = case.states(10**6)
    dim = states.shape[-1]
    decisions = np.random.default_rng(1).uniform(0.1, 1, (size, dim)).astype(np.float32) * np.float32(5 / dim)
    on_device, wide = jax.device_put(states), states.astype(complex if loop is None else float)
    exact, _, numpy = cold_and_warm(lambda: algorithm.encode(case.numpy_utility, decisions, wide), 0)
    plain = cold_and_warm(lambda: script.encode(case.jax_utility, decisions, on_device), 2 if loop else 1)[2]
    looped = loop and cold_and_warm(lambda: loop(decisions, states), 2)[2]
    problems = {
        "built-in": case.problem,
        "user-written": doq.Problem(case.jax_utility, case.problem.space, state_shape=states.shape[1:]),
    }
    for kind, problem in problems.items():
        quantizer = doq.Quantizer(problem, decisions)
        cells, cold, warm = cold_and_warm(lambda q=quantizer: q.encode(on_device), 7)
        assert (cells == exact).mean() > 0.999
        row(name, size, kind, cold, 1e3 * warm, numpy / warm, looped / warm if loop else "", plain / warm)


def main():
    header("Problem", "M", "Utility", "Cold (s)", "Warm (ms)", "× NumPy", "× numba", "× plain JAX")
    for name, build, utility in [("efficiency", cases.efficiency, efficiency), ("sum-rate", cases.rate, rate)]:
        loop = numba_encoder(utility)
        for bands, size in [(2, 16), (2, 64), (4, 32), (8, 16), (8, 64)]:
            measure(f"{name}, {bands} bands", build(bands), size, loop)
    measure("MIMO 2 × 3", cases.mimo(2, 3), 16)
