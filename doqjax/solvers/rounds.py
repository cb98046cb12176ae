"""One round of the default method: build a challenger, improve it, and keep it if it is better."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import best_attempt, compiled
from doqjax.engine.scoring import pick
from doqjax.solvers.cells import Draft, radius_of
from doqjax.solvers.driver import HISTORY, State
from doqjax.solvers.hard import Hard, settle
from doqjax.solvers.numbering import renumber
from doqjax.solvers.probing import Probing, probe
from doqjax.solvers.seeding import Seeding, fill, vacate
from doqjax.solvers.soft import Soft, anneal
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Numbers, Scalar, is_concrete, length, replace, where


class Move(NamedTuple):
    """How a challenger differs from the draft that it starts from."""

    relocated: Scalar = 0  # Decisions that are placed anew.
    luck: Scalar = 2.0  # How far their choice strays from those that would be missed least.
    soft_steps: Scalar = 0
    heat: Scalar = 0.0
    pace: Scalar = 1.0


class Terms(NamedTuple):
    """When a challenger wins, and when a stage ends."""

    from_start: Scalar = False  # The challenger comes from the design's start, and not from the best draft.
    slack: Scalar = 0.0  # It wins unless it is worse by more than this share of the loss.
    rounds: Scalar = 1
    gain: Scalar = 0.0  # The share of the loss that counts as a gain.
    patience: Scalar = HISTORY  # So many rounds without one end the stage.
    last: Scalar = False
    max_steps: Scalar = 2**30  # For the whole design.


class Stage(NamedTuple):
    """Rounds that are all alike, except that each draws one of the `moves`."""

    moves: Move  # Stacked on axis 0.
    seeding: Seeding
    soft: Soft
    probing: Probing
    hard: Hard
    terms: Terms
    rivals: Numbers  # A number for each challenger that runs side by side.


def _challenger(
    optimizer: optax.GradientTransformation,
    work: WorkingSet,
    stage: Stage,
    draft: Draft,
    target: Scalar,
    steps: Scalar,
    seed: Array,
) -> tuple[Draft, Array, Array]:
    """The steps, in order. Returns the challenger, how many of `steps` it took, and whether they settled."""
    move, traits = pick(stage.moves, noise.mix(seed, 1) % length(stage.moves)), work.model.traits
    is_new = jnp.isnan(draft.shares).all()
    draft = fill(work, draft, vacate(work, draft, move.relocated, move.luck, seed), stage.seeding, seed)
    draft = renumber(work, draft, is_new, stage.seeding.blocks)

    radius, soft_steps = radius_of(work, draft.decisions), jnp.where(work.jumps, 0, jnp.minimum(move.soft_steps, steps))
    if traits.differentiable:
        draft = anneal(optimizer, work, draft, radius, stage.soft, soft_steps, move.heat, move.pace, seed)
    if not traits.smooth:
        draft = probe(work, draft, radius, stage.probing, seed)
    draft, hard_steps, settled = settle(work, draft, radius, stage.hard, target, steps - soft_steps)
    return draft, soft_steps + hard_steps, settled | work.jumps


@compiled
def _round(work: WorkingSet, state: State, stage: Stage, *, optimizer: optax.GradientTransformation) -> State:
    terms, old = stage.terms, state.best
    attempt = functools.partial(
        _challenger,
        optimizer,
        work,
        stage,
        where(terms.from_start, state.start, old),
        old.worth,
        terms.max_steps - state.steps,
    )
    new, steps, settled = best_attempt(
        attempt, lambda found: found[0].worth, noise.mix(work.seed, state.round, stage.rivals)
    )
    chex.assert_trees_all_equal_shapes(new, old)

    wins = (terms.slack == jnp.inf) | (new.worth > old.worth - terms.slack * abs(old.worth))
    best = where(wins, new, old)
    idle = jnp.where(best.worth - old.worth > terms.gain * abs(best.worth), 0, state.idle + 1)
    ends = (idle >= terms.patience) | (state.tries + 1 >= terms.rounds)
    # That no state of a sample receives a decision does not show it to be spare.
    unproven = ends & terms.last & (stage.hard.blocks < work.blocks) & (best.missed < 0)
    best = best._replace(missed=jnp.where(unproven, jnp.inf, best.missed))
    return replace(
        state,
        best=best,
        stage=state.stage + ends,
        tries=jnp.where(ends, 0, state.tries + 1),
        idle=jnp.where(ends, 0, idle),
        round=state.round + 1,
        steps=state.steps + steps.astype(int),
        converged=jnp.where(wins, settled, state.converged),
        done=ends & terms.last,
        history=jnp.where(jnp.arange(HISTORY) == state.round, -best.worth, state.history),
    )


def play(optimizer: optax.GradientTransformation, work: WorkingSet, state: State, plan: Sequence[Stage]) -> State:
    """One round of the stage that the state has reached."""
    one = functools.partial(_round, work, state, optimizer=optimizer)
    if is_concrete(state.stage):
        return one(plan[int(state.stage)])
    if len({(jax.tree.structure(stage), len(stage.rivals)) for stage in plan}) == 1:  # Then one program serves all.
        return one(pick(jax.tree.map(lambda *fields: jnp.stack(fields), *plan), state.stage))
    return lax.switch(state.stage, [functools.partial(one, stage) for stage in plan])
