"""Five folds over five sizes on a year of one home's days. DOQJAX_DATA names the folder of measured data."""

import os
import time
from pathlib import Path

import doqjax as doq
from benchmarks.harness import header, in_new_process, row, timed

SIZES = [1, 2, 4, 8, 16]


def study(name):
    days = doq.read_states(Path(os.environ["DOQJAX_DATA"], "household_load_wide.csv"))
    problem = doq.problems.battery() if name == "battery" else doq.problems.load_scheduling(48, energy=20, norm=20)
    results, seconds = timed(lambda: doq.sweep(problem, days, SIZES, folds=5))
    losses = [f"{100 * report.relative_loss:.2f}% ± {100 * report.spread():.2f}%" for _, report in results]
    return seconds, time.process_time(), *losses


def main():
    header("Problem", "Seconds, cold", "CPU seconds", *(f"{size}: loss ± spread" for size in SIZES))
    for name in ("battery", "load scheduling"):
        row(name, *in_new_process(study, name))


if __name__ == "__main__":
    main()
