"""First calls, and everything but `design`, through the library, `jit` and the command line."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas

import doqjax as doq
from benchmarks import cases
from benchmarks.cases import CASES
from benchmarks.harness import cold_and_warm, header, in_new_process, row, timed
from benchmarks.large import own_rate


def first_call(what):
    name, call = what.split(": ")
    case = cases.mimo(2, 3) if name.startswith("Fig. 6") else CASES[name]
    if name.startswith("Fig. 6"):
        case = case._replace(problem=case.problem.restrict(doq.problems.equal_gain(3, 10)))
    states, design, sweep = case.states(10**6), doq.design, doq.sweep
    calls = {
        "design": lambda: design(case.problem, states, 4, objective="relative"),
        "design inside jit": lambda: jitted(states),
        "sweep 1 to 32": lambda: sweep(case.problem, states, range(1, 33), objective="relative"),
    }
    jitted = jax.jit(lambda states: design(case.problem, states, 4, objective="relative").decisions)
    return cold_and_warm(calls[call], 1)[1:]


def first_beams(antennas):
    """Seconds for a first design and a first report, for a user's own rate with no `optimum`."""
    states, problem = (
        cases.line_beams(antennas).states(50_000),
        doq.Problem(own_rate, doq.spaces.Sphere(antennas, complex)),
    )
    quantizer, cold, warm = cold_and_warm(lambda: doq.design(problem, states, 64), 1)
    return cold - warm, timed(lambda: doq.evaluate(quantizer, states))[1]


def library():
    header("Call", "1,000 states: cold (s), warm (ms)", "A million: cold (s), warm (ms)")
    efficiency, mimo = CASES["efficiency, 2 bands"], CASES["MIMO 2 × 3"]
    book, numerical = (case.design(case.states(10**6), 16) for case in (efficiency, mimo))
    learned, jitted = doq.learn(book, efficiency.states(70_000)), jax.jit(book.encode)
    calls = {
        "`encode`": (efficiency, book.encode),
        "`encode` inside `jit`": (efficiency, jitted),
        "`encode` of the learned map": (efficiency, learned.encode),
        "`evaluate`": (efficiency, lambda g: doq.evaluate(book, g)),
        "`evaluate`, numerical U(g)": (mimo, lambda g: doq.evaluate(numerical, g)),
    }
    for name, (case, call) in calls.items():
        times = [cold_and_warm(lambda g=g, call=call: call(g))[1:] for g in (case.states(1000), case.states(10**6))]
        row(name, *(f"{cold:.2g}, {1e3 * warm:.3g}" for cold, warm in times))
    one = efficiency.states(1)[0]
    warm = [1e6 * cold_and_warm(lambda call=call: call(one), 200)[2] for call in (book.encode, jitted)]
    print(f"\nOne state: {warm[0]:.0f} µs, or {warm[1]:.0f} µs inside `jit`.")


def command_line(folder):
    def seconds(*arguments):
        options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": str(folder)}, "capture_output": True}
        return cold_and_warm(lambda: subprocess.run([sys.executable, *arguments], check=True, **options), 2)[1:]

    header("Whole process, a million states", "First (s)", "Again (s)")
    np.save(folder / "g.npy", CASES["efficiency, 2 bands"].states(10**6))
    row("Starting JAX", *seconds("-c", "import jax; jax.numpy.zeros(1)"))
    lines = [
        "design multiband_ee --size 16 --objective relative --out b.npz",
        "evaluate b.npz",
        "encode b.npz --out i.npy",
    ]
    for line in lines:
        row(f"`doqjax {line.split(' --o')[0]}`", *seconds("-m", "doqjax", *line.split(), "--states", "g.npy"))


def reading(folder):
    path = folder / "large.csv"
    table = pandas.DataFrame(np.random.default_rng(0).random((230_000, 48)).round(6))
    table.set_index(pandas.date_range("2000-01-01", periods=len(table), freq="h")).to_csv(path)
    ours, theirs = (cold_and_warm(lambda r=read: r(path), 5)[2] for read in (doq.read_states, pandas.read_csv))
    print(f"\nA CSV of {path.stat().st_size / 1e6:.0f} MB: {ours:.2f} s, {ours / theirs:.2f} times `pandas.read_csv`.")


def main():
    header("In a new process, on a million states", "Cold (s)", "Warm (s)")
    names = ["efficiency, 2 bands", "sum-rate, 2 bands", "Fig. 6's finite set", "MIMO 2 × 3"]
    for what in [
        *(f"{name}: design" for name in names),
        f"{names[0]}: design inside jit",
        f"{names[0]}: sweep 1 to 32",
    ]:
        row(what, *in_new_process(first_call, what))
    header("64 beams, a user's own rate", "Compiling `design` (s)", "First `evaluate` (s)")
    for antennas in (32, 256):
        row(f"{antennas} antennas", *in_new_process(first_beams, antennas))
    library()
    with tempfile.TemporaryDirectory() as folder:
        command_line(Path(folder))
        reading(Path(folder))
