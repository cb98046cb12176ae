"""What a team's design works on, and the one definition of what the senders' indices are worth."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from doqjax.engine import noise
from doqjax.engine.hardware import Count, fenced, hardware, repeat
from doqjax.engine.scoring import Pairs, PerState, cell_sums, per_pair, per_row, per_state_fenced, pick, table
from doqjax.engine.slopes import finite
from doqjax.objective import Row
from doqjax.solvers.working_set import WorkingSet
from doqjax.teams.book import LONG, Book, Tables
from doqjax.teams.links import all_outcomes, arrivals
from doqjax.trees import Scalar, Tree, pytree, replace, static

Indices = Int[Array, "senders states"]
Alternatives = Int[Array, "senders alternatives states"]
Values = Float[Array, "1+costs alternatives states"]
"""The worth before prices, and then the cost of each limit that has one."""
PerIndex = Float[Array, "senders indices"]
PerLimit = Float[Array, "limits senders indices"]
"""A limit on a mean has the same number in all its entries."""

BATCH = 256
"""States in a step of the networks."""
LISTED, SAMPLED = 64, 8
"""Up to LISTED outcomes of the links are summed exactly. Of more, SAMPLED are drawn for each state."""


class Draft(NamedTuple):
    """A team in the making. A state's view falls into a bin, and the bin's label is the index that is sent."""

    tables: Tables
    rates: Float[Array, "parts entries"]  # Each entry's step size; 0 until it is known.
    bins: Int[Array, "blocks senders states"]  # A network or a search has one bin for each index.
    labels: Int[Array, "senders bins"]
    networks: tuple[Tree, ...]  # The parameters of each sender's network, or None.
    momenta: Tree  # The optimiser's state, where there are networks.
    prices: PerLimit
    strides: PerLimit  # Each price's last move, in octaves.
    worth: Scalar  # Before prices.
    shares: PerIndex
    spent: PerLimit


@pytree
class Scene:
    work: WorkingSet
    book: Book
    links: Float[Array, "senders indices indices"] | None
    inputs: tuple[Tree, ...]  # What each sender's network reads, in blocks, or None.
    used: Int[Array, " senders"]  # The bins of each sender; 0 for one who has a network or a search.
    ordered: Bool[Array, " senders"]  # Whether neighbouring bins are alike, as categories need not be.
    sizes: tuple[int, ...] = static()
    kinds: tuple[str, ...] = static()  # "bins", "network", "search" or "held".
    slopes: bool = static(default=False)  # Whether values can be differentiated by the tables.

    @property
    def valid(self) -> Any:
        """A mask of the indices that each sender has."""
        return np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]

    @property
    def costs(self) -> list[int]:
        """The places of the limits that have a cost."""
        return [at for at, limit in enumerate(self.work.objective.limits) if limit.cost]

    def values(self, tables: Tables, received: Alternatives | None, rows: Row) -> Values:
        """What some received indices bring each state. None stands for all of them, in the order of a joint table."""
        every = math.prod(self.sizes)
        # Scoring a few decisions on all the states is quicker than fetching each state's own.
        if received is not None and every > received.shape[1] * (16 if self.work.model.factors else 2):
            return self.values_of(lambda own: self.book.entries(tables, own), jnp.moveaxis(received, 1, 0), rows)
        entries = self.book.entries(tables, np.indices(self.sizes).reshape(len(self.sizes), -1))
        values = self.values_for_all(jax.vmap(self._decision, -1)(entries), rows)
        if received is None:
            return values
        return jnp.take_along_axis(values, self.book.joint_index(received)[None], 1, mode="clip")

    def _decision(self, entries: Array) -> Array:
        return self.book.decision(self.work.model, entries)

    def values_for_all(self, decisions: Array, rows: Row) -> Values:
        model, objective = self.work.model, self.work.objective
        pairs = [replace(objective, limits=()).pairs(model)]
        pairs += [Pairs(lambda z, _, row, at=at: self._cost(at, z, row)) for at in self.costs]  # type: ignore[misc]

        def scored(pairs: Pairs) -> Array:
            if not self.slopes:
                return table(pairs, decisions, rows)
            parts, value = pairs.parts(decisions, rows), jax.value_and_grad(pairs.value, (0, 1))
            values, slopes = fenced(functools.partial(per_pair, value), *lax.stop_gradient(parts), rows)
            moves = jax.tree.map(_moved, slopes, (parts[0][..., None], parts[1]))
            return values + sum(move.sum(range(1, move.ndim - 1)) for move in jax.tree.leaves(moves))

        return jnp.stack([scored(each) for each in pairs])

    def _cost(self, at: int, z: Array, row: Row) -> Array:
        cost: Any = self.work.objective.limits[at].cost
        return finite(cost(self.work.model.decision.unravel(z), row.state))

    def values_of(self, entries: Any, alternatives: Array, rows: Row) -> Values:
        """`entries(alternative)` gives each state's own entries, with shape (parts, dim, states)."""
        model, objective = self.work.model, self.work.objective
        mapped = per_row if model.dimension > LONG else per_state_fenced

        def one(entries: Array, row: Row) -> Array:
            z = self._decision(entries)
            features = model.features(row.state) if model.factors else row.prepared
            worth = objective.worth(model, model.score(z, features), row)
            return jnp.stack([worth, *(self._cost(at, z, row) for at in self.costs)])

        def scored(alternative: Array) -> Array:
            own = entries(alternative)
            if not self.slopes:
                return mapped(one, own, rows)
            slopes, values = mapped(
                jax.jacrev(lambda *args: (one(*args),) * 2, has_aux=True), lax.stop_gradient(own), rows
            )
            return values + _moved(slopes, own).sum((1, 2))

        room = hardware().values // (8 * len(rows.best) * max(model.dimension, self.book.unit.size))
        together = max(each for each in range(1, max(1, room) + 1) if len(alternatives) % each == 0)
        if together == len(alternatives):
            return jax.vmap(scored, out_axes=1)(alternatives)
        return jnp.moveaxis(lax.map(scored, alternatives, batch_size=together), 0, 1)

    def priced(self, draft: Draft, values: Values, sent: Alternatives) -> Float[Array, "alternatives states"]:
        """The worth less the price of what is spent beyond each limit."""
        worth, *costs = values
        for limit, prices in zip(self.work.objective.limits, draft.prices, strict=True):
            if limit.per_index:
                worth -= _of_each(prices, sent).sum(0) * (costs.pop(0) - limit.limit)
            elif limit.cost:
                worth -= prices[:, 0].sum() * (costs.pop(0) - limit.limit)
            else:
                worth -= prices[:, 0].sum() * _of_each(jax.vmap(limit.index_costs)(quoted(draft.shares)), sent).sum(0)
        return worth

    def arrivals(self, sent: Alternatives, seed: Array) -> Alternatives:
        """A draw of what the links deliver. A state's alternatives share their luck, so that they compare fairly."""
        if self.links is None:
            return sent
        return arrivals(self.links, sent, noise.uniform(seed, (len(sent), 1, sent.shape[-1])), self.sizes)

    def outcomes(self, tables: Tables, sent: Indices, index: Scalar) -> tuple[Values, Alternatives, Array]:
        """For block `index`: the values of what may arrive, those indices, and their chances times the weights."""
        rows, weights = self.work.block(index)
        if self.links is None:
            return self.values(tables, sent[:, None], rows), sent[:, None], weights[None]
        if math.prod(self.sizes) <= LISTED or len(self.sizes) == 1:
            every, chances = all_outcomes(self.links, sent, self.sizes)
            return self.values(tables, None, rows), jnp.asarray(every[..., None]), chances * weights
        seeds = noise.mix(self.work.seed, index, jnp.arange(SAMPLED))
        received = jax.vmap(lambda seed: self.arrivals(sent[:, None], seed)[:, 0], out_axes=1)(seeds)
        return self.values(tables, received, rows), received, jnp.tile(weights / SAMPLED, (SAMPLED, 1))

    def options(self, draft: Draft, sender: Scalar, index: Scalar) -> Float[Array, "indices states"]:
        """What each index of one sender is worth to the states of a block, while the others send what they do."""
        sent, rows = cells_of(draft, index)[:, None], self.work.block(index)[0]
        own, every = (jnp.arange(len(sent)) == sender)[:, None, None], jnp.arange(max(self.sizes))[:, None]
        received = jnp.where(own, every, self.arrivals(sent, noise.mix(self.work.seed, index)))
        values = self.values(draft.tables, None if len(sent) == 1 else received, rows)
        if self.links is not None:
            values = pick(self.links, sender) @ values
        return self.priced(draft, values, every[None] if len(sent) == 1 else jnp.where(own, every, sent))

    def total(self, function: Any, first: Scalar, blocks: Count, zeros: Tree) -> Tree:
        """The sum of `function(index)` over some blocks from block `first` on."""

        def add(offset: Array, sums: Tree) -> Tree:
            return jax.tree.map(jnp.add, sums, function(lax.rem(jnp.asarray(first + offset, int), self.work.blocks)))

        return repeat(blocks, add, zeros)


