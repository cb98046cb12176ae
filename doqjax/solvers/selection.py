"""The best subset of a finite set: facility location on a table of candidates by states."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.checks import check_positive
from doqjax.engine.blocks import cell_sums, fenced, table
from doqjax.engine.goal import WORST
from doqjax.solvers import noise
from doqjax.solvers.cells import open_prices
from doqjax.solvers.driver import State, first_state
from doqjax.solvers.job import Job
from doqjax.trees import replace

TABLE = 2**24
"""The most entries of a table, unless one block of states needs more."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """The default for a finite set: every subset where that is cheap, otherwise greedy choice and swaps.

    Attributes:
        effort: Scales what counts as cheap, and how often the swaps start again.
        working_set: The most states to design on.
    """

    effort: float = 1.0
    working_set: int | None = None

    def __post_init__(self) -> None:
        check_positive("effort", self.effort)

    def init(self, job: Job, start: Array | None) -> State:
        return first_state(job, start)

    def update(self, job: Job, state: State) -> State:
        assert job.search.anchors is not None
        members = len(job.search.anchors)
        blocks = int(np.clip(TABLE // (members * job.width), 1, min(job.blocks, 8)))
        count, subsets = math.comb(members, job.size), None
        if count <= 2**19 * self.effort and count * job.size * blocks * job.width <= 2**32 * self.effort:
            listed = np.array(list(itertools.combinations(range(members), job.size)), np.int32)
            subsets = np.pad(listed, [(0, 0), (0, job.capacity - job.size)], "edge")
        kicks = min(400, 2**27 / (members * blocks * job.width)) * self.effort**0.5
        return _select(job, state, subsets, int(kicks), blocks)


def choose_among_optima(job: Job, state: State) -> Array:
    """The best of a state's decisions and the states' own optima, which is where a utility that jumps peaks."""
    optima = np.hstack(list(np.asarray(job.optima)))[:, : TABLE // job.weights.size]
    candidates = np.hstack([np.asarray(state.decisions)[:, np.arange(job.capacity) % job.size], optima]).T
    job = replace(job, search=replace(job.search, anchors=candidates))
    return Selection().update(job, state._replace(extra=())).decisions


def worth_table(job: Job, candidates: Array, blocks: int) -> Array:
    """The weighted worth of each candidate for each state of the first blocks."""

    def part(index: Array) -> Array:
        rows, weights = job.block(index)
        return fenced(functools.partial(table, job.worth), candidates, rows) * weights

    return jnp.moveaxis(lax.map(part, jnp.arange(blocks)), 0, 1).reshape(len(candidates), -1)


@functools.partial(jax.jit, static_argnums=4)
def _select(job: Job, state: State, subsets: Array | None, kicks: Any, blocks: int) -> State:
    members, slots = job.search.anchors, jnp.arange(job.capacity)
    assert members is not None
    worth = worth_table(job, members, blocks)
    nearest = lax.map(lambda z: ((members - z) ** 2).sum(1).argmin(), state.decisions.T)
    repeated = ((nearest == nearest[:, None]) & (slots < slots[:, None])).any(1)
    start = jnp.where(jnp.isnan(state.prices) | repeated, -1, nearest)

    def kick(index: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Forcing a random member in, and two others out, leaves the reach of single swaps.
        new, *out = noise.bits(noise.mix(job.seed, index), (3,)).astype(int) & (2**30 - 1)
        new %= len(members)
        shaken = jnp.where((slots == out[1] % job.size) | (best[0] == new), -1, best[0]).at[out[0] % job.size].set(new)
        found = swap(worth, jnp.where(index == 0, start, shaken), job.size)
        return jax.tree.map(functools.partial(jnp.where, found[1] > best[1]), found, best)

    if subsets is None:
        nothing = (start, jnp.array(-jnp.inf, float), jnp.zeros(len(members)))
        chosen, _, promise = lax.fori_loop(0, kicks + 1, kick, nothing)
    else:
        chosen, promise = _exhaust(worth, subsets, job.size), jnp.zeros(len(members))

    # The choice is checked on all the states, against the members that came nearest to being chosen.
    kept = min(len(members), max(2 * job.capacity, TABLE // job.weights.size))
    in_use = (jnp.arange(len(members))[:, None] == chosen).any(1)
    shortlist = lax.top_k(jnp.where(in_use, jnp.inf, promise), kept)[1].astype(int)
    worth = worth_table(job, members[shortlist], job.blocks)
    chosen = jnp.where(chosen >= 0, (shortlist == chosen[:, None]).argmax(1), -1)
    chosen, total, _ = swap(worth, chosen, job.size)
    cells, best, second = _top_two(worth, chosen)
    mean = total / job.weights.sum()
    return state._replace(
        decisions=members[shortlist[chosen]].T,
        prices=open_prices(job, job.size),
        worth=mean,
        missed=cell_sums((best - second)[None], cells, job.capacity)[:, 0],
        round=state.round + 1,
        converged=jnp.array(True),
        done=jnp.array(True),
        history=state.history.at[0].set(-mean),
    )


def _exhaust(worth: Array, subsets: Array, size: Any) -> Array:
    def total(subset: Array) -> Array:
        return lax.fori_loop(1, size, lambda k, best: jnp.maximum(best, worth[subset[k]]), worth[subset[0]]).sum()

    best = subsets[lax.map(total, subsets).argmax()].astype(int)
    return jnp.where(jnp.arange(len(best)) < size, best, -1)


def _top_two(worth: Array, chosen: Array) -> tuple[Array, Array, Array]:
    def absorb(k: Array, top: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cells, best, second = top
        row = jnp.where(chosen[k] >= 0, worth[chosen[k]], floor)
        return jnp.where(row > best, k, cells), jnp.maximum(row, best), jnp.clip(row, second, best)

    floor = jnp.maximum(worth.min(0), WORST)
    used = jnp.where(chosen >= 0, jnp.arange(len(chosen)) + 1, 0).max()
    return lax.fori_loop(0, used, absorb, (jnp.full(len(floor), -1, int), floor, floor))


def swap(worth: Array, chosen: Array, size: Any) -> tuple[Array, Array, Array]:
    """Fill the slots marked -1 greedily, then make the best swap until none gains.

    Returns the choice, its total, and each candidate's best gain.
    """
    slots = jnp.arange(len(chosen))

    def taken(chosen: Array) -> Array:
        return (jnp.arange(len(worth))[:, None] == chosen).any(1)

    def vacant(carry: tuple[Array, Array]) -> Array:
        return (carry[0] < 0) & (slots < size)

    def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, best = carry
        new = jnp.where(taken(chosen), -jnp.inf, jnp.maximum(worth, best).sum(1)).argmax()
        return chosen.at[vacant(carry).argmax()].set(new), jnp.maximum(best, worth[new])

    def exchange(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        chosen, last, _, _ = carry
        cells, best, second = _top_two(worth, chosen)
        # A candidate gains wherever it beats the best, and makes up for some of the loss in the cell it takes.
        made_up = jnp.clip(worth, second, best) - best
        gains = jnp.matmul(made_up, (cells[:, None] == slots).astype(float), precision="highest")
        gains += jnp.maximum(worth - best, 0).sum(1, keepdims=True)
        gains = jnp.where(taken(chosen)[:, None] | (slots >= size), -jnp.inf, gains)
        new, slot = jnp.unravel_index(gains.argmax(), gains.shape)
        total = best.sum()
        goes_on = (gains.max() > 1e-6 * abs(total)) & (total > last)
        return jnp.where(goes_on, chosen.at[slot].set(new), chosen), total, gains.max(1), goes_on

    chosen = lax.while_loop(lambda carry: vacant(carry).any(), add, (chosen, _top_two(worth, chosen)[1]))[0]
    first = (chosen, jnp.array(-jnp.inf, float), jnp.zeros(len(worth)), jnp.array(True))
    return lax.while_loop(lambda carry: carry[3], exchange, first)[:3]
