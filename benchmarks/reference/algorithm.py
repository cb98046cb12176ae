"""Algorithm 1 of the paper."""

import time

import numpy as np


def table(utility, decisions, states):
    return np.stack([utility(x, states) for x in decisions])


def encode(utility, decisions, states):
    """Eq. 12."""
    return table(utility, decisions, states).argmax(0)


def best_in_cell(utility, project, x, states, weights, steps=10):
    """Eq. 13, by projected gradient ascent with a backtracking line search and numerical gradients."""
    directions = np.eye(len(x))
    directions = np.vstack([directions, 1j * directions]) if np.iscomplexobj(x) else directions

    def value(x):
        return utility(x, states) @ weights

    scale = np.linalg.norm(x) + 1e-12
    best, length = value(x), 0.2 * scale
    for _ in range(steps):
        gradient = np.array([value(x + 1e-7 * scale * d) - best for d in directions]) @ directions
        gradient /= np.linalg.norm(gradient) + 1e-300
        for _ in range(12):
            trial = project(x + length * gradient)
            if (found := value(trial)) > best:
                break
            length /= 2
        else:
            break
        x, gain, best, length = trial, found - best, found, 2 * length
        if gain < 1e-7 * abs(best):
            break
    return x


def design(utility, project, states, start, weights=None, tolerance=1e-6, max_steps=100, seconds=np.inf):
    """Alternate eqs. 12 and 13 until the decisions stop moving. Weights 1/|U(g)| give eq. 32."""
    decisions = np.array(start)
    weights = np.ones(len(states)) if weights is None else weights
    deadline = time.perf_counter() + seconds
    for _ in range(max_steps):
        cells, before = encode(utility, decisions, states), decisions.copy()
        for k in np.unique(cells):
            decisions[k] = best_in_cell(utility, project, decisions[k], states[cells == k], weights[cells == k])
        if (abs(decisions - before) ** 2).sum() <= tolerance or time.perf_counter() > deadline:
            break
    return decisions
