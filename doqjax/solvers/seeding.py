"""Seeding and relocating: empty some slots, and fill each with the decision that gains most."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, fenced, repeat
from doqjax.engine.scoring import PerState, Rows, choose, pick, put, table
from doqjax.objective import WORST
from doqjax.solvers.cells import Draft
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar

WAVES = 64
"""The most turns in which a codebook is filled. A larger one fills several slots in each, which seldom clash."""


class Seeding(NamedTuple):
    waves: Count
    blocks: Count  # The blocks that judge the candidates.


def wave_shape(work: WorkingSet) -> tuple[int, int]:
    """The slots that a wave fills, and the candidates for each. Where those are dear, there are fewer."""
    return -(
        -work.slots // WAVES
    ), 3 if work.model.traits.black_box or work.slots > 2048 else 7 if work.slots > 256 else 15


def vacate(work: WorkingSet, draft: Draft, amount: Scalar, luck: Scalar, seed: Array) -> Array:
    """A mask of `amount` slots, and of those that serve nobody.

    It favours decisions that would be missed little, and less so with more `luck`.
    """
    order = jnp.log(jnp.maximum(draft.missed, 1e-30)) + luck * jnp.log(noise.uniform(seed, (work.slots,)))
    order = jnp.where(work.in_use, order, jnp.inf)
    return (((order < order[:, None]).sum(1) < amount) | (draft.missed < 0) | jnp.isnan(draft.shares)) & work.in_use


def fill(work: WorkingSet, draft: Draft, vacant: Array, seeding: Seeding, seed: Array) -> Draft:
    """Fill the vacant slots greedily. The candidates are the optima of badly served states."""
    at_once, choices = wave_shape(work)
    slots, is_last_winner = np.arange(work.slots), np.arange(at_once * (1 + choices)) < at_once
    # A decision that leaves still counts, or a new one would only fall back into the hole that it left.
    rivals = jnp.where((vacant == work.in_use).all(), jnp.nan, 0 * draft.shares)

    def measure(index: Array, floors: Array) -> Array:
        best = choose(work.pairs, draft.decisions, work.block(index)[0], rivals, used=work.size).best
        return put(floors, jnp.maximum(best, WORST), index)

    def wave(turn: Array, carry: tuple[Rows, Array, Array, Rows]) -> tuple[Rows, Array, Array, Rows]:
        decisions, waiting, floors, winners = carry
        # The last winners are scored together with the candidates, so that the utility compiles once.
        tried = jnp.concatenate([winners, _candidates(work, floors, seeding, at_once * choices, noise.mix(seed, turn))])

        def score(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, weights = work.block(index)
            worth = table(work.pairs, tried, rows)
            floor = fenced(_raised, pick(carry[1], index), worth[:at_once], turn > 0)
            return carry[0] + jnp.maximum(worth, floor) @ weights, put(carry[1], floor, index)

        sums, floors = repeat(seeding.blocks, score, (jnp.zeros(len(tried)), floors))
        best = sums[~is_last_winner].reshape(choices, at_once).argmax(0)
        winners = jnp.take(tried, (best + 1) * at_once + np.arange(at_once), axis=0, mode="clip")
        place = (waiting & (slots < slots[:, None])).sum(1) if work.slots <= WAVES else jnp.cumsum(waiting) - 1
        fills = waiting & (place < at_once)
        decisions = jnp.where(fills[:, None], jnp.take(winners, place, axis=0, mode="clip"), decisions)
        return decisions, waiting & ~fills, floors, winners

    floors = repeat(seeding.blocks, measure, jnp.zeros_like(work.weights), lambda *_: vacant.any())
    first = (draft.decisions, vacant, floors, draft.decisions[:at_once])
    decisions, waiting, *_ = repeat(seeding.waves, wave, first, lambda _, carry: carry[1].any())
    # Under a limit on the entropy, a new decision needs a short code word to have a chance of winning states.
    new = vacant & ~waiting
    shares = jnp.where(new, 0.5 / work.size, draft.shares)
    return draft._replace(decisions=decisions, shares=shares, rate=jnp.where(new, 0, draft.rate))


def _raised(floor: PerState, winners: Array, counts: Array) -> PerState:
    return jnp.where(counts, jnp.maximum(floor, winners.max(0)), floor)


def _candidates(work: WorkingSet, floors: Array, seeding: Seeding, amount: int, seed: Array) -> Rows:
    """The optima of states drawn in proportion to their regret, one from each part of a random block."""
    index = lax.rem((seed >> 1).astype(int), jnp.minimum(seeding.blocks, work.solved).astype(int))
    weights, floor, optima = pick((work.weights, floors, work.optima), index)
    width = optima.shape[1]
    # The largest of weight / Exp(1) is a draw in proportion to the weights.
    draws = (weights * jnp.maximum(-floor, 1e-20))[:width] / -jnp.log(noise.uniform(seed, (width,)))
    parts = jnp.pad(draws, (0, -width % amount)).reshape(-1, amount)
    candidates = jnp.take(optima, (parts.argmax(0) * amount + np.arange(amount)) % width, axis=1, mode="clip").T
    if work.extras is not None:
        extras = jnp.take(
            work.extras, noise.bits(noise.mix(seed, 2), (amount,)) % len(work.extras), axis=0, mode="clip"
        )
        candidates = jnp.where(np.arange(amount)[:, None] % 2, extras, candidates)
    return candidates / work.unit
