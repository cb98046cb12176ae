"""What happens to an index between the sender and the receiver."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from doqjax import flips
from doqjax.channels import binary_symmetric
from doqjax.engine import scoring
from doqjax.engine.hardware import fenced
from doqjax.engine.scoring import Blur, Cells, Choice, Pairs, PerPair, PerSlot, PerState, Rows
from doqjax.engine.slopes import finite
from doqjax.trees import Tree, array_library, as_numbers, held, is_concrete, pytree

Chances = Float[Array, "sent received"]

LISTED_BITS = 6
"""A design over more flipped bits than this draws what each index arrives as, in place of listing all."""
FACTOR_BITS = 5
"""Flipped bits act so many at a time. A smaller matrix product takes no less time."""


class Batch(NamedTuple):
    """A block of states that have chosen their indices."""

    block: Tree
    weights: PerState
    cells: Cells
    worth: PerState | None = None  # What each state expects of its index, if that is known.


class Sums(NamedTuple):
    """Weighted sums over states. The first two go by the index sent, and the others by the decision received."""

    sent: PerSlot
    missed: PerSlot  # What would be lost without this index.
    mass: PerSlot
    worth: PerSlot
    gain: PerSlot  # Over the decisions that these are compared with.
    gradient: Rows


class Link(Protocol):
    @property
    def ways(self) -> int:
        """In how many ways an index may arrive."""

    @property
    def factors(self) -> tuple[Chances, ...]:
        """The matrices whose Kronecker product is the link's matrix. A perfect link has none."""

    def expected(self, values: Array) -> Array:
        """The mean, for each index sent, of values that belong to the decisions."""

    def arrived(self, sums: Array) -> Array:
        """For each decision, its share of sums that belong to the indices sent."""

    def choose(
        self, pairs: Pairs, decisions: Rows, block: Tree, tolls: PerSlot, blur: Blur | None, used: Any
    ) -> Choice:
        """Each state's best index."""

    def outcomes(self, measure: Callable[[Cells], Tree], cells: Cells, mean: Callable[..., Tree]) -> Tree:
        """`mean(results, chances)` of `measure(received)`, over the indices that `cells` may arrive as."""

    def sums(
        self, pairs: Pairs, decisions: Rows, batch: Batch, margin: PerState, versus: Rows | None, slopes: bool
    ) -> Sums:
        """What a batch says of each decision. `margin` is by how much each state prefers its index."""

    def gains(self, pairs: Pairs, decisions: Rows, trials: Rows, block: Tree, tolls: PerSlot) -> PerPair:
        """What each state would gain, choosing anew, if one decision alone gave way to its trial."""


def _valued(pairs: Pairs, slopes: bool) -> Callable[..., Tree]:
    """One pair's value and, with `slopes`, its derivatives by the rest and by the products."""

    def value(rest: Array, products: list[Array], state: Tree) -> Tree:
        if not slopes:
            return pairs.value(rest, products, state), (rest[:0], [])
        worth, derivatives = jax.value_and_grad(pairs.value, (0, 1))(rest, products, state)
        return worth, jax.tree.map(finite, derivatives)

    return value


