"""Time and memory as the states grow, each in a new process."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks import cases
from benchmarks.harness import cold_and_warm, header, in_new_process, peak_megabytes, row, timed


def evaluate_sampled(count):
    case = cases.efficiency(2)
    quantizer = case.design(case.states(10**5), 16)
    sampler = jax.jit(lambda key, n: doq.channels.exponential(key, (n, 2)), static_argnums=1)
    doq.evaluate(quantizer, sampler, samples=10**7)
    report, seconds = timed(lambda: doq.evaluate(quantizer, sampler, samples=count))
    return seconds, peak_megabytes(), report.relative_loss


def design_large(count):
    case, states = cases.efficiency(2), np.random.default_rng(0).standard_exponential((count, 2), np.float32)
    quantizer, _, seconds = cold_and_warm(lambda: case.design(states, 256), 1)
    return seconds, peak_megabytes() - states.nbytes / 2**20, case.loss(quantizer, case.states(10**6, 1))


def select_large(count):
    case, members = cases.mimo(2, 12), doq.problems.equal_gain(12, 10)
    states = np.random.default_rng(0).standard_normal((count, 2, 24), np.float32).view(np.complex64)
    problem = case.problem.restrict(members)
    quantizer, _, seconds = cold_and_warm(lambda: doq.design(problem, states, 16), 1)
    peak = peak_megabytes() - states.nbytes / 2**20
    return seconds, peak, doq.evaluate(quantizer, states[:100_000]).relative_loss


def design_many(count):
    case = cases.squared(2)
    states = case.states(count)
    quantizer, seconds = timed(lambda: case.design(states, 2**14))
    return seconds, peak_megabytes(), case.loss(quantizer, case.states(10**5, 1))


def many_utilities():
    """500 designs. Each closes over another number, and every fifth has other equations and compiles again."""
    states = np.random.default_rng(0).normal(size=(300, 1))
    method = doq.methods.Annealing(effort=0.05)
    for index in range(500):

        def utility(x, g, index=index):
            return -((x - g) ** 2 + (1 + index) * 1e-9 * jnp.tanh(x) ** (2 + index // 5)).sum()

        doq.design(doq.Problem(utility, doq.spaces.Reals(1), optimum=lambda g: g), states, 2, method=method)
        if index % 100 == 99:
            row(index + 1, int(peak_megabytes()), len(Path("/proc/self/maps").read_text().splitlines()))


def main():
    header("Job", "States", "Warm (s)", "Peak MB beyond the states", "Relative loss (%)")
    for name, job, counts in [
        ("`evaluate` from a sampler", evaluate_sampled, [10**8, 10**9]),
        ("`design`, 256 decisions", design_large, [10**6, 10**7]),
        ("`design`, 16 of 4,095 candidates", select_large, [10**6]),
    ]:
        for count in counts:
            seconds, peak, loss = in_new_process(job, count)
            row(name, f"{count:,}", seconds, int(peak), 100 * float(loss))
    header("16,384 decisions for a million 2-D Gaussian states: cold (s)", "Peak MB", "Squared error")
    row(*in_new_process(design_many, 10**6))
    header("Designs with different utilities", "Peak MB", "Memory maps")
    in_new_process(many_utilities)
