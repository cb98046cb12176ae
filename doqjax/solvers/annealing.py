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
from jax import Array, lax

from doqjax.engine.blocks import Blur, pick
from doqjax.solvers import ascent, noise
from doqjax.solvers.cells import assign, assign_all, code_lengths, fit_cells, open_prices, totals
from doqjax.solvers.driver import State, first_state
from doqjax.solvers.job import Job
from doqjax.solvers.placing import place, renumber, to_drop
from doqjax.solvers.schedule import BEST, SCRATCH, START, Round, schedule
from doqjax.trees import check_count, check_positive, where


def decision_adam(learning_rate: float = 0.05, b1: float = 0.8, b2: float = 0.95) -> optax.GradientTransformation:
    """Adam with one step size for each decision, a row of the parameters.

    Adam's own step sizes, one for each coordinate, turn a step along a budget into one across it, which the
    projection then cancels.
    """

    def init(params: Any) -> Any:
        return jnp.zeros_like(params), jnp.zeros_like(params[:, :1]), jnp.zeros(())

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        mean, square, seen = state
        mean = optax.incremental_update(updates, mean, 1 - b1)
        square = optax.incremental_update((updates**2).sum(1, keepdims=True), square, 1 - b2)
        seen = b2 * seen + 1 - b2
        return mean * lax.rsqrt(square / seen + 1e-30), (mean, square, seen)

    return optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate))


_DEFAULT_OPTIMIZER = decision_adam()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annealing:
    """The default method.

    Attributes:
        effort: Scales the number of rounds and steps. 10 searches about ten times as long.
        optimizer: Any optax optimiser for the soft steps. It moves each decision in units of the distance
            to its nearest neighbour, and its steps are faded out over a round.
        max_steps: Stop after this many gradient steps in all.
        tolerance: Hard steps stop when they gain less than this share of the loss.
        working_set: The most states to design on; by default 4,096 for each decision.
    """

    effort: float = 1.0
    optimizer: optax.GradientTransformation = _DEFAULT_OPTIMIZER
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
        state = first_state(job, start)
        given = 0 if start is None else start.shape[1]
        plan = schedule(job, stage, given, self.effort, self.max_steps, self.tolerance)
        return state._replace(extra=(plan, state.decisions, state.prices))

    def update(self, job: Job, state: State) -> State:
        return _round(self.optimizer, job, state)


@functools.partial(jax.jit, static_argnums=0)
def _round(optimizer: optax.GradientTransformation, job: Job, state: State) -> State:
    plan, start, start_prices = state.extra
    row = pick(plan, state.round)
    this = Round(*(value if kind is float else value.astype(int) for value, kind in zip(row, _KINDS, strict=True)))
    seed = noise.mix(job.seed, state.round)

    decisions, prices = where(this.source == START, (start, start_prices), (state.decisions, state.prices))
    dropped = to_drop(job, state.missed, this.drop, this.near > 0, seed) | (state.missed < 0)
    vacant = jnp.where(this.source == BEST, dropped, (this.source == SCRATCH) | jnp.isnan(prices))
    decisions = place(job, decisions, vacant & (this.placing_blocks > 0), this.near > 0, this.placing_blocks, seed)
    # An index that is placed anew gets a short code word, so that it has a chance to win states.
    prices = open_prices(job, job.size) + jnp.nan_to_num(prices if job.rate_price is None else _fresh(job, prices))
    if job.goal.link is not None:
        decisions = renumber(job, decisions, prices, this.placing_blocks)
    if not job.model.trace.smooth:
        cells = assign_all(job, decisions, prices, jnp.where(this.tries > 0, this.blocks, 0))
        tried = jnp.where(this.tries > 0, this.blocks, 0)
        decisions = fit_cells(job, decisions, cells, tried, None, this.tries, seed)

    found, steps, converged = _improve(optimizer, job, this, decisions, prices, -state.worth, seed)
    kept = _Result(state.decisions, state.prices, state.worth, state.missed)
    kept = where((this.replace > 0) | (found.worth > state.worth), found, kept)
    return State(
        *kept,
        round=state.round + 1,
        steps=state.steps + steps,
        converged=converged,
        done=this.last > 0,
        history=state.history.at[state.round].set(-kept.worth),
        extra=state.extra,
    )


_KINDS = list(Round.__annotations__.values())


def _fresh(job: Job, prices: Array) -> Array:
    return jnp.fmin(prices, job.rate_price * jnp.log2(4.0 * job.size))


