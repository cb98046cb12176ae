"""Chooses the rows that stand for many states, each with a chance that follows what it could contribute.

Rare states may carry most of a loss, and whole cells may serve them. So every state is looked at once, those
that stand out are drawn more often, and their weights make up for that exactly.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.devices import everywhere, map_states
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.scoring import PerState, Rows, choose, per_row, per_state_fenced
from doqjax.engine.states import States
from doqjax.trees import Scalar, Tree, array_library, working_dtype

USUAL = 3.0
"""A sign of importance counts once it is this many times its mean. Below that, states are drawn evenly."""
TYPICAL = 4096
"""The states that those means come from."""
MOST_IMPORTANT = 1e6
"""Such a state is all but certain to be drawn, and leaves its neighbours a weight that float32 can hold."""


class Draw(NamedTuple):
    rows: Any  # Where the states stand among all.
    weights: Any  # What they stand for.
    importance: Any  # 1 for an ordinary state, and more for one that stands out.


class Pilot(NamedTuple):
    """What a state is compared with."""

    model: Model
    decisions: Rows | None  # A few good ones. None where scoring every state is too dear.
    states: Tree  # Some ordinary ones, on axis 0.


@functools.lru_cache(8)
def shuffle(total: int, count: int) -> np.ndarray:
    """The first `count` of a permutation of range(total), repeated if need be.

    A long one steps round by the golden ratio, which costs no memory and spreads every stretch evenly.
    """
    if total <= 2**16:
        return np.resize(np.random.default_rng(0).permutation(total), count)
    step = int(total * 0.6180339887498949)
    while math.gcd(step, total) != 1:
        step += 1
    return np.arange(count) * step % total


def _apportion(amounts: Any, places: Any, xp: Any) -> Any:
    """Whole numbers that sum to `places`, in proportion to `amounts`. Integer sums are the same on every backend."""
    edges = xp.cumsum((amounts * (2**30 / amounts.sum())).astype(np.int32), dtype=np.int32).astype(np.float32)
    return xp.diff((edges / edges[-1] * places.astype(np.float32)).astype(np.int32), prepend=0)


def _owners(copies: Any, places: int, seed: Scalar, xp: Any) -> Any:
    """The row in each place, if row i has `copies[i]` places. Each stretch of places is a fair sample."""
    owners = xp.repeat(
        xp.arange(len(copies), dtype=np.int32), copies, **({} if xp is np else {"total_repeat_length": places})
    )
    return xp.roll(owners, seed % places).take(shuffle(places, places), mode="clip")


def by_weight(total: int, weights: Any, places: int, seed: Scalar) -> Any:
    """Rows in proportion to their weights, and so each with the same weight."""
    xp = array_library(weights, seed)
    if weights is None:
        return (shuffle(total, places) + xp.asarray(seed) % total) % total
    return _owners(_apportion(xp.asarray(weights), np.int32(places), xp), places, seed, xp)


def some(source: States, amount: int) -> tuple[Tree, Any]:
    """Up to `amount` checked states that stand for all, and their rows."""
    amount = min(amount, source.count)
    if source.sampler:
        return source.checked(source.draw(1, amount), 0), None
    source.check()
    rows = by_weight(source.count, source.weights, amount, np.int32(0))
    return source.rows(rows), rows


def dealt(draw: Draw, places: int, seed: Scalar) -> Draw:
    """Deal states into `places` places, in shuffled order, with the same distribution and a mean weight of 1.

    Each state that has weight gets a place. The spare places go to copies of those that matter most, which
    thereby turn up in every block.
    """
    xp = array_library(draw, seed)
    rows, weights, importance = map(xp.asarray, draw)
    stakes = weights * importance
    # The twentieth that ordinary states keep shares out the spare places where no state stands out.
    stakes = stakes - 0.95 * xp.minimum(stakes, stakes.mean())
    copies = (weights > 0) + _apportion(stakes, places - (weights > 0).sum(), xp)
    owners = _owners(copies, places, seed, xp)
    shares = (weights * (places / weights.sum()) / xp.maximum(copies, 1)).astype(working_dtype())
    return Draw(rows.take(owners, mode="clip"), shares.take(owners, mode="clip"), None)


def joined(draws: list[tuple[int, Draw]]) -> Draw:
    """One draw from those of consecutive pieces, each given with its first row."""
    xp = array_library(draws)
    parts = [(xp.asarray(draw.rows) + first, *draw[1:]) for first, draw in draws]
    return Draw(*(xp.concatenate(column) for column in zip(*parts, strict=True)))


def _signs(shared: tuple[Pilot, Array, Array], block: Tree) -> tuple[PerState, PerState | None]:
    """How far out each state lies in its most extreme column, and its best score among the pilot's decisions."""
    (model, decisions, _), centre, scale = shared
    mapped = per_row if model.factors else per_state_fenced
    extreme = mapped(lambda g: (((model.state.ravel(g) - centre) * scale) ** 2).max(), block)
    return extreme, None if decisions is None else choose(
        model.fresh_pairs(len(decisions)), decisions, model.prepared(block)
    ).best


