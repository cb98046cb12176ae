"""The default design against NumPy's Algorithm 1, the obvious JAX script and k-means, each in a new process."""

import jax
import numpy as np

import doqjax as doq
from benchmarks import script
from benchmarks.cases import CASES, OWN
from benchmarks.harness import cold_and_warm, header, in_new_process, on_five_keys, peak_megabytes, row
from benchmarks.reference import algorithm

MILLION = 10**6
RUNS = [
    ("efficiency, 2 bands", 200, 2),
    ("efficiency, 2 bands", MILLION, 16),
    ("efficiency, 2 bands", 10 * MILLION, 16),
    ("efficiency, 8 bands", MILLION, 32),
    ("sum-rate, 2 bands", MILLION, 4),
    ("sum-rate, 8 bands", MILLION, 64),
    ("MIMO 2 × 3", MILLION, 4),
    ("beams, 4 tx", MILLION, 16),
    ("beams, 4 tx", MILLION, 1024),
    ("loads, 24 slots", MILLION, 8),
    ("squared error, 4-D", MILLION, 32),
    *((name, MILLION, 16) for name in OWN),
]


def contend(contender, name, count, size, start, scale, seconds):
    """Each run's decisions and encoder, cold and warm seconds, and peak memory."""
    case = CASES[name]
    states = case.states(count)
    if contender == "NumPy":
        part = max(200, count // 10)
        arguments = (case.numpy_utility, case.numpy_project, states[:part] + np.float64(0), start + np.float64(0))
        run, repeats = lambda: [algorithm.design(*arguments, 1 / scale[:part], seconds=seconds)], 0
    elif contender == "script":
        arguments = (case.jax_utility, case.problem.space, *jax.device_put((states, scale, start)), jax.random.key(0))
        run, repeats = lambda: [script.design(*arguments)], 2 if size <= 64 else 1
    else:
        run, repeats = lambda: [doq.baselines.kmeans(case.problem, states, size)], 1
    with np.errstate(all="ignore"):
        if contender == "doqjax":
            runs, cold, warm = on_five_keys(lambda key: case.design(states, size, key=key))
        else:
            runs, cold, warm = cold_and_warm(run, repeats)
    parts = [(found.decisions, found.encoder) if isinstance(found, doq.Quantizer) else (found, None) for found in runs]
    return jax.device_get(parts), cold, warm, peak_megabytes()


def free_gifts(case, states, size):
    """The peers start from the optima of random states, and get U(g) without paying for it."""
    start = doq.baselines.best_decisions(case.problem, states[:size])
    if case.objective == "mean":
        return start, np.ones(len(states), np.float32)
    if case.problem.definition.optimum:
        best = jax.jit(jax.vmap(case.problem.bind(case.problem.definition.optimum)))(states)
    else:
        best = case.design(states, 64)(states)
    return start, np.maximum(abs(np.asarray(jax.jit(jax.vmap(case.problem.utility))(best, states))), 1e-20)


def main():
    peers = ["NumPy", "script", "k-means"]
    header(
        "Problem",
        "States",
        "M",
        "Loss",
        "Cold (s)",
        "Warm (s)",
        "MB",
        *(f"{p}: loss, cold, warm, memory" for p in peers),
    )
    for name, count, size in RUNS:
        case = CASES[name]
        gifts, test, results = free_gifts(case, case.states(count), size), case.states(200_000, 1), []
        for contender in ["doqjax", *peers]:
            seconds = min(120, max(5, 15 * results[0][2])) if results else None
            books, *costs = in_new_process(contend, contender, name, count, size, *gifts, seconds)
            loss = max(case.loss(doq.Quantizer(case.problem, book, encoder=encoder), test) for book, encoder in books)
            results.append(np.array([loss, *costs]))
        ratios = [", ".join(f"{ratio:.3g}" for ratio in result / results[0]) for result in results[1:]]
        row(name, f"{count:,}", size, *results[0][:3], int(results[0][3]), *ratios)