@pytree
class Perfect:
    """Every index arrives as it was sent, so each state needs only its own decision's gradient."""

    ways, factors = 1, ()

    def expected(self, values: Array) -> Array:
        return values

    def arrived(self, sums: Array) -> Array:
        return sums

    def choose(
        self, pairs: Pairs, decisions: Rows, block: Tree, tolls: PerSlot, blur: Blur | None, used: Any
    ) -> Choice:
        return scoring.choose(pairs, decisions, block, tolls, blur, used)

    def outcomes(self, measure: Callable[[Cells], Tree], cells: Cells, mean: Callable[..., Tree]) -> Tree:
        return measure(cells)

    def sums(
        self, pairs: Pairs, decisions: Rows, batch: Batch, margin: PerState, versus: Rows | None, slopes: bool
    ) -> Sums:
        (block, weights, cells, _), slots = batch, len(decisions)

        def parts(decisions: Rows) -> tuple[Array, list[Array]]:
            factors, rest = jax.vmap(pairs.split)(decisions)
            return rest, pairs.multiply(factors, block, cells)

        def own(rest: Array, products: list[Array]) -> tuple[Array, list[Array]]:
            return scoring.spread(rest, cells), products

        def weighted(mine: Tree, other: Tree, block: Tree, weights: PerState, margin: PerState) -> Tree:
            worth, (by_rest, by_products) = scoring.per_state(_valued(pairs, slopes), *mine, block)
            gains = [] if other is None else [worth - scoring.per_state(pairs.value, *other, block)]
            rows = [jnp.stack([weights, *(row * weights for row in (margin, worth, *gains))]), by_rest * weights]
            return jnp.concatenate(rows), [slope * weights for slope in by_products]

        mine, pull_back = jax.vjp(parts, decisions) if slopes else (parts(decisions), None)
        other = None if versus is None else own(*parts(versus))
        rows, by_products = fenced(weighted, own(*mine), other, block, weights, margin)
        totals, first = scoring.cell_sums(rows, cells, slots), 3 if versus is None else 4
        gradient = pull_back((totals[:, first:], by_products))[0] if pull_back else decisions[:, :0]
        return Sums(totals[:, 0], totals[:, 1], totals[:, 0], totals[:, 2], totals[:, first - 1], gradient)

    def gains(self, pairs: Pairs, decisions: Rows, trials: Rows, block: Tree, tolls: PerSlot) -> PerPair:
        cells, best, second = scoring.choose(pairs, decisions, block, tolls)
        rival = jnp.where(cells == np.arange(len(tolls))[:, None], second, best)
        return jnp.fmax(scoring.table(pairs, trials, block) - tolls[:, None], rival) - best


@pytree
class Noisy:
    """An index may arrive as any other, so every state has a say in every decision."""

    factors: tuple[Chances, ...]  # One for each digit of the index, on which they act independently.

    @property
    def ways(self) -> int:
        return math.prod(map(len, self.factors))

    def expected(self, values: Array) -> Array:
        return _through(self.factors, values)

    def arrived(self, sums: Array) -> Array:
        return _through([factor.T for factor in self.factors], sums)

    def _chances(self, cells: Cells) -> PerPair:
        digits = jnp.unravel_index(cells, tuple(map(len, self.factors)))
        each = [scoring.spread(*pair) for pair in zip(self.factors, digits, strict=True)]
        return functools.reduce(lambda high, low: (high[:, None] * low).reshape(-1, *cells.shape), each)

    def choose(
        self, pairs: Pairs, decisions: Rows, block: Tree, tolls: PerSlot, blur: Blur | None, used: Any
    ) -> Choice:
        return scoring.choose_in(self.expected(scoring.table(pairs, decisions, block)), tolls, blur)

    def outcomes(self, measure: Callable[[Cells], Tree], cells: Cells, mean: Callable[..., Tree]) -> Tree:
        every = jax.lax.map(lambda index: measure(jnp.full_like(cells, index)), jnp.arange(self.ways))
        return mean(every, self._chances(cells))

    def sums(
        self, pairs: Pairs, decisions: Rows, batch: Batch, margin: PerState, versus: Rows | None, slopes: bool
    ) -> Sums:
        block, weights, cells, _ = batch
        shares = self._chances(cells) * weights

        def weighted(parts: tuple[Array, list[Array]], block: Tree, shares: PerPair) -> Tree:
            results = scoring.per_pair(_valued(pairs, slopes), *parts, block)
            return jax.tree.map(lambda x: x * jnp.expand_dims(shares, range(1, x.ndim - 1)), results)

        parts, pull_back = jax.vjp(lambda z: pairs.parts(z, block), decisions)
        worth, (by_rest, by_products) = fenced(weighted, parts, block, shares)
        gain = worth if versus is None else worth - scoring.table(pairs, versus, block) * shares
        sent, missed = scoring.cell_sums(jnp.stack([weights, margin * weights]), cells, len(decisions)).T
        gradient = pull_back((by_rest.sum(-1), by_products))[0] if slopes else decisions[:, :0]
        return Sums(sent, missed, self.arrived(sent), worth.sum(1), gain.sum(1), gradient)

    def gains(self, pairs: Pairs, decisions: Rows, trials: Rows, block: Tree, tolls: PerSlot) -> PerPair:
        now = scoring.table(pairs, decisions, block)
        values, change = self.expected(now), scoring.table(pairs, trials, block) - now
        cells, best, second = scoring.choose_in(values, tolls)
        # A state either sends the trial's own index or keeps to its best other one.
        rival = jnp.where(cells == np.arange(len(tolls))[:, None], second, best + self._chances(cells) * change)
        intact = functools.reduce(jnp.kron, map(jnp.diagonal, self.factors))
        return jnp.fmax(values + intact[:, None] * change - tolls[:, None], rival) - best


