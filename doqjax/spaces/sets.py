"""Listed decisions, products of spaces, and the checks of a user's space and decisions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.spaces.base import Space, Tree, power
from doqjax.trees import as_arrays, as_numbers, describe, is_concrete, length, pytree, shapes, static, take


@pytree
class Finite:
    """A given set of decisions, stacked on axis 0.

    Example:
        >>> on_or_off = doq.spaces.Finite([[5, 0], [0, 5]])
    """

    decisions: Tree

    def __init__(self, decisions: Tree) -> None:
        vars(self).update(decisions=stacked(decisions))

    def __len__(self) -> int:
        return length(self.decisions)

    def nearest(self, x: Tree) -> Array:
        """The index of the member nearest to x."""
        gaps = jax.tree.map(lambda a, b: power(a - b).reshape(len(a), -1).sum(1), self.decisions, x)
        return jnp.argmin(sum(jax.tree.leaves(gaps)))

    def project(self, x: Tree) -> Tree:
        return take(self.decisions, self.nearest(x))

    def sample(self, key: Array) -> Tree:
        return take(self.decisions, jax.random.randint(key, (), 0, len(self)))


@pytree
class Product:
    """A dict of spaces; a decision is a dict with the same keys."""

    parts: dict[str, Space]

    def project(self, x: Tree) -> Tree:
        return {name: part.project(x[name]) for name, part in self.parts.items()}

    def sample(self, key: Array) -> Tree:
        names = sorted(self.parts)
        keys = jax.random.split(key, len(names))
        return {name: self.parts[name].sample(key) for name, key in zip(names, keys, strict=True)}


@pytree
class _Own:
    """Holds a user's space that is not a pytree."""

    space: Space = static()

    def project(self, x: Tree) -> Tree:
        return self.space.project(x)

    def sample(self, key: Array) -> Tree:
        return self.space.sample(key)


def as_space(space: Any) -> Space:
    """A pytree for a space or a dict of spaces."""
    if isinstance(space, dict):
        return Product({name: as_space(part) for name, part in space.items()})
    if not (hasattr(space, "project") and hasattr(space, "sample")):
        raise ValueError(f"a space needs project(x) and sample(key), or is a dict of spaces; got {space!r}")
    return _Own(space) if jax.tree_util.all_leaves([space]) else space


def stacked(decisions: Tree) -> Tree:
    """Check decisions that are stacked on axis 0, and return them in the working precision."""
    decisions = as_arrays(decisions, as_numbers)
    leaves = jax.tree.leaves(decisions)
    counts = {leaf.shape[:1] for leaf in leaves}
    if len(counts) != 1 or counts & {(), (0,)}:
        got = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ValueError(f"expected one or more decisions stacked on axis 0, got shape {got}")
    if is_concrete(decisions) and not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError("the decisions hold NaN or infinity")
    return decisions


def fit_decisions(space: Space, decisions: Tree) -> Tree:
    """Check that stacked decisions have the shape of the space's."""
    expected = jax.eval_shape(lambda: space.sample(jax.random.key(0)))
    if getattr(expected, "shape", None) == (1,) and getattr(decisions, "ndim", None) == 1:
        return decisions[:, None]
    if describe(shapes(decisions, 1)) != describe(expected):
        raise ValueError(
            f"expected decisions of shape {describe(expected)} stacked on axis 0, got {describe(decisions)}"
        )
    return decisions
