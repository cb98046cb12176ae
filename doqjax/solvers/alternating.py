"""Algorithm 1 of the paper, as published."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from doqjax.checks import check_count, check_positive
from doqjax.engine import noise
from doqjax.engine.hardware import compiled, count
from doqjax.engine.scoring import Rows
from doqjax.solvers import ascent
from doqjax.solvers.cells import AllCells, assign_all, totals, worth_by_cell
from doqjax.solvers.driver import HISTORY, State, first_state
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar, replace

STEPS, TRIES = 12, 24
"""Gradient steps and, where the utility is not smooth, random steps towards each cell's best decision."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alternating:
    """Algorithm 1: the best cells for the decisions (eq. 12), then the best decision for each cell (eq. 13).

    Without `init` it starts from the optima of random states.

    Attributes:
        tolerance: ε. It stops when the decisions' squared movements sum to no more. This has units.
        max_steps: T, the most iterations.
        learned: Take the cells from a learned map, as section III-B proposes, and return that map.
        working_set: The most states to design on.

    Example:
        >>> published = doq.design(problem, states, 4, method=doq.methods.Alternating(max_steps=20))
    """

    tolerance: float = 1e-6
    max_steps: int = 100
    learned: bool = False
    working_set: int | None = 2**20

    def __post_init__(self) -> None:
        check_positive("tolerance", self.tolerance, or_zero=True)
        check_count("max_steps", self.max_steps)

    def init(self, work: WorkingSet, start: Rows | None) -> State:
        return _started(work, first_state(work, start))

    def update(self, work: WorkingSet, state: State, warm: bool = False, cells: AllCells | None = None) -> State:
        """One iteration, with the given `cells` or else the best ones."""
        return _iterate(work, state, cells, self.tolerance, self.max_steps)


@compiled
def _started(work: WorkingSet, state: State) -> State:
    # The working set is shuffled, so its first states are random ones.
    blocks, _, width = work.optima.shape
    first = jnp.arange(work.slots) % (blocks * width)
    random = work.optima[first // width, :, first % width] / work.unit
    decisions = jnp.where(jnp.isnan(state.best.shares)[:, None], random, state.best.decisions)
    return replace(
        state, best=state.best._replace(decisions=decisions, shares=jnp.where(work.in_use, 1 / work.size, jnp.nan))
    )


@compiled
def _iterate(work: WorkingSet, state: State, cells: AllCells | None, tolerance: Scalar, max_steps: Scalar) -> State:
    old, tolls = state.best, 0 * state.best.shares
    cells = assign_all(work, old.decisions, tolls) if cells is None else cells
    decisions = best_for_cells(work, old.decisions, cells, noise.mix(work.seed, state.round))
    sums = totals(work, decisions, tolls, work.blocks, cells=cells, slopes=False)
    worth = sums.worth.sum() / sums.sent.sum()
    converged = (((decisions - old.decisions) * work.unit) ** 2).sum() <= tolerance
    return replace(
        state,
        best=old._replace(decisions=decisions, worth=worth, missed=jnp.where(sums.sent > 0, 1.0, -1.0).astype(float)),
        round=state.round + 1,
        steps=state.steps + 1,
        converged=converged,
        done=converged | (state.steps + 1 >= max_steps),
        history=jnp.where(jnp.arange(HISTORY) == jnp.minimum(state.round, HISTORY - 1), -worth, state.history),
    )


@compiled
def best_for_cells(work: WorkingSet, decisions: Rows, cells: AllCells, seed: Scalar) -> Rows:
    """Eq. 13: the best decision for each cell, starting from the best of many. An empty cell keeps its own."""
    traits, finite = work.model.traits, work.search.kind == "finite"
    others: Any = work.search.anchors if finite else work.optima[0].T[: 8 if traits.black_box else 64]
    candidates = jnp.concatenate([decisions, others / work.unit])
    blocks = work.blocks if finite else min(work.blocks, max(32, work.slots // 4))
    worth = work.objective.link.arrived(worth_by_cell(work, candidates, cells, blocks))
    decisions = jnp.where((worth.max(1) > worth.diagonal())[:, None], candidates[worth.argmax(1)], decisions)
    if finite:
        return decisions

    def means(z: Array, slopes: bool = True) -> tuple[Array, Array]:
        sums = totals(work, z.T, 0 * worth[:, 0], work.blocks, cells=cells, slopes=slopes)
        mass = jnp.maximum(sums.mass, 1e-30)
        return sums.worth / mass, sums.gradient.T / mass

    def project(z: Array) -> Array:
        return work.project(z.T).T

    z, best = (
        ascent.ascend(means, project, decisions.T, count(STEPS))
        if traits.differentiable
        else (decisions.T, means(decisions.T, False)[0])
    )
    if not traits.smooth:
        z, _ = ascent.wander_alone(lambda z: means(z, False)[0], project, (z, best), count(TRIES), seed)
    return z.T
