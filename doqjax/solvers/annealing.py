"""The default method: seed, anneal over soft cells, relocate, and finish on hard cells.

The work is a list of rounds that all run one compiled program. A round builds a challenger from the best
decisions so far, improves it, and keeps it if it is better.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from doqjax.checks import check_count, check_positive
from doqjax.engine.blocks import pick
from doqjax.solvers import noise
from doqjax.solvers.cells import assign_all, fit_cells, loss_of, open_prices
from doqjax.solvers.driver import State, first_state
from doqjax.solvers.improving import Result, decision_adam, improve
from doqjax.solvers.job import Job
from doqjax.solvers.placing import place, renumber, to_drop
from doqjax.solvers.schedule import BEST, SCRATCH, START, Round, read_round, schedule
from doqjax.trees import where


class Agenda(NamedTuple):
    """This method's own part of the state."""

    plan: Any  # The rounds, as a table.
    row: Any  # The next of them.
    idle: Any  # Rounds since the last gain.
    start: Any
    start_prices: Any
    rate: Any  # Each best decision's step size.
    known: Any  # As in `Totals`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annealing:
    """The default method.

    Attributes:
        effort: Scales the search. 10 takes about ten times as long.
        optimizer: Any optax optimiser for the soft steps. It moves each decision in units of the distance
            to its nearest neighbour, and its steps fade out over a round.
        max_steps: The most gradient steps in all.
        tolerance: The last steps stop when they gain less than this share of the loss.
        working_set: The most states to design on. The default grows with the size, from 2**18 to 2**20.
    """

    effort: float = 1.0
    optimizer: optax.GradientTransformation = decision_adam()
    max_steps: int | None = None
    tolerance: float = 1e-5
    working_set: int | None = None

    def __post_init__(self) -> None:
        check_positive("effort", self.effort)
        check_positive("tolerance", self.tolerance, or_zero=True)
        for name in ("max_steps", "working_set"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def init(self, job: Job, start: Array | None, stage: str = "whole") -> State:
        """`stage` is "whole", or "brief" or "polish" for shorter searches near the start."""
        state = first_state(job, start)
        plan = schedule(job, stage, start is not None, self.effort, self.max_steps, self.tolerance)
        known = np.stack([state.missed] * 2)
        agenda = Agenda(plan, state.round, state.round, state.decisions, state.prices, state.missed, known)
        return state._replace(extra=agenda)

    def update(self, job: Job, state: State) -> State:
        return _round(self.optimizer, job, state)


def has_tiny_cells(state: State) -> bool:
    """Whether the typical cell holds so few of the working set's states that its decision is poorly placed."""
    masses = np.asarray(state.extra.known)[0]
    masses = masses[masses > 0]
    return bool(np.mean(masses.mean() / masses) > 4)


@functools.partial(jax.jit, static_argnums=0)
def _round(optimizer: optax.GradientTransformation, job: Job, state: State) -> State:
    agenda = state.extra
    this = read_round(pick(agenda.plan, agenda.row))
    seed = noise.mix(job.seed, state.round)

    best = Result(state.decisions, state.prices, state.worth, state.missed, agenda.rate, agenda.known)
    found, steps, converged = improve(optimizer, job, this, _challenger(job, this, best, agenda, seed), seed)
    best = where((this.replaces > 0) | (found.worth > best.worth - this.slack * best.scale), found, best)
    idle = jnp.where((this.replaces > 0) | (best.worth - state.worth > this.gain * best.scale), 0, agenda.idle + 1)
    row = jnp.where(idle > this.patience, this.exit, agenda.row + 1)
    return State(
        *best[:4],
        round=state.round + 1,
        steps=state.steps + steps,
        converged=converged,
        done=this.last > 0,
        history=state.history.at[state.round].set(loss_of(best.known), wrap_negative_indices=False),
        extra=agenda._replace(row=row, idle=idle, rate=best.rate, known=best.known),
    )


def _challenger(job: Job, this: Round, best: Result, agenda: Agenda, seed: Array) -> Result:
    """The decisions that a round starts from."""
    decisions, prices = where(this.source == START, (agenda.start, agenda.start_prices), best[:2])
    dropped = to_drop(job, best.missed, this.drop, this.luck, seed)
    if job.goal.link is None:  # On a noisy link an index that is never sent still arrives.
        dropped |= best.missed < 0
    vacant = jnp.where(this.source == BEST, dropped, (this.source == SCRATCH) | jnp.isnan(prices))
    vacant &= this.placing_blocks > 0
    # A decision that leaves still counts as a rival, or it would only fall back into the hole that it left.
    rivals = ~vacant | ((this.source == BEST) & (this.near == 0))
    decisions = place(job, decisions, vacant, rivals, this.near > 0, this.placing_blocks, seed)

    if job.rate_price is None:
        prices = open_prices(job, job.size)
    else:
        # A new decision gets a short code word, so that it has a chance to win states.
        prices = jnp.where(vacant, job.rate_price * jnp.log2(2.0 * job.size), prices) + open_prices(job, job.size)
    if job.goal.link is not None:
        decisions = renumber(job, decisions, prices, this.placing_blocks)
    if not job.model.trace.smooth:
        blocks = jnp.where(this.tries > 0, this.blocks, 0)
        # Where it is the space that is discrete, the gradient still shows which entries to change.
        steps = this.tries // 2 if job.model.trace.project.code.rounds else None
        cells = assign_all(job, decisions, prices, blocks)
        decisions = fit_cells(job, decisions, cells, blocks, steps, this.tries, seed)
    return best._replace(decisions=decisions, prices=prices, rate=jnp.where(vacant, 0, best.rate))
