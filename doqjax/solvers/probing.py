"""Probing: random steps for all decisions at once, where the gradient is missing or misleads."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import PerSlot
from doqjax.solvers import ascent
from doqjax.solvers.cells import Draft, tolls_of
from doqjax.solvers.working_set import WorkingSet

FIRST_STEP = 0.1
"""As a share of a decision's distance to its neighbour."""


class Probing(NamedTuple):
    steps: Count
    blocks: Count


def probe(work: WorkingSet, draft: Draft, radius: PerSlot, probing: Probing, seed: Array) -> Draft:
    """Each decision keeps a step that would gain if it alone moved, counting the states that change cells."""
    tolls = tolls_of(work, draft.shares)

    def gain(points: Array, trials: Array, memo: None) -> tuple[PerSlot, None]:
        def add(index: Array, sums: PerSlot) -> PerSlot:
            rows, weights = work.block(index)
            return sums + work.objective.link.gains(work.pairs, points.T, trials.T, rows, tolls) @ weights

        return jnp.where((points == trials).all(0), 0, repeat(probing.blocks, add, jnp.zeros(work.slots))), memo

    start = (draft.decisions.T, None)
    moved, _ = ascent.wander(
        gain, lambda z: work.project(z.T).T, start, FIRST_STEP * radius, probing.steps, seed, work.jumps
    )
    return draft._replace(decisions=moved.T)
