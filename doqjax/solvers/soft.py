"""Soft ascent: optax steps on fresh batches of states, whose cells random errors blur."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import Blur, PerSlot, Rows
from doqjax.solvers import ascent
from doqjax.solvers.cells import Draft, tolls_of, totals
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar

PROBE = 0.1
"""The share of its radius that a decision looks ahead, to find the part of the gradient that the space allows."""
APART = 3.0
"""Cells stand apart where the runner-up is worse by more than this many times the loss. No blur should join them."""
CALM = 0.3
"""In this last share of the steps the pace fades faster, so that the batches' noise averages out."""
MEMORY = 0.9
"""How much of the old shares of the indices a step keeps, since one batch measures them poorly."""


def decision_adam(learning_rate: float = 0.05, b1: float = 0.8, b2: float = 0.95) -> optax.GradientTransformation:
    """Adam with one step size for each decision, a row of the parameters.

    Adam's own step sizes, one for each coordinate, turn a step along a budget into one across it, which the
    projection then cancels.
    """

    def init(params: Any) -> Any:
        return jnp.zeros_like(params), jnp.zeros_like(params[:, :1]), jnp.zeros(())

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        mean, square, seen = state
        mean = optax.incremental_update(updates, mean, 1 - b1)
        square = optax.incremental_update((updates**2).sum(1, keepdims=True), square, 1 - b2)
        seen = optax.incremental_update(1.0, seen, 1 - b2)
        return mean * lax.rsqrt(square / seen + 1e-30), (mean, square, seen)

    return optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate))


class Soft(NamedTuple):
    steps: Count  # The most.
    blocks: Count  # In each step.


def anneal(
    optimizer: optax.GradientTransformation,
    work: WorkingSet,
    draft: Draft,
    radius: PerSlot,
    soft: Soft,
    steps: Scalar,
    heat: Scalar,
    pace: Scalar,
    seed: Array,
) -> Draft:
    """Take `steps` steps, in which the blur, at first `heat` times the runner-up's lag, and the `pace` fade to 0."""
    margin = jnp.minimum(jnp.maximum(draft.missed, 0).sum(), APART * abs(draft.worth))
    blur, words = jnp.where(heat > 0, heat * margin, 0), noise.bits(seed, (work.width,))

    def step(index: Array, carry: tuple[Rows, PerSlot, Any]) -> tuple[Rows, PerSlot, Any]:
        decisions, shares, state = carry
        left = 1 - index / steps
        errors = Blur(blur * left**2, noise.bits(noise.mix(seed, index), (work.slots,)), words)
        sums = totals(work, decisions, tolls_of(work, shares), soft.blocks, first=index * soft.blocks, blur=errors)
        rate = (PROBE * radius / ascent.steepness(sums.gradient.T))[:, None]
        allowed = (
            (work.project(decisions + rate * sums.gradient) - decisions)
            / rate
            * radius[:, None]
            / (sums.mass.max() + 1e-30)
        )
        updates, state = optimizer.update(-jnp.clip(allowed, -1e15, 1e15), state, decisions)
        if work.objective.limits:
            shares = optax.incremental_update(sums.sent / (sums.sent.sum() + 1e-30), shares, 1 - MEMORY)
        return (
            work.project(decisions + updates * (pace * left * jnp.minimum(1, left / CALM) * radius)[:, None]),
            shares,
            state,
        )

    first = (draft.decisions, draft.shares, optimizer.init(draft.decisions))
    decisions, shares, _ = repeat(soft.steps, step, first, lambda index, _: index < steps)
    return draft._replace(decisions=decisions, shares=shares)
