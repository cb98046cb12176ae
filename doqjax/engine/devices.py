"""Reads and maps arrays of states that may be split over devices."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from doqjax.engine.hardware import compiled, hardware
from doqjax.engine.scoring import padded, states_first, states_last
from doqjax.trees import Tree, is_concrete, length, readable


def is_resident(array: Any) -> bool:
    """Whether an array is traced, on an accelerator or split over devices, so that it should stay where it is."""
    if not isinstance(array, jax.Array):
        return False
    return not is_concrete(array) or hardware().accelerator or len(array.devices()) > 1


def gather(tree: Tree, rows: Any) -> Tree:
    """Some rows of each array. Of a split array only those rows leave their devices."""

    leaves, structure = jax.tree.flatten(tree)
    resident = [is_resident(leaf) or not is_concrete(rows) for leaf in leaves]
    there = iter(_gather(list(itertools.compress(leaves, resident)), rows) if any(resident) else ())

    def pick(leaf: Any, is_there: bool) -> Any:
        if is_there:
            picked = next(there)
            return readable(picked) if is_concrete(picked) and len(picked.devices()) > 1 else picked
        leaf = np.asarray(leaf)
        if not leaf.flags.c_contiguous:
            return leaf[rows]
        return leaf.take(rows, 0, _aligned((*np.shape(rows), *leaf.shape[1:]), leaf.dtype), mode="clip")

    return jax.tree.unflatten(structure, map(pick, leaves, resident))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, which JAX takes without a copy."""
    room = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][: len(room) - 64].view(dtype).reshape(shape)


@compiled
def _gather(arrays: list[Array], rows: Array) -> list[Array]:
    return [everywhere(array, rows) for array in arrays]


def everywhere(array: Array, rows: Array) -> Array:
    """`array[rows]` on every device of the array's mesh."""
    mesh = jax.typeof(array).sharding.mesh
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        return array.at[rows].get(mode="clip", out_sharding=whole)
    picked = array.at[rows].get(mode="clip")
    return picked if mesh.size <= 1 else lax.with_sharding_constraint(picked, whole)


@compiled
def map_states(shared: Tree, states: Tree, *, function: Callable[[Tree, Tree], Tree], block: int) -> Tree:
    """Apply `function(shared, block)` to all the states, `block` at a time, each on the device that holds it.

    `states` and the result have the states on axis 0; a block has them last.
    """

    def local(shared: Tree, states: Tree) -> Tree:
        count = length(states)
        if count <= block:
            return states_first(function(shared, states_last(states)))
        # The last block overlaps the one before it, so that nothing is padded or copied.
        steps = -(-count // block)
        size = min(count, padded(-(-count // steps)))

        @jax.jit
        def run(shared: Tree, states: Tree, first: Any) -> Tree:
            part = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), states)
            return states_first(function(shared, states_last(part)))

        def fill(step: Array, results: Tree) -> Tree:
            first = jnp.minimum(step * size, count - size)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            return jax.tree.map(put, results, run(shared, states, first))

        shapes = run.eval_shape(shared, states, jnp.minimum(0, 0))
        return lax.fori_loop(0, steps, fill, jax.tree.map(lambda s: jnp.empty((count, *s.shape[1:]), s.dtype), shapes))

    sharding = jax.typeof(jax.tree.leaves(states)[0]).sharding
    mesh = sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes or length(states) % mesh.size:
        return local(shared, states)
    split = PartitionSpec(mesh.axis_names)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
    if not mesh.explicit_axes:
        return mapped(shared, states)
    results = mapped(shared, jax.sharding.reshard(states, NamedSharding(mesh, split)))
    return jax.sharding.reshard(results, NamedSharding(mesh, PartitionSpec(sharding.spec[0])))
