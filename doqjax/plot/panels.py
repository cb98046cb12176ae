"""Each decision beside the spread of the states that it serves."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from doqjax.plot.decisions import is_beam, name_angles, patterns
from doqjax.plot.listing import checked, listing
from doqjax.plot.style import Label, as_points, label_of, name_entries
from doqjax.quantizer import Quantizer

_COLUMNS, _MOST_DECISIONS = 4, 8
_MOST_STATES = 5000  # For each cell's quantiles.
_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


def spread(
    quantizer: Quantizer,
    states: Any,
    *,
    observations: Any = None,
    senders: Any = None,
    part: str | None = None,
    indices: Any = None,
    figure: Figure | None = None,
) -> Figure:
    """Two panels for each decision: above, the quantiles of the states that it serves, and below, itself.

    Both run over their entries, or over angles for beams and their channels. Other complex arrays show magnitudes.

    Args:
        quantizer: Whose decisions to draw.
        states: An array or pytree with samples on axis 0.
        observations: What the encoder sees of each state, if it does not see the state.
        senders: For a team, a list of what each sender sees of each state.
        part: Which part of a product space to draw.
        indices: Which decisions to draw, as `encode` gives them. The default is the 8 that serve the most states.
        figure: An empty figure to draw on. None means a new one.

    Example:
        >>> len(doq.plot.spread(quantizer, states).axes)
        6
    """
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(states, is_leaf=lambda node: isinstance(node, list))]
    cells = np.asarray(quantizer.encode(next(seen for seen in (senders, observations, states) if seen is not None)))
    batch = cells.shape[: cells.ndim - np.ndim(quantizer.code.sizes)]
    if not cells.size or {leaf.shape[:1] for leaf in leaves} != {batch} or len(batch) != 1:
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(f"spread needs states on axis 0, each with one index; got {shapes} and indices {cells.shape}")
    used, counts = np.unique(cells, axis=0, return_counts=True)
    busiest = used[np.argsort(-counts, kind="stable")[:_MOST_DECISIONS]]
    shown = busiest if indices is None else checked(indices, quantizer.code.sizes)
    decisions, names, decision_label = listing(quantizer, shown, part)
    members = [np.flatnonzero((cells == index).reshape(len(cells), -1).all(1)) for index in shown]
    state_label = label_of(quantizer, "state", sum(leaf[0].size for leaf in leaves))
    channels = len(leaves) == 1 and is_beam(leaves[0]) and leaves[0].shape[-1:] == decisions.shape[1:2]
    if by_angle := channels and is_beam(decisions):
        leaves = [_matched(leaves[0], decisions, members)]

    columns, rows = min(_COLUMNS, len(shown)), -(-len(shown) // _COLUMNS)
    figure = figure or plt.figure(figsize=(max(4.5, 1.9 * columns), 3.1 * rows + 0.3), layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 2] * rows)
    above: list[Axes] = []
    below: list[Axes] = []
    for at, (name, served) in enumerate(zip(names, members, strict=True)):
        row, column = divmod(at, _COLUMNS)
        for offset, panels in enumerate([above, below]):
            panels.append(figure.add_subplot(grid[2 * row + offset, column], sharey=panels[0] if panels else None))
            panels[-1].tick_params(labelsize=8, labelleft=column == 0)
        above[-1].set_title(f"{name}: {100 * len(served) / len(cells):.3g}% of states", fontsize=9)
        served = np.random.default_rng(0).permutation(served)[:_MOST_STATES]
        if len(served):
            _draw_states(above[-1], [leaf[served] for leaf in leaves], by_angle, state_label)
        _draw_decision(below[-1], decisions[[at]], by_angle, decision_label)
    _finish(above, by_angle)
    _finish(below, by_angle)
    handles = max((ax.get_legend_handles_labels()[0] for ax in above), key=len)
    figure.legend(handles=handles, loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return figure


def _matched(channels: np.ndarray, beams: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
    """The beam that is matched to each channel. A utility may read h·w or hᴴw, and its decisions show which."""

    def gain(rows: np.ndarray) -> float:
        pairs = zip(members, beams.reshape(*beams.shape[:2], -1), strict=True)
        return sum((abs(rows[served[:_MOST_STATES]] @ beam) ** 2).sum() for served, beam in pairs)

    return channels.conj() if gain(channels) >= gain(channels.conj()) else channels


def _draw_states(ax: Axes, leaves: list[np.ndarray], by_angle: bool, label: Label) -> None:
    if by_angle:
        # A channel's power from an angle is the pattern of the beam that is matched to it.
        x, values = patterns(np.moveaxis(leaves[0], -1, 1) / leaves[0].shape[-1] ** 0.5)
        quantiles = np.quantile(values, _LEVELS, axis=0)
        ax.set_ylabel("channel power (dB)")
    else:
        x, values = _by_entry(ax, np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves]), label, "state")
        quantiles = np.repeat(np.quantile(values, _LEVELS, axis=0), 2, 1)
    ax.plot(x, quantiles[2], color="C0", linewidth=1.2, label="median")
    ax.fill_between(x, quantiles[1], quantiles[3], color="C0", alpha=0.35, linewidth=0, label="25% to 75%")
    ax.fill_between(x, quantiles[0], quantiles[4], color="C0", alpha=0.15, linewidth=0, label="5% to 95%")


def _draw_decision(ax: Axes, decision: np.ndarray, by_angle: bool, label: Label) -> None:
    if by_angle:
        x, values = patterns(decision)
        ax.set_ylabel("array gain (dB)")
    else:
        x, values = _by_entry(ax, decision.reshape(1, -1), label, "decision")
        values = np.repeat(values, 2, 1)
    ax.plot(x, values[0], color="C3", linewidth=1.2)
    ax.margins(y=0.1)


def _by_entry(ax: Axes, rows: np.ndarray, label: Label, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Name the axes. Returns both ends of each entry's step, and the rows as real numbers."""
    name = label if isinstance(label, str) else kind
    if is_beam(rows):
        rows, name = abs(rows), f"|{name}|"
    elif np.iscomplexobj(rows):
        rows, label = as_points(rows), ("Re", "Im")
    name_entries(ax, label, rows.shape[1])
    ax.set_ylabel(name)
    return np.repeat(np.arange(rows.shape[1] + 1) - 0.5, 2)[1:-1], rows.astype(float)


def _finish(panels: list[Axes], by_angle: bool) -> None:
    """Give like panels one range of decibels, and name the y axis once in each row."""
    peak = max(ax.dataLim.y1 for ax in panels)
    for at, ax in enumerate(panels):
        if by_angle and np.isfinite(peak):
            name_angles(ax, peak, 45)
        ax.xaxis.label.set_fontsize(8)
        ax.yaxis.label.set(fontsize=8, visible=at % _COLUMNS == 0)
