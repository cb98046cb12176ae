"""What all plots share: axes, colours, names and legends."""

import re
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_rgba_array
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from doqjax.quantizer import Quantizer

Label = str | tuple[str, ...] | None
"""A name for a whole state or decision, or a name for each of its entries."""

MARKERS = "os^Dv<>PX*"

BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small", "frameon": False}
"""The options of a legend to the right of the axes."""


def axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(figsize=(5.5, 4), layout="constrained")[1]


def colours(size: int) -> np.ndarray:
    """Shape (size, 4): a different colour for each index."""
    if size <= 20:
        return plt.colormaps["tab10" if size <= 10 else "tab20"](np.arange(size))
    index = np.arange(size)
    hues = index * 0.618034 % 1  # Steps of the golden ratio never repeat.
    return to_rgba_array(hsv_to_rgb(np.stack([hues, 0.45 + 0.2 * (index % 3), 0.95 - 0.2 * (index % 2)], 1)))


def plain(text: object) -> str:
    """A user's text, kept as text: matplotlib would read $...$ as mathematics."""
    return str(text).replace("$", r"\$") if plt.rcParams["text.parse_math"] else str(text)


def label_of(quantizer: Quantizer, kind: str, count: int) -> Label:
    """What the problem calls its "state" or its "decision", which has `count` entries."""
    label = getattr(quantizer.problem, "labels", {}).get(kind)
    if label is None or isinstance(label, str):
        return label and plain(label)
    if len(label) != count:
        raise ValueError(f"the problem's labels name {len(label)} entries of the {kind}, which has {count}")
    return plain(label[0]) if count == 1 else tuple(map(plain, label))


def coordinates(label: Label, symbol: str, row: np.ndarray) -> list[str]:
    """The names of the axes for a row of one or two real numbers, or of one complex one."""
    if np.iscomplexobj(row):
        return [f"{part} {label or f'${symbol}$'}" for part in ("Re", "Im")]
    if isinstance(label, tuple):
        return list(label)
    if row.size == 1:
        return [label or f"${symbol}$"]
    # The entry's number goes before a unit in brackets.
    return [re.sub(r"( [(\[].*)?$", rf" {at}\1", label, count=1) if label else f"${symbol}_{at}$" for at in (1, 2)]


def as_points(rows: np.ndarray) -> np.ndarray:
    """Real rows, with the imaginary parts after the real ones."""
    return np.hstack([rows.real, rows.imag]) if np.iscomplexobj(rows) else rows


def name_entries(ax: Axes, label: Label, count: int) -> None:
    """Mark an x axis that runs over the entries of a state or a decision."""
    ax.set_xlim(-0.5, count - 0.5)
    if isinstance(label, tuple):
        ticks = range(0, count, 1 + (count - 1) // 8)
        ax.set_xticks(ticks, [label[at] for at in ticks], rotation=45, ha="right", rotation_mode="anchor")
    elif count == 1:
        ax.set_xticks([])
    else:
        ax.set_xlabel("entry")
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def lay_out(ax: Axes) -> None:
    """Settle the figure's layout, so that texts and legends can be measured."""
    ax.figure.figure.draw_without_rendering()


def drop_overlaps(texts: Iterable[Text]) -> None:
    """Remove each text that overlaps an earlier one."""
    boxes: list[Any] = []
    for text in texts:
        if (box := text.get_window_extent()).count_overlaps(boxes):
            text.remove()
        else:
            boxes.append(box)


def place_legend(ax: Axes) -> None:
    """Put the legend inside the axes if some place there is free of lines, and otherwise beside them."""
    legend = ax.legend(loc="best", fontsize="small")
    lay_out(ax)
    box = legend.get_window_extent().padded(4)
    paths = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
    if any(path.intersects_bbox(box, filled=False) for path in paths):
        ax.legend(**BESIDE)
