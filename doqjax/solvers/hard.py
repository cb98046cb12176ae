"""Hard steps: Lloyd's iteration on fixed states, with one gradient step for each cell in place of its optimum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import PerSlot
from doqjax.solvers import ascent
from doqjax.solvers.cells import Draft, tolls_of, totals
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar, where

FIRST_STEP, LONGEST_STEP = 0.1, 0.5
"""As shares of a decision's distance to its neighbour. A longer step would leave its cell."""
NOISE = 3e-4
"""A step that promises less than this share of its cell's loss shows rounding, and not the curvature."""
SETTLED = 2e-3
"""A design has converged if its last step gained less than this share of the loss."""


class Hard(NamedTuple):
    passes: Count  # The most. The first only measures the draft, and each further one measures a step.
    blocks: Count
    tolerance: Scalar  # A gain below this share of the loss is a stall.
    chase: Scalar = 0.0  # So is a gain below this share of the lag behind the draft to beat.
    stalls: Scalar = 4  # So many in a row end the steps.


class _Loop(NamedTuple):
    climb: ascent.Climb
    shares: PerSlot
    best: Draft
    steps: Array
    stalled: Array
    settled: Array


def settle(
    work: WorkingSet, draft: Draft, radius: PerSlot, hard: Hard, target: Scalar, steps: Scalar
) -> tuple[Draft, Array, Array]:
    """The best draft that up to `steps` steps met, how many there were, and whether they settled.

    `target` is the worth to beat.
    """
    slopes = work.model.traits.differentiable

    def step(_: Array, loop: _Loop) -> _Loop:
        climb, versus = loop.climb, loop.climb.point.T if slopes else None
        sums = totals(work, climb.trial.T, tolls_of(work, loop.shares), hard.blocks, versus=versus, slopes=slopes)
        total, mass = sums.sent.sum(), jnp.maximum(sums.mass, 1e-30)
        worth = (sums.worth - work.objective.tolls(sums.sent) * sums.sent).sum() / total
        losses, missed = abs(sums.worth) / mass, jnp.where(sums.mass > 0, sums.missed / total, -1)
        measured = Draft(climb.trial.T, loop.shares, worth, missed, climb.rate)
        gain, lag = worth - loop.best.worth, jnp.where(hard.chase > 0, hard.chase * (target - worth), 0)
        return _Loop(
            climb=_moved(work, climb, sums.gain / mass, sums.gradient.T / mass, radius, losses) if slopes else climb,
            shares=sums.sent / total + 0 * loop.shares,
            best=where(gain > 0, measured, loop.best),
            steps=loop.steps + 1,
            stalled=jnp.where(gain > jnp.maximum(hard.tolerance * abs(worth), lag), 0, loop.stalled + 1),
            settled=(gain <= SETTLED * abs(worth)) | ((loop.steps < 0) & (steps > 0)),
        )

    climb, zero = ascent.Climb.at(draft.decisions.T)._replace(rate=draft.rate), jnp.zeros((), int)
    first = _Loop(climb, draft.shares, draft._replace(worth=jnp.array(-jnp.inf, float)), zero - 1, zero, zero > 0)
    last = repeat(
        hard.passes, step, first, lambda _, loop: (loop.stalled < hard.stalls) & (loop.steps < steps * slopes)
    )
    return last.best, last.steps, last.settled


def _moved(
    work: WorkingSet, climb: ascent.Climb, gain: PerSlot, gradient: Array, radius: PerSlot, losses: PerSlot
) -> ascent.Climb:
    climb, momentum = ascent.learn(climb, gain, gradient, FIRST_STEP * radius, NOISE * losses)
    move = work.project((climb.point + climb.rate * climb.gradient).T).T - climb.point + momentum
    if work.model.traits.smooth:  # Other spaces may have no decisions between two that are far apart.
        move *= jnp.minimum(1, LONGEST_STEP * radius * ascent.dot(move, move) ** -0.5)
    return climb._replace(trial=work.project((climb.point + move).T).T)
