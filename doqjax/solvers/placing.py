"""Moves that a gradient cannot make: put a decision where it gains most, and renumber for a link."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine.blocks import cell_sums, fenced, pick, put, table
from doqjax.engine.goal import WORST
from doqjax.solvers import ascent, noise
from doqjax.solvers.cells import assign
from doqjax.solvers.job import Job


def to_drop(job: Job, missed: Array, count: Any, luck: Any, seed: Array) -> Array:
    """A mask of `count` random slots, which favours decisions that would be missed little; less so with more `luck`."""
    order = jnp.log(jnp.maximum(missed, 1e-30)) + luck * jnp.log(noise.uniform(seed, (job.capacity,)))
    order = jnp.where(jnp.arange(job.capacity) < job.size, order, jnp.inf)
    return (order < order[:, None]).sum(1) < count


def place(job: Job, decisions: Array, vacant: Array, rivals: Array, near: Any, count: Any, seed: Array) -> Array:
    """Fill the vacant slots one by one, each with the best of a few candidates on the first `count` blocks.

    Candidates are the optima of badly served states or, if `near`, points around the slot's old decision.
    They are judged by what they add to the `rivals`, a mask of slots. With no rivals this is greedy seeding.
    """
    tile, slots = 4 if job.model.trace.black_box else 16, jnp.arange(job.capacity)
    vacant, rivals = vacant & (slots < job.size), rivals & (slots < job.size)
    known = jnp.where(rivals.any(), job.size, 0)

    # One loop first reads the rivals, a tile at a time, and then tries candidates, so that the
    # utility compiles once. `floor` is each state's best worth; a winner joins it as the next tile's row 0.
    def step(carry: _Placing) -> _Placing:
        decisions, vacant, floor, read, winner = carry
        reading, slot = read < known, jnp.argmax(vacant)
        columns = jnp.minimum(jnp.where(reading, read + np.arange(tile), winner), job.capacity - 1)
        joins = jnp.where(reading, rivals[columns], (np.arange(tile) == 0) & (winner >= 0))
        fresh = _candidates(job, tile, decisions[:, slot], floor, near, count, noise.mix(seed, slot))
        tried = jnp.where(joins, decisions[:, columns], fresh)

        def score(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, weights = job.block(index)
            worth = fenced(functools.partial(table, job.worth), tried.T, rows)
            raised = fenced(_raised, pick(carry[1], index), worth, joins)
            sums = jnp.matmul(jnp.maximum(worth, raised), weights, precision="highest")
            return carry[0] + sums, put(carry[1], raised, index)

        sums, floor = lax.fori_loop(0, count, score, (jnp.zeros(tile), floor))
        fills = ~reading & (slots == slot)
        decisions = jnp.where(fills, tried[:, jnp.argmax(jnp.where(joins, -jnp.inf, sums)), None], decisions)
        return _Placing(decisions, vacant & ~fills, floor, read + tile, jnp.where(reading, -1, slot))

    first = _Placing(decisions, vacant, jnp.full_like(job.weights, WORST), jnp.zeros((), int), -jnp.ones((), int))
    return lax.while_loop(lambda carry: carry.vacant.any(), step, first).decisions


class _Placing(NamedTuple):
    decisions: Array
    vacant: Array
    floor: Array
    read: Array
    winner: Array


def _raised(floor: Array, worth: Array, joins: Array) -> Array:
    return functools.reduce(jnp.maximum, [jnp.where(joins[k], worth[k], WORST) for k in range(len(worth))], floor)


def _candidates(job: Job, tile: int, old: Array, floor: Array, near: Any, count: Any, seed: Array) -> Array:
    """The optima of states drawn in proportion to their regret, one from each part of a random block."""
    index = lax.rem(seed >> 1, jnp.asarray(count, np.uint32)).astype(int)
    weights, floor, optima = pick((job.weights, floor, job.optima), index)
    # The largest of weight / Exp(1) is a draw in proportion to the weights.
    draws = weights * jnp.maximum(-floor, 1e-20) / -jnp.log(noise.uniform(seed, (job.width,)))
    picks = draws.reshape(-1, tile).argmax(0) * tile + np.arange(tile)
    candidates = jnp.take(optima, picks, axis=1, mode="clip")
    if job.extras is not None:
        extras = job.extras[noise.bits(noise.mix(seed, 2), (tile,)) % len(job.extras)]
        candidates = jnp.where(np.arange(tile) % 2, extras.T, candidates)
    if job.model.trace.smooth:
        return candidates
    around = job.project(old[:, None] + 0.1 * job.unit * ascent.jolt(noise.mix(seed, 3), candidates.shape))
    return jnp.where(near, around, candidates)


def renumber(job: Job, decisions: Array, prices: Array, count: Any) -> Array:
    """Swap indices while that makes the link's likely errors cheaper."""
    link = job.goal.link
    assert link is not None

    def add(index: Array, sums: Array) -> Array:
        rows, weights = job.block(index)
        cells = assign(job, decisions, prices, rows).cells
        return sums + cell_sums(table(job.worth, decisions.T, rows) * weights, cells, job.capacity)

    # worth[i, j] is what cell i is worth when it arrives as j.
    worth = lax.fori_loop(0, count, add, jnp.zeros_like(link))

    def crossed(matrix: Array) -> Array:
        return matrix + matrix.T - matrix.diagonal() - matrix.diagonal()[:, None]

    def swap(_: Array, order: Array) -> Array:
        now = worth[order][:, order]
        moved = jnp.matmul(link, now.T, precision="highest") + jnp.matmul(link.T, now, precision="highest")
        gains = crossed(moved) + crossed(link) * crossed(now)
        a, b = jnp.unravel_index(jnp.argmax(gains), gains.shape)
        return order.at[a].set(order[b]).at[b].set(order[a])

    return decisions[:, lax.fori_loop(0, min(job.capacity, 128), swap, jnp.arange(job.capacity))]
