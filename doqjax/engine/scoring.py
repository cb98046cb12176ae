"""Scores decisions on one block of states. A block holds its states on the last axis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from doqjax.engine.hardware import PLAIN, fenced, hardware, repeat
from doqjax.engine.scalars import in_scalars
from doqjax.trees import Scalar, Tree, length

Rows = Float[Array, "slots dim"]
"""Flat decisions. A codebook has a slot for each, and may have unused ones."""
PerSlot = Float[Array, " slots"]
PerState = Float[Array, " states"]
PerPair = Float[Array, "slots states"]
Cells = Int[Array, " states"]


class Pairs(NamedTuple):
    """A function of a decision and a state, in the form that scores all their pairs.

    `split(decision)` gives (factors, rest), `multiply(factors, block)` the matrix products of all the pairs, and
    `value(rest, products, state)` one pair's value. With `cells`, `multiply` takes only each state's own
    decision. On the scalar path there are no factors and no products.
    """

    value: Callable[[Array, list[Array], Tree], Array]
    split: Callable[[Array], tuple[list[Array], Array]] = lambda z: ([], z)
    multiply: Callable[..., list[Array]] = lambda *_: []
    tile: int | None = None
    long: bool = False  # `value` works entry by entry on a long decision.
    at_once: bool = False  # All the decisions go into one product, and not a tile at a time.

    def parts(self, decisions: Rows, block: Tree) -> tuple[Array, list[Array]]:
        factors, rest = jax.vmap(self.split)(decisions)
        return rest, self.multiply(factors, block)


def padded(states: int) -> int:
    """The next block width that is an odd number of cache lines, so that a block's rows do not collide."""
    return (states + 15) // 32 * 32 + 16


