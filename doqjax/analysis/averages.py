"""Weighted means and standard errors that stay accurate over any number of pieces."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.engine.hardware import compiled
from doqjax.trees import array_library, held, readable


class Average:
    def __init__(self) -> None:
        self._pieces: list[tuple[Any, ...]] = []

    def add(self, values: Any, weights: Any = None) -> None:
        xp = array_library(values, weights)
        values = xp.asarray(values, float)
        if weights is None:
            total = squares = float(len(values))
            mean = values.mean()
            deviations = held(values - mean)
        else:
            weights = xp.asarray(weights, float)
            values = xp.where(weights > 0, values, 0)
            total, squares = weights.sum(), (weights * weights).sum()
            mean = (values * weights).sum() / xp.maximum(total, 1e-30)
            deviations = held((values - mean) * weights)
        # NumPy works in float64; float32 would lose the squares of utilities in very small or large units.
        scale = 1.0 if xp is np else abs(deviations).max() + 1e-30
        squared = np.einsum("i,i", deviations, deviations) if xp is np else jnp.square(deviations / scale).sum()
        spread = scale * xp.sqrt(squared)
        self._pieces.append(tuple(map(readable, (total, squares, mean, spread))))

    def result(self) -> tuple[Any, Any]:
        """The mean and its standard error; NaN if nothing had weight."""
        xp = array_library(self._pieces)
        totals, squares, means, spreads = (xp.asarray(column, float) for column in zip(*self._pieces, strict=True))
        total = xp.where(totals.sum() > 0, totals.sum(), np.nan)
        mean = (means * totals).sum() / total
        spreads = xp.concatenate([spreads, xp.sqrt(squares) * (means - mean)])
        scale = abs(spreads).max() + 1e-30
        return mean, held(scale * xp.sqrt(xp.square(spreads / scale).sum()) / total)


def quantiles(values: Any, weights: Any, shares: np.ndarray) -> Any:
    xp = array_library(values, weights)
    values, weights = xp.asarray(values), xp.asarray(weights)
    order = xp.argsort(values)
    reached = xp.cumsum(weights[order])
    return values[order[xp.searchsorted(reached, shares * reached[-1])]]


def weight_by_cell(cells: Any, weights: Any, size: int | tuple[int, ...]) -> Any:
    """The weight sent with each index. For indices in parts, a row for each part."""
    if isinstance(size, tuple):
        return array_library(cells, weights).stack([weight_by_cell(part, weights, max(size)) for part in cells.T])
    if array_library(cells, weights) is np:
        return np.bincount(cells, weights, size).astype(float)
    return readable(_weight_by_cell(cells, weights, size=size))


@compiled
def _weight_by_cell(cells: Array, weights: Array | None, *, size: int) -> Array:
    # One sum for each cell: adding states one by one would stall at 2**24 in float32.
    return jax.lax.map(lambda k: ((cells == k) * (1.0 if weights is None else weights)).sum(), jnp.arange(size))
