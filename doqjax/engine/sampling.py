"""Chooses the rows that stand for many states."""

import math

import numpy as np

_LANES = 64
"""The places in each block that are kept for outliers, where there are any."""


def shuffle(total: int, count: int) -> np.ndarray:
    """The first `count` of a permutation of range(total), repeated if need be.

    A long one steps round by the golden ratio, which costs no memory and spreads every stretch evenly.
    """
    if total <= 2**16:
        return np.resize(np.random.default_rng(0).permutation(total), count)
    step = int(total * 0.6180339887498949)
    while math.gcd(step, total) != 1:
        step += 1
    return np.arange(count) * step % total


def with_outliers(
    leaves: list[np.ndarray], rows: np.ndarray, weights: np.ndarray, width: int, chunk: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give every block its due weight of the states that lie far from all others.

    A few of them can hold most of the loss, and a plain sample would miss them.
    """
    total = len(leaves[0])
    if len(rows) <= 2 * width or width < 8 * _LANES:
        return rows, weights
    found = [_outliers(leaf, rows[:width], chunk) for leaf in leaves if leaf.dtype.kind in "fc"]
    outliers = np.unique(np.concatenate([np.zeros(0, int), *found]))
    if not len(outliers):
        return rows, weights
    weights = np.where(np.isin(rows, outliers), 0, weights).reshape(-1, width)
    rows = rows.reshape(-1, width).copy()
    rows[:, :_LANES] = outliers[shuffle(len(outliers), len(rows) * _LANES)].reshape(-1, _LANES)
    share = len(outliers) / (total - len(outliers))
    weights[:, :_LANES] = weights[:, _LANES:].sum(1, keepdims=True) * share / _LANES
    return rows.ravel(), weights.ravel()


def _outliers(leaf: np.ndarray, some: np.ndarray, chunk: int) -> np.ndarray:
    """The rows with an entry more than four times the bulk's range outside that range."""

    def numbers(part: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(part).reshape(len(part), -1).view(part.real.dtype)

    sample = numbers(leaf[some])
    low, high = np.quantile(sample.min(1), 0.002), np.quantile(sample.max(1), 0.998)
    low, high = low - 4 * (high - low), high + 4 * (high - low)
    found = [np.zeros(0, int)]
    for first in range(0, len(leaf), chunk):
        part = numbers(leaf[first : first + chunk])
        if part.min() < low or part.max() > high:
            found.append(first + np.flatnonzero(((part < low) | (part > high)).any(1)))
    return np.concatenate(found)
