"""Algorithm 1 of the paper, as published."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from doqjax.checks import check_count, check_positive
from doqjax.solvers import noise
from doqjax.solvers.cells import assign_all, best_for_cells, given, loss_of, open_prices, totals
from doqjax.solvers.driver import HISTORY, State, first_state
from doqjax.solvers.job import Job


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alternating:
    """Algorithm 1: the best cells for the decisions (eq. 12), then the best decision for each cell (eq. 13).

    Without `init` it starts from the optima of random states.

    Attributes:
        tolerance: ε. It stops when the decisions' squared movements sum to no more. This has units.
        max_steps: T, the most iterations.
        learned: Take the cells from a learned map, as section III-B proposes, and return that map.
        working_set: The most states to design on.
    """

    tolerance: float = 1e-6
    max_steps: int = 100
    learned: bool = False
    working_set: int | None = 2**20

    def __post_init__(self) -> None:
        check_positive("tolerance", self.tolerance, or_zero=True)
        check_count("max_steps", self.max_steps)

    def init(self, job: Job, start: Array | None) -> State:
        state = first_state(job, start)
        # The working set is shuffled, so its first states are random ones.
        first = jnp.argsort(job.weights.ravel() == 0, stable=True)[jnp.arange(job.capacity) % job.weights.size]
        random = job.optima[first // job.width, :, first % job.width].T
        decisions = jnp.where(jnp.isnan(state.prices), random, job.project(state.decisions))
        return state._replace(decisions=decisions, prices=open_prices(job, job.size))

    def update(self, job: Job, state: State, cells: Array | None = None) -> State:
        """One iteration, with the given `cells` or else the best ones."""
        return _iterate(job, state, cells, self.tolerance, self.max_steps)


@jax.jit
def _iterate(job: Job, state: State, cells: Array | None, tolerance: Any, max_steps: Any) -> State:
    found = assign_all(job, state.decisions, state.prices, job.blocks) if cells is None else cells
    decisions = best_for_cells(job, state.decisions, found, noise.mix(job.seed, state.round))
    sums = totals(job, decisions, given(found), 0, job.blocks, gradients=False)
    worth = sums.worth.sum() / sums.mass.sum()
    converged = ((decisions - state.decisions) ** 2).sum() <= tolerance
    return state._replace(
        decisions=decisions,
        worth=worth,
        missed=jnp.where(sums.sent > 0, jnp.inf, -1.0),
        round=state.round + 1,
        steps=state.steps + 1,
        converged=converged,
        done=converged | (state.steps + 1 >= max_steps),
        history=state.history.at[jnp.minimum(state.round, HISTORY - 1)].set(loss_of(sums.known)),
    )
