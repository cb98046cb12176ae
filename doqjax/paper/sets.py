"""The paper's ways to choose finite decision sets."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from doqjax.analysis.evaluation import evaluate
from doqjax.problem import Problem
from doqjax.problems import equal_gain
from doqjax.quantizer import Quantizer
from doqjax.spaces import stacked
from doqjax.trees import Tree, length, take


def nested_sets(decisions: Tree, key: Array | None = None) -> list[Tree]:
    """Eq. 29: sets of 1, 2, ... decisions, each the one before and one more at random.

    Args:
        decisions: An array or pytree with the decisions on axis 0.
        key: A JAX key for their order. None means a fixed one.

    Example:
        >>> [len(each) for each in doq.paper.nested_sets(doq.problems.equal_gain(2, 10))]
        [1, 2, 3]
    """
    decisions = stacked(decisions)
    order = np.asarray(jax.random.permutation(jax.random.key(0) if key is None else key, length(decisions)))
    return [take(decisions, order[: size + 1]) for size in range(len(order))]


def best_power(problem: Problem, states: Tree, powers: Sequence[float], *, reading: str = "single") -> float:
    """Eq. 30: the total, among `powers`, at which the equal-gain set earns most in a `mimo_ee` problem.

    Args:
        problem: A `mimo_ee` problem whose `max_power` is at least the largest of the powers.
        states: Channels of shape (n, rx, tx).
        powers: The totals to choose from.
        reading: The equation has three: the first antenna alone ("single", which gives the paper's values), the
            best fixed decision ("fixed"), or the best decision for each channel ("adaptive").

    Example:
        >>> mimo = doq.problems.mimo_ee(rx=1, tx=2, noise=5, circuit_power=10, max_power=50)
        >>> doq.paper.best_power(mimo, doq.channels.rayleigh(key, (2000, 1, 2)), [1, 12, 50])
        12
    """
    shares = equal_gain(np.shape(states)[-1], 1.0)
    codebooks = {"single": [shares[:1]], "fixed": list(shares[:, None]), "adaptive": [shares]}
    if reading not in codebooks:
        raise ValueError(f"reading must be one of {list(codebooks)}, got {reading!r}")

    def utility(codebook: np.ndarray) -> float:
        return float(evaluate(Quantizer(problem.restrict(codebook), codebook), states).mean_utility)

    return max(powers, key=lambda power: max(utility(power * codebook) for codebook in codebooks[reading]))
