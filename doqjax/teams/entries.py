"""Refits the code given the cells. While the other parts are held, each entry of a part is a problem of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import cell_sums, pick, put
from doqjax.engine.slopes import finite
from doqjax.solvers import ascent
from doqjax.solvers.ascent import Columns, Each
from doqjax.teams.scene import Draft, Scene, cells_of
from doqjax.trees import Scalar, replace, where

CANDIDATES = 16
"""The entries that are tried at once in every cell."""
FIRST_STEP = 0.1
"""For each coordinate, as a share of the typical distance between two entries."""
ROUNDING = 1e-5
"""A sum over many states hides a gain below this share of it, which the slopes still show."""


class Refit(NamedTuple):
    first: Scalar  # The first block.
    blocks: Count
    swaps: Scalar  # Whether to try candidates from afar.
    steps: Scalar  # Gradients to take.
    most_steps: Count
    tries: Count  # Random steps, where the gradient misleads.


def refit_code(scene: Scene, draft: Draft, refit: Refit, seed: Array) -> Draft:
    def one(part: Array, draft: Draft) -> Draft:
        entries, rate = _refit_part(scene, draft, part, refit, noise.mix(seed, part))
        return draft._replace(tables=put(draft.tables, entries.T, part), rates=put(draft.rates, rate, part))

    return lax.fori_loop(0, len(draft.tables), one, draft)


def _refit_part(scene: Scene, draft: Draft, part: Array, refit: Refit, seed: Array) -> tuple[Columns, Each]:
    work, (start, rate) = scene.work, pick((draft.tables, draft.rates), part)
    climbs = scene.book.is_differentiable(work.model)

    def project(z: Columns) -> Columns:
        return pick(scene.book.project(work.model, put(draft.tables, z.T, part)), part).T

    def block(z: Columns, scene: Scene, index: Array) -> tuple[Array, Array]:
        sent = cells_of(draft, index)
        values, received, chances = scene.outcomes(put(draft.tables, z.T, part), sent, index)
        worth, rows = scene.priced(draft, values, sent[:, None]) * chances, pick(scene.book.rows(received), part)
        both = jnp.stack([worth, chances])
        both = both.sum(-1) if rows.shape[-1] == 1 else both.reshape(2, -1)
        return worth.sum(), cell_sums(both, rows.ravel(), len(start))

    def means(z: Columns, slopes: bool) -> tuple[Each, Columns]:
        def sums(index: Array) -> tuple[Columns, Array]:
            if not slopes:
                return 0 * z, block(z, scene, index)[1]
            return jax.grad(block, has_aux=True)(z, replace(scene, slopes=True), index)

        gradient, totals = scene.total(sums, refit.first, refit.blocks, (0 * z, jnp.zeros((len(start), 2))))
        mass = jnp.maximum(totals[:, 1], 1e-30)
        return totals[:, 0] / mass, finite(gradient) / mass

    def step(index: Array, carry: tuple[ascent.Climb, Each]) -> tuple[ascent.Climb, Each]:
        """Step 0 measures the candidates, if there are any, and the next step the present entries."""
        climb, best = carry
        value, gradient = means(climb.trial, climbs)
        sloped = ascent.dot(climb.gradient + gradient, climb.trial - climb.point) / 2
        gain = value - best
        gain = jnp.where(jnp.maximum(abs(gain), abs(sloped)) < ROUNDING * abs(value), sloped, gain)
        learned, momentum = ascent.learn(climb, gain, gradient, FIRST_STEP * len(gradient), 1e-9 * abs(value))
        # A jump from a candidate says nothing of the curvature.
        jumped, wins = index <= refit.swaps, (index == 0) | (value >= best)
        first = FIRST_STEP * len(gradient) / ascent.steepness(gradient)
        fresh = jnp.where(climb.rate > 0, climb.rate, jnp.where(ascent.steepness(gradient) > 1e-20, first, 0))
        point, slope = where(wins, (climb.trial, gradient), (climb.point, climb.gradient))
        landed = ascent.Climb(point, slope, point, fresh)
        climb = where(jumped, landed, learned)
        trial = project(climb.point + climb.rate * climb.gradient + jnp.where(jumped, 0, momentum))
        best = jnp.where(jnp.where(jumped, wins, gain >= 0), value, best)
        return climb._replace(trial=jnp.where(index < refit.swaps, start.T, trial)), best

    winners, used = repeat(
        1, lambda *_: _winners(scene, draft, part, refit, seed), (start, rate == rate), lambda *_: refit.swaps > 0
    )
    start = jnp.where(used[:, None], start, winners)
    steps = refit.swaps + (refit.steps if climbs else jnp.minimum(refit.steps, 1))
    first = ascent.Climb.at(winners.T)._replace(rate=rate)
    climb, best = repeat(refit.most_steps, step, (first, 0 * rate), lambda index, _: index < steps)
    if work.model.traits.smooth or scene.book.is_finite:
        return climb.point, jnp.where(ascent.steepness(climb.gradient) > 1e-20, climb.rate, 0)

    def gain(_: Columns, trial: Columns, best: Each) -> tuple[Each, Each]:
        value = means(trial, False)[0]
        return value - best, jnp.fmax(value, best)

    radius = jnp.full_like(best, FIRST_STEP) * 0.1 ** noise.uniform(seed, (1,))
    return ascent.wander(gain, project, (climb.point, best), radius, refit.tries, seed, refit.steps > 0)[0], 0 * rate


def _winners(scene: Scene, draft: Draft, part: Array, refit: Refit, seed: Array) -> tuple[Array, Array]:
    """The best candidate for each entry, and whether any state leads to that entry."""
    book, pool = scene.book, pick(scene.book.candidates, part)
    if not book.is_finite:
        pool = jnp.take(pool, noise.bits(seed, (CANDIDATES,)) % len(pool), 0, mode="clip")

    def block(index: Array) -> Array:
        sent, (rows, weights) = cells_of(draft, index), scene.work.block(index)
        if book.is_joint:
            values = scene.values_for_all(pool * book.unit, rows)
        else:
            entries = book.entries(draft.tables, scene.arrivals(sent[:, None], noise.mix(seed, index))[:, 0])
            values = scene.values_of(lambda z: put(entries, z[:, None] + 0 * entries[0], part), pool, rows)
        worth = jnp.concatenate([scene.priced(draft, values, sent[:, None]) * weights, weights[None]])
        return cell_sums(worth, pick(book.rows(sent), part), draft.tables.shape[1])

    sums = scene.total(block, refit.first, refit.blocks, jnp.zeros((draft.tables.shape[1], len(pool) + 1)))
    if not book.is_joint:
        sums = sums if scene.links is None else pick(scene.links, part).T @ sums
        return pool[sums[:, :-1].argmax(1)], sums[:, -1] > 0
    sums, axes = sums.reshape(*scene.sizes, -1), np.arange(len(scene.sizes))
    for axis, size in enumerate(scene.sizes if scene.links is not None else ()):
        sums = jnp.moveaxis(jnp.tensordot(scene.links[axis, :size, :size], sums, (0, axis)), 0, axis)  # type: ignore[index]
    # Indices that never occur together get what suits each of them alone.
    alone = sum(sums.sum(tuple(np.delete(axes, axis)), keepdims=True) for axis in axes)
    used = sums[..., -1:] > 0
    return pool[jnp.where(used, sums, alone)[..., :-1].argmax(-1).ravel()], used.ravel()
