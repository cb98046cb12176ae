"""Work on one block of states, held with the states on the last axis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from doqjax.engine.scalars import in_scalars
from doqjax.trees import Tree, length


class Tiling(NamedTuple):
    decisions: int  # Decisions scored at once.
    values: int  # Intermediate numbers held at once; this sets the states in a block of a full pass.
    batch: int  # States in a block of a solver's working set.
    cpu: bool


def tiling() -> Tiling:
    """The block shapes for the backend in use: the cache's size on a CPU, enough to fill an accelerator."""
    if jax.default_backend() == "cpu":
        return Tiling(decisions=8, values=2**21, batch=4096, cpu=True)
    return Tiling(decisions=16, values=2**28, batch=16384, cpu=False)


def capacity_for(size: int) -> int:
    """The slots for `size` decisions. Sizes with the same capacity share compiled code."""
    return max(32, 1 << (size - 1).bit_length())


def padded(states: int) -> int:
    """The next block width that is an odd number of cache lines, so that a block's rows do not collide."""
    return (states + 15) // 32 * 32 + 16


def fenced(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Call a function whose inputs and result are real arrays in memory.

    On a CPU, XLA would fuse it with its neighbours, and then compute it once for each reader or, after a
    slice or before a transpose, one number at a time.
    """
    if not tiling().cpu:
        return function(*args)
    return set_xla_metadata(jax.jit(function)(*args), inlineable="false")


def states_last(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def states_first(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def width(block: Tree) -> int:
    """The number of states in a block."""
    return jax.tree.leaves(block)[0].shape[-1]


def per_state(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    """Map a function of one state over a block."""
    outputs = []

    def one(*args: Tree) -> list[Any]:
        leaves, output = in_scalars(function, *args)
        outputs.append(output)
        return leaves

    leaves = jax.vmap(one, in_axes=-1, out_axes=-1)(*blocks)
    shapes, structure = jax.tree.flatten(outputs[0])
    pairs = zip(leaves, shapes, strict=True)
    whole = [jnp.stack(leaf).reshape(*shape.shape, -1) if isinstance(leaf, list) else leaf for leaf, shape in pairs]
    return jax.tree.unflatten(structure, whole)


def per_state_fenced(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    """`per_state` for blocks that were gathered or transposed, or a result that has many readers."""
    return fenced(functools.partial(per_state, function), *blocks)


def table(value: Callable[[Tree, Tree], Array], decisions: Tree, block: Tree) -> Array:
    """`value(decision, state)` for every pair, with shape (decisions, states)."""

    def one(x: Tree, g: Tree) -> Array:
        result = in_scalars(value, x, g)[0][0]
        return result[0] if isinstance(result, list) else result

    return jax.vmap(jax.vmap(one, (None, -1)), (0, None))(decisions, block)


class Choice(NamedTuple):
    cells: Array  # The best decision's index, or -1 where every one is NaN.
    best: Array
    second: Array


class Blur(NamedTuple):
    """Random errors of up to `size` in the values, which make cells soft."""

    size: Array
    decisions: Array  # A random 32-bit word for each.
    states: Array

    def errors(self, words: Any) -> Array:
        # The product of two random words is a third, at the cost of one multiplication.
        product = lax.bitcast_convert_type((words | 1)[:, None] * self.states, jnp.int32)
        return product.astype(float) * (self.size / 2.0**31)


def choose(
    value: Callable[[Tree, Tree], Array],
    decisions: Tree,
    block: Tree,
    prices: Array | None = None,
    *,
    link: Array | None = None,
    blur: Blur | None = None,
    tile: int | None = None,
    used: Any = None,
) -> Choice:
    """For each state, the decision with the highest value minus its price. The lowest index wins a tie.

    A NaN never wins, so a NaN price marks an unused slot. Slots from `used` on cost no time.
    With a `link`, an index is worth the mean value of the decisions that it may arrive as.
    """
    size, states = length(decisions), width(block)
    tile = min(tile or tiling().decisions, size)
    prices = jnp.zeros(size) if prices is None else prices
    if link is not None:
        mixed = jnp.matmul(link, table(value, decisions, block), precision="highest")

    def score(part: Tree, price: Array, words: Array | None) -> Array:
        values = (table(value, part, block) if link is None else part) - price[:, None]
        return (values if blur is None else values + blur.errors(words)).astype(float)

    def absorb(carry: tuple[Array, Choice]) -> tuple[Array, Choice]:
        stop, (cells, best, second) = carry
        first = jnp.maximum(stop - tile, 0)
        cut = functools.partial(
            lax.dynamic_slice_in_dim, start_index=first, slice_size=tile, allow_negative_indices=False
        )
        part, price, words = jax.tree.map(cut, (decisions if link is None else mixed, prices, blur and blur.decisions))
        # The lowest tile may overlap the one above it, whose decisions must not count twice.
        values = fenced(score, part, jnp.where(first + jnp.arange(tile) < stop, price, jnp.nan), words)
        for k in reversed(range(tile)):
            wins = values[k] >= best
            second = jnp.where(wins, best, jnp.where(values[k] > second, values[k], second))
            cells, best = jnp.where(wins, first + k, cells), jnp.where(wins, values[k], best)
        return first, Choice(cells, best, second)

    nothing = jnp.full(states, -jnp.inf, float)
    start = Choice(jnp.full(states, -1, int), nothing, nothing)
    return lax.while_loop(
        lambda carry: carry[0] > 0, absorb, (jnp.asarray(size if used is None else used, int), start)
    )[1]


def spread(decisions: Tree, cells: Array) -> Tree:
    """Each state's decision, as a block."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, cells, axis=-1, mode="clip"), states_last(decisions))


def cell_sums(values: Array, cells: Array, size: int) -> Array:
    """Sum values of shape (columns, states) over each cell, into shape (size, columns)."""
    if tiling().cpu:
        return jax.ops.segment_sum(values.T, cells, size)
    # An accelerator's scatter adds in a different order on each run.
    return jnp.matmul(cells == jnp.arange(size)[:, None], values.T, precision="highest")


def pick(tree: Tree, index: Any) -> Tree:
    """Row `index` of each leaf. Plain indexing would compile code to wrap negative indices too."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree)


def put(tree: Tree, row: Tree, index: Any) -> Tree:
    """Each leaf with row `index` replaced."""
    update = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(update, tree, row)
