"""Chooses the rows that stand for many states."""

import math

import numpy as np

FEW_STATES = 10_000
"""Up to this, every round of a design uses all the states."""

FEW_DIMENSIONS = 4
"""Above this, the states' tails get no cells of their own, and no special place in a block."""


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


def with_rare_states(
    leaves: list[np.ndarray], rows: np.ndarray, weights: np.ndarray, width: int, chunk: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give part of every block to rare states, at their true total weight.

    A block would otherwise hold few or none, though whole cells serve them and they may carry most of the
    loss. Two kinds are kept: the tails of the sample, and outliers from among all the states.
    """
    total, leaves = len(leaves[0]), [leaf for leaf in leaves if leaf.dtype.kind in "fc"]
    if total <= FEW_STATES or len(rows) <= 2 * width or width < 512 or not leaves:
        return rows, weights
    outliers = np.unique(np.concatenate([_outliers(leaf, rows[:width], chunk) for leaf in leaves]))
    outliers = outliers[shuffle(len(outliers), len(outliers))]
    common = (weights > 0) & ~np.isin(rows, outliers)
    drawn = common.sum()
    tails = common & _in_tails(leaves, rows)
    common &= ~tails
    bulk = (1 - len(outliers) / total) / drawn
    kinds = [(outliers, len(outliers) / total, width // 64), (rows[tails], bulk * tails.sum(), width // 10)]
    kinds = [kind for kind in kinds if len(kind[0])]
    if not kinds:
        return rows, weights
    kinds.append((rows[common], bulk * common.sum(), width - sum(kind[2] for kind in kinds)))
    blocks = len(rows) // width
    chosen = [np.resize(members, (blocks, places)) for members, _, places in kinds]
    shares = np.concatenate([np.full(places, width * share / places) for _, share, places in kinds])
    return np.hstack(chosen).ravel(), np.tile(shares, blocks).astype(weights.dtype)


def evened(cells: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` rows, half of them shared equally among the cells, and the weights that make up for that."""
    live = weights > 0
    sizes = np.bincount(cells, live)
    chances = live * (1 / live.sum() + 1 / (np.count_nonzero(sizes) * np.maximum(sizes, 1)[cells])) / 2
    order = np.argsort(cells, kind="stable")
    rows = order[np.searchsorted(np.cumsum(chances[order]), (shuffle(count, count) + 0.5) / count)]
    shares = weights[rows] / chances[rows]
    return rows, (shares / shares.mean()).astype(weights.dtype)


def _numbers(part: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(part).reshape(len(part), -1).view(part.real.dtype)


def _in_tails(leaves: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The 0.5% of rows with the most extreme entries."""
    found = np.zeros(len(rows), bool)
    dimension = sum(_numbers(leaf[:1]).size for leaf in leaves)
    for leaf in leaves if dimension <= FEW_DIMENSIONS else ():
        for column in _numbers(leaf.take(rows, axis=0)).T:
            low, high = np.quantile(column[: 2**14], [0.0025 / dimension, 1 - 0.0025 / dimension])
            found |= (column < low) | (column > high)
    return found


def _outliers(leaf: np.ndarray, some: np.ndarray, chunk: int) -> np.ndarray:
    """The rows with an entry more than four times the bulk's range outside that range."""
    sample = _numbers(leaf[some])
    low, high = np.quantile(sample.min(1), 0.002), np.quantile(sample.max(1), 0.998)
    low, high = low - 4 * (high - low), high + 4 * (high - low)
    found = [np.zeros(0, int)]
    for first in range(0, len(leaf), chunk):
        part = _numbers(leaf[first : first + chunk])
        if part.min() < low or part.max() > high:
            found.append(first + np.flatnonzero(((part < low) | (part > high)).any(1)))
    return np.concatenate(found)
