"""Timing, fresh processes and tables."""

import functools
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax


def timed(function):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def cold_and_warm(function, repeats=3):
    """The result, the first call's seconds, and the least of the later calls'."""
    result, cold = timed(function)
    return result, cold, min((timed(function)[1] for _ in range(repeats)), default=cold)


def on_five_keys(function):
    """`function(key)` for five keys: the results, the first call's seconds, and the median of the others'."""
    results, seconds = zip(*(timed(functools.partial(function, jax.random.key(k))) for k in range(5)), strict=True)
    return list(results), seconds[0], statistics.median(seconds[1:])


def peak_megabytes():
    """This process's peak resident memory, on Linux."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def header(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names), flush=True)


def row(*cells):
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
