"""Optimal designs, where they can be computed."""

import itertools

import numpy as np


def kmeans_1d(values, size):
    """The least mean squared error of `size` levels, by dynamic programming over the sorted values."""
    values = np.sort(np.ravel(values).astype(float))
    sums, squares = (np.concatenate([[0], np.cumsum(values**k)]) for k in (1, 2))
    count = np.arange(len(sums)) - np.arange(len(sums))[:, None]
    cost = squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(count, 1)
    cost[count <= 0] = np.inf
    best = cost[0]
    for _ in range(size - 1):
        best = (best[:, None] + cost).min(0)
    return best[-1] / len(values)


def best_subset(table, size):
    """The highest mean of the column maxima over all subsets of `size` rows."""
    subsets = itertools.combinations(range(len(table)), size)
    return max(table[list(rows)].max(0).mean() for rows in subsets)


def outage_rates(capacities, size):
    """The least mean regret of `size` rates, each earned only where the capacity carries it."""
    levels = np.sort(np.ravel(capacities)).astype(float)
    served = np.arange(len(levels)) - np.arange(len(levels))[:, None]
    earned = levels * (len(levels) - np.arange(len(levels)))  # With the lowest rate at each level.
    for _ in range(size - 1):
        earned = np.where(served >= 0, levels[:, None] * served + earned, -np.inf).max(1)
    return levels.mean() - earned.max() / len(levels)
