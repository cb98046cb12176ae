"""First tables: k-means, part after part, on what the parts before have left of the states' best points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from doqjax.engine import noise
from doqjax.engine.hardware import compiled, repeat
from doqjax.engine.scoring import PerState, Rows, cell_sums, choose_in, per_state, per_state_fenced, pick, put, spread
from doqjax.parts.batches import Batch, Batches
from doqjax.parts.code import Parts, Point, Points
from doqjax.parts.structure import Masks
from doqjax.solvers import ascent
from doqjax.trees import Scalar, Tree, replace

CLIMBS = 12
"""Steps from a point towards a state's optimum. The targets need only be near it."""
LLOYD_STEPS = 16
"""The training that follows does the rest."""
NEAR_ENOUGH = 0.5
"""A climb that gains this share of what the state's known optimum gains has found the same peak."""
ALIGNMENTS, SETTLED = 5, 1e-3
"""The targets are aligned with each other so many times, unless they move by less than this mean square."""
FRESH = 2
"""Where states are few for the entries, parts take turns among so many subsets, and not each fit the same noise."""


class Seeded(NamedTuple):
    code: Parts
    reach: Float[Array, " parts"]  # The typical distance, in units, that is left to the best point within each part.
    loss: Scalar  # On the states that were read, with each part's nearest entry.
    unseen: Scalar  # What every loss on the working set lacks, where its U(g) is rough.


def _climbed(data: Batches, code: Parts, start: Points, score: Tree, steps: int) -> tuple[Points, PerState]:
    """Ascend `score(feasible points)`, which returns values and gradients."""
    unit = data.unit[:, None]

    def evaluate(z: Points) -> tuple[PerState, Points]:
        values, slopes = score(z * unit)
        return values, slopes * unit

    def project(z: Points) -> Points:
        return per_state_fenced(code.decoder.project, z * unit) / unit

    found, values = ascent.ascend(evaluate, project, project(start / unit), steps)
    return found * unit, values


def _centre(data: Batches, code: Parts, batch: Batch) -> Point:
    """About the best single point."""
    known = jnp.isfinite(batch.optima).all(0) * batch.weights
    mean = jnp.nan_to_num(batch.optima) @ known / known.sum()
    if not data.smooth:
        return mean

    def worth(z: Points) -> tuple[PerState, Points]:
        values, slopes = data.slopes(code.decoder.finish, jnp.broadcast_to(z, batch.optima.shape), batch)
        return values.sum(keepdims=True), slopes.sum(1, keepdims=True)

    return _climbed(data, code, mean[:, None], worth, 4 * CLIMBS)[0][:, 0]


def _targets(data: Batches, code: Parts, batch: Batch, points: Points) -> Points:
    """Each state's best point. Where many are as good, as a beam's phases are, it is the one nearest to `points`."""
    known = jnp.where(jnp.isfinite(batch.optima), batch.optima, points)
    if not data.smooth:
        return known
    model, features = data.work.model, batch.rows.prepared

    def score(z: Point, features: Tree) -> Array:
        return model.score(code.decoder.finish(z), features)

    steps = CLIMBS if code.decoder.rule is None else 4 * CLIMBS  # A rule's known points are only random ones.
    found, after = _climbed(data, code, points, lambda z: per_state(jax.value_and_grad(score), z, features), steps)
    before, best = lax.map(
        lambda z: per_state(lambda z, g: score(code.decoder.project(z), g), z, features), jnp.stack([points, known])
    )
    return jnp.where(after - before >= NEAR_ENOUGH * (best - before), found, known)


def _main_directions(points: Float[Array, "batches dim states"]) -> Array:
    """The points with each principal direction weighted by its variance."""
    flat = jnp.moveaxis(points, 1, 0).reshape(points.shape[1], -1)
    mean = flat.mean(1, keepdims=True)
    covariance = (flat - mean) @ (flat - mean).T / flat.shape[1]
    return mean + covariance @ (points - mean) * (jnp.trace(covariance) / ((covariance**2).sum() + 1e-30))


