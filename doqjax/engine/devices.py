"""Reads and maps arrays of states that may be split over devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from doqjax.engine.blocks import padded, states_first, states_last
from doqjax.trees import Tree, is_concrete, length, readable


def on_mesh_of(states: Tree) -> contextlib.AbstractContextManager[Any]:
    """Under `jit`, new arrays must be on the explicit mesh of sharded states, which the user need not have set."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(states) if not is_concrete(leaf)]
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    return jax.sharding.use_abstract_mesh(explicit[0]) if explicit else contextlib.nullcontext()


def gather(tree: Tree, rows: Any) -> Tree:
    """Some rows of each array. Of a split array only those rows leave their devices."""

    def pick(leaf: Any) -> Any:
        leaf = readable(leaf)
        if isinstance(leaf, np.ndarray) and is_concrete(rows):
            return leaf.take(rows, axis=0) if leaf.flags.c_contiguous else leaf[rows]
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            mesh = leaf.sharding.mesh if is_concrete(leaf) else mesh
            return readable(leaf.at[rows].get(out_sharding=NamedSharding(mesh, PartitionSpec())))
        return readable(jnp.asarray(leaf)[rows])

    return jax.tree.map(pick, tree)


@functools.partial(jax.jit, static_argnums=(0, 1))
def map_states(function: Callable[[Tree, Tree], Tree], block: int, shared: Tree, states: Tree) -> Tree:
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
