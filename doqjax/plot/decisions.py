"""A quantizer's decisions, as points, profiles or beam patterns."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from doqjax.plot.style import (
    BESIDE,
    MARKERS,
    Label,
    as_points,
    axes,
    colours,
    coordinates,
    drop_overlaps,
    label_of,
    lay_out,
    name_entries,
    plain,
)
from doqjax.quantizer import Quantizer

DEPTH = 30  # Decibels shown below the highest gain.
_MOST_BEAMS, _MOST_PROFILES, _MOST_LABELS = 6, 10, 32
_FEW_ENTRIES = 12


def codebook(
    quantizer: Quantizer, *, part: str | None = None, indices: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """The decisions: points in the plane, profiles, or for complex vectors beam patterns in dB.

    Args:
        quantizer: Whose decisions to draw. A pattern is that of a uniform linear array at half a wavelength.
        part: Which part of a product space to draw.
        indices: Which decisions to draw. The default is all points, 10 profiles, or 6 beams that point apart.
        ax: Where to draw.
    """
    decisions, label = decisions_of(quantizer, part)
    shown = None if indices is None else check_indices(indices, len(decisions))
    ax, flat = axes(ax), decisions.reshape(len(decisions), -1)
    if is_beam(decisions):
        _beams(ax, decisions, shown)
    elif flat.shape[1] > 2:
        _profiles(ax, flat, shown, label)
    else:
        _points(ax, flat, np.arange(len(flat)) if shown is None else shown, label)
    return ax


def decisions_of(quantizer: Quantizer, part: str | None) -> tuple[np.ndarray, Label]:
    """The decisions, or one part of them, and their name."""
    decisions = quantizer.decisions
    parts = list(decisions if isinstance(decisions, dict) else range(len(decisions)))
    if jax.tree_util.all_leaves([decisions]):
        if part is not None:
            raise ValueError(f"these decisions have no parts, and part is {part!r}")
        return np.asarray(decisions), label_of(quantizer, "decision", np.asarray(decisions)[0].size)
    if part not in parts or not jax.tree_util.all_leaves([decisions[part]]):
        raise ValueError(f"choose an array among the decisions' parts {parts} with part=; got {part!r}")
    return np.asarray(decisions[part]), plain(part)


def check_indices(indices: Sequence[int], size: int) -> np.ndarray:
    chosen = np.asarray(indices)
    if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu" or not np.isin(chosen, range(size)).all():
        raise ValueError(f"indices must list whole numbers from 0 to {size - 1}, got {indices!r}")
    return chosen


def is_beam(decisions: np.ndarray) -> bool:
    return np.iscomplexobj(decisions) and decisions[0].size > 1


def patterns(beams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Angles in degrees, and each beam's gain at them in dB. Axis 1 counts antennas, and later axes add up."""
    beams = beams.reshape(*beams.shape[:2], -1)
    angles = np.linspace(-90, 90, 180 * max(2, beams.shape[1] // 16) + 1)  # Several points for each lobe.
    steering = np.exp(1j * np.pi * np.outer(np.arange(beams.shape[1]), np.sin(np.radians(angles))))
    gains = sum(abs(column @ steering) ** 2 for column in np.moveaxis(beams, 2, 0))
    return angles, 10 * np.log10(np.maximum(gains, 1e-300))


def name_angles(ax: Axes, peak: float, step: int) -> None:
    ax.set(xlabel="angle (degrees)", xlim=(-90, 90), xticks=range(-90, 91, step), ylim=(peak - DEPTH, peak + 2))


def _evenly(order: np.ndarray, most: int) -> np.ndarray:
    """At most `most` entries, from the middles of equal stretches."""
    count = min(most, len(order))
    return order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]


def _beams(ax: Axes, beams: np.ndarray, shown: np.ndarray | None) -> None:
    angles, gains = patterns(beams)
    shown = _evenly(np.argsort(gains.argmax(1), kind="stable"), _MOST_BEAMS) if shown is None else shown
    _lines(ax, angles, gains, shown)
    if len(shown) < len(beams):
        ax.plot(angles, gains.max(0), ":", color="black", linewidth=1, label=f"best of {len(beams)}")
    name_angles(ax, gains.max(), 30)
    ax.set_ylabel("array gain (dB)")
    ax.grid(True, alpha=0.3)
    _legend(ax, len(shown), len(beams))


def _profiles(ax: Axes, rows: np.ndarray, shown: np.ndarray | None, label: Label) -> None:
    shown = _evenly(np.arange(len(rows)), _MOST_PROFILES) if shown is None else shown
    style = {"markevery": 1} if rows.shape[1] <= _FEW_ENTRIES else {"drawstyle": "steps-mid"}
    _lines(ax, np.arange(rows.shape[1]), rows, shown, **style)
    name_entries(ax, label, rows.shape[1])
    ax.set_ylabel(label if isinstance(label, str) else "decision")
    _legend(ax, len(shown), len(rows))


def _lines(ax: Axes, x: np.ndarray, rows: np.ndarray, shown: np.ndarray, **style: Any) -> None:
    """Unless `style` says otherwise, each line has one marker, at its peak."""
    for at, (index, colour) in enumerate(zip(shown, colours(len(shown)), strict=True)):
        marks: dict[str, Any] = {
            "marker": MARKERS[at % len(MARKERS)],
            "markersize": 5,
            "markevery": [int(rows[index].argmax())],
        }
        ax.plot(x, rows[index], color=colour, linewidth=1, label=f"#{index}", **marks | style)


def _legend(ax: Axes, shown: int, size: int) -> None:
    if shown <= _MOST_LABELS:
        title = f"{shown} of {size}" if shown < size else None
        ax.legend(title=title, title_fontsize="small", ncols=1 + shown // 17, **BESIDE)


def _points(ax: Axes, rows: np.ndarray, shown: np.ndarray, label: Label) -> None:
    points, names = as_points(rows)[shown], coordinates(label, "x", rows[0])
    by_index = points.shape[1] == 1
    if by_index:
        points, names = np.column_stack([shown, points]), ["index", label if isinstance(label, str) else "decision"]
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.scatter(points[:, 0], points[:, 1], c=colours(len(rows))[shown])
    ax.margins(0.08)
    ax.set(xlabel=names[0], ylabel=names[1])
    if not by_index and len(shown) <= _MOST_LABELS:
        style: dict[str, Any] = {"xytext": (4, 4), "textcoords": "offset points", "fontsize": 7}
        texts = [ax.annotate(f"#{index}", point, **style) for index, point in zip(shown, points, strict=True)]
        lay_out(ax)
        drop_overlaps(texts)
