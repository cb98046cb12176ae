"""Projected ascent of many independent decisions at once, the columns of an array.

It serves a state's own optimum and a cell's. Lengths are measured in `unit`s, one for each row.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from doqjax.solvers import noise

Project = Callable[[Array], Array]


def dot(a: Array, b: Array) -> Array:
    """Column by column. XLA is slow to reduce a short axis, and quick to add its rows."""
    return functools.reduce(jnp.add, a * b) if len(a) <= 16 else (a * b).sum(0)


def steepness(gradient: Array) -> Array:
    """The 1-norm of each column, which unlike the 2-norm cannot underflow."""
    return dot(gradient, jnp.sign(gradient)) + 1e-30


class Climb(NamedTuple):
    point: Array  # The best decisions so far.
    gradient: Array  # At `point`, per unit.
    trial: Array  # The decisions to try next.
    rate: Array  # Step length over gradient; 0 until the first step.

    @staticmethod
    def at(point: Array) -> "Climb":
        return Climb(point, jnp.zeros_like(point), point, jnp.zeros_like(point[0]))


def judge(climb: Climb, gain: Array, gradient: Array, unit: Array, reach: Any, least_gain: Any) -> tuple[Climb, Array]:
    """Learn from a trial's gain over the point and its gradient. Returns the momentum to carry on with.

    Each decision's rate follows the inverse curvature along its last step. For squared error that makes a
    step one of Lloyd's, and for a beam one of the power method. The first step has length `reach`.
    A step that promised no more than `least_gain` says nothing of the curvature.
    """
    step, better = (climb.trial - climb.point) / unit, gain >= 0
    before, after = dot(climb.gradient, step), dot(gradient, step)
    bend = 2 * (gain - after)
    inverse = jnp.where(bend > 0, dot(step, step) / bend, jnp.inf)
    least = 0.05 * steepness(step) / steepness(climb.gradient)  # A cliff must not stop the climb for good.
    rate = jnp.minimum(jnp.maximum(inverse, least), climb.rate * jnp.where(better, 3, 0.5))
    # A failed trial may have crossed a kink. The shortest mix of the two sides' gradients runs along it.
    scale = 1 / steepness(gradient - climb.gradient)
    change = (gradient - climb.gradient) * scale
    share = jnp.clip(dot(gradient * scale, change) / (dot(change, change) + 1e-30), 0.3, 1)
    mixed = gradient + share * (climb.gradient - gradient)
    # Opposite gradients only show an overshoot, and their mix would not move at all.
    mixed = jnp.where(steepness(mixed) > 0.05 * steepness(climb.gradient), mixed, climb.gradient)
    gradient = jnp.where(better, gradient, mixed)
    point = jnp.where(better, climb.trial, climb.point)
    # A step that the projection undid was too short to reach another decision, so there the rate still grows.
    undone = (dot(step, step) == 0) & (steepness(climb.gradient) > 1e-30)
    rate = jnp.where(undone | (abs(before) > least_gain), rate, climb.rate)
    rate = jnp.where(climb.rate > 0, rate, reach / steepness(gradient))
    rate = jnp.minimum(rate, jnp.minimum(1e5 * reach / steepness(gradient), 1e37))
    # Momentum carries on as far as the slope along the last step has persisted.
    return Climb(point, gradient, point, rate), jnp.where(
        better & (before > 0), jnp.clip(after / before, 0, 0.9), 0
    ) * step * unit


def ascend(
    evaluate: Callable[[Array], tuple[Array, Array]], project: Project, start: Array, unit: Array, steps: Any
) -> tuple[Array, Array]:
    """Follow the gradient. `evaluate` returns each column's value and gradient.

    No value falls by more than rounding. Without steps nothing is evaluated, and the values are minus infinity.
    """

    def reach(z: Array) -> Array:
        # An unbounded space has no true unit, and there a decision's own size is the better guide.
        size = steepness(z / unit)
        return 0.2 * jnp.where(size > 1e-20, size, 1)

    def step(_: Array, carry: tuple[Climb, Array]) -> tuple[Climb, Array]:
        climb, best = carry
        value, gradient = evaluate(climb.trial)
        gradient = tame(gradient * unit, 1e30)
        gain = jnp.where(value > -jnp.inf, jnp.where(best > -jnp.inf, value - best, 0), -1)
        # A gain that is lost in the value's rounding still shows in the slopes at the step's ends.
        rounding = 8 * jnp.finfo(value.dtype).eps * abs(value)
        sloped = dot(climb.gradient + gradient, (climb.trial - climb.point) / unit) / 2
        gain = jnp.where(jnp.maximum(abs(gain), abs(sloped)) < rounding, jnp.where(value > -jnp.inf, sloped, -1), gain)
        climb, momentum = judge(climb, gain, gradient, unit, reach(climb.trial), 0)
        moves = climb.rate * climb.gradient * unit, momentum
        trial = lax.fori_loop(0, 2, lambda i, z: project(z + jnp.where(i == 0, *moves)), climb.point)
        return climb._replace(trial=trial), jnp.where(gain >= 0, value, best)

    climb, best = lax.fori_loop(0, steps + (steps > 0), step, (Climb.at(start), jnp.full_like(start[0], -jnp.inf)))
    return climb.point, best


def wander(
    evaluate: Callable[[Array], Array], project: Project, start: Array, unit: Array, steps: Any, seed: Array
) -> tuple[Array, Array]:
    """Try random steps and keep those that gain, for utilities whose gradient is missing or misleading."""

    def step(index: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        point, trial, best, radius = carry
        value = evaluate(trial)
        better = value > best
        radius = jnp.minimum(radius * jnp.where(better, 1.5, jnp.where(value == best, 1.1, 0.85)), 2)
        moved = jnp.where(better, trial, point)
        # Every other step repeats a success at twice the length, or reverses a failure.
        again = moved + (trial - point) * jnp.where(better, 2, -1)
        fresh = moved + radius * unit * jolt(noise.mix(seed, index), point.shape)
        return moved, project(jnp.where(index % 2 == 1, again, fresh)), jnp.fmax(value, best), radius

    first = (start, start, jnp.full_like(start[0], -jnp.inf), jnp.full_like(start[0], 0.1))
    point, _, best, _ = lax.fori_loop(0, steps + 1, step, first)
    return point, best


def jolt(seed: Array, shape: tuple[int, ...]) -> Array:
    """Random steps with heavy tails, so that some move far and some move in one coordinate only."""
    direction = noise.logistic(seed, shape)
    return direction * abs(direction) * jnp.exp(noise.logistic(noise.mix(seed, 1), shape[1:]))


def tame(gradient: Array, limit: float) -> Array:
    """Gradients that are NaN count as 0, and infinite ones as `limit`."""
    return jnp.where(jnp.isnan(gradient), 0, jnp.clip(gradient, -limit, limit))
