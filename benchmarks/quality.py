"""The default design on five keys, against best known losses, exact optima and much longer searches."""

import os
from pathlib import Path

import jax
import numpy as np

import doqjax as doq
from benchmarks import cases
from benchmarks.cases import CASES, OWN
from benchmarks.harness import header, on_five_keys, row, timed
from benchmarks.reference import exact

BEST_KNOWN = {  # In percent.
    "efficiency, 1 band": {1: 34.556, 2: 17.899, 4: 7.425, 8: 2.549, 16: 0.7647, 32: 0.2112},
    "efficiency, 2 bands": {1: 48.4, 2: 22.2, 4: 10.0, 8: 3.04, 12: 1.34, 14: 0.98, 16: 0.755, 32: 0.187},
    "efficiency, 8 bands": {16: 3.44, 32: 1.158},
    "sum-rate, 2 bands": {1: 6.70, 2: 3.14, 3: 0.69, 4: 0.342, 8: 0.061, 16: 0.0132},
    "sum-rate, 8 bands": {16: 8.06, 64: 3.56},
    "beams, 4 tx": {16: 30.52, 64: 19.53},
    "squared error, 1-D": {2: 36.338, 4: 11.748, 8: 3.4548, 16: 0.9501, 32: 0.2505},
}


def losses(case, train, test, size):
    designs = on_five_keys(lambda key: case.design(train, size, key=key))[0]
    return np.array([case.loss(quantizer, test) for quantizer in designs])


def excess(found, target):
    return f"{100 * (found.min() / target - 1):+.2f} to {100 * (found.max() / target - 1):+.2f}"


def best_known(name, case, train, test, table):
    row(name, "; ".join(f"{size}: {excess(100 * losses(case, train, test, size), table[size])}" for size in table))


def measured(folder):
    wifi = [doq.read_states(folder / f"office_wifi_{part}.npz") for part in ("train", "test")]
    best_known("measured Wi-Fi", cases.beams(2, 3), *wifi, {4: 28.5, 16: 14.07, 64: 7.14})
    days, held = doq.read_states(folder / "household_load_wide.csv"), np.arange(366) % 3 == 2
    case = cases.scheduling()._replace(problem=doq.problems.load_scheduling(48, energy=20, norm=20))
    best_known("household loads", case, days[~held], days[held], {4: 11.6, 8: 10.2})
    best_known("household loads, training days", case, days[~held], days[~held], {8: 7.3})
    points = doq.read_states(folder / "ruspini.csv")
    best_known("Ruspini", cases.squared(2), points, points, {8: 6149.639 / 0.75})


def longer_search(name, case, train, test, size):
    found = losses(case, train, test, size)
    default = timed(lambda: case.design(train, size))[1]
    best, spent, key = np.inf, 0, 5
    while spent < 50 * default:
        method = doq.methods.Annealing(effort=10)
        quantizer, seconds = timed(lambda k=key, m=method: case.design(train, size, key=jax.random.key(k), method=m))
        best, spent, key = min(best, case.loss(quantizer, test)), spent + seconds, key + 1
    row(name, f"{len(train):,}", size, f"search {spent / default:.0f} times as long", excess(found, best))


def main():
    header("Problem", "Decisions: % above the best known loss, best key to worst")
    for name, table in BEST_KNOWN.items():
        best_known(name, CASES[name], CASES[name].states(10**6), CASES[name].states(2 * 10**6, 1), table)
    if "DOQJAX_DATA" in os.environ:
        measured(Path(os.environ["DOQJAX_DATA"]))

    header("Problem", "States", "M", "Compared with", "% above it")
    case = CASES["squared error, 1-D"]
    for count, size in [(300, 8), (3000, 16), (3000, 32)]:
        states = np.exp(case.states(count))
        found = losses(case, states, states, size)
        row("log-normal, 1-D", count, size, "dynamic programming", excess(found, exact.kmeans_1d(states, size)))
    problem = doq.Problem(lambda rate, capacity: rate * (rate <= capacity), doq.spaces.Box(0, 10), optimum=lambda c: c)
    for count, size in [(300, 8), (2000, 4), (2000, 16)]:
        states = np.log2(1 + 10 * cases.rate(1).states(count)[:, 0])
        found = losses(case._replace(problem=problem), states, states, size)
        row("outage, 1 band", count, size, "dynamic programming", excess(found, exact.outage_rates(states, size)))
    for name in ("efficiency, 2 bands", "beams, 4 tx"):
        longer_search(name, CASES[name], CASES[name].states(1000), CASES[name].states(1000), 8)
    for name, case in OWN.items():
        longer_search(name, case, case.states(10**6), case.states(10**6, 1), 16)
