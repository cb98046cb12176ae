"""Meets limits on averages by a search for their prices. Each step designs at one price for each limit."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine.hardware import compiled
from doqjax.engine.scoring import Pairs, Rows, table
from doqjax.limits import PricedLimit
from doqjax.links import Batch
from doqjax.solvers.annealing import Annealing
from doqjax.solvers.cells import Draft, assign, tolls_of
from doqjax.solvers.driver import State, first_state, run
from doqjax.solvers.rounds import play
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Numbers, Scalar, is_concrete, readable, replace, where

WIDE, FINE = 9, 20
"""Steps that bisect one price with a brief search at each, and steps for each limit that then only polish."""
MIDDLE, RANGE = -6.0, 16.0
"""A price's base-2 logarithm lies within RANGE of MIDDLE, where both the worth and the cost are about 1."""
HALVINGS = 8
"""They lower a price to within 0.1% of where its limit is reached."""


class Found(NamedTuple):
    state: State
    worth: Array  # Before prices.
    spent: Array
    excess: Array  # By how much each limit is broken, in units of how much its cost varies.


class Haggle(NamedTuple):
    """The search's progress."""

    found: Found  # The best within the limits or, failing that, the nearest to them.
    free: Draft  # The design without prices.
    last: Draft  # What the next step starts from.
    octaves: Array  # The logarithms of the next prices.
    strides: Array  # Their last moves, whose signs say which limits were broken.
    scales: Array  # How much each cost varies.
    round: Array
    done: Array


@dataclasses.dataclass(frozen=True)
class Pricing:
    """A method for an objective with limits."""

    method: Annealing

    def init(self, work: WorkingSet, start: Rows | None) -> Haggle:
        return _first(work, first_state(work, start))

    def update(self, work: WorkingSet, haggle: Haggle, warm: bool) -> Haggle:
        plan = self.method.plan(work)
        scopes = [plan.whole(False), plan.brief(), plan.polish()]
        state = _next_try(haggle, np.cumsum([0, *map(len, scopes[:2])]).astype(np.int32))
        priced, stages = work.at(readable(state.prices)), [stage for scope in scopes for stage in scope]
        state = run(functools.partial(play, self.method.optimizer, priced, plan=stages), state, priced)
        return _after_try(haggle, _measure(work, state, haggle.scales))

    def finish(self, work: WorkingSet, haggle: Haggle) -> State:
        """The state that uses the limits up. It is an error if they are broken."""
        excess, limits = readable(haggle.found.excess), work.objective.limits
        if is_concrete(excess, limits, haggle.done) and haggle.done and excess.max() > 1e-6:
            spent = readable(haggle.found.spent)
            named = [f"the limit {limit.limit:g} of {limit.name}" for limit in limits]
            raise ValueError(
                f"no decisions meet {' and '.join(named)}: the nearest reach {' and '.join(f'{s:.4g}' for s in spent)}"
            )
        return _use_up(work, haggle.found.state, haggle.scales)


@compiled
def _first(work: WorkingSet, state: State) -> Haggle:
    scales = jnp.stack([_scale(work, limit) for limit in work.objective.limits])
    ones, nothing = (
        jnp.ones_like(scales),
        Found(state, jnp.array(-jnp.inf, float), scales, jnp.full_like(scales, jnp.inf)),
    )
    return Haggle(nothing, state.start, state.start, -jnp.inf * ones, ones, scales, state.round, state.done)


def _costs(work: WorkingSet, limit: PricedLimit) -> Pairs:
    return Pairs(lambda z, _, row: limit.cost(work.model.decision.unravel(z * work.unit), row.state))  # type: ignore[misc]


def _scale(work: WorkingSet, limit: PricedLimit) -> Array:
    """How much a limit's cost differs between decisions."""
    if not limit.cost or work.extras is None:
        return jnp.ones(())
    costs = table(_costs(work, limit), work.extras[:16] / work.unit, work.block(0)[0])
    gaps = jnp.nanmedian(abs(costs[1:] - costs[:-1]).mean(1))
    return jnp.where(gaps > 0, gaps, 1)


def _wide_steps(limits: int) -> int:
    """The prices are bisected one at a time. Several are bisected twice, since each moves the others."""
    return WIDE * limits * min(limits, 2)


