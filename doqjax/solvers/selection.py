"""The best subset of a finite set: facility location on a table of candidates by states."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.checks import check_positive
from doqjax.engine import noise
from doqjax.engine.hardware import Count, best_attempt, compiled, count, hardware, repeat
from doqjax.engine.scoring import Rows, cell_sums, table
from doqjax.objective import WORST
from doqjax.solvers.driver import State, first_state
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Numbers, Scalar, replace, where

Worth = Float[Array, "candidates states"]
Chosen = Int[Array, " slots"]  # A candidate for each slot, or -1.

TABLE = 2**24
"""The most entries of a table, unless one block of states needs more."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """The default for a finite set: every subset where that is cheap, otherwise greedy choice and swaps.

    Attributes:
        effort: Scales what counts as cheap, and how often the swaps start again.
        working_set: The most states to design on.

    Example:
        >>> pair = doq.design(problem.restrict(quantizer.decisions), states, 2, method=doq.methods.Selection(effort=2))
    """

    effort: float = 1.0
    working_set: int | None = None

    def __post_init__(self) -> None:
        check_positive("effort", self.effort)

    def init(self, work: WorkingSet, start: Rows | None) -> State:
        return first_state(work, start)

    def update(self, work: WorkingSet, state: State, warm: bool = False) -> State:
        assert work.extras is not None
        members = len(work.extras)
        blocks = int(np.clip(TABLE // (members * work.width), 1, min(work.blocks, 8)))
        ways, subsets = math.comb(members, work.size), None
        if ways <= 2**19 * self.effort and ways * work.size * blocks * work.width <= 2**32 * self.effort:
            listed = np.array(list(itertools.combinations(range(members), work.size)), np.int32)
            subsets = np.pad(listed, [(0, 0), (0, work.slots - work.size)], "edge")
        kicks = min(400, 2**27 / (members * blocks * work.width)) * self.effort**0.5
        return _select(work, state, subsets, count(-(-kicks // hardware().rivals)), blocks=blocks)


def worth_table(work: WorkingSet, candidates: Rows, blocks: int) -> Worth:
    """The weighted worth of each candidate for each state of the first blocks."""

    def part(index: Array) -> Array:
        rows, weights = work.block(index)
        return table(work.pairs, candidates, rows) * weights

    return jnp.moveaxis(lax.map(part, jnp.arange(blocks)), 0, 1).reshape(len(candidates), -1)


class Subset(NamedTuple):
    chosen: Chosen
    total: Array
    promise: Array  # Each candidate's best gain by a swap.


@compiled
def _select(work: WorkingSet, state: State, subsets: Numbers, kicks: Count, *, blocks: int) -> State:
    assert work.extras is not None
    members, slots = work.extras / work.unit, jnp.arange(work.slots)
    worth = worth_table(work, members, blocks)
    nearest = lax.map(lambda z: ((members - z) ** 2).sum(1).argmin(), state.best.decisions)
    repeated = ((nearest == nearest[:, None]) & (slots < slots[:, None])).any(1)

    def kick(index: Array, best: Subset) -> Subset:
        def attempt(seed: Array) -> Subset:
            # Forcing a random member in, and two others out, leaves the reach of single swaps.
            new, *out = noise.bits(seed, (3,)).astype(int) & (2**30 - 1)
            new %= len(members)
            shaken = jnp.where((slots == out[1] % work.size) | (best.chosen == new), -1, best.chosen)
            return swap(worth, shaken.at[out[0] % work.size].set(new), work.size, changes=4)

        found = best_attempt(
            attempt, lambda subset: subset.total, noise.mix(work.seed, index, jnp.arange(hardware().rivals))
        )
        return where(found.total > best.total, found, best)

    if subsets is None:
        first = swap(worth, jnp.where(jnp.isnan(state.best.shares) | repeated, -1, nearest), work.size)
        chosen, _, promise = repeat(kicks, kick, first)
    else:
        chosen, promise = _exhaust(worth, subsets, work.size), jnp.zeros(len(members))

    # The choice is checked on all the states, against the members that came nearest to being chosen.
    kept = min(len(members), max(2 * work.slots, TABLE // work.weights.size))
    shortlist = lax.top_k(jnp.where(_taken(worth, chosen), jnp.inf, promise), kept)[1].astype(int)
    worth = worth_table(work, members[shortlist], work.blocks)
    chosen, total, _ = swap(worth, jnp.where(chosen >= 0, (shortlist == chosen[:, None]).argmax(1), -1), work.size)
    cells, best, second = _top_two(worth, chosen)
    mean, missed = total / work.weights.sum(), cell_sums((best - second)[None], cells, work.slots)[:, 0]
    shares = jnp.where(work.in_use, 1 / work.size, jnp.nan)
    draft = state.best._replace(decisions=members[shortlist[chosen]], shares=shares, worth=mean, missed=missed)
    yes = jnp.array(True)
    return replace(
        state, best=draft, round=state.round + 1, converged=yes, done=yes, history=state.history.at[0].set(-mean)
    )


def _exhaust(worth: Worth, subsets: Array, size: Scalar) -> Chosen:
    def total(subset: Array) -> Array:
        return lax.fori_loop(
            1, _length(len(subset), size), lambda k, best: jnp.maximum(best, worth[subset[k]]), worth[subset[0]]
        ).sum()

    together = hardware().values // worth.shape[1] if hardware().accelerator else None
    best = subsets[lax.map(total, subsets, batch_size=together).argmax()].astype(int)
    return jnp.where(jnp.arange(len(best)) < size, best, -1)


def _length(fixed: int, otherwise: Scalar) -> Scalar:
    """A loop's length, which is fixed on an accelerator."""
    return fixed if hardware().accelerator else otherwise


