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

_WIDE, _FINE = 10, 12
"""Halvings of the price's range: first with a search for the decisions, then with polishing alone."""


class _Search(NamedTuple):
    low: Array  # The price's range, in octaves.
    high: Array
    last: State
    best: State  # The best within the limit or, failing that, the nearest to it.
    octave: Array
    worth: Array
    usage: Array
    step: Array
    done: Array


def at_price(job: Job, price: Any) -> Job:
    price = jnp.asarray(price, float)
    return (
        replace(job, goal=replace(job.goal, price=price)) if job.goal.cost else replace(job, rate_price=price)
    )


def meet_limit(method: Annealing, job: Job, start: Array | None, limit: Any) -> tuple[Job, State]:
    """Design within `limit`, on the mean of the goal's cost if it has one and otherwise on the entropy."""
    free = at_price(job, 0)
    plans = [method.init(free, start, stage) for stage in ("whole", "brief", "polish")]
    scale = _cost_scale(job) if job.goal.cost else 1.0

    def step(search: _Search) -> _Search:
        # Steps 0 and _WIDE + 1 search in full: without a price, and at the price found so far.
        stage = jnp.where(
            (search.step == 0) | (search.step == _WIDE + 1), 0, jnp.where(search.step <= _WIDE, 1, 2)
        )
        low, high = where(
            search.step == _WIDE + 1, (search.high - 1, search.high + 1), (search.low, search.high)
        )
        octave = jnp.where(search.step == 0, -jnp.inf, (low + high) / 2)
        priced = at_price(job, 2**octave / scale)
        state = jax.tree.map(lambda *options: jnp.stack(options)[stage], *plans)
        given = (state.extra.start, state.extra.start_prices)
        start, prices = where(search.step == 0, given, (search.last.decisions, search.last.prices))
        state = state._replace(extra=state.extra._replace(start=start, start_prices=prices))
        state = run(lambda state: method.update(priced, state), state, priced)
        worth, usage = _measure(priced, state)
        fits = usage <= limit
        wins = jnp.where(search.usage <= limit, fits & (worth > search.worth), usage < search.usage)
        best = where(
            wins, (state, octave, worth, usage), (search.best, search.octave, search.worth, search.usage)
        )
        low, high = where(search.step == 0, (low, high), where(fits, (low, octave), (octave, high)))
        # A high price kills decisions, which a lower one would not bring back.
        last = where((search.step <= _WIDE) & fits, search.last, state)
        done = (fits & (search.step == 0)) | (search.step == _WIDE + _FINE)
        return _Search(low, high, last, *best, search.step + 1, done)

    low, high, infinite = jnp.array([-22, 10, jnp.inf], float)
    first = _Search(
        low, high, plans[0], plans[0], low, -infinite, infinite, jnp.zeros((), int), jnp.array(False)
    )
    found = run(step, first, job, limit, label="pricing")
    if is_concrete(found.usage) and found.usage > limit + 1e-6 * abs(limit) + 1e-6 * scale:
        raise ValueError(f"no decisions meet the limit {limit:g}: the lowest mean reached is {found.usage:g}")
    return at_price(job, 2**found.octave / scale), found.best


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

    def both(z: Array, row: Any) -> Array:
        x = layout.unravel(z)
        return jnp.stack(
            [free.worth(job.model, x, row), job.goal.cost(x, row.state) if job.goal.cost else 0.0]
        )

    def block(index: Array) -> Array:
        rows, weights = job.block(index)
        cells = assign(job, state.decisions, state.prices, rows).cells
        if job.goal.link is None:
            values = per_state(both, spread(state.decisions.T, cells), rows)
        else:
            tables = [table(lambda z, row, i=i: both(z, row)[i], state.decisions.T, rows) for i in range(2)]  # type: ignore[misc]
            values = (jnp.stack(tables) * job.goal.link[cells].T).sum(1)
        return cell_sums(jnp.concatenate([values * weights, weights[None]]), cells, job.capacity)

    worth, cost, mass = lax.map(block, jnp.arange(job.blocks)).sum(0).T
    usage = cost if job.goal.cost else mass * code_lengths(mass)
    return worth.sum() / mass.sum(), usage.sum() / mass.sum()
