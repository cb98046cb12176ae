"""Maps from a state to an index. Each has `cells(model, codebook, block)`; see `engine.blocks`."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from doqjax.engine.blocks import choose, per_state, width
from doqjax.engine.goal import Goal
from doqjax.engine.model import Layout, Model
from doqjax.spaces import power
from doqjax.trees import Tree, pytree, replace, static, take


class Codebook(NamedTuple):
    """Decisions, padded with copies of the last so that many sizes share compiled code."""

    decisions: Tree
    size: Any


class Encoder(Protocol):
    @property
    def needs_model(self) -> bool: ...

    def cells(self, model: Model, codebook: Codebook, block: Tree) -> Array: ...


@pytree
class BestUtility:
    """The decision with the highest utility (eq. 12)."""

    needs_model = True

    def cells(self, model: Model, codebook: Codebook, block: Tree) -> Array:
        features = per_state(model.features, block)
        return choose(model.score, codebook.decisions, features, tile=model.tile, used=codebook.size).cells


@pytree
class Priced:
    """The index with the highest worth after a noisy link, or after the price of a limit."""

    goal: Goal
    prices: Array  # One for each index; NaN for one that is never sent.
    anchors: Tree | None  # Decisions whose best utility stands in for a U(g) that has no closed form.
    costs: Array | None = None  # Each decision's cost, where that does not depend on the state.
    limit: Any = None  # The limit on the mean cost.
    lacks_cost: bool = static(default=False)  # It was loaded without the cost function that it needs.
    needs_model = True

    def cells(self, model: Model, codebook: Codebook, block: Tree) -> Array:
        if self.lacks_cost:
            raise ValueError("this quantizer's constraint has a cost that reads the state: use load(path, cost=...)")
        features = per_state(model.features, block)
        if self.anchors is not None:
            best = choose(model.score, self.anchors, features, tile=model.tile).best
        elif self.goal.objective == "mean":
            best = jnp.full(width(block), -jnp.inf if model.trace.log else 0.0)  # It would cancel.
        else:
            best = per_state(lambda g, f: model.score(model.closed_form(g), f), block, features)
        worth = functools.partial(self.goal.worth, model)
        rows = self.goal.row(model, block, features, best)
        decisions = take(codebook.decisions, slice(len(self.prices)))
        return choose(worth, decisions, rows, self.prices, link=self.goal.link, tile=model.tile).cells

    def with_limit(self, model: Model, decisions: Tree, limit: Any) -> "Priced":
        """Note the cost's limit. A cost that ignores the state becomes a table, which a file can hold."""
        cost, g = self.goal.cost, jax.tree.map(jnp.zeros_like, model.trace.state.tree)
        assert cost
        if cost.reach(model.trace.decision.tree, g, source=1).depends:
            return replace(self, limit=limit)
        costs = jax.vmap(cost, (0, None))(decisions, g)
        expected = costs if self.goal.link is None else jnp.matmul(self.goal.link, costs, precision="highest")
        prices = self.prices + self.goal.price * expected
        return Priced(replace(self.goal, cost=None), prices, self.anchors, costs, limit)


@pytree
class Nearest:
    """The nearest of some representative states (eq. 3)."""

    centroids: Array  # Flattened states, with complex numbers as two real ones.
    needs_model = False

    def cells(self, model: Model, codebook: Codebook, block: Tree) -> Array:
        flat = per_state(lambda g: Layout.of(g).ravel(g), block)
        return choose(lambda centre, g: -power(centre - g).sum(), self.centroids, flat).cells


def encode_block(shared: tuple[Encoder, Any, Codebook], block: Tree) -> Array:
    encoder, model, codebook = jax.lax.stop_gradient(shared)
    return encoder.cells(model, codebook, jax.lax.stop_gradient(block))
