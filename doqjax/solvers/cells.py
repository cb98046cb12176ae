"""The two halves of every step: give states to cells (eq. 12), and total what each cell says (eq. 13)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import Blur, Choice, PerSlot, Rows, cell_sums, pick, put, table
from doqjax.links import Batch, Sums
from doqjax.objective import WORST, Row
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar

AllCells = Int[Array, "blocks states"]

NEIGHBOUR_DIMENSIONS = 16
"""Distances between longer decisions are measured in a random projection, since they only set a scale."""


class Draft(NamedTuple):
    """A codebook in the making, and what the last states to judge it said."""

    decisions: Rows
    shares: PerSlot  # The share of the weight that is sent with each index; NaN for an empty slot.
    worth: Scalar
    missed: PerSlot  # What would be lost without each decision, or -1 if no state receives it.
    rate: PerSlot  # Each decision's step size; 0 until it is known.


def tolls_of(work: WorkingSet, shares: PerSlot) -> PerSlot:
    return work.objective.tolls(jnp.where(jnp.isnan(shares), 0, shares)) + 0 * shares


def assign(work: WorkingSet, decisions: Rows, tolls: PerSlot, rows: Row, blur: Blur | None = None) -> Choice:
    return work.objective.link.choose(work.pairs, decisions, rows, tolls, blur, work.size)


def assign_all(work: WorkingSet, decisions: Rows, tolls: PerSlot) -> AllCells:
    def fill(index: Array, cells: AllCells) -> AllCells:
        return put(cells, assign(work, decisions, tolls, work.block(index)[0]).cells, index)

    return lax.fori_loop(0, work.blocks, fill, jnp.zeros(work.weights.shape, int))


def totals(
    work: WorkingSet,
    decisions: Rows,
    tolls: PerSlot,
    blocks: Count,
    *,
    first: Scalar = 0,
    blur: Blur | None = None,
    cells: AllCells | None = None,
    versus: Rows | None = None,
    slopes: bool = True,
) -> Sums:
    """Total some blocks from block `first` on. Each state takes its best cell, unless `cells` are given."""
    chex.assert_shape([decisions, decisions if versus is None else versus], (work.slots, work.model.dimension))

    def add(offset: Array, sums: Sums) -> Sums:
        index = lax.rem(jnp.asarray(first + offset, int), work.blocks)
        rows, weights = work.block(index)
        if cells is None:
            chosen, best, second = assign(work, decisions, tolls, rows, blur)
            margin = best - jnp.maximum(second, WORST) if blur is None else weights
            batch = Batch(rows, weights, chosen, best + jnp.take(tolls, chosen, mode="clip"))
        else:
            batch, margin = Batch(rows, weights, pick(cells, index)), weights
        more = work.objective.link.sums(work.pairs, decisions, batch, margin, versus, slopes)
        return jax.tree.map(jnp.add, sums, more)

    zeros = jnp.zeros(work.slots)
    return repeat(blocks, add, Sums(zeros, zeros, zeros, zeros, zeros, 0 * decisions[:, : None if slopes else 0]))


def worth_by_cell(work: WorkingSet, candidates: Rows, cells_of: AllCells | Draft, blocks: Count) -> Array:
    """Shape (slots, candidates): what the states that send each index would earn from each candidate."""

    def add(index: Array, sums: Array) -> Array:
        rows, weights = work.block(index)
        if isinstance(cells_of, Draft):
            cells = assign(work, cells_of.decisions, tolls_of(work, cells_of.shares), rows).cells
        else:
            cells = pick(cells_of, index)
        return sums + cell_sums(table(work.pairs, candidates, rows) * weights, cells, work.slots)

    return repeat(blocks, add, jnp.zeros((work.slots, len(candidates))))


def radius_of(work: WorkingSet, decisions: Rows) -> PerSlot:
    """Each decision's distance to its nearest neighbour."""
    dimension, used = decisions.shape[1], jnp.arange(len(decisions)) < work.size
    if dimension > NEIGHBOUR_DIMENSIONS:
        axes = np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, NEIGHBOUR_DIMENSIONS)))[0]
        decisions = decisions @ (axes * (dimension / NEIGHBOUR_DIMENSIONS) ** 0.5).astype(decisions.dtype)

    def nearest(z: Array) -> Array:
        squares = sum((row - entry) ** 2 for row, entry in zip(decisions.T, z, strict=True))
        least = jnp.where((squares > 1e-10) & used, squares, jnp.inf).min()
        return jnp.sqrt(jnp.where(least < jnp.inf, least, dimension))

    return jax.vmap(nearest)(decisions) if len(used) <= 1024 else lax.map(nearest, decisions, batch_size=256)
