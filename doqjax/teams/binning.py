"""Refits the encoders of senders who see one number or a few categories, and shakes them out of a poor optimum."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.engine import noise
from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import cell_sums, pick, put
from doqjax.teams.scene import Draft, Scene
from doqjax.trees import Scalar

Labels = Int[Array, " bins"]

BINS = 1024
"""The places where a threshold may lie. Each bin holds an equal share of the states."""
CAUTION = 2.0
"""An index may serve a second interval if that gains so many times the noise of a sum over one cell."""


def refit_labels(scene: Scene, draft: Draft, first: Scalar, blocks: Count, groups: Count) -> Draft:
    """The best labels of each sender in turn. Neighbouring bins are merged until there are at most `groups`."""
    total, most = draft.labels.shape[1], max(scene.sizes)
    binned = jnp.array([sender for sender, kind in enumerate(scene.kinds) if kind == "bins"])

    def one(turn: Array, draft: Draft) -> Draft:
        sender = binned[turn]
        used, labels, valid = pick((scene.used, draft.labels, jnp.asarray(scene.valid)), sender)
        merged = -(-used // groups)

        def block(index: Array) -> Array:
            worth = scene.options(draft, sender, index) * pick(scene.work.weights, index)
            return cell_sums(worth, lax.div(pick(pick(draft.bins, index), sender), merged), total)

        sums = jnp.where(valid, scene.total(block, first, blocks, jnp.zeros((total, most))), -1e30)
        old = jnp.take(labels, jnp.arange(total) * merged + merged // 2, mode="clip")
        new = best_labels(sums, old, -(-used // merged), groups, pick(scene.ordered, sender))
        return draft._replace(labels=put(draft.labels, new[jnp.arange(total) // merged], sender))

    return lax.fori_loop(0, len(binned), one, draft)


def best_labels(sums: Float[Array, "bins indices"], old: Labels, used: Scalar, most: Count, ordered: Scalar) -> Labels:
    """Viterbi's algorithm over the first `used` bins, of which there are at most `most`.

    Labels that keep their present order change for free, so the best thresholds for that order are found exactly.
    A step back pays a toll, without which every bin would follow its own noise.
    """
    places, indices = jnp.arange(len(sums)), jnp.arange(sums.shape[1])
    live = (places < used)[:, None]
    member = (old[:, None] == indices) & live
    gains = jnp.where(live, sums - jnp.where(member, sums, 0).sum(1, keepdims=True), 0)
    position = jnp.where(member.any(0), (member * places[:, None]).sum(0) / member.sum(0), jnp.inf)
    # The noise shows in how the gain of the nearest rival differs from one bin to the next.
    rivals = jnp.where(member[1:] | (gains[1:] < -1e29), jnp.inf, abs(gains[1:] - gains[:-1])).min(1)
    jitter = jnp.where((rivals < jnp.inf) & live[1:, 0], rivals, 0).sum() / used
    toll = jnp.where(ordered, CAUTION * jitter * jnp.sqrt(used / member.any(0).sum()), 0)
    tolls = toll * (position[:, None] >= position) * (indices[:, None] != indices) + 1e-3 * toll * (
        indices[:, None] != indices
    )
    gains -= jnp.where(member, 0, 1e-6)  # In a tie, a bin keeps its label.

    def forward(at: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        best, kept = carry
        best = (best[:, None] - tolls).max(0) + pick(gains, at)
        return best, put(kept, best, at)

    def backward(step: Array, carry: tuple[Array, Labels]) -> tuple[Array, Labels]:
        ahead, labels = carry
        at = jnp.asarray(most - 1 - step, int)
        label = (pick(kept, at) - ahead).argmax()
        return pick(tolls.T, label), put(labels, label, at)

    kept = repeat(most, forward, (0 * tolls[0], 0 * sums))[1]
    labels = repeat(most, backward, (0 * tolls[0], old))[1]
    return labels[jnp.minimum(places, used - 1)]


def shaken(scene: Scene, labels: Int[Array, "senders bins"], afresh: Scalar, seed: Array) -> Array:
    """New labels for all the senders, or a change to those of one or two."""
    senders, most = scene.valid.shape
    places = jnp.arange(labels.shape[1])

    def one(labels: Labels, size: Array, used: Array, ordered: Array, seed: Array) -> Labels:
        lots = noise.uniform(seed, (8,))
        at, (a, b) = (places + 0.5) / used, (lots[:2] * size).astype(int)
        # Thresholds at uneven distances, with a shift that sets them between those of other senders. Sometimes
        # the indices go round more than once, which serves views that are correlated.
        intervals = jnp.where(style < 0.75, size, size * (1 + 2 * lots[2])).astype(int)
        gaps = jnp.exp(lots[3] ** 2 * noise.logistic(noise.mix(seed, 1), (3 * most,))) * (
            jnp.arange(3 * most) < intervals
        )
        gaps = gaps.at[0].multiply(0.5 + lots[4]).at[intervals - 1].multiply(1.5 - lots[4])
        even = (at[:, None] > jnp.cumsum(gaps)[:-1] / gaps.sum()).sum(1).clip(0, intervals - 1) % size
        random = (noise.uniform(noise.mix(seed, 2), places.shape) * size).astype(int)
        fresh = jnp.where(ordered | (style < 0.25), even, random)

        # Index a leaves its bins to a neighbour, and takes a part of those of index b.
        taken = jnp.where(labels != a, places, -1)
        before = lax.cummax(taken)
        vacated = labels[jnp.where(before < 0, (taken >= 0).argmax(), before)]
        own = (vacated == b) & (places < used)
        split = jnp.where(own & (jnp.cumsum(own) > (0.25 + lots[5] / 2) * own.sum()), a, vacated)
        swapped = jnp.where(labels == a, b, jnp.where(labels == b, a, labels))
        moved = jnp.where(noise.uniform(noise.mix(seed, 3), places.shape) * used < 1.5, random, labels)
        changed = jnp.where(ordered, jnp.where(a == b, fresh, split), jnp.where(lots[6] < 0.3, fresh, moved))
        changed = changed if scene.links is None else jnp.where((lots[7] < 0.5) & (a != b), swapped, changed)
        return jnp.where(used > 0, jnp.where(afresh, fresh, changed), labels)

    style, *picks = noise.uniform(seed, (3,))
    seeds = noise.mix(seed, 1 + jnp.arange(senders))
    new = jax.vmap(one)(labels, jnp.array(scene.sizes), scene.used, scene.ordered, seeds)
    chosen = (jnp.stack(picks)[:, None] * senders).astype(int) == jnp.arange(senders)
    return jnp.where((afresh | chosen.any(0))[:, None], new, labels)
