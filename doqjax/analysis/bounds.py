"""`lower_bound`: how good any choice from a finite set can be."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.checks import check_count
from doqjax.engine.black_box import reporting
from doqjax.engine.hardware import compiled
from doqjax.engine.states import States
from doqjax.methods import Annealing
from doqjax.problem import Problem
from doqjax.solvers.selection import swap, worth_table
from doqjax.solvers.working_set import WorkingSet
from doqjax.task import Task
from doqjax.trees import Tree, length

LARGEST = 2**27
"""The most candidates times states."""


def lower_bound(
    problem: Problem,
    states: Tree,
    size: int,
    *,
    candidates: Tree | None = None,
    objective: str = "mean",
    weights: Any = None,
    steps: int = 3000,
) -> float:
    """A loss that no `size` of the candidates can beat on these very states, with any encoder.

    It bounds `report.loss(objective)` under `problem`, whose U(g) the regrets are measured from. It says
    nothing of decisions outside the candidates, nor of other states. The candidates default to a restricted
    problem's own.

    This is the Lagrangian relaxation of facility location. Every iterate is a valid bound, so fewer `steps`
    only make it looser.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0.
        size: The number of decisions, M.
        candidates: The decisions to choose from, stacked on axis 0.
        objective: As in `design`.
        weights: Shape (n,): how much each state counts.
        steps: How many times to tighten the bound.

    Example:
        >>> bound = doq.lower_bound(problem, states, 2, candidates=quantizer.decisions)
        >>> bool(bound > doq.evaluate(quantizer, states).mean_regret)  # Two of them lose more than all three.
        True
    """
    members = problem.members if candidates is None else problem.restrict(candidates).members
    if members is None or callable(states):
        raise ValueError("a bound needs an array of states, and candidates= or a problem with a finite space")
    count = States(problem, states).count
    if check_count("size", size) > length(members):
        raise ValueError(f"cannot choose {size} decisions from {length(members)} candidates")
    if count * length(members) > LARGEST:
        raise ValueError(f"{length(members)} candidates times {count} states is more than the limit of {LARGEST:,}")
    with reporting(problem):
        work = Task(problem, states, 1, objective=objective, weights=weights, method=Annealing(working_set=count)).work
        if work.weights.size < count:
            raise ValueError(f"{count} states of this size do not fit in the working set; pass fewer")
        regrets = _regrets(work, work.model.decision.ravel(members))
        prices = np.asarray(_ascend(regrets, jnp.full(size, -1, int), check_count("steps", steps)), float)
    savings = np.array([np.maximum(prices - row, 0).sum() for row in np.asarray(regrets)])
    bound = (prices.sum() - np.sort(savings)[-size:].sum()) / np.asarray(work.weights).sum(dtype=float)
    # The margin covers the rounding of the regrets.
    return float(work.objective.in_own_units(work.model.traits.log, max(0.0, bound * (1 - 1e-5) - 1e-7)))


@compiled
def _regrets(work: WorkingSet, candidates: Array) -> Array:
    regrets = -worth_table(work, candidates / work.unit, work.blocks)
    return regrets - jnp.minimum(regrets.min(0), 0)  # A candidate may beat a U(g) that was searched for.


@compiled
def _ascend(regrets: Array, vacant: Array, steps: Any) -> Array:
    """Prices for the states, by Polyak's subgradient steps with momentum."""
    size = len(vacant)
    chosen, total, _ = swap(-regrets, vacant, size)

    def step(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        prices, direction, best, best_prices = carry
        savings, opened = lax.top_k(jnp.maximum(prices - regrets, 0).sum(1), size)
        bound = prices.sum() - savings.sum()
        direction = 0.9 * direction + 0.1 * (1 - (regrets[opened] < prices).sum(0)) * (regrets.max(0) > 0)
        pace = 0.2 * 0.002 ** (index / steps) * jnp.maximum(-total - bound, -1e-3 * total)
        moved = jnp.maximum(prices + pace * direction / ((direction**2).sum() + 1e-3), 0)
        return moved, direction, jnp.maximum(bound, best), jnp.where(bound > best, prices, best_prices)

    first = regrets[chosen].min(0)
    return lax.fori_loop(0, steps, step, (first, 0 * first, jnp.array(-jnp.inf, float), first))[3]
