"""A working set, read in small batches, and the slopes that its states give to their points."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from doqjax.engine import noise
from doqjax.engine.hardware import fenced
from doqjax.engine.scoring import PerState, Rows, choose, per_state, per_state_fenced, spread, states_last
from doqjax.engine.slopes import finite
from doqjax.objective import WORST, Row
from doqjax.parts.code import Point, Points
from doqjax.solvers.optima import solve
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar, Tree, pytree, replace, static

PROBES = 8
"""Pairs of random steps that stand in for a state's gradient, where the utility or the space has jumps."""


class Batch(NamedTuple):
    states: Tree
    rows: Row  # They hold the states' features.
    weights: PerState
    optima: Points  # The best point that is known for each state. It is None until `solved`, unless it was given.


@pytree
class Batches:
    work: WorkingSet
    states: Tree  # With shape (blocks, states, ...).
    given: Float[Array, "blocks states dim"] | None  # The user's optima.
    unit: Point  # The scale of each coordinate of a point.
    trials: list[Rows] | None  # For a rule, random points and their decisions.
    width: int = static()
    smooth: bool = static()

    def __len__(self) -> int:
        return self.work.blocks * self._in_block

    @property
    def _in_block(self) -> int:
        return -(-self.work.width // self.width)

    def batch(self, index: Scalar) -> Batch:
        """Batch number `index`, going round and round."""
        work, (block, at) = self.work, divmod(index % len(self), self._in_block)
        first = jnp.minimum(at * self.width, work.width - self.width)

        def cut(leaf: Array) -> Array:
            starts = [block, *[jnp.zeros_like(block)] * (leaf.ndim - 2), first]
            return lax.dynamic_slice(leaf, starts, (1, *leaf.shape[1:-1], self.width))[0]

        def rows_of(leaf: Array) -> Array:
            return lax.dynamic_slice_in_dim(leaf.reshape(-1, *leaf.shape[2:]), block * work.width + first, self.width)

        rows, weights = jax.tree.map(cut, (work.rows, work.weights))
        states, given = fenced(states_last, jax.tree.map(rows_of, (self.states, self.given)))
        return Batch(states, rows._replace(prepared=per_state_fenced(work.model.features, states)), weights, given)

    def solved(self, index: Scalar) -> tuple[Batch, PerState]:
        """A batch with its optima and without its states, and the optima's weighted worths.

        Those are above 0 where the working set has only a rough U(g).
        """
        batch, model = self.batch(index), self.work.model
        found = solve(model, replace(self.work.search, searched=None), batch.states, batch.optima)
        optima, worths = found.decisions, self.work.objective.worth(model, found.best, batch.rows)
        if self.trials is not None:
            optima = spread(self.trials[0], choose(model.pairs, self.trials[1], model.prepared(batch.states)).cells)
        return batch._replace(states=None, optima=optima), jnp.where(worths > WORST, worths, 0) * batch.weights

    def _worth(self, decide: Callable[[Point], Array], point: Point, row: Row) -> Array:
        model = self.work.model
        return self.work.objective.worth(model, model.score(decide(point), row.prepared), row)

    def worths(self, decide: Callable[[Point], Array], points: Points, batch: Batch) -> PerState:
        """The weighted worth of each state's point."""
        return per_state(functools.partial(self._worth, decide), points, batch.rows) * batch.weights

    def slopes(self, decide: Callable[[Point], Array], points: Points, batch: Batch) -> tuple[PerState, Points]:
        """`worths`, and their gradients."""
        worths, slopes = per_state(jax.value_and_grad(functools.partial(self._worth, decide)), points, batch.rows)
        return worths * batch.weights, finite(slopes) * batch.weights

    def probed(
        self, decide: Callable[[Point], Array], points: Points, batch: Batch, blur: Point, seed: Array
    ) -> tuple[PerState, Points]:
        """`worths`, and a multiple of the gradient that they have once random errors of size `blur` smooth them."""

        def probe(index: Array, total: Points) -> Points:
            step = noise.logistic(noise.mix(seed, index // 2), points.shape) * (1 - 2 * (index % 2))
            return total + step * jnp.clip(
                self.worths(decide, points + step * blur[:, None], batch) - worths, -1e3, 1e3
            )

        worths = self.worths(decide, points, batch)
        return worths, lax.fori_loop(0, 2 * PROBES, probe, jnp.zeros_like(points)) / self.unit[:, None]