@compiled
def screen(pilot: Pilot, states: Tree, weights: Any, scores: Any, seed: Scalar, *, amount: int) -> Draw:
    """Draw `amount` of these states. `scores` are those of a quantizer that is to be judged on them, if any."""
    model, ordinary = pilot.model, pilot.model.state.ravel(pilot.states)
    centre = ordinary.mean(0)
    scale = 1 / jnp.maximum(abs(ordinary - centre).mean(0), 1e-6 * abs(centre) + 1e-30)
    block = model.block(1 if pilot.decisions is None else len(pilot.decisions))
    extreme, best = map_states((pilot, centre, scale), states, function=_signs, block=block)
    # Only a few numbers for each state meet here, and not the states.
    extreme, best, scores, weights = jax.tree.map(_replicated, (extreme, best, scores, weights))
    some = shuffle(len(extreme), min(len(extreme), TYPICAL))
    shares = jnp.ones(len(some)) if weights is None else weights[some] + 1e-30

    def mean(values: Array) -> Array:
        return jnp.where(abs(values) < 1e30, values, 0) @ (shares / shares.sum())

    def signs(extreme: Array, best: Any, scores: Any) -> list[Array]:
        if best is None or scores is None:
            return [extreme, *(abs(each - level) for each in (best, scores) if each is not None)]
        gap = jnp.maximum(best - scores, 0)
        return [extreme, abs(best - level), gap, gap * jnp.exp(best - level) if model.traits.log else gap / abs(best)]

    typical = jax.tree.map(lambda values: values[some], (extreme, best, scores))
    level = mean(next(each for each in (*typical[1:], typical[0]) if each is not None))
    ratios = (
        sign * (1 / (mean(usual) + 1e-30))
        for sign, usual in zip(signs(extreme, best, scores), signs(*typical), strict=True)
    )
    importance = 1 + sum(jnp.where(ratio > USUAL, ratio - USUAL, 0) for ratio in ratios)
    return _thinned(weights, jnp.minimum(importance, MOST_IMPORTANT), amount, seed)


def _replicated(values: Array) -> Array:
    return everywhere(values, jnp.arange(len(values))) if jax.typeof(values).sharding.mesh.size > 1 else values


def _thinned(weights: Array | None, importance: Array, amount: int, seed: Scalar) -> Draw:
    """Deal the states into heaps, and keep two of each: one by its weight, and one by its weight times its importance.

    Without the first, an ordinary state that happened to win over an important one would get a huge weight.
    """
    total, weights = len(importance), jnp.ones(len(importance)) if weights is None else weights
    if total <= amount:
        return Draw(jnp.arange(total), weights, importance)
    heaps = max(1, amount // 2)
    turns = -(-total // heaps)

    def draw(side: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        stakes = jnp.where(side, weights * importance, weights)

        def deal(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            kept, sums = carry
            # Each turn starts at another heap, so that states which recur with a period do not share one.
            word = noise.mix(seed, turn)
            moved = jnp.arange(heaps) + ((word >> 1) % heaps).astype(int)
            rows = turn * heaps + jnp.where(moved < heaps, moved, moved - heaps)
            stake = jnp.where(rows < total, jnp.take(stakes, rows, mode="clip"), 0)
            return jnp.where(noise.uniform(word + side, (heaps,)) * (sums + stake) < stake, rows, kept), sums + stake

        return ~side, lax.fori_loop(0, turns, deal, (jnp.zeros(heaps, int), jnp.zeros(heaps)))

    rows, sums = lax.scan(draw, jnp.array(False), length=2)[1]
    own, importance = (jnp.take(each, rows, mode="clip") for each in (weights, importance))
    # A state's weight over its chance of being kept at all. One that was drawn twice splits that between its places.
    shares = 1 / (1 / sums[0] + importance / sums[1] * (1 - own / sums[0]))
    shares = jnp.where(sums[0] > 0, shares / (1 + (rows[0] == rows[1])), 0)
    return Draw(rows.ravel(), shares.ravel(), importance.ravel())
