"""Projected ascent of many independent decisions at once, the columns of an array.

It serves a state's own optimum and a cell's. The decisions come in units in which each coordinate is about 1.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from doqjax.engine import noise
from doqjax.engine.hardware import Count, repeat
from doqjax.engine.slopes import finite
from doqjax.trees import Scalar

T = TypeVar("T")
Columns = Float[Array, "dim n"]
Each = Float[Array, " n"]
Project = Callable[[Columns], Columns]

GROWTH, SHRINKAGE = 3.0, 0.5
"""The most that a step size grows after a success, and the least that it shrinks after a failure."""
MOMENTUM = 0.9
"""The largest share of a step that is carried into the next."""
FIRST_STEP = 0.2
"""The first step, as a share of the decision's own size."""


def dot(a: Columns, b: Columns) -> Each:
    """Column by column. XLA is slow to reduce a short axis, and quick to add its rows."""
    return functools.reduce(jnp.add, a * b) if len(a) <= 16 else (a * b).sum(0)


def steepness(gradient: Columns) -> Each:
    """The 1-norm of each column, which unlike the 2-norm cannot underflow."""
    return dot(gradient, jnp.sign(gradient)) + 1e-30


class Climb(NamedTuple):
    point: Columns  # The best decisions so far.
    gradient: Columns  # At `point`.
    trial: Columns  # The decisions to try next.
    rate: Each  # Step length over gradient; 0 until the first step.

    @staticmethod
    def at(point: Columns) -> "Climb":
        return Climb(point, jnp.zeros_like(point), point, jnp.zeros_like(point[0]))


def learn(climb: Climb, gain: Each, gradient: Columns, reach: Scalar, least_gain: Scalar) -> tuple[Climb, Columns]:
    """Take in a trial's gain over the point, and its gradient. Also returns the momentum to carry on with.

    Each decision's rate follows the inverse curvature along its last step. For squared error that makes a
    step one of Lloyd's, and for a beam one of the power method. The first step has length `reach`.
    A step that promised no more than `least_gain` says nothing of the curvature.
    """
    step, better = climb.trial - climb.point, gain >= 0
    before, after = dot(climb.gradient, step), dot(gradient, step)
    bend = 2 * (gain - after)
    inverse = jnp.where(bend > 0, dot(step, step) / bend, jnp.inf)
    least = 0.05 * steepness(step) / steepness(climb.gradient)  # A cliff must not stop the climb for good.
    rate = jnp.minimum(jnp.maximum(inverse, least), climb.rate * jnp.where(better, GROWTH, SHRINKAGE))
    # On a smooth hill the gain is the mean of the two slopes, and a failure only shows that the step was too long.
    kinked = abs(gain - (before + after) / 2) > 0.03 * abs(before - after)
    gradient = jnp.where(better, gradient, jnp.where(kinked, _along_kink(climb.gradient, gradient), climb.gradient))
    point = jnp.where(better, climb.trial, climb.point)
    # A step that the projection undid was too short to reach another decision, so there the rate still grows.
    undone = (dot(step, step) == 0) & (steepness(climb.gradient) > 1e-30)
    rate = jnp.where(undone | (abs(before) > least_gain), rate, climb.rate)
    rate = jnp.where(climb.rate > 0, rate, reach / steepness(gradient))
    rate = jnp.minimum(rate, jnp.minimum(1e5 * reach / steepness(gradient), 1e37))  # Steps must stay finite.
    # Momentum carries on as far as the slope along the last step has persisted.
    persistence = jnp.where(better & (before > 0), jnp.clip(after / before, 0, MOMENTUM), 0)
    return Climb(point, gradient, point, rate), persistence * step


def _along_kink(here: Columns, there: Columns) -> Columns:
    """A failed trial may have crossed a kink. The shortest mix of the two sides' gradients runs along it."""
    scale = 1 / steepness(there - here)
    change = (there - here) * scale
    mixed = there + jnp.clip(dot(there * scale, change) / (dot(change, change) + 1e-30), 0.3, 0.7) * (here - there)
    # Opposite gradients only show an overshoot, and their mix would not move at all.
    return jnp.where(steepness(mixed) > 0.05 * steepness(here), mixed, here)