def _nearest(entries: Rows, size: Scalar, left: Points) -> tuple[Array, PerState]:
    tolls = jnp.where(np.arange(len(entries)) < size, (entries**2).sum(1), jnp.nan)
    cells, best, _ = choose_in(2 * entries @ left, tolls)
    return cells, (left**2).sum(0) - best


def _k_means(left: Array, weights: Array, size: Scalar, slots: int, seed: Array) -> Rows:
    """`left` has shape (batches, dim, states), and `weights` (batches, states)."""
    mean = jnp.einsum("bds,bs->d", left, weights) / weights.sum()
    left = left - mean[:, None]

    def rows(numbers: Array) -> Rows:
        return left[numbers // weights.shape[1], :, numbers % weights.shape[1]]

    def step(index: Array, entries: Rows) -> Rows:
        def add(sums: Array, batch: tuple[Points, PerState]) -> tuple[Array, PerState]:
            left, weights = batch
            cells, errors = _nearest(entries, size, left)
            return sums + cell_sums(jnp.concatenate([left * weights, weights[None]]), cells, slots), errors * weights

        sums, errors = lax.scan(add, jnp.zeros((slots, len(mean) + 1)), (left, weights))
        # An entry that no state chose moves to a badly served one.
        drawn = (noise.bits(noise.mix(seed, index), (4, slots)) % weights.size).astype(int)
        worst = jnp.take_along_axis(drawn, errors.ravel()[drawn].argmax(0)[None], 0)[0]
        return jnp.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], rows(worst))

    # In many dimensions the shortest entry would win most states, so they all start with one length.
    first = rows(jnp.arange(slots) % weights.size)
    first = first * lax.rsqrt((first**2).sum(1, keepdims=True) + 1e-30) * abs(left).mean()
    return lax.fori_loop(0, LLOYD_STEPS, step, first) + mean


@compiled
def seed(data: Batches, code: Parts, masks: Masks, *, batches: int) -> Seeded:
    """Fill the tables of `code` from the first so many batches."""
    (parts, slots, _), unit = code.entries.shape, data.unit[:, None]
    sample, unseen = lax.map(data.solved, jnp.arange(batches))
    centre, sizes = masks.tied_centre(_centre(data, code, pick(sample, 0))), jnp.asarray(code.sizes)
    subsets = FRESH if batches % FRESH == 0 and 16 <= batches * data.width / slots <= 16 * parts else 1

    def climb(points: Array) -> Array:
        return lax.map(lambda each: _targets(data, code, *each), (sample, points))

    def align(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Climb again from the targets' main directions, which packs them into fewer."""
        starts, before, _ = carry
        targets = climb(starts)
        moved = ((targets - before) / unit) ** 2
        return centre[:, None] + _main_directions((targets - centre[:, None]) / unit) * unit, targets, moved.mean()

    def fit(part: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        entries, points, targets = carry
        # The first part brings the points much nearer, which settles which of many optima is the nearest.
        targets = lax.cond(part == 1, climb, lambda _: targets, points)
        left = (targets - points) / unit * masks.own[part, :, None]
        some, weights = (x.reshape(subsets, -1, *x.shape[1:])[part % subsets] for x in (left, sample.weights))
        table = _k_means(some, weights + 1e-20, sizes[part], slots, noise.mix(data.work.seed, part))
        moves = lax.map(lambda left: spread(table, _nearest(table, sizes[part], left)[0]), left)
        return put(entries, table * data.unit, part), points + moves * unit, targets

    start = jnp.broadcast_to(centre[:, None], sample.optima.shape)
    _, targets, _ = repeat(ALIGNMENTS, align, (start, sample.optima, jnp.ones(())), lambda _, last: last[2] > SETTLED)
    entries, points, targets = lax.fori_loop(0, parts, fit, (code.entries, start, targets))
    errors = jnp.einsum("bds,bs->d", ((targets - points) / unit) ** 2, sample.weights) / sample.weights.sum()
    loss = -lax.map(lambda each: data.worths(code.decoder, *each), (points, sample)).sum() / sample.weights.sum()
    code = replace(code, centre=centre, entries=masks.seeded(entries, centre))
    return Seeded(code, jnp.sqrt(masks.free @ errors), loss, unseen.sum() / sample.weights.sum())