def states_last(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def states_first(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def width(block: Tree) -> int:
    """The number of states in a block."""
    return jax.tree.leaves(block)[0].shape[-1]


def per_state(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    """Map a function of one state over a block."""
    if hardware() is PLAIN:
        return jax.vmap(function, in_axes=-1, out_axes=-1)(*blocks)
    outputs = []

    def one(*args: Tree) -> list[Any]:
        leaves, output = in_scalars(function, *args)
        outputs.append(output)
        return leaves

    leaves = jax.vmap(one, in_axes=-1, out_axes=-1)(*blocks)
    shapes, structure = jax.tree.flatten(outputs[0])
    pairs = zip(leaves, shapes, strict=True)
    return jax.tree.unflatten(
        structure, [jnp.stack(x).reshape(*s.shape, -1) if isinstance(x, list) else x for x, s in pairs]
    )


def per_state_fenced(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    """`per_state` for blocks that were gathered or transposed, or a result that has many readers."""
    return fenced(functools.partial(per_state, function), *blocks)


def per_row(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    """`per_state` for long states that lie in rows, where XLA then leaves them."""
    return states_last(jax.vmap(function)(*states_first(blocks)))


def per_pair(
    function: Callable[..., Tree], rest: Array, products: list[Array], block: Tree, long: bool = False
) -> Tree:
    """Map a function like `Pairs.value` over all pairs. Each result has the slots first and the states last."""

    def one(rest: Array, own: list[Array]) -> Tree:
        if not long:
            return per_state(functools.partial(function, rest), own, block)
        # Where a long decision meets a state, vmap keeps the states last only if the decision has that axis too.
        return per_state(function, jnp.broadcast_to(rest[:, None], (len(rest), width((own, block)))), own, block)

    return jax.vmap(one)(rest, products)


def table(pairs: Pairs, decisions: Rows, block: Tree) -> PerPair:
    return fenced(functools.partial(per_pair, pairs.value, long=pairs.long), *pairs.parts(decisions, block), block)


class Choice(NamedTuple):
    cells: Cells  # The best decision's index, or -1 where every one is NaN.
    best: PerState
    second: PerState


class Blur(NamedTuple):
    """Random errors of up to `size` in the values, which make cells soft."""

    size: Scalar
    slots: UInt32[Array, " slots"]  # A random word for each.
    states: UInt32[Array, " states"]

    def errors(self) -> PerPair:
        # The product of two random words is a third, at the cost of one multiplication.
        product = lax.bitcast_convert_type((self.slots | 1)[:, None] * self.states, jnp.int32)
        return product.astype(float) * (self.size / 2.0**31)


def choose(
    pairs: Pairs, decisions: Rows, block: Tree, tolls: PerSlot | None = None, blur: Blur | None = None, used: Any = None
) -> Choice:
    """For each state, the decision with the highest value minus its toll. The lowest index wins a tie.

    A NaN never wins, so a NaN toll marks an unused slot. On a CPU, slots from `used` on cost no time.
    """
    if pairs.at_once:
        return choose_in(table(pairs, decisions, block), tolls, blur, used)
    factors, rest = jax.vmap(pairs.split)(decisions)
    size, states = length(decisions), width(block)
    tile = min(pairs.tile or hardware().tile, size)
    tolls = jnp.zeros(size) if tolls is None else tolls
    chex.assert_shape(tolls, (size,))
    used = size if used is None or hardware().accelerator else jnp.asarray(used, int)

    def cut(tree: Tree, first: Array) -> Tree:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, tile, allow_negative_indices=False), tree)

    def score(rest: Array, products: list[Array], tolls: PerSlot, blur: Blur | None) -> PerPair:
        values = per_pair(pairs.value, rest, products, block, pairs.long) - tolls[:, None]
        return (values if blur is None else values + blur.errors()).astype(float)

    def absorb(index: Array, choice: Choice) -> Choice:
        stop = used - index * tile
        first = jnp.maximum(stop - tile, 0)
        # The lowest tile may overlap the one above it, whose decisions must not count twice.
        due = jnp.where(first + jnp.arange(tile) < stop, cut(tolls, first), jnp.nan)
        products, errors = (
            pairs.multiply(cut(factors, first), block),
            blur and blur._replace(slots=cut(blur.slots, first)),
        )
        return _absorbed(choice, fenced(score, cut(rest, first), products, due, errors), first)

    nothing = jnp.full(states, -jnp.inf, float)
    return repeat((used + tile - 1) // tile, absorb, Choice(jnp.full(states, -1, int), nothing, nothing))


def _absorbed(choice: Choice, values: PerPair, first: Array) -> Choice:
    """The choice after seeing the slots from `first` on, which all lie below those seen before."""
    if hardware().accelerator:
        valid, nothing = ~jnp.isnan(values), np.array(-np.inf, values.dtype)
        cells = jnp.where(valid, first + lax.broadcasted_iota(int, values.shape, 0), -1)
        each = Choice(cells, jnp.where(valid, values, nothing), jnp.full_like(values, nothing))
        return _merged(
            choice, lax.reduce(each, Choice._make([np.array(-1, cells.dtype), nothing, nothing]), _merged, [0])
        )
    cells, best, second = choice  # A CPU is slow at such a reduction, and quick at this chain.
    for k in reversed(range(len(values))):
        wins = values[k] >= best
        second = lax.select(wins, best, lax.select(values[k] > second, values[k], second))
        cells, best = jnp.where(wins, first + k, cells), lax.select(wins, values[k], best)
    return Choice(cells, best, second)


def _merged(a: Choice, b: Choice) -> Choice:
    wins = (a.best > b.best) | ((a.best == b.best) & (a.cells >= 0) & ((a.cells < b.cells) | (b.cells < 0)))
    second = lax.max(lax.min(a.best, b.best), lax.max(a.second, b.second))
    return Choice(lax.select(wins, a.cells, b.cells), lax.max(a.best, b.best), second)


def choose_in(values: PerPair, tolls: PerSlot | None = None, blur: Blur | None = None, used: Any = None) -> Choice:
    """`choose` among values that are known already."""
    known = Pairs(lambda _, own, __: own[0], lambda row: ([row], row[:0]), lambda rows, _: rows)
    return choose(known, values, values[0], tolls, blur, used)


def spread(decisions: Tree, cells: Cells) -> Tree:
    """Each state's decision, as a block."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, cells, axis=-1, mode="clip"), states_last(decisions))


def cell_sums(values: Float[Array, "columns states"], cells: Cells, slots: int) -> Float[Array, "slots columns"]:
    """Sum each row of `values` over each cell."""
    chex.assert_shape(values, (None, len(cells)))
    if hardware().accelerator:  # Its scatter adds in a different order on each run.
        return jnp.matmul(cells == jnp.arange(slots)[:, None], values.T, precision="highest")
    return jax.ops.segment_sum(values.T, cells, slots)


def pick(tree: Tree, index: Scalar) -> Tree:
    """Row `index` of each leaf. Plain indexing would compile code to wrap negative indices too."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree)


def put(tree: Tree, row: Tree, index: Scalar) -> Tree:
    """Each leaf with row `index` replaced."""
    update = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(update, tree, row)
