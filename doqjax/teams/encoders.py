"""Encoders for one number, for a few categories, and for a sender who sees the state and has a limit on each index."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from doqjax.codes import Code
from doqjax.encoders import Nearest, Priced
from doqjax.engine.hardware import hardware
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, Pairs, table
from doqjax.trees import Tree, pytree, replace


@pytree
class Thresholds:
    """A number from `thresholds[i - 1]` up to, but not including, `thresholds[i]` is sent as `indices[i]`."""

    thresholds: Float[Array, " intervals-1"]
    indices: Int[Array, " intervals"]
    needs_model = False

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return size, max(64, hardware().values // max(32, len(self.indices)))

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        (numbers,) = jax.tree.leaves(block)
        passed = (numbers.reshape(1, -1) >= jnp.asarray(self.thresholds)[:, None]).sum(0)
        return jnp.asarray(self.indices)[passed]

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        return {"kind": "thresholds"}, {"thresholds": self.thresholds, "indices": self.indices}


@pytree
class Lookup:
    """Each category has its index. A view that the design never saw counts as the nearest one that it did."""

    categories: Float[Array, "categories numbers"]  # Flattened, with complex numbers as two real ones.
    indices: Int[Array, " categories"]
    needs_model = False

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return Nearest(self.categories).shape(model, size)

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        return jnp.asarray(self.indices)[Nearest(self.categories).cells(model, code, block)]

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        return {"kind": "lookup"}, {"categories": self.categories, "indices": self.indices}


@pytree
class PricedByIndex(Priced):
    """`Priced`, where the price of a cost may depend on the index that is sent. Its tolls refund the limits."""

    def cells(self, model: Model, code: Any, block: Tree) -> Cells:
        self.check_costs()
        objective, decisions, prepared = self.objective, code.rows(model), model.prepared(block)
        rows = objective.row(model, block, prepared, self._best(model, block, prepared))
        worth = objective.link.expected(table(replace(objective, limits=()).pairs(model), decisions, rows))
        for limit in objective.limits:
            if cost := limit.cost:
                costs = table(Pairs(lambda z, _, g, cost=cost: cost(model.decision.unravel(z), g)), decisions, block)  # type: ignore[misc]
                worth -= jnp.reshape(limit.price, (-1, 1)) * objective.link.expected(costs)
        return code.best(worth, self.tolls)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        description, arrays = super().saved()
        return description | {"kind": "priced by index"}, arrays
