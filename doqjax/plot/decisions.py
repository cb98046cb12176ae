"""A quantizer's decisions, as points, profiles or beam patterns."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from doqjax.analysis.sizes import messages
from doqjax.plot.listing import Listing, checked, is_in_parts, listing, some_indices
from doqjax.plot.style import (
    BESIDE,
    MARKERS,
    as_points,
    axes,
    colours,
    coordinates,
    drop_overlaps,
    lay_out,
    name_entries,
)
from doqjax.quantizer import Quantizer

DEPTH = 30  # Decibels shown below the highest gain.
_MOST_BEAMS, _MOST_PROFILES, _MOST_LABELS = 6, 10, 32
_FEW_ENTRIES = 12


def codebook(quantizer: Quantizer, *, part: str | None = None, indices: Any = None, ax: Axes | None = None) -> Axes:
    """The decisions: points in the plane, profiles, or for complex vectors beam patterns in dB.

    Args:
        quantizer: Whose decisions to draw. A pattern is that of a uniform linear array at half a wavelength.
        part: Which part of a product space to draw.
        indices: Which decisions to draw, as `encode` gives them: shape (k,), or (k, parts) for a code in parts. The
            default is all points, 10 profiles, or 6 beams that point apart, from at most 1,024 random ones of a code.
        ax: Where to draw.

    Example:
        >>> dft = np.exp(2j * np.pi * np.outer(np.arange(8) / 8, np.arange(4))) / 2
        >>> doq.plot.codebook(doq.Quantizer(doq.problems.beamforming(tx=4), dft), indices=[0, 2]).get_ylabel()
        'array gain (dB)'
    """
    rows, total = some_indices(quantizer), messages(quantizer)
    shown = None if indices is None else checked(indices, quantizer.code.sizes)
    if shown is not None and is_in_parts(quantizer):
        rows, shown = shown, np.arange(len(shown))
    listed, ax = listing(quantizer, rows, part), axes(ax)
    if is_beam(listed.decisions):
        _legend(ax, _beams(ax, listed, shown, is_whole=len(rows) == total), total)
    elif listed.decisions[0].size > 2:
        _legend(ax, _profiles(ax, listed, shown), total)
    else:
        _points(ax, listed, np.arange(len(rows)) if shown is None else shown)
        if indices is None and len(rows) < total:
            ax.set_title(f"{len(rows):,} of {_count(total)} decisions, at random", fontsize="small")
    return ax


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


def _beams(ax: Axes, listed: Listing, shown: np.ndarray | None, is_whole: bool) -> int:
    """Returns how many were drawn, as `_profiles` does."""
    angles, gains = patterns(listed.decisions)
    shown = _evenly(np.argsort(gains.argmax(1), kind="stable"), _MOST_BEAMS) if shown is None else shown
    _lines(ax, angles, gains, shown, listed.names)
    if is_whole and len(shown) < len(gains):
        ax.plot(angles, gains.max(0), ":", color="black", linewidth=1, label=f"best of {len(gains)}")
    name_angles(ax, gains.max(), 30)
    ax.set_ylabel("array gain (dB)")
    ax.grid(True, alpha=0.3)
    return len(shown)


def _profiles(ax: Axes, listed: Listing, shown: np.ndarray | None) -> int:
    rows, label = listed.decisions.reshape(len(listed.names), -1), listed.label
    shown = _evenly(np.arange(len(rows)), _MOST_PROFILES) if shown is None else shown
    style = {"markevery": 1} if rows.shape[1] <= _FEW_ENTRIES else {"drawstyle": "steps-mid"}
    _lines(ax, np.arange(rows.shape[1]), rows, shown, listed.names, **style)
    name_entries(ax, label, rows.shape[1])
    ax.set_ylabel(label if isinstance(label, str) else "decision")
    return len(shown)


def _lines(ax: Axes, x: np.ndarray, rows: np.ndarray, shown: np.ndarray, names: list[str], **style: Any) -> None:
    """Unless `style` says otherwise, each line has one marker, at its peak."""
    for at, (index, colour) in enumerate(zip(shown, colours(len(shown)), strict=True)):
        marks: dict[str, Any] = {
            "marker": MARKERS[at % len(MARKERS)],
            "markersize": 5,
            "markevery": [int(rows[index].argmax())],
        }
        ax.plot(x, rows[index], color=colour, linewidth=1, label=names[index], **marks | style)


def _count(total: int) -> str:
    return f"{total:,}" if total < 10**6 else f"$2^{{{math.log2(total):.4g}}}$"


def _legend(ax: Axes, shown: int, size: int) -> None:
    if shown <= _MOST_LABELS:
        title = f"{shown} of {_count(size)}" if shown < size else None
        ax.legend(title=title, title_fontsize="small", ncols=1 + shown // 17, **BESIDE)


def _points(ax: Axes, listed: Listing, shown: np.ndarray) -> None:
    rows, label = listed.decisions.reshape(len(listed.names), -1), listed.label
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
        texts = [ax.annotate(listed.names[index], point, **style) for index, point in zip(shown, points, strict=True)]
        lay_out(ax)
        drop_overlaps(texts)