def ascend(
    evaluate: Callable[[Columns], tuple[Each, Columns]],
    project: Project,
    start: Columns,
    steps: Count,
    active: Scalar = True,
) -> tuple[Columns, Each]:
    """Follow the gradient. `evaluate` returns each column's value and gradient.

    No value falls by more than rounding. Unless `active`, nothing is evaluated and the values are minus infinity.
    """

    def step(_: Array, carry: tuple[Climb, Each]) -> tuple[Climb, Each]:
        climb, best = carry
        value, gradient = evaluate(climb.trial)
        gradient = finite(gradient)
        gain = jnp.where(value > -jnp.inf, jnp.where(best > -jnp.inf, value - best, 0), -1)
        # A gain that is lost in the value's rounding still shows in the slopes at the step's ends.
        rounding = 8 * jnp.finfo(value.dtype).eps * abs(value)
        sloped = dot(climb.gradient + gradient, climb.trial - climb.point) / 2
        gain = jnp.where(jnp.maximum(abs(gain), abs(sloped)) < rounding, jnp.where(value > -jnp.inf, sloped, -1), gain)
        # An unbounded space has no true unit, and there a decision's own size is the better guide.
        size = steepness(climb.trial)
        climb, momentum = learn(climb, gain, gradient, FIRST_STEP * jnp.where(size > 1e-20, size, 1), 0)
        moves = climb.rate * climb.gradient, momentum
        trial = lax.fori_loop(0, 2, lambda i, z: project(z + jnp.where(i == 0, *moves)), climb.point)
        return climb._replace(trial=trial), jnp.where(gain >= 0, value, best)

    climb, best = repeat(steps, step, (Climb.at(start), jnp.full_like(start[0], -jnp.inf)), lambda *_: active)
    return climb.point, best


def wander(
    gain: Callable[[Columns, Columns, T], tuple[Each, T]],
    project: Project,
    start: tuple[Columns, T],
    radius: Each,
    steps: Count,
    seed: Array,
    active: Scalar = True,
) -> tuple[Columns, T]:
    """Try random steps and keep those that gain, for utilities whose gradient is missing or misleading.

    `gain(point, trial, memo)` returns each column's gain, and a memo for its next call.
    """

    def step(index: Array, carry: tuple[Columns, T, Columns, Each]) -> tuple[Columns, T, Columns, Each]:
        point, memo, again, size = carry
        # Every other step repeats a success at twice the length, or reverses a failure.
        trial = project(point + jnp.where(index % 2 == 1, again, size * _jolt(noise.mix(seed, index), point.shape)))
        gained, memo = gain(point, trial, memo)
        # Steps grow after a success and on a plateau, so that about one in four succeeds.
        size = jnp.clip(
            size * jnp.where(gained > 0, 1.5, jnp.where(gained == 0, 1.1, 0.85)), 1e-3 * radius, 20 * radius
        )
        return jnp.where(gained > 0, trial, point), memo, (trial - point) * jnp.where(gained > 0, 2, -1), size

    return repeat(steps, step, (*start, jnp.zeros_like(start[0]), radius), lambda *_: active)[:2]


def wander_alone(
    evaluate: Callable[[Columns], Each],
    project: Project,
    start: tuple[Columns, Each],
    steps: Count,
    seed: Array,
    active: Scalar = True,
) -> tuple[Columns, Each]:
    """`wander` for columns that each have a value of their own. `start` holds the columns and their values."""

    def gain(_: Columns, trial: Columns, best: Each) -> tuple[Each, Each]:
        value = evaluate(trial)
        return jnp.where(value == best, 0, value - best), jnp.fmax(value, best)

    return wander(gain, project, start, jnp.full_like(start[1], FIRST_STEP / 2), steps, seed, active)


def _jolt(seed: Array, shape: tuple[int, ...]) -> Columns:
    """Random steps with heavy tails. Each moves between one and all of its coordinates, few more often than many."""
    direction, lots = noise.logistic(seed, shape), noise.uniform(noise.mix(seed, 1), shape)
    share = float(shape[0]) ** (2 * noise.uniform(noise.mix(seed, 2), shape[1:]) ** 2 - 2)
    moves = lots <= jnp.maximum(share, lots.min(0))
    return moves * direction * abs(direction) * jnp.exp(noise.logistic(noise.mix(seed, 3), shape[1:]))