def _moved(slopes: Array, inputs: Array) -> Array:
    """Zeros with these slopes. The engine's quick maps lose custom derivatives, so slopes are taken inside them."""
    return finite(slopes) * finite(inputs - lax.stop_gradient(inputs))


def _of_each(numbers: Array, indices: Array) -> Array:
    """Each sender's numbers at that sender's indices."""
    return jax.vmap(lambda own, at: jnp.take(own, at, 0, mode="clip"))(numbers, indices)


def quoted(shares: PerIndex) -> PerIndex:
    """The shares that set the lengths of code words. An unused index gets a small one, so that it can come back."""
    return jnp.where(shares > 0, shares, 0.1 / shares.shape[1])


def cells_of(draft: Draft, index: Scalar) -> Indices:
    return _of_each(draft.labels, pick(draft.bins, index))


def measure(scene: Scene, draft: Draft, first: Scalar, blocks: Count) -> Draft:
    """The draft with its worth, its shares and what it spends, on some blocks."""
    limits, (senders, most) = scene.work.objective.limits, scene.valid.shape

    def block(index: Array) -> tuple[Array, Array]:
        sent = cells_of(draft, index)
        values, _, chances = scene.outcomes(draft.tables, sent, index)
        worth, *costs = (values * chances).sum(1)
        columns: PerState = jnp.stack([pick(scene.work.weights, index), *costs])
        return worth.sum(), jax.vmap(lambda cells: cell_sums(columns, cells, most))(sent)

    worth, sums = scene.total(block, first, blocks, (jnp.zeros(()), jnp.zeros((senders, most, 1 + len(scene.costs)))))
    sent, *costs = jnp.moveaxis(sums, -1, 0)
    total, spent = sent[0].sum(), []
    for limit in limits:
        if limit.per_index:
            spent.append(jnp.where(sent > 0, costs.pop(0) / sent, limit.limit))
        else:
            amount = costs.pop(0)[0].sum() if limit.cost else (jax.vmap(limit.index_costs)(sent) * sent).sum()
            spent.append(jnp.full_like(sent, amount / total))
    return draft._replace(worth=worth / total, shares=sent / total, spent=jnp.stack(spent) if spent else draft.spent)
