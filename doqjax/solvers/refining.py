"""Searches for U(g) until more effort stops changing the regret, and says whether it came to that."""

import functools
from typing import NamedTuple

import numpy as np

from doqjax.engine.hardware import count, hardware
from doqjax.engine.model import Model
from doqjax.solvers import dilation
from doqjax.solvers.driver import run
from doqjax.solvers.optima import ANCHORS, Search, first_blocks, random_decisions, solve_blocks
from doqjax.trees import Numbers, Scalar, Tree, array_library, length, readable, replace, working_dtype

SETTLED = 1e-3
"""A turn has gained nothing if it adds less than this share of the regret."""
QUIET_TURNS = 3
"""So many turns in a row without a gain end the climbs."""
GROUPS = (64, 8, 256)
"""A fresh start is the best of so many anchors. Small groups reach peaks that the best anchor does not lead to."""
MOST_TURNS, MOST_DILATIONS = 24, 8
PROBED = 1 / 16
"""The share of the states on which dilation must gain something, before the others are given to it."""


class Progress(NamedTuple):
    decisions: Numbers  # Shape (blocks, states, dim).
    best: Numbers  # Their scores, with shape (blocks, states).
    gained: Numbers  # Whether the last turn gained.
    turn: Numbers
    quiet: Numbers
    done: Numbers


def refine(
    model: Model, search: Search, blocks: Tree, weights: Numbers, own: Numbers, scores: Numbers
) -> tuple[Numbers, Numbers, Scalar]:
    """The best decisions and scores that can be found, and whether the search has settled.

    `own` holds a quantizer's decision for each state, and `scores` what it earns. Both are in blocks.
    """
    xp = array_library(model, search, blocks, weights, own, scores)
    traits, zero, no = model.traits, np.zeros((), working_dtype(int)), np.zeros((), bool)
    anchors, own, scores = xp.asarray(search.anchors), xp.asarray(own), xp.asarray(scores)
    random = readable(random_decisions(model, blocks, (search.seed + 1).astype(np.int32), amount=len(anchors))[0])
    dilates = traits.differentiable and model.dimension <= dilation.LONGEST
    most = 3 if traits.black_box else 8 if dilates and traits.smooth else MOST_TURNS

    def merged(
        old: Progress, decisions: Numbers, found: Numbers, quiet_turns: int, turns: int, share: Scalar = 1.0
    ) -> Progress:
        xp = array_library(old, found)
        found, before = xp.asarray(found), xp.asarray(old.best)
        best = xp.fmax(found, before)
        gained = (
            _is_gain(model, xp.fmax(before, scores), xp.fmax(best, scores), scores, weights, share)
            | (before == -np.inf).all()
        )
        quiet, turn = xp.where(gained, 0, old.quiet + 1).astype(zero.dtype), old.turn + 1
        decisions = xp.where((found >= best)[..., None], xp.asarray(decisions), old.decisions)
        return Progress(decisions, best, gained, turn, quiet, (quiet >= quiet_turns) | (turn >= turns))

    def climb(old: Progress) -> Progress:
        """Turns start from the best anchor, `own`, the best random decision, and then afresh or from the best."""
        xp, turn = array_library(old, random), old.turn
        goes_on = False if dilates and traits.smooth else (turn % 2 == 1) | (old.gained & (not traits.smooth))
        fresh = (turn == 0) | (turn == 2) | ((turn > 2) & ~xp.asarray(goes_on))
        starts = xp.where(fresh, np.nan, xp.where(turn == 1, own, old.decisions)).astype(own.dtype)
        used = xp.where(
            (turn == 0) | (turn == 2), ANCHORS, xp.where(fresh, xp.asarray(GROUPS)[turn % len(GROUPS)], 1)
        ).astype(np.int32)
        rolled = replace(
            search,
            anchors=xp.roll(xp.where(turn == 2, random, anchors), -211 * turn, 0),
            seed=(search.seed + turn).astype(np.int32),
        )
        optima = solve_blocks(
            model, rolled, blocks, starts, first_blocks(length(own), length(own))._replace(anchors=used)
        )
        return merged(old, readable(optima.decisions).swapaxes(1, 2), optima.best, QUIET_TURNS, most)

    def dilate(old: Progress) -> Progress:
        share = (
            1.0 if hardware().accelerator else array_library(old).where(old.turn == 0, PROBED, 1.0).astype(own.dtype)
        )
        steps = count(dilation.steps_for(model.dimension))
        return merged(
            old,
            *dilation.dilate(model, readable(search.unit), blocks, old.decisions, steps, share),
            1,
            MOST_DILATIONS,
            share,
        )

    with np.errstate(all="ignore"):
        inputs = (model, search, blocks, weights, own, scores)
        search_on = functools.partial(run, label="searching for U(g)")
        progress = search_on(
            climb, Progress(own, np.full(scores.shape, -np.inf, scores.dtype), no, zero, zero, no), inputs
        )
        settled = progress.quiet > 0
        if dilates:
            progress = search_on(dilate, progress._replace(turn=zero, quiet=zero, done=no), inputs)
            settled = (settled | traits.smooth) & (progress.quiet > 0)
        # Climbing stalls at kinks. It also sees nothing on a plateau, where every start earns the same.
        is_blind = not dilates and traits.differentiable and traits.kinked
        is_flat = (progress.best == (-np.inf if traits.log else 0)).all() & (scores == progress.best).all()
        return progress.decisions, progress.best, settled & ~is_flat & (not is_blind)


def _is_gain(model: Model, before: Numbers, after: Numbers, scores: Numbers, weights: Numbers, share: Scalar) -> Scalar:
    """Whether the mean regret or the relative loss grew, given that only a `share` of the states was searched."""
    xp = array_library(before, after, scores, weights)
    gains = []
    for level in (xp.nan_to_num(after.max()), after) if model.traits.log else (1.0, abs(after)):
        utilities = [xp.exp(s - level) if model.traits.log else s / level for s in (before, after, scores)]
        change, regret, size = (
            (xp.where(xp.isfinite(value), value, 0) * weights).sum()
            for value in (utilities[1] - utilities[0], utilities[1] - utilities[2], abs(utilities[1]))
        )
        gains.append(change > share * (SETTLED * regret + 4 * np.finfo(scores.dtype).eps * size))
    return gains[0] | gains[1]
