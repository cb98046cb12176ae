"""Limits on a mean cost or on the entropy, met by a search for their price."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine.blocks import cell_sums, per_state, spread, table
from doqjax.solvers.annealing import Annealing
from doqjax.solvers.cells import assign, code_lengths
from doqjax.solvers.driver import State, run
from doqjax.solvers.job import Job
from doqjax.trees import is_concrete, replace, where

_WIDE, _FINE = 9, 20
"""Prices tried: first with a search for the decisions, then with polishing alone."""


class _Found(NamedTuple):
    state: State
    octave: Array  # The price's logarithm.
    worth: Array
    usage: Array


class _Search(NamedTuple):
    octave: Array  # The next to try.
    stride: Array  # The last move, whose sign says whether the limit was broken.
    last: State  # What the next try starts from.
    best: _Found  # The best within the limit or, failing that, the nearest to it.
    step: Array
    done: Array


def at_price(job: Job, price: Any) -> Job:
    price = jnp.asarray(price, float)
    return replace(job, goal=replace(job.goal, price=price)) if job.goal.cost else replace(job, rate_price=price)


def meet_limit(method: Annealing, job: Job, start: Array | None, limit: Any) -> tuple[Job, State]:
    """Design within `limit`, on the mean of the goal's cost if it has one and otherwise on the entropy."""
    plans = [method.init(job, start, stage) for stage in ("whole", "brief", "polish")]
    scale = _cost_scale(job) if job.goal.cost else 1.0

    def step(search: _Search) -> _Search:
        # Step 0 has no price. It searches in full, and so does the first step near the right price.
        free, wide = search.step == 0, search.step <= _WIDE
        stage = jnp.where(free | (search.step == _WIDE + 1), 0, jnp.where(wide, 1, 2))
        octave = jnp.where(free, -jnp.inf, search.octave)
        priced = at_price(job, 2**octave / scale)
        state = _resumed(plans, stage, search.last, free)
        state = run(lambda state: method.update(priced, state), state, priced)
        found = _Found(state, octave, *_measure(priced, state))
        fits, best = found.usage <= limit, search.best
        wins = jnp.where(best.usage <= limit, fits & (found.worth > best.worth), found.usage < best.usage)
        # Bisect at first. Polishing then shifts the right price, so the stride shrinks only when it turns.
        turned = fits == (search.stride > 0)
        stride = abs(search.stride) * jnp.where(wide | turned, 0.5, 1.3)
        stride = jnp.where(search.step == _WIDE + 1, 0.125, stride) * jnp.where(fits, -1, 1)
        # A high price kills decisions, which a lower one would not bring back.
        last = where(wide & fits, search.last, state)
        done = (fits & free) | (search.step == _WIDE + _FINE)
        moved = where(free, (search.octave, search.stride), (octave + stride, stride))
        return _Search(*moved, last, where(wins, found, best), search.step + 1, done)

    middle, stride, infinite = jnp.array([-6, 16, jnp.inf], float)
    nothing = _Found(plans[0], middle, -infinite, infinite)
    first = _Search(middle, stride, plans[0], nothing, jnp.zeros((), int), jnp.array(False))
    best = run(step, first, job, limit, label="pricing").best
    if is_concrete(best.usage) and best.usage > limit + 1e-6 * (abs(limit) + scale):
        raise ValueError(f"no decisions meet the limit {limit:g}: the lowest mean reached is {best.usage:g}")
    return _use_up(job, best.state, 2**best.octave / scale, limit)


class _Discount(NamedTuple):
    factor: Array  # The least that is known to keep the limit.
    stride: Array
    done: Array


def _use_up(job: Job, state: State, price: Array, limit: Any) -> tuple[Job, State]:
    """Lower the encoder's price until the limit is reached. With the decisions held, nothing lags behind it."""

    def discounted(factor: Array) -> tuple[Job, State]:
        return at_price(job, factor * price), state._replace(prices=factor * state.prices)

    def halve(search: _Discount) -> _Discount:
        lower = search.factor - search.stride
        fits = _measure(*discounted(lower))[1] <= limit
        return _Discount(jnp.where(fits, lower, search.factor), search.stride / 2, search.stride < 1e-3)

    one = jnp.ones((), float)
    return discounted(run(halve, _Discount(one, one / 8, one < 0), job, state, limit, label="pricing").factor)


@jax.jit
def _resumed(plans: list[State], stage: Array, last: State, afresh: Array) -> State:
    """The first state of one of the plans, set to start from `last`."""
    state = jax.tree.map(lambda *options: jnp.stack(options)[stage], *plans)
    agenda = state.extra._replace(start=last.decisions, start_prices=last.prices, rate=last.extra.rate)
    return where(afresh, state, state._replace(extra=agenda))


@jax.jit
def _cost_scale(job: Job) -> Array:
    """How much the cost differs between decisions."""
    assert job.goal.cost and job.extras is not None
    costs = table(job.goal.cost, job.model.trace.decision.unravel(job.extras[:16]), job.block(0)[0].state)
    gaps = jnp.nanmedian(abs(costs[1:] - costs[:-1]).mean(1))
    return jnp.where(gaps > 0, gaps, 1)


@jax.jit
def _measure(job: Job, state: State) -> tuple[Array, Array]:
    """The mean worth before prices, and the mean cost or the entropy."""
    free, layout = replace(job.goal, cost=None), job.model.trace.decision

    def worth_of(z: Array, row: Any) -> Array:
        return free.worth(job.model, layout.unravel(z), row)

    def cost_of(z: Array, row: Any) -> Array:
        return job.goal.cost(layout.unravel(z), row.state) if job.goal.cost else 0 * row.unit

    def block(index: Array) -> Array:
        rows, weights = job.block(index)
        cells = assign(job, state.decisions, state.prices, rows).cells
        if job.goal.link is None:
            chosen = spread(state.decisions.T, cells)
            values = jnp.stack([per_state(part, chosen, rows) for part in (worth_of, cost_of)])
        else:
            tables = [table(part, state.decisions.T, rows) for part in (worth_of, cost_of)]
            values = (jnp.stack(tables) * job.goal.link[cells].T).sum(1)
        return cell_sums(jnp.concatenate([values * weights, weights[None]]), cells, job.capacity)

    worth, cost, mass = lax.map(block, jnp.arange(job.blocks)).sum(0).T
    usage = cost if job.goal.cost else mass * code_lengths(mass)
    return worth.sum() / mass.sum(), usage.sum() / mass.sum()
