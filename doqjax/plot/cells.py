"""The map of a quantizer's cells."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.text import Text
from scipy.ndimage import distance_transform_edt

from doqjax.analysis.sizes import messages
from doqjax.plot.listing import index_names, is_in_parts, some_indices
from doqjax.plot.style import BESIDE, as_points, axes, colours, coordinates, drop_overlaps, label_of, lay_out
from doqjax.quantizer import Quantizer

_MOST_LABELS = 32
_MOST_NUMBERS = 4  # A longer decision is named by its index.
_ALPHA = 0.75


def regions(quantizer: Quantizer, states: Any, *, ax: Axes | None = None, resolution: int = 400) -> Axes:
    """The cells over the range of `states`, which have one or two real numbers, or one complex one.

    Each cell shows its decision. One that is too small for that shows its index, which a legend explains.

    Args:
        quantizer: Whose cells to draw.
        states: What `encode` takes, with samples on axis 0. For two senders who each see one number, it is the list
            of their views, each of shape (n,), and each sender gets an axis.
        ax: Where to draw.
        resolution: The points along each axis.

    Example:
        >>> ax = doq.plot.regions(quantizer, states)
    """
    views = _views(quantizer, states)
    states = np.column_stack([view.ravel() for view in views]) if views else np.asarray(states)
    if states.ndim == 0 or states.size == 0:
        raise ValueError(f"regions needs an array with states on axis 0, got shape {states.shape}")
    flat = states.reshape(len(states), -1)
    points = as_points(flat)
    if points.shape[1] > 2:
        raise ValueError(f"regions can show states of one or two real numbers, got shape {states.shape}; try spread")
    ranges = np.quantile(points, [0.001, 0.999], axis=0) if len(points) > 1000 else np.sort(points, 0)[[0, -1]]
    if not (np.isfinite(ranges).all() and (ranges[0] < ranges[1]).all()):
        raise ValueError(f"the states must span a finite range, and these run from {ranges[0]} to {ranges[1]}")
    edges = [np.linspace(low, high, resolution) for low, high in ranges.T]
    grid = np.stack(np.meshgrid(*edges), -1).reshape(-1, len(edges))
    grid = grid @ [1, 1j] if np.iscomplexobj(flat) else grid
    seen = [column.reshape(-1, *view.shape[1:]) for column, view in zip(grid.T, views, strict=False)]
    cells = np.asarray(quantizer.encode(seen or grid.reshape(-1, *states.shape[1:])))
    indices = some_indices(quantizer)
    if len(indices) < messages(quantizer):  # Too many to list, so the cells are numbered among those in sight.
        indices, cells = np.unique(cells, axis=0, return_inverse=True)
    elif is_in_parts(quantizer):
        cells = np.ravel_multi_index(tuple(cells.T), quantizer.code.sizes)
    cells = cells.reshape(-1, resolution)

    names = coordinates(None if quantizer.observes else label_of(quantizer, "state", flat.shape[1]), "g", flat[0])
    names = [f"what sender {at} sees" for at in range(len(views))] or names
    ax, size = axes(ax), len(indices)
    extent = (*ranges[:, 0], *(ranges[:, 1] if len(edges) == 2 else (0, 1)))
    scale: dict[str, Any] = {"cmap": ListedColormap(colours(size)), "vmin": -0.5, "vmax": size - 0.5, "alpha": _ALPHA}
    ax.imshow(cells, extent=extent, origin="lower", aspect="auto", interpolation="nearest", **scale)
    ax.set(**dict(zip(["xlabel", "ylabel"], names, strict=False)))
    ax.yaxis.set_visible(len(edges) == 2)
    if len(np.unique(cells)) <= _MOST_LABELS:
        _label(ax, cells, index_names(indices), _written(quantizer, indices))
    return ax


def _views(quantizer: Quantizer, given: Any) -> list[np.ndarray]:
    """A team's views, checked. There are none for a quantizer whose encoder reads one input."""
    if not hasattr(quantizer, "senders") or getattr(quantizer.encoder, "one_view", False):
        return []
    views = [np.asarray(view) for view in given] if isinstance(given, list | tuple) else []
    are_numbers = all(view.ndim and view.size == len(view) == len(views[0]) and np.isrealobj(view) for view in views)
    if not (len(views) == len(quantizer.senders) <= 2 and are_numbers):
        raise ValueError(
            "regions can show two senders who each see one real number, given the list of their views; for other "
            "teams try regions(team.senders[0], view), or spread"
        )
    return views


def _written(quantizer: Quantizer, indices: np.ndarray) -> list[str]:
    """Each decision as text, or its index if it is long."""
    leaves = [np.asarray(leaf).reshape(len(indices), -1) for leaf in jax.tree.leaves(quantizer.decode(indices))]
    if sum(as_points(leaf).shape[1] for leaf in leaves) > _MOST_NUMBERS:
        return index_names(indices)
    # Rounding noise beside the entry's other values is written as 0.
    columns = [np.where(abs(column) > 1e-6 * abs(column).max(), column, 0) for leaf in leaves for column in leaf.T]
    rows = [", ".join(f"{number:.3g}" for number in row) for row in zip(*columns, strict=True)]
    return [(f"({row})" if len(columns) > 1 else row).replace("-", "−") for row in rows]


def _label(ax: Axes, cells: np.ndarray, names: list[str], written: list[str]) -> None:
    """Write each decision in its cell, or in a legend where it does not fit."""
    style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 8, "rotation": 90 * (len(cells) == 1)}
    texts, square = {}, np.broadcast_to(cells, (cells.shape[1],) * 2)
    for cell in np.unique(cells):
        # A label goes where the cell's border is far away.
        depth = distance_transform_edt(np.pad(square == cell, 1))
        deepest = np.argwhere(depth >= 0.9 * depth.max())
        y, x = deepest[((deepest - deepest.mean(0)) ** 2).sum(1).argmin()] / (np.array(depth.shape) - 1)
        x, y = (ax.transAxes + ax.transData.inverted()).transform((x, y))
        texts[cell] = ax.text(x, y, written[cell], in_layout=False, **style)

    # The legend narrows the axes, and then more labels may not fit.
    palette = colours(len(written))
    listed: list[int] = []
    while True:
        lay_out(ax)
        long = [cell for cell in texts if cell not in listed and written[cell] != names[cell]]
        if not (tight := [cell for cell in long if _inside(ax, texts[cell], cells == cell) <= 0.9]):
            break
        for cell in tight:
            texts[cell].set(text=names[cell])
        listed = sorted(listed + tight)
        patches = [Patch(color=palette[cell], alpha=_ALPHA, label=f"{names[cell]}: {written[cell]}") for cell in listed]
        ax.legend(handles=patches, ncols=1 + len(listed) // 21, **BESIDE | {"fontsize": 8, "handlelength": 1})

    # An index that lies mostly on other cells would mislead, and the legend has the cell's colour.
    for cell in [cell for cell in listed if _inside(ax, texts[cell], cells == cell) < 0.5]:
        texts.pop(cell).remove()
    drop_overlaps(texts[cell] for cell in sorted(texts, key=lambda cell: (cell in listed, -(cells == cell).sum())))


def _inside(ax: Axes, text: Text, cell: np.ndarray) -> float:
    """The share of a label that lies within its cell, or 0 if it leaves the axes."""
    corners = ax.transAxes.inverted().transform(text.get_window_extent().get_points())
    if corners.min() < 0 or corners.max() > 1:
        return 0.0
    (left, bottom), (right, top) = (corners * cell.shape[::-1]).astype(int)
    return float(cell[bottom : top + 1, left : right + 1].mean())
