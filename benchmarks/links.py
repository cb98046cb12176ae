"""What designing for a noisy link gains, and what limits, observations and the bound cost."""

import functools

import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks import cases
from benchmarks.cases import CASES
from benchmarks.harness import cold_and_warm, header, row


def noisy_links():
    header("2% bit errors", "M", "Unaware loss (%)", "Aware loss (%)", "Warm (s)", "× a design without the link")
    for name, size in [
        ("efficiency, 2 bands", 16),
        ("beams, 4 tx", 16),
        ("efficiency, 2 bands", 64),
        ("efficiency, 2 bands", 256),
    ]:
        case = CASES[name]
        train, test = case.states(10**6), case.states(10**6, 1)
        runs = [cold_and_warm(functools.partial(case.design, train, size, link=link), 1) for link in (0, 0.02)]
        losses = [100 * doq.evaluate(run[0], test, link=0.02).relative_loss for run in runs]
        row(name, size, *losses, runs[1][2], runs[1][2] / runs[0][2])


def limits():
    header("Design", "Result", "Known value", "Cold (s)", "Warm (s)")
    case = cases.squared(1)
    train, test = case.states(10**6), case.states(10**6, 1)
    for bits, known in [(1, 0.3483), (2, 0.0889)]:
        quantizer, *times = cold_and_warm(lambda bits=bits: case.design(train, 16, max_entropy=bits), 1)
        report = doq.evaluate(quantizer, test)
        row(f"entropy ≤ {bits}", f"error {report.mean_regret:.4f} at {report.entropy:.3f} bits", f"{known}", *times)

    problem, (train, test) = (
        doq.problems.sum_rate(1, noise=1, max_power=10),
        (cases.rate(1).states(10**6, k) for k in (0, 1)),
    )
    quantizer, *times = cold_and_warm(lambda: doq.design(problem, train, 4, constraint=(lambda x, g: x.sum(), 0.1)), 1)
    report = doq.evaluate(quantizer, test)
    row("mean power ≤ 0.1", f"{report.mean_utility:.4f} nats at {report.constraint:.4f}", "0.1665", *times)

    seen, fading = cases.channels(2, 10**6)(np.random.default_rng(0), 2)
    gains = abs(0.9 * seen + 0.19**0.5 * fading) ** 2
    problem = doq.Problem(lambda rate, g: rate * (rate <= jnp.log2(1 + 10 * g)), doq.spaces.Box(0, 10))
    quantizer, *times = cold_and_warm(lambda: doq.design(problem, gains[0], 4, observations=seen[0]), 1)
    row(
        "delayed feedback",
        f"{doq.evaluate(quantizer, gains[1], observations=seen[1]).mean_utility:.4f} bit/s/Hz",
        "1.8115",
        *times,
    )

    case, candidates = cases.efficiency(2), np.kron(np.eye(2), np.geomspace(0.1, 5, 150)[:, None])
    states, options = case.states(5000), {"candidates": candidates, "objective": "relative"}
    for size in (8, 16):
        bound, *times = cold_and_warm(lambda size=size: doq.lower_bound(case.problem, states, size, **options), 1)
        chosen = doq.design(case.problem.restrict(candidates), states, size, objective="relative")
        loss = doq.evaluate(chosen, states, problem=case.problem).relative_loss
        row(f"bound, {size} of 300", f"{100 * bound / loss:.2f}% of the design's loss", "", *times)


def main():
    noisy_links()
    limits()