@compiled
def _next_try(haggle: Haggle, first_stages: Numbers) -> State:
    """Step 0 has no prices. It searches in full, and so does the first step near the right prices."""
    step, wide, state = haggle.round, _wide_steps(len(haggle.scales)), jax.tree.map(jnp.zeros_like, haggle.found.state)
    stage = first_stages[jnp.where((step == 0) | (step == wide + 1), 0, jnp.where(step <= wide, 1, 2))].astype(int)
    start, prices = haggle.last._replace(worth=jnp.array(-jnp.inf, float)), 2**haggle.octaves / haggle.scales
    history, unit = state.history + jnp.nan, haggle.found.state.unit
    return replace(state, best=start, start=start, unit=unit, stage=stage, prices=prices, history=history)


@compiled
def _after_try(haggle: Haggle, new: Found) -> Haggle:
    step, old, met = haggle.round, haggle.found, new.excess <= 0
    wins = jnp.where(old.excess.max() <= 0, met.all() & (new.worth > old.worth), new.excess.max() < old.excess.max())
    wide, limits = _wide_steps(len(met)), jnp.arange(len(met))
    moves = (step > wide) | ((step > 0) & (limits == (step - 1) // WIDE % len(met)))
    # Polishing shifts the right price, so after the bisections a stride shrinks only when it turns.
    strides = abs(haggle.strides) * jnp.where((step <= wide) | (met == (haggle.strides > 0)), 0.5, 1.3)
    strides = jnp.where(step == wide + 1, 0.125, strides) * jnp.where(met, -1, 1)
    octaves = haggle.octaves + jnp.where(moves, strides, 0)
    begins = (step < wide) & (step % WIDE == 0) & (limits == step // WIDE % len(met))
    # A high price kills decisions, which a lower one would not bring back.
    free = where(step == 0, new.state.best, haggle.free)
    last = where(begins.any(), free, where((step <= wide) & (met & moves).any(), haggle.last, new.state.best))
    done = (met.all() & (step == 0)) | (step == wide + FINE * len(met))
    octaves, strides = jnp.where(begins, MIDDLE, octaves), jnp.where(begins, RANGE, strides)
    return Haggle(where(wins, new, old), free, last, octaves, strides, haggle.scales, step + 1, done)


@compiled
def _measure(work: WorkingSet, state: State, scales: Array) -> Found:
    priced, link, decisions = work.at(state.prices), work.objective.link, state.best.decisions
    limits = work.objective.limits
    parts = [work.at(0 * state.prices).pairs, *(_costs(work, limit) for limit in limits if limit.cost)]

    def block(index: Scalar) -> tuple[Array, Array]:
        rows, weights = work.block(index)
        batch = Batch(rows, weights, assign(priced, decisions, tolls_of(priced, state.best.shares), rows).cells)
        sums = [link.sums(part, decisions, batch, weights, None, False) for part in parts]
        return sums[0].sent, jnp.stack([each.worth.sum() for each in sums])

    sent, totals = (sums.sum(0) for sums in lax.map(block, jnp.arange(work.blocks)))
    worth, *costs = totals / sent.sum()
    spent = [
        (costs.pop(0) if limit.cost else 0) + (limit.index_costs(sent) * sent).sum() / sent.sum() for limit in limits
    ]
    return Found(
        state, worth, jnp.stack(spent), (jnp.stack(spent) - jnp.stack([limit.limit for limit in limits])) / scales
    )


@compiled
def _use_up(work: WorkingSet, state: State, scales: Array) -> State:
    """Lower each price in turn until a limit is reached. With the decisions held, nothing lags behind it."""

    def lower(step: Array, kept: tuple[Array, Array]) -> tuple[Array, Array]:
        prices, excess = kept
        # The first step only measures.
        lowered = (jnp.arange(len(prices)) == (step - 1) // HALVINGS) * state.prices / 2 ** (3 + (step - 1) % HALVINGS)
        new = _measure(work, replace(state, prices=prices - lowered), scales).excess
        # A lower price that spends hardly more would only misreport what the limit is worth.
        spends = ((lowered > 0) & (new > 0.99 * excess)).any()
        return where((step == 0) | (spends & (new.max() <= 0)), (prices - lowered, new), kept)

    return replace(state, prices=lax.fori_loop(0, HALVINGS * len(scales) + 1, lower, (state.prices, scales))[0])
