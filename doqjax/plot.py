"""Plots. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.report import QUANTILES, Report
from doqjax.analysis.sizes import Sweep
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree, describe

__all__ = ["codebook", "convergence", "loss", "regions", "regret"]


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(5.5, 4), layout="constrained")[1]


def _legend(ax: Axes, label: str | None) -> None:
    """Label the last line. The user's text stays text: matplotlib would read $...$ as mathematics."""
    if label is not None:
        ax.lines[-1].set_label(" " * label.startswith("_") + label)
        for text in ax.legend().get_texts():
            text.set_parse_math(False)


def _colours(size: int) -> Any:
    palette = plt.colormaps["tab10" if size <= 10 else "tab20"]
    return palette(np.arange(size) % palette.N)


def regions(quantizer: Quantizer, states: Any, *, ax: Axes | None = None, resolution: int = 400) -> Axes:
    """The cells over the range of `states`, which have one or two real numbers, or one complex one."""
    states = np.asarray(states)
    flat = states.reshape(len(states), -1)
    points = np.hstack([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat
    if points.shape[1] > 2:
        raise ValueError(f"regions can show states of one or two real numbers, got shape {states.shape}")
    ranges = np.quantile(points, [0.001, 0.999], axis=0) if len(points) > 1000 else np.sort(points, 0)[[0, -1]]
    edges = [np.linspace(low, high, resolution) for low, high in ranges.T]
    grid = np.stack(np.meshgrid(*edges), -1).reshape(-1, len(edges))
    grid = grid @ [1, 1j] if np.iscomplexobj(flat) else grid
    cells = np.asarray(quantizer.encode(grid.reshape(-1, *states.shape[1:]))).reshape(-1, resolution)
    ax, palette = _axes(ax), ListedColormap(_colours(len(quantizer)))
    extent = (*ranges[:, 0], *(ranges[:, 1] if len(edges) == 2 else (0, 1)))
    ax.imshow(
        cells,
        palette,
        vmin=-0.5,
        vmax=len(quantizer) - 0.5,
        extent=extent,
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        alpha=0.75,
    )
    for cell in np.unique(cells) if len(quantizer) <= 32 else ():
        rows, columns = np.nonzero(cells == cell)
        middle = np.argmin((rows - np.median(rows)) ** 2 + (columns - np.median(columns)) ** 2)
        height = edges[1][rows[middle]] if len(edges) == 2 else 0.5
        ax.text(edges[0][columns[middle]], height, str(cell), ha="center", va="center", fontsize=8)
    names = ("Re g", "Im g") if np.iscomplexobj(flat) else ("$g_1$", "$g_2$") if len(edges) == 2 else ("g", "")
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.yaxis.set_visible(len(edges) == 2)
    return ax


def loss(results: Sweep, *, bits: bool = False, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A sweep's relative loss, or its mean regret where that has no meaning, against size or bits."""
    ax = _axes(ax)
    points = sorted(results, key=lambda point: len(point.quantizer))
    relative = not any(np.isnan(point.report.relative_loss) for point in points)
    sizes = np.array([len(point.quantizer) for point in points])
    values = np.array([100 * r.relative_loss if relative else r.mean_regret for _, r in points])
    ax.plot(np.log2(sizes) if bits else sizes, values, "o-", markersize=4)
    ax.set(xlabel="bits" if bits else "decisions", ylabel="relative loss (%)" if relative else "mean regret")
    ax.set_yscale("log" if (values > 0).all() else "linear")
    if not bits:
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(True, which="both", alpha=0.3)
    _legend(ax, label)
    return ax


def convergence(quantizer: Quantizer, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The objective's loss after each round. Early rounds are judged on fewer states than the last."""
    if quantizer.info is None:
        raise ValueError("this quantizer was not designed here, so it has no history")
    ax, history = _axes(ax), np.asarray(quantizer.info.history)
    ax.plot(1 + np.arange(len(history)), history, ".-")
    ax.set(xlabel="round", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(ax, label)
    return ax


def regret(
    quantizer: Quantizer | Report, states: Tree = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The share of states whose regret exceeds each value, for a report or a quantizer and states."""
    report = quantizer if isinstance(quantizer, Report) else evaluate(quantizer, states)
    ax = _axes(ax)
    ax.semilogy(report.regret_quantiles, 1 - QUANTILES)
    ax.set(xlabel="regret U(g) − u", ylabel="share of states with more")
    ax.grid(True, which="both", alpha=0.3)
    _legend(ax, label)
    return ax


def codebook(quantizer: Quantizer, *, part: str | None = None, ax: Axes | None = None) -> Axes:
    """The decisions: points in the plane, profiles, or for complex vectors beam patterns.

    A pattern is that of a uniform linear array at half a wavelength. `part` picks from a product space.
    """
    decisions = quantizer.decisions if part is None else quantizer.decisions[part]
    if not jax.tree_util.all_leaves([decisions]):
        raise ValueError(f"choose one part of the decisions {describe(decisions)} with part=")
    ax, decisions = _axes(ax), np.asarray(decisions)
    flat, colours = decisions.reshape(len(decisions), -1), _colours(len(decisions))
    ax.set_prop_cycle(color=colours)
    if np.iscomplexobj(flat) and flat.shape[1] > 1:
        angles, beams = np.linspace(-90, 90, 721), decisions.reshape(*decisions.shape[:2], -1)
        steering = np.exp(1j * np.pi * np.outer(np.sin(np.radians(angles)), np.arange(beams.shape[1])))
        ax.plot(angles, (abs(steering @ beams) ** 2).sum(-1).T, linewidth=1)
        ax.set(xlabel="angle (degrees)", ylabel="array gain")
    elif np.iscomplexobj(flat):
        ax.scatter(flat.real, flat.imag, c=colours)
        ax.set(xlabel="Re x", ylabel="Im x")
    elif flat.shape[1] == 1:
        ax.scatter(np.arange(len(flat)), flat, c=colours)
        ax.set(xlabel="index", ylabel="decision")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif flat.shape[1] == 2:
        ax.scatter(flat[:, 0], flat[:, 1], c=colours)
        ax.set(xlabel="$x_1$", ylabel="$x_2$")
    else:
        ax.plot(flat.T, drawstyle="steps-mid", linewidth=1.2)
        ax.set(xlabel="entry", ylabel="decision")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
