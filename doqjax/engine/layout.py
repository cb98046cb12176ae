"""Turns pytrees into flat real vectors and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from doqjax.trees import Tree, shapes, working_dtype


class Layout(NamedTuple):
    """The structure, shapes and types of a pytree, in a form that can be hashed."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: Tree, skip: int = 0) -> "Layout":
        leaves, structure = jax.tree.flatten(shapes(tree, skip))
        return Layout(structure, tuple(leaves))

    @property
    def tree(self) -> Tree:
        return self.structure.unflatten(self.leaves)

    @property
    def blank(self) -> Tree:
        """Arrays without rows, in which a file keeps the shapes and types."""
        return jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), self.tree)

    @property
    def sizes(self) -> list[int]:
        """How many real numbers each leaf holds."""
        return [leaf.size * (2 if leaf.dtype.kind == "c" else 1) for leaf in self.leaves]

    def in_floats(self, but: int | None = None) -> "Layout":
        """The same with floats for integers, which could wrap round in a utility. Leaf `but` stays as it is."""
        floats = [
            leaf.update(dtype=working_dtype()) if leaf.dtype.kind in "iu" and at != but else leaf
            for at, leaf in enumerate(self.leaves)
        ]
        return Layout(self.structure, tuple(floats))

    def ravel(self, tree: Tree, xp: Any = jnp) -> Any:
        """One real vector for each tree; leading axes are kept."""
        parts = []
        for leaf, shape in zip(self.structure.flatten_up_to(tree), self.leaves, strict=True):
            flat = leaf.reshape(*leaf.shape[: max(0, leaf.ndim - shape.ndim)], shape.size)
            parts += [flat.real, flat.imag] if shape.dtype.kind == "c" else [flat.real]
        return xp.concatenate(parts or [np.zeros(0)], -1).astype(working_dtype())

    def unravel(self, vector: Any) -> Tree:
        leaves, start = [], 0
        for shape, size in zip(self.leaves, self.sizes, strict=True):
            flat, start = vector[..., start : start + size], start + size
            if shape.dtype.kind == "c":
                real, imaginary = flat[..., : shape.size], flat[..., shape.size :]
                flat = real + 1j * imaginary if isinstance(flat, np.ndarray) else lax.complex(real, imaginary)
            leaves.append(flat.reshape((*vector.shape[:-1], *shape.shape)))
        return self.structure.unflatten(leaves)