def _taken(worth: Worth, chosen: Chosen) -> Array:
    return (jnp.arange(len(worth))[:, None] == chosen).any(1)


def _top_two(worth: Worth, chosen: Chosen) -> tuple[Array, Array, Array]:
    def absorb(k: Array, top: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cells, best, second = top
        row = jnp.where(chosen[k] >= 0, worth[chosen[k]], floor)
        return jnp.where(row > best, k, cells), jnp.maximum(row, best), jnp.clip(row, second, best)

    floor = jnp.maximum(worth.min(0), WORST)
    used = jnp.where(chosen >= 0, jnp.arange(len(chosen)) + 1, 0).max()
    return lax.fori_loop(0, _length(len(chosen), used), absorb, (jnp.full(len(floor), -1, int), floor, floor))


def swap(worth: Worth, chosen: Chosen, size: Scalar, changes: int | None = None) -> Subset:
    """Fill the slots marked -1 greedily, then make the best swap until none gains.

    About `changes` slots are expected to change, or else all of them.
    """
    slots, changes = jnp.arange(len(chosen)), changes or len(chosen)

    def vacant(chosen: Chosen) -> Array:
        return (chosen < 0) & (slots < size)

    def add(_: Array, carry: tuple[Chosen, Array]) -> tuple[Chosen, Array]:
        chosen, best = carry
        new = jnp.where(_taken(worth, chosen), -jnp.inf, jnp.maximum(worth, best).sum(1)).argmax()
        return chosen.at[vacant(chosen).argmax()].set(new), jnp.maximum(best, worth[new])

    def exchange(_: Array, carry: tuple[Subset, Array]) -> tuple[Subset, Array]:
        chosen, last, _ = carry[0]
        cells, best, second = _top_two(worth, chosen)
        # A candidate gains wherever it beats the best, and makes up for some of the loss in the cell it takes.
        gains = (jnp.clip(worth, second, best) - best) @ (cells[:, None] == slots).astype(float)
        gains += jnp.maximum(worth - best, 0).sum(1, keepdims=True)
        gains = jnp.where(_taken(worth, chosen)[:, None] | (slots >= size), -jnp.inf, gains)
        new, slot = jnp.unravel_index(gains.argmax(), gains.shape)
        total = best.sum()
        goes_on = (gains.max() > 1e-6 * abs(total)) & (total > last)
        return Subset(jnp.where(goes_on, chosen.at[slot].set(new), chosen), total, gains.max(1)), goes_on

    chosen = repeat(changes, add, (chosen, _top_two(worth, chosen)[1]), lambda _, carry: vacant(carry[0]).any())[0]
    first = Subset(chosen, jnp.array(-jnp.inf, float), jnp.zeros(len(worth)))
    return repeat(_length(3 * changes, 2**30), exchange, (first, jnp.array(True)), lambda _, carry: carry[1])[0]
