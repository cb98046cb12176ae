"""One round of a team's design: refit the prices, the code and the encoders in turn, and keep the best draft."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, compiled, repeat
from doqjax.solvers.driver import HISTORY
from doqjax.teams import binning, prices
from doqjax.teams.entries import Refit, refit_code
from doqjax.teams.scene import Draft, Scene, measure, quoted
from doqjax.trees import Scalar, Tree, is_concrete, where

STEPS, FIRST_STEPS = 3, 8
"""Gradients for the code in one turn, and in the first turn after the cells were shaken."""


class Stage(NamedTuple):
    """Rounds that are all alike."""

    rounds: Scalar
    turns: Count  # In each round.
    blocks: Count  # That a turn sees. A round is always judged on all.
    groups: Count  # The most bins that a turn tells apart.
    tries: Count  # Random steps for a code whose gradient misleads.
    training: Count  # Steps for the networks in a turn.
    begin: Scalar  # How far their training has come at the start of the stage, and at its end.
    end: Scalar
    shakes: Scalar  # 0 goes on from the last draft, 1 shakes the best one's cells, and 2 draws new cells.
    moves_code: Scalar
    refits: Scalar  # Whether the code is also fitted to hard cells, and not only trained with the networks.
    tightens: Scalar  # No price falls, and the stage ends as soon as the limits are met.
    gain: Scalar  # A round that changes the merit by less than this share of the loss is idle.
    movement: Scalar  # So is one in which the decisions' squared movements sum to no more than this.
    patience: Scalar  # So many idle rounds in a row end the stage.


class State(NamedTuple):
    """A team's progress. Only arrays, so `flax.serialization` can save it."""

    best: Draft
    last: Draft
    stage: Scalar
    tries: Scalar  # Rounds in this stage.
    idle: Scalar
    round: Scalar
    steps: Scalar
    converged: Scalar
    done: Scalar
    history: Array


def _refit_encoders(scene: Scene, draft: Draft, stage: Stage, tries: Scalar, first: Scalar, seed: Array) -> Draft:
    if "bins" in scene.kinds:
        draft = binning.refit_labels(scene, draft, first, stage.blocks, stage.groups)
    if "network" in scene.kinds:
        from doqjax.teams.training import Training, refit_networks  # flax is slow to import.

        begin, end = (stage.begin + (stage.end - stage.begin) * at / stage.rounds for at in (tries, tries + 1))
        draft = refit_networks(scene, draft, Training(stage.training, begin, end, stage.moves_code), seed)
    if "search" in scene.kinds:
        cells = lax.map(lambda index: scene.options(draft, 0, index).argmax(0), jnp.arange(scene.work.blocks))
        # The lengths of the code words that the search went by are its only parameters.
        draft = draft._replace(bins=cells[:, None], networks=(quoted(draft.shares)[0],))
    return draft


def _is_better(scene: Scene, new: Draft, old: Draft, scales: Array, strictly: Scalar) -> Array:
    """While the search goes on, a draft need not meet its limits yet. In the end, that comes first."""
    if not scene.work.objective.limits:
        return new.worth >= old.worth
    ours, theirs = ((prices.excess(scene, draft) / scales).max() for draft in (new, old))
    strict = jnp.where(theirs <= 0, (ours <= 0) & (new.worth >= old.worth), ours < theirs)
    return jnp.where(strictly, strict, prices.merit(scene, new) > prices.merit(scene, old))


@compiled
def _round(scene: Scene, state: State, stage: Stage, stages: Scalar, scales: Array) -> State:
    work, seed, shakes = scene.work, noise.mix(scene.work.seed, state.round), stage.shakes > 0
    limited, first = bool(work.objective.limits), state.round * stage.blocks
    start = where(shakes | ((state.tries == 0) & (state.round > 0) & ~stage.tightens), state.best, state.last)
    if "bins" in scene.kinds:
        labels = binning.shaken(scene, start.labels, stage.shakes == 2, seed)
        start = where(shakes, prices.pooled(start)._replace(labels=labels, rates=0 * start.rates), start)

    def turn(index: Array, draft: Draft) -> Draft:
        is_new = (index == 0) & (shakes | (state.round == 0))
        if limited:
            draft = repeat(
                1, lambda _, old: measure(scene, old, first, stage.blocks), draft, lambda *_: is_new | (index > 0)
            )
            draft = where(is_new, draft, prices.refit_prices(scene, draft, scales, ~stage.tightens))
        refits = stage.moves_code & stage.refits
        swaps = refits & (is_new | scene.book.is_finite | (~shakes & (index == 0) & (state.tries % 8 == 7)))
        steps = refits * jnp.where(is_new, FIRST_STEPS, STEPS)
        refit = Refit(first, stage.blocks, swaps.astype(int), steps, FIRST_STEPS + 1, stage.tries)
        draft = refit_code(scene, draft, refit, noise.mix(seed, index, 1))
        return _refit_encoders(scene, draft, stage, state.tries, first, noise.mix(seed, index, 2))

    new = measure(scene, repeat(stage.turns, turn, start), 0, work.blocks)
    best = where((state.round == 0) | _is_better(scene, new, state.best, scales, ~shakes), new, state.best)

    met = (prices.excess(scene, new) <= 0).all()
    before, after = (prices.merit(scene, draft) for draft in where(shakes, (state.best, best), (start, new)))
    movement = (((new.tables - start.tables) * scene.book.unit[:, None]) ** 2).sum()
    calm = (abs(after - before) < stage.gain * abs(new.worth)) | (movement <= stage.movement)
    idle = jnp.where(calm & (shakes | (met & (new.prices == start.prices).all())), state.idle + 1, 0)
    ends = (idle >= stage.patience) | (state.tries + 1 >= stage.rounds) | (stage.tightens & met)
    return State(
        best,
        new,
        stage=state.stage + ends,
        tries=jnp.where(ends, 0, state.tries + 1),
        idle=jnp.where(ends, 0, idle),
        round=state.round + 1,
        steps=state.steps + stage.turns * (STEPS + stage.training),
        converged=jnp.where(stage.movement >= 0, calm, abs(after - before) <= 2e-3 * abs(new.worth)),
        done=ends & (state.stage + 1 >= stages),
        history=jnp.where(jnp.arange(HISTORY) == jnp.minimum(state.round, HISTORY - 1), -best.worth, state.history),
    )


def play(scene: Scene, state: State, plan: Sequence[Stage], scales: Tree) -> State:
    """One round of the stage that the state has reached."""
    rounds = [functools.partial(_round, scene, state, stage, len(plan), scales) for stage in plan]
    return rounds[int(state.stage)]() if is_concrete(state.stage) else lax.switch(state.stage, rounds)
