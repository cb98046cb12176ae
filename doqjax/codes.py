"""How indices stand for decisions: a table, or a code in parts that `design` takes in place of a size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_count
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, Pairs, PerPair, PerSlot, Rows, choose_in, spread
from doqjax.links import Link
from doqjax.spaces import Space, as_space
from doqjax.trees import Scalar, Tree, is_concrete, length, pytree, take

__all__ = ["Product", "Rule", "Sum"]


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

    def best(self, values: PerPair, tolls: PerSlot) -> Cells:
        """`search` among values that are known already."""
        return choose_in(values, tolls).cells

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


def _checked(sizes: Sequence[int], width: int | None) -> dict[str, Any]:
    if not isinstance(sizes, list | tuple | np.ndarray) or np.ndim(sizes) != 1 or not len(sizes):
        raise ValueError(f"sizes lists the entries of each part, such as (256, 256); got {sizes!r}")
    return {
        "sizes": tuple(check_count("the size of a part", size) for size in sizes),
        "width": None if width is None else check_count("width", width),
    }


@dataclasses.dataclass(frozen=True, init=False)
class Sum:
    """The decision is the projected sum of one entry from each part.

    Args:
        sizes: The number of entries in each part.
        width: How many candidates the encoder's search keeps. More take longer and lose less.

    Example:
        >>> quantizer = doq.design(problem, states, Sum([256] * 4))
    """

    sizes: tuple[int, ...]
    width: int | None

    def __init__(self, sizes: Sequence[int], *, width: int | None = None) -> None:
        vars(self).update(_checked(sizes, width))


@dataclasses.dataclass(frozen=True, init=False)
class Product:
    """Each part sets one of equal consecutive slices of the decision, which is then projected as a whole.

    With a dict of spaces, each part sets one key, in sorted order.

    Args:
        sizes: The number of entries in each part.
        shared: All the parts use one table.
        width: How many candidates the encoder's search keeps.

    Example:
        >>> on_or_off = doq.design(problem, gains, Product([2] * 32, shared=True))
    """

    sizes: tuple[int, ...]
    shared: bool
    width: int | None

    def __init__(self, sizes: Sequence[int], *, shared: bool = False, width: int | None = None) -> None:
        vars(self).update(_checked(sizes, width), shared=bool(shared))
        if shared and len(set(self.sizes)) > 1:
            raise ValueError(f"parts that share a table need equal sizes, got {self.sizes}")


@dataclasses.dataclass(frozen=True, init=False)
class Rule:
    """The decision is `rule(*entries)`, with one entry from each part.

    Args:
        rule: A JAX function. What it returns must lie in the problem's space.
        spaces: The space of each part's entries.
        sizes: The number of entries in each part.
        width: How many candidates the encoder's search keeps.

    Example:
        >>> code = Rule(lambda beam, power: beam * power**0.5, [Sphere(8, complex), Box(0, 1)], (64, 4))
    """

    rule: Callable[..., Tree]
    spaces: tuple[Space, ...]
    sizes: tuple[int, ...]
    width: int | None

    def __init__(
        self, rule: Callable[..., Tree], spaces: Sequence[Any], sizes: Sequence[int], *, width: int | None = None
    ) -> None:
        vars(self).update(_checked(sizes, width))
        if not callable(rule):
            raise ValueError(f"rule must be a function of one entry from each part, got {rule!r}")
        if not isinstance(spaces, list | tuple) or len(spaces) != len(self.sizes):
            raise ValueError(f"spaces must list one space for each of the {len(self.sizes)} parts, got {spaces!r}")
        vars(self).update(rule=rule, spaces=tuple(map(as_space, spaces)))
