"""Shor's r-algorithm: ascent that stretches space across each change of gradient.

It copes with kinks and with bad conditioning, at the price of a matrix for each state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from doqjax.engine.hardware import Count, compiled, hardware, repeat
from doqjax.engine.model import Flat, Model
from doqjax.engine.scoring import pick, put
from doqjax.engine.slopes import finite
from doqjax.trees import Scalar, Tree

LONGEST = 128
"""The most real numbers in a decision. Time grows with the cube of that."""
SHRINK = 0.35
"""What is left of space along a change of gradient. Shor recommends a third to a half."""
FIRST_STEP, GROWTH = 0.05, 1.3
"""In units of the decision. A step grows for as long as the slope along it stays positive."""


def steps_for(dimension: int) -> int:
    """The error falls about threefold in `dimension` dilations, and each takes about two steps."""
    return 60 + 20 * dimension


class _Walk(NamedTuple):
    point: Flat  # It may lie outside the space.
    metric: Float[Array, "dim dim"]
    slope: Flat  # The last gradient that set the direction, in the stretched space.
    direction: Flat
    step: Array
    best: Flat
    score: Array


def _unit_vector(vector: Flat) -> Flat:
    vector = vector / (abs(vector).max() + 1e-37)
    return vector * jax.lax.rsqrt((vector * vector).sum() + 1e-30)


def _walk(model: Model, unit: Flat, steps: Count, g: Tree, start: Flat) -> tuple[Flat, Array]:
    features = model.features(g)

    def step(index: Array, walk: _Walk) -> _Walk:
        inside = model.project(walk.point * unit)
        score, gradient = jax.value_and_grad(model.score)(inside, features)
        gradient, gap = finite(gradient * unit), walk.point - inside / unit
        # From outside, this cuts off no point of the space that is better than the projection.
        normal = jnp.where(abs(gap).max() > 1e-6 * abs(walk.point).max(), _unit_vector(gap), 0)
        gradient -= (jnp.maximum((gradient * normal).sum(), 0) + (gradient * _unit_vector(gradient)).sum()) * normal
        gradient = jnp.where(score > -jnp.inf, gradient, _unit_vector(walk.best / unit - walk.point))

        goes_on = (gradient * walk.direction).sum() > 0
        slope = (walk.metric * gradient[:, None]).sum(0)
        across = jnp.where(goes_on | (index == 0), 0, _unit_vector(slope - walk.slope))
        metric = walk.metric - (1 - SHRINK) * (walk.metric * across).sum(1)[:, None] * across
        slope -= (1 - SHRINK) * (slope * across).sum() * across
        direction = jnp.where(goes_on, walk.direction, (metric * _unit_vector(slope)).sum(1))
        size = jnp.minimum(walk.step * jnp.where(goes_on, GROWTH, 0.95), 1e30)
        wins = score > walk.score
        best = jnp.where(wins, inside, walk.best), jnp.where(wins, score, walk.score)
        return _Walk(
            walk.point + size * direction, metric, jnp.where(goes_on, walk.slope, slope), direction, size, *best
        )

    zeros, scalars = jnp.zeros_like(start), jnp.array([FIRST_STEP, -jnp.inf], float)
    last = repeat(steps, step, _Walk(start / unit, jnp.eye(len(start)), zeros, zeros, scalars[0], start, scalars[1]))
    return last.best, last.score


@compiled
def dilate(model: Model, unit: Flat, blocks: Tree, starts: Array, steps: Count, share: Scalar) -> tuple[Array, Array]:
    """Improve the first `share` of the `starts`, of shape (blocks, states, dim). The others score minus infinity."""
    total = starts.shape[0] * starts.shape[1]
    # A CPU takes so few states at once that their matrices stay in its cache.
    most = max(16, hardware().values // (8 * model.dimension**2))
    together = max(k for k in range(1, min(most, total if hardware().accelerator else 256) + 1) if total % k == 0)
    groups, flat = jax.tree.map(
        lambda leaf: leaf.reshape(total // together, together, *leaf.shape[2:]), (blocks, starts)
    )

    def improve(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        return put(found, jax.vmap(lambda g, z: _walk(model, unit, steps, g, z))(*pick((groups, flat), index)), index)

    first = (flat, jnp.full(flat.shape[:2], -jnp.inf, float))
    decisions, scores = repeat(len(flat), improve, first, lambda index, _: index < share * len(flat))
    return decisions.reshape(starts.shape), scores.reshape(starts.shape[:2])
