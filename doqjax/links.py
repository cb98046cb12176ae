"""What happens to an index between the sender and the receiver. Nothing else asks whether a link is perfect."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from doqjax.channels import binary_symmetric
from doqjax.engine import scoring
from doqjax.engine.hardware import fenced, repeat
from doqjax.engine.scoring import Blur, Cells, Choice, Pairs, PerPair, PerSlot, PerState, Rows
from doqjax.engine.slopes import finite
from doqjax.trees import Tree, as_numbers, is_concrete, pytree


class Batch(NamedTuple):
    """A block of states that have chosen their indices."""

    block: Tree
    weights: PerState
    cells: Cells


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
    def matrix(self) -> Float[Array, "slots slots"] | None:
        """The chance that each index arrives as each other one, or None if it always arrives as it is."""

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

    def numbering(self, worth: Callable[[], Array], slots: int) -> Any:
        """A better order of the decisions. `worth()[i, j]` is what cell i is worth when it arrives as j."""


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

    matrix = None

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
        (block, weights, cells), slots = batch, len(decisions)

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

    def numbering(self, worth: Callable[[], Array], slots: int) -> Any:
        return slice(None)


@pytree
class Noisy:
    """Index i arrives as j with chance `matrix[i, j]`, so every state has a say in every decision."""

    matrix: Float[Array, "slots slots"]

    def expected(self, values: Array) -> Array:
        return jnp.matmul(self.matrix, values, precision="highest")

    def arrived(self, sums: Array) -> Array:
        return jnp.matmul(self.matrix.T, sums, precision="highest")

    def _chances(self, cells: Cells) -> PerPair:
        return scoring.spread(self.matrix, cells)

    def choose(
        self, pairs: Pairs, decisions: Rows, block: Tree, tolls: PerSlot, blur: Blur | None, used: Any
    ) -> Choice:
        return scoring.choose_in(self.expected(scoring.table(pairs, decisions, block)), tolls, blur)

    def outcomes(self, measure: Callable[[Cells], Tree], cells: Cells, mean: Callable[..., Tree]) -> Tree:
        every = jax.lax.map(lambda index: measure(jnp.full_like(cells, index)), jnp.arange(len(self.matrix)))
        return mean(every, self._chances(cells))

    def sums(
        self, pairs: Pairs, decisions: Rows, batch: Batch, margin: PerState, versus: Rows | None, slopes: bool
    ) -> Sums:
        block, weights, cells = batch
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
        return jnp.fmax(values + self.matrix.diagonal()[:, None] * change - tolls[:, None], rival) - best

    def numbering(self, worth: Callable[[], Array], slots: int) -> Any:
        """Swap pairs of indices, the best pair first, so that the link's likely errors are cheap."""
        link, table = self.matrix, worth()

        def crossed(matrix: Array) -> Array:
            return matrix + matrix.T - matrix.diagonal() - matrix.diagonal()[:, None]

        def swap(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            order = carry[0]
            now = table[order][:, order]
            gains = crossed(self.expected(now.T) + self.arrived(now)) + crossed(link) * crossed(now)
            a, b = jnp.unravel_index(jnp.argmax(gains), gains.shape)
            return order.at[a].set(order[b]).at[b].set(order[a]), a != b

        # Each swap takes slots³ operations, so a large codebook gets no more than 128.
        return repeat(min(slots, 128), swap, (jnp.arange(slots), jnp.array(True)), lambda _, carry: carry[1])[0]


def as_link(link: Any, size: int) -> Link:
    """A user's `link`: None, the chance that a bit is flipped, or a matrix."""
    if link is None or (is_concrete(link) and np.ndim(link) == 0 and link == 0):
        return Perfect()
    matrix = as_numbers(link)
    matrix = as_numbers(binary_symmetric(size, matrix)) if matrix.ndim == 0 else matrix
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
    return Noisy(matrix)
