"""How indices stand for decisions."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, Pairs, PerSlot, Rows, spread
from doqjax.links import Link
from doqjax.trees import Scalar, Tree, is_concrete, length, pytree, take


class Code(Protocol):
    @property
    def sizes(self) -> int | tuple[int, ...]:
        """How many values an index takes. With a tuple, a state has one index for each part."""

    def decode(self, indices: Any) -> Tree:
        """The decision for each index."""

    def spread(self, cells: Cells) -> Tree:
        """`decode` for a block, inside compiled code."""

    def search(self, model: Model, pairs: Pairs, block: Tree, link: Link, tolls: PerSlot | None = None) -> Cells:
        """Each state's best index, by the values of `pairs` over the link."""


def slots_for(model: Model, size: int) -> int:
    """The slots for `size` decisions. Sizes with the same number of slots share compiled code.

    Unused slots are free on the scalar path. In a matrix product, in a long projection or without a gradient,
    they cost time.
    """
    octave = 1 << (size - 1).bit_length()
    if model.traits.smooth and not model.factors and model.programs["project"].graph.work < 1000:
        return max(32, octave)
    step = 1 if model.traits.black_box else max(8, octave // 8)
    return -(-size // step) * step


@pytree
class Table:
    """A list of decisions, stacked on axis 0."""

    decisions: Tree
    used: Scalar = None  # How many of them count, where the list is padded.

    def __len__(self) -> int:
        return length(self.decisions)

    sizes = property(__len__)

    def decode(self, indices: Any) -> Tree:
        return _decode(self.decisions, indices)

    def spread(self, cells: Cells) -> Tree:
        return spread(self.decisions, cells)

    def search(self, model: Model, pairs: Pairs, block: Tree, link: Link, tolls: PerSlot | None = None) -> Cells:
        rows = self.rows(model)
        return link.choose(pairs, rows, block, jnp.zeros(len(rows)) if tolls is None else tolls, None, self.used).cells

    def rows(self, model: Model) -> Rows:
        return model.decision.ravel(self.decisions)

    @functools.cached_property
    def _padded(self) -> dict[int, "Table"]:
        return {}

    def padded(self, slots: int) -> "Table":
        """The same with copies of the last decision in the further slots, kept on the device for the next call."""
        if slots not in self._padded:
            table = jax.device_put(Table(take(self.decisions, np.minimum(np.arange(slots), len(self) - 1)), len(self)))
            if not is_concrete(table):
                return table
            self._padded[slots] = table
        return self._padded[slots]


@compiled
def _decode(decisions: Tree, indices: Array) -> Tree:
    def pick(leaf: Array) -> Array:
        sharding = jax.typeof(indices).sharding
        where = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
        return leaf.at[indices.astype(int)].get(mode="fill", wrap_negative_indices=False, **where)

    return jax.tree.map(pick, decisions)
