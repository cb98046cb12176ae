"""Losses against size, round and share of states. Several calls may draw on the same axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.report import QUANTILES, Report
from doqjax.analysis.sizes import Sweep
from doqjax.plot.style import MARKERS, axes, place_legend, plain
from doqjax.quantizer import Quantizer


def _curve(ax: Axes, x: Any, y: Any, label: str | None, **style: Any) -> None:
    """Draw a line with a marker that the axes do not have yet, so that lines differ in grey too."""
    taken = [line.get_marker() for line in ax.lines]
    (line,) = ax.plot(x, y, marker=min(MARKERS, key=taken.count), markersize=4.5, **style)
    ax.grid(True, which="both", alpha=0.3)
    if label is not None:
        text = plain(label)
        line.set_label(" " * text.startswith("_") + text)  # A legend would skip a name that starts with "_".
    if ax.get_legend_handles_labels()[0] and (label is not None or ax.get_legend()):
        place_legend(ax)


def loss(results: Sweep, *, bits: bool = False, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A sweep's relative loss, or its mean regret where that has no meaning, against size or bits."""
    ax = axes(ax)
    points = sorted(results, key=lambda point: len(point.quantizer))
    relative = not any(np.isnan(point.report.relative_loss) for point in points)
    sizes = np.array([len(point.quantizer) for point in points])
    values = np.array([100 * r.relative_loss if relative else r.mean_regret for _, r in points])
    ax.set(xlabel="bits" if bits else "decisions", ylabel="relative loss (%)" if relative else "mean regret")
    ax.set_yscale("log" if (values > 0).all() else "linear")
    if bits:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
    _curve(ax, np.log2(sizes) if bits else sizes, values, label)
    return ax


def convergence(quantizer: Quantizer, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The objective's loss after each round. Early rounds are judged on fewer states than the last."""
    if quantizer.info is None:
        raise ValueError("this quantizer was not designed here, so it has no history")
    ax, history = axes(ax), np.asarray(quantizer.info.history)
    ax.set(xlabel="round", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _curve(ax, 1 + np.arange(len(history)), history, label, markevery=1 + len(history) // 25)
    return ax


def regret(
    quantizer: Quantizer | Report, states: Any = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The share of states whose regret exceeds each value, for a report or a quantizer and states."""
    if states is None and not isinstance(quantizer, Report):
        raise ValueError("regret takes a report, or a quantizer and states")
    report = quantizer if isinstance(quantizer, Report) else evaluate(quantizer, states)
    ax = axes(ax)
    ax.set(xlabel="regret U(g) − u", ylabel="share of states with more", yscale="log")
    marked = np.searchsorted(QUANTILES, [0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999])
    _curve(ax, report.regret_quantiles, 1 - QUANTILES, label, markevery=list(marked))
    return ax