@pytree
class ManyFlips(Noisy):
    """Flipped bits, for so many decisions that a state's gradients are taken at a few drawn arrivals only."""

    patterns: Int[Array, "outcomes draws"]  # Of flips.
    chances: Float[Array, " outcomes"]

    def sums(
        self, pairs: Pairs, decisions: Rows, batch: Batch, margin: PerState, versus: Rows | None, slopes: bool
    ) -> Sums:
        block, weights, cells, worth = batch
        if worth is None or not slopes:
            return Noisy.sums(self, pairs, decisions, batch, margin, versus, slopes)

        def drawn(outcome: tuple[Array, Array]) -> Sums:
            arrivals = Batch(block, weights * outcome[1], cells ^ jnp.resize(outcome[0], cells.shape))
            return Perfect().sums(pairs, decisions, arrivals, margin, versus, slopes)

        each = jax.tree.map(lambda sums: sums.sum(0), jax.lax.map(drawn, (self.patterns, self.chances)))
        # The worth, by which drafts are compared, stays exact.
        exact = scoring.cell_sums(jnp.stack([weights, margin * weights, worth * weights]), cells, len(decisions)).T
        return Sums(exact[0], exact[1], self.arrived(exact[0]), self.arrived(exact[2]), each.gain, each.gradient)


def _through(factors: Sequence[Chances], values: Array) -> Array:
    """The Kronecker product of `factors` times `values`, without forming the product."""
    result, before = values, 1
    for factor in factors:
        result = result.reshape(before, len(factor), -1)
        result = jnp.matmul(factor, result[0] if before == 1 else result, precision="highest")
        before *= len(factor)
    return result.reshape(values.shape)


def matrix_of(link: Link) -> Chances | None:
    """The chance that each index arrives as each other one, or None for a perfect link."""
    return functools.reduce(array_library(link).kron, link.factors) if link.factors else None


def saved_link(link: Link) -> Tree:
    """A link as a file holds it: None, its matrix, or a list of its factors."""
    return list(link.factors) if len(link.factors) > 1 else matrix_of(link)


def loaded_link(saved: Tree) -> Link:
    return Perfect() if saved is None else Noisy(tuple(saved) if isinstance(saved, list) else (saved,))


def as_link(link: Any, size: int) -> Link:
    """A user's `link`: None, the chance that a bit is flipped, or a matrix."""
    if link is None or (is_concrete(link) and np.ndim(link) == 0 and link == 0):
        return Perfect()
    matrix = as_numbers(link)
    if matrix.ndim == 0:
        return _flipping(size, matrix)
    if matrix.shape != (size, size):
        raise ValueError(f"a link for {size} decisions has shape {(size, size)}, got shape {matrix.shape}")
    if is_concrete(matrix):
        wrong = ~(abs(matrix.sum(1) - 1) < 1e-4) | (matrix < 0).any(1)
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(
                f"each row of a link holds probabilities that sum to 1; row {row} sums to {matrix[row].sum():g} "
                f"and its least entry is {matrix[row].min():g}"
            )
        if size.bit_count() == 1 and size > 2**LISTED_BITS:
            chance = matrix[0, 1::2].sum(dtype=float).clip(0, 1)
            if np.allclose(matrix, binary_symmetric(size, chance), 1e-4, 1e-9):
                return _flipping(size, chance.astype(matrix.dtype))
    return Noisy((matrix,))


def _flipping(size: int, chance: Any) -> Noisy:
    bits = size.bit_length() - 1
    if bits <= LISTED_BITS or size != 2**bits:
        return Noisy((as_numbers(binary_symmetric(size, chance)),))
    groups = np.array_split(range(bits), -(-bits // FACTOR_BITS))
    factors = tuple(as_numbers(binary_symmetric(2 ** len(group), chance)) for group in groups)
    return ManyFlips(factors, *flips.patterns(held(chance), bits=bits))