class _Result(NamedTuple):
    decisions: Array
    prices: Array
    worth: Array
    missed: Array


class _Loop(NamedTuple):
    step: Array
    stalled: Array
    climb: ascent.Climb
    prices: Array
    optimizer: Any
    best: _Result


def _improve(
    optimizer: optax.GradientTransformation,
    job: Job,
    this: Round,
    decisions: Array,
    prices: Array,
    loss: Array,
    seed: Array,
) -> tuple[_Result, Array, Array]:
    """Soft steps on one batch each, then hard steps on fixed states. One loop does both, to compile once."""
    radius = radius_of(job, decisions)
    state_words = noise.bits(seed, (job.width,))
    slopes = job.model.trace.differentiable

    def step(loop: _Loop) -> _Loop:
        soft, climb = loop.step < this.soft_steps, loop.climb
        left = jnp.where(soft, 1 - loop.step / jnp.maximum(this.soft_steps, 1), 0)
        blur = jnp.where(soft & (this.heat > 0), this.heat * abs(loss) * left**2, 0)
        words = noise.bits(noise.mix(seed, loop.step), (job.capacity,))
        sums = totals(
            job,
            climb.trial,
            lambda _, rows: assign(job, climb.trial, loop.prices, rows, Blur(blur, words, state_words) if slopes else None),
            first=jnp.where(soft, loop.step * this.batch, 0),
            count=jnp.where(soft, this.batch, this.blocks),
            versus=climb.point if slopes else None,
            gradients=slopes,
        )
        worth, prices = sums.worth.sum() / sums.mass.sum(), loop.prices
        if job.rate_price is not None:
            prices = job.rate_price * code_lengths(job, sums.sent) + 0 * prices
            worth -= jnp.nansum(prices * sums.sent) / sums.sent.sum()
            prices = jnp.where(soft, 0.9 * loop.prices + 0.1 * prices, prices)
        result = _Result(climb.trial, loop.prices, worth, jnp.where(sums.sent > 0, sums.missed, -1))
        gained = worth - loop.best.worth > this.tolerance * abs(worth)
        best = where(~soft & (worth > loop.best.worth), result, loop.best)
        loop = loop._replace(step=loop.step + 1, stalled=jnp.where(gained, 0, loop.stalled + 1), prices=prices, best=best)
        if not slopes:
            return loop

        mass = jnp.maximum(sums.mass, 1e-30)
        gradient = sums.gradient / mass
        climb, momentum = ascent.judge(climb, jnp.where(soft, 0, sums.gain / mass), gradient, job.unit)
        # A soft step first probes a short way, to find the part of the gradient that the space allows.
        rate = jnp.where(soft, 0.1 * radius / ascent.steepness(gradient), climb.rate)
        ahead = job.project(climb.point + rate * climb.gradient * job.unit)
        allowed = (ahead - climb.point) / job.unit / rate * radius * sums.mass / sums.mass.max()
        updates, optimizer_state = optimizer.update(-allowed.T, loop.optimizer, (climb.point / job.unit).T)
        softly = climb.point + jnp.transpose(updates) * job.unit * radius * this.pace * left  # type: ignore[arg-type]
        trial = job.project(jnp.where(soft, softly, ahead + momentum))
        climb = ascent.Climb(jnp.where(soft, trial, climb.point), climb.gradient, trial, jnp.where(soft, 0, climb.rate))
        return loop._replace(climb=climb, optimizer=optimizer_state)

    def busy(loop: _Loop) -> Array:
        return (loop.step <= this.soft_steps + this.hard_steps) & (loop.stalled < 4)

    zero = jnp.zeros((), int)
    nothing = _Result(decisions, prices, jnp.array(-jnp.inf, float), jnp.zeros(job.capacity))
    first = _Loop(zero, zero, ascent.Climb.at(decisions), prices, optimizer.init(decisions.T), nothing)
    last = lax.while_loop(busy, step, first)
    return last.best, last.step - 1, last.stalled >= 4


def radius_of(job: Job, decisions: Array) -> Array:
    """Each decision's distance to its nearest neighbour, in units."""
    scaled = decisions / job.unit
    squares = ((scaled[:, :, None] - scaled[:, None, :]) ** 2).sum(0)
    others = (squares > 1e-8) & (jnp.arange(decisions.shape[1]) < job.size)
    return jnp.sqrt(jnp.where(others, squares, len(decisions)).min(1))
