"""Immutable pytree classes, and the few helpers that every layer needs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any
"""An array, or a pytree of arrays."""

Scalar = Any
"""One number: a Python or NumPy number, or an array without axes."""

Numbers = Any
"""An array of NumPy or of JAX. Between compiled programs it is whichever is at hand."""

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declare a field that is part of a pytree's structure and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass a pytree. JAX rebuilds it without `__init__`, so `__init__` may check input."""
    cls = dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    moving = [field.name for field in fields if field.name not in fixed]

    def flatten(node: T) -> tuple[list[Tree], tuple[Any, ...]]:
        return [getattr(node, name) for name in moving], tuple(getattr(node, name) for name in fixed)

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        node = object.__new__(cls)
        vars(node).update(zip(fixed + moving, [*structure, *children], strict=True))
        return node

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def replace(node: T, **changes: Any) -> T:
    """A copy of a pytree class's instance with other fields, and without its private caches."""
    other = object.__new__(type(node))
    vars(other).update({name: value for name, value in vars(node).items() if not name.startswith("_")} | changes)
    return other


def is_concrete(*trees: Tree) -> bool:
    """Whether Python can read these values now, outside `jit`, `vmap` and `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def held(tree: Tree) -> Tree:
    """`stop_gradient` that leaves concrete leaves concrete."""
    return jax.tree.map(lambda leaf: leaf if is_concrete(leaf) else jax.lax.stop_gradient(leaf), tree)


def _is_readable(array: Any) -> bool:
    if not isinstance(array, jax.Array | jax.core.Tracer):
        return True
    return is_concrete(array) and (array.is_fully_addressable or array.is_fully_replicated)


def array_library(*trees: Tree) -> Any:
    """For bookkeeping between compiled programs: NumPy, which compiles nothing, or `jax.numpy` for tracers."""
    return np if all(map(_is_readable, jax.tree.leaves(trees))) else jnp


def readable(array: Any) -> Any:
    """An array on the host, unless it is traced or other processes hold part of it."""
    return np.asarray(array) if _is_readable(array) else array


def working_dtype(dtype: Any = float) -> np.dtype:
    """The type that numbers of this kind are computed in: 32 bits, or 64 when JAX's x64 mode is on."""
    for kind, widest in ((jnp.complexfloating, complex), (jnp.floating, float), (jnp.integer, int)):
        if jnp.issubdtype(dtype, kind):
            return jax.dtypes.canonicalize_dtype(widest)
    return np.dtype(dtype)


def as_numbers(value: Any) -> Any:
    """A float or complex array in the working precision."""
    xp = array_library(value)
    value = xp.asarray(value)
    return value.astype(working_dtype(complex if jnp.iscomplexobj(value) else float))


def as_arrays(tree: Tree, convert: Callable[[Any], Any] = np.asarray) -> Tree:
    """Apply `convert` to each array of a user's pytree, in which a list counts as one array."""
    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))


def take(tree: Tree, index: Any) -> Tree:
    """Index every leaf along its first axis."""
    return jax.tree.map(lambda leaf: array_library(leaf, index).asarray(leaf)[index], tree)


def length(tree: Tree) -> int:
    """The size of the leaves' first axis."""
    return jax.tree.leaves(tree)[0].shape[0]


def where(condition: Any, yes: T, no: T) -> T:
    """`jnp.where` on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def shapes(tree: Tree, skip: int = 0) -> Tree:
    """Each leaf's shape without its first `skip` axes, and its working type."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[skip:], working_dtype(leaf.dtype)), tree)


def describe(tree: Tree) -> str:
    """The leaves' shapes, for a message."""
    return str(jax.tree.map(lambda leaf: str(tuple(leaf.shape)), tree)).replace("'", "")
