"""Eight plans for a home battery on measured days, against Lloyd's method with a linear program for each cell."""

import os
from pathlib import Path

import numpy as np
from scipy import optimize, sparse

import doqjax as doq
from benchmarks.harness import cold_and_warm, header, row, timed

PROBLEM = doq.problems.battery()
BUY, SELL = np.asarray(PROBLEM.params["buy"], float), float(PROBLEM.params["sell"])
FLOWS, ENDS = np.eye(48, 47) - np.eye(48, 47, -1), np.r_[-1, np.zeros(46), 1]


def bills(plans, days):
    """Shape (days, plans)."""
    drawn = days[:, None] / 2 + plans @ FLOWS.T + ENDS
    return np.maximum(BUY * drawn, SELL * drawn).sum(2)


def best_plan(days):
    """The variables are the charges, and what is bought in each slot of each day."""
    bought = sparse.hstack([sparse.csr_array(np.tile(FLOWS, (len(days), 1))), -sparse.eye(days.size)])
    flows = sparse.hstack([sparse.csr_array(np.r_[FLOWS, -FLOWS]), sparse.csr_array((96, days.size))])
    most = np.r_[-(days / 2 + ENDS).ravel(), 1.25 - ENDS, 1.25 + ENDS]
    costs, bounds = np.r_[np.zeros(47), np.tile(BUY - SELL, len(days))], [(0, 5)] * 47 + [(0, None)] * days.size
    return optimize.linprog(costs, sparse.vstack([bought, flows]), most, bounds=bounds).x[:47]


def lloyd(days, size):
    plans, cells = np.array([best_plan(day[None]) for day in days[:: len(days) // size][:size]]), None
    while not np.array_equal(cells, cells := bills(plans, days).argmin(1)):
        plans = np.array([best_plan(days[cells == k]) if (cells == k).any() else plans[k] for k in range(size)])
    return plans


def main():
    path = Path(os.environ["DOQJAX_DATA"]) / "household_load_long.csv"
    days = -np.diff(doq.read_states(path, variable=["GC", "GG"], fold=48))[..., 0]
    quantizer, cold, warm = cold_and_warm(lambda: doq.design(PROBLEM, days, 8), 1)
    theirs, seconds = timed(lambda: lloyd(days, 8))
    ours, least = (
        np.asarray(quantizer.decisions, float),
        np.mean([bills(best_plan(d[None])[None], d[None]) for d in days]),
    )
    excess = max(0, (abs(ours @ FLOWS.T + ENDS) - 1.25).max(), (abs(ours - 2.5) - 2.5).max())
    header("Method", "Regret by linear programs", "Reported regret", "Limits broken by (kWh)", "Cold (s)", "Warm (s)")
    reported = f"{doq.evaluate(quantizer, days).mean_regret:.4f}"
    row("doqjax", f"{bills(ours, days).min(1).mean() - least:.4f}", reported, float(excess), cold, warm)
    row("Lloyd", f"{bills(theirs, days).min(1).mean() - least:.4f}", "", "", seconds, seconds)
