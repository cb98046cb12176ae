"""Losses against size, round and share of states. Several calls may draw on the same axes."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.report import QUANTILES, Report
from doqjax.analysis.sizes import Sweep, bits_of, messages
from doqjax.plot.listing import is_in_parts
from doqjax.plot.style import MARKERS, axes, colours, place_legend, plain
from doqjax.quantizer import Quantizer


def _curve(ax: Axes, x: Any, y: Any, label: str | None, *, is_last: bool = True, **style: Any) -> None:
    """Draw a line with a marker that the axes do not have yet, so that lines differ in grey too."""
    taken = [line.get_marker() for line in ax.lines]
    (line,) = ax.plot(x, y, marker=min(MARKERS, key=taken.count), markersize=4.5, **style)
    ax.grid(True, which="both", alpha=0.3)
    if label is not None:
        text = plain(label)
        line.set_label(" " * text.startswith("_") + text)  # A legend would skip a name that starts with "_".
    if is_last and ax.get_legend_handles_labels()[0] and (label is not None or ax.get_legend()):
        place_legend(ax)


def _by_doubling(ax: Axes) -> None:
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")


def loss(results: Sweep, *, bits: bool | None = None, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A sweep's relative loss, or its mean regret where that has no meaning, against size or bits.

    Args:
        results: What `sweep` returned.
        bits: Whether to count bits, over all parts and senders. The default counts a table's decisions, and else bits.
        label: The curve's name in the legend.
        ax: Where to draw. It may hold other curves.

    Example:
        >>> results = doq.sweep(problem, states, [1, 2, 4])
        >>> doq.plot.loss(results, bits=True).get_xlabel()
        'bits'
    """
    ax, points = axes(ax), sorted(results, key=lambda point: messages(point.quantizer))
    if bits is None:
        bits = any(is_in_parts(point.quantizer) for point in points)
    relative = not any(np.isnan(point.report.relative_loss) for point in points)
    sizes = [bits_of(quantizer) if bits else float(messages(quantizer)) for quantizer, _ in points]
    values = np.array([100 * r.relative_loss if relative else r.mean_regret for _, r in points])
    name = ("relative loss (%)" if relative else "mean regret") + ", at least" * any(not r.settled for _, r in points)
    ax.set(xlabel="bits" if bits else "decisions", ylabel=name)
    ax.set_yscale("log" if (values > 0).all() else "linear")
    if bits:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        _by_doubling(ax)
    _curve(ax, sizes, values, label)
    return ax


def family(ax: Axes, x: Sequence[Any], y: np.ndarray, names: Sequence[str], *, is_loss: bool) -> None:
    """A curve through the points of each name. An axis is logarithmic where its values call for that."""
    if any(isinstance(value, str | bool) for value in x):
        places = np.array([plain(value) for value in x])
    else:
        places = np.array(x, float)
        steps = np.diff(values := np.unique(places))
        are_whole = all(isinstance(value, int) for value in x)
        if values[0] > 0 and values[-1] >= 8 * values[0] and steps.max() > 2 * steps.min():
            _by_doubling(ax) if are_whole else ax.set_xscale("log")
        elif are_whole:
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.set_yscale("log" if is_loss and y.min() > 0 and y.max() > 10 * y.min() else "linear")
    different = list(dict.fromkeys(names))
    for name, colour in zip(different, colours(len(different)), strict=True):
        rows = np.flatnonzero(np.array(names) == name)
        rows = rows[np.argsort(places[rows])] if places.dtype == float else rows
        _curve(ax, places[rows], y[rows], name or None, is_last=name == different[-1], color=colour)


def bars(ax: Axes, names: Sequence[str], means: np.ndarray, errors: np.ndarray, label: str) -> None:
    """A bar for each name from the top down, with its standard error."""
    drawn = ax.barh(range(len(names)), means, xerr=errors, color=["C0"] + ["0.7"] * (len(names) - 1))
    ax.bar_label(drawn, fmt="{:.4g}", padding=3, fontsize="small")
    ax.set_yticks(range(len(names)), [textwrap.fill(plain(name), 20) for name in names])
    ax.set_xlabel(label)
    ax.margins(x=0.15)
    ax.invert_yaxis()


def convergence(quantizer: Quantizer, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The objective's loss after each round. Early rounds are judged on fewer states than the last.

    Args:
        quantizer: What `design` returned.
        label: The curve's name in the legend.
        ax: Where to draw. It may hold other curves.

    Example:
        >>> ax = doq.plot.convergence(doq.design(problem, states, 4))
    """
    if quantizer.info is None:
        raise ValueError("this quantizer was not designed here, so it has no history")
    ax, history = axes(ax), np.asarray(quantizer.info.history)
    is_bound = quantizer.info.exact is not None and not quantizer.info.exact
    ax.set(xlabel="round", ylabel="loss, at least" if is_bound else ax.get_ylabel() or "loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _curve(ax, 1 + np.arange(len(history)), history, label, markevery=1 + len(history) // 25)
    return ax


def regret(
    quantizer: Quantizer | Report, states: Any = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The share of states whose regret exceeds each value, for a report or a quantizer and states.

    Args:
        quantizer: A quantizer, or its report. Pass the report if `evaluate` needs options, such as `senders`.
        states: For a quantizer, an array or pytree with samples on axis 0.
        label: The curve's name in the legend.
        ax: Where to draw. It may hold other curves.

    Example:
        >>> ax = doq.plot.regret(quantizer, states, label="three")
    """
    if states is None and not isinstance(quantizer, Report):
        raise ValueError("regret takes a report, or a quantizer and states")
    report = quantizer if isinstance(quantizer, Report) else evaluate(quantizer, states)
    ax = axes(ax)
    ax.set(xlabel="regret U(g) − u", ylabel="share of states with more", yscale="log")
    marked = np.searchsorted(QUANTILES, [0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999])
    _curve(ax, report.regret_quantiles, 1 - QUANTILES, label, markevery=list(marked))
    return ax
