"""Draws Figs. 3 to 6. Each function returns the numbers behind its figure."""

import json
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from doqjax import baselines, channels, plot, problems
from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.sizes import sweep
from doqjax.designer import SpareDecisions, design
from doqjax.files.safety import PathLike, replacing
from doqjax.neural.learning import learn
from doqjax.neural.training import Adam
from doqjax.paper.sets import best_power, nested_sets
from doqjax.plot.style import MARKERS, place_legend
from doqjax.quantizer import Quantizer
from doqjax.spaces import Finite

Numbers = dict[str, Any]


def reproduce(folder: PathLike, *, quick: bool = False) -> dict[str, Numbers]:
    """Write fig3 to fig6 as .png, with their numbers as .json.

    Args:
        folder: Where to write them. It is made if need be.
        quick: Use fewer states and sizes.

    Returns:
        Each figure's numbers, by its name.

    Example:
        >>> numbers = doq.paper.reproduce("figures", quick=True)  # doctest: +SKIP
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    results = {}
    figures: dict[str, Any] = {"fig3": _regions, "fig4": _compression, "fig5": _miso, "fig6": _mimo}
    for name, draw in figures.items():
        panels = 2 if name == "fig4" else 1
        figure = Figure((5.5 * panels, 4.2), layout="constrained")
        with warnings.catch_warnings(action="ignore", category=SpareDecisions):
            results[name] = draw(quick, *figure.subplots(1, panels, squeeze=False)[0])
        with replacing(Path(folder, f"{name}.png")) as file:
            figure.savefig(file, format="png", dpi=150)
        with replacing(Path(folder, f"{name}.json")) as file:
            file.write(json.dumps(results[name], indent=1, default=float).encode())
    return results


def _draw(sampler: Any, quick: bool, *shape: int) -> tuple[Any, Any]:
    """States to design on, and others to judge on."""
    count = 100_000 if quick else 1_000_000
    return sampler(jax.random.key(0), (count, *shape)), sampler(jax.random.key(1), (count, *shape))


def _regions(quick: bool, ax: Axes) -> Numbers:
    powers = [(2, 2), (2, 3), (3, 2), (3, 3)]
    problem = problems.multiband_ee(2, noise=10, max_power=6).restrict(powers)
    quantizer = Quantizer(problem, powers)
    report = evaluate(quantizer, _draw(channels.exponential, quick, 2)[1])
    plot.regions(quantizer, np.array([[0.01, 0.01], [10, 10]]), ax=ax)
    ax.set_title("Fig. 3: decision regions, powers in mW")
    return {
        "powers": powers,
        "shares": list(report.shares),
        "mean_utility": report.mean_utility,
        "one_band_threshold": problems.thresholds([2, 3], noise=10)[0],
    }


def _compression(quick: bool, rates: Axes, losses: Axes) -> Numbers:
    train, test = _draw(channels.exponential, quick, 2)
    sizes = [1, 2, 3, 4, 8, 14, 16] if quick else [*range(1, 17), 20, 24, 32]
    numbers: Numbers = {}
    for name, build in [("energy efficiency", problems.multiband_ee), ("sum-rate", problems.sum_rate)]:
        problem = build(2, noise=1.0, max_power=5.0)
        results = sweep(problem, train, sizes, test=test, objective="relative")
        reached = [point.report.relative_loss for point in results]
        gammas = [results.compression_rate(loss) for loss in reached]
        clustered = [
            evaluate(baselines.kmeans(problem, train, size), test).relative_loss for size in ([] if quick else sizes)
        ]
        line = rates.semilogx(100 * np.array(reached), gammas, marker=MARKERS[len(numbers)], markersize=4, label=name)[
            0
        ]
        plot.loss(results, ax=losses)
        losses.lines[-1].set(color=line.get_color(), label=name)
        if clustered:
            losses.plot(sizes, 100 * np.array(clustered), "--", color=line.get_color(), label=f"{name}, k-means")
        numbers[name] = {
            "sizes": sizes,
            "relative_loss": reached,
            "compression_rate": gammas,
            "size_for_1_percent": results.size_for(0.01),
            "kmeans_relative_loss": clustered,
        }
    rates.set(xlabel="relative loss σ (%)", ylabel="γ = M(1%) / M(σ)", yscale="log", title="Fig. 4: compression rate")
    rates.grid(True, which="both", alpha=0.3)
    losses.set_title("c = 1, noise 1 mW, at most 5 mW")
    place_legend(rates)
    place_legend(losses)
    return numbers


def _miso(quick: bool, ax: Axes) -> Numbers:
    ax.set_title("Fig. 5: 4 tx, 1 rx, 12 mW")
    return _antennas(quick, ax, rx=1, tx=4, power=12.0)


def _mimo(quick: bool, ax: Axes) -> Numbers:
    ax.set_title("Fig. 6: 3 tx, 2 rx, 10 mW")
    return _antennas(quick, ax, rx=2, tx=3, power=10.0)


def _antennas(quick: bool, ax: Axes, rx: int, tx: int, power: float) -> Numbers:
    train, test = map(np.asarray, _draw(channels.rayleigh, quick, rx, tx))
    train = train[:100_000]
    whole = problems.mimo_ee(rx=rx, tx=tx, noise=5, circuit_power=10, max_power=power, rate=1e6)
    members = problems.equal_gain(tx, power)
    problem, sets = whole.restrict(members), nested_sets(members)
    sizes = list(range(1, len(members) + 1))

    # Every curve picks from one table of utilities for each set of states.
    table = jax.jit(jax.vmap(jax.vmap(whole.utility, (0, None)), (None, 0)))
    train_table, test_table = (np.asarray(table(sets[-1], states)) for states in (train, test))

    def earned(columns: Any) -> float:
        return float(test_table[np.arange(len(test)), columns].mean(dtype=float))

    def clustered(describe: Any, size: int) -> float:
        """k-means cells, each with the decision of the nested set that serves it best."""
        cells = design(problems.squared_error(describe(train).shape[1]), describe(train), size)
        sums = [np.bincount(cells.encode(describe(train)), column, size) for column in train_table.T[:size]]
        return earned(np.argmax(sums, 0)[cells.encode(describe(test))])

    def best_subset(size: int) -> np.ndarray:
        chosen = np.array([Finite(sets[-1]).nearest(x) for x in design(problem, train, size).decisions])
        return chosen[test_table[:, chosen].argmax(1)]

    def learned(decisions: np.ndarray) -> Quantizer:
        return learn(Quantizer(problem, decisions), train[:70_000], trainer=Adam(max_steps=500) if quick else None)

    def parts(h: np.ndarray) -> np.ndarray:
        return h.reshape(len(h), -1).view(h.real.dtype)

    some = sizes[-1:] if quick else sizes
    curves = {
        "best subset": {k: earned(best_subset(k)) for k in (sizes[:1] if quick else sizes)},
        "nested sets, exact map": {k: earned(test_table[:, :k].argmax(1)) for k in sizes},
        "nested sets, learned map": {k: earned(learned(sets[k - 1]).encode(test)) for k in some},
        "k-means on antenna gains": {k: clustered(lambda h: (abs(h) ** 2).sum(1), k) for k in ([] if quick else sizes)},
        "k-means on entries": {k: clustered(parts, k) for k in (sizes[::2] if quick else sizes)},
    }
    for (name, curve), style in zip(curves.items(), ["s-", "o-", "kx", "^--", "v--"], strict=True):
        if curve:
            ax.plot(list(curve), np.array(list(curve.values())) / 1e3, style, markersize=5, label=name)
    ax.set(xlabel="decisions", ylabel="mean utility (kbit/s per mW)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(True, alpha=0.3)
    place_legend(ax)
    readings = [] if quick else ["single", "fixed", "adaptive"]
    return curves | {"best_power": {r: best_power(whole, test[:200_000], range(8, 17), reading=r) for r in readings}}
