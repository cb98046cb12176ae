"""Maps from a state to an index."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from doqjax.codes import Code, Table, slots_for
from doqjax.engine.hardware import hardware
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, Pairs, PerSlot, choose, per_state, width
from doqjax.limits import MeanCost, lacking_costs, with_costs
from doqjax.links import Perfect, saved_link
from doqjax.objective import Objective
from doqjax.trees import Tree, length, pytree, replace, static


class Encoder(Protocol):
    @property
    def needs_model(self) -> bool:
        """Whether it calls the problem's functions."""

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        """The slots of a table of `size` decisions, and the states in a block, that suit it."""

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        """The index of each state in a block."""

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        """Its description and its arrays, for a file."""


@pytree
class BestUtility:
    """The decision with the highest utility (eq. 12)."""

    needs_model = True

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        slots = size if size <= 2 or model.factors or hardware().accelerator else slots_for(model, size)
        return slots, model.block(slots, dense=model.is_one_product(size))

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        size: Any = code.sizes
        return code.search(model, model.fresh_pairs(size), model.prepared(block), Perfect())

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        return {"kind": "best"}, {}


@pytree
class Priced:
    """The index with the highest worth under an objective, with its link and the prices of its limits."""

    objective: Objective
    tolls: PerSlot  # NaN for an index that is never sent.
    anchors: Tree | None  # Decisions whose best utility stands in for a U(g) that has no closed form.
    optimum_is: str | None = static(default=None)  # What the design found the problem's `optimum` to return.
    needs_model = True

    def with_costs(self, cost: Any, model: Callable[[], Model]) -> "Priced":
        """The same with the cost functions that a file could not hold."""
        return replace(self, objective=replace(self.objective, limits=with_costs(self.objective.limits, cost, model)))

    def check_costs(self) -> None:
        if lacking_costs(self.objective.limits):
            raise ValueError("this quantizer's constraint has a cost that reads the state: use load(path, cost=...)")

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return size, model.block(max(size, 0 if self.anchors is None else length(self.anchors)), dense=True)

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        self.check_costs()
        prepared = model.prepared(block)
        rows = self.objective.row(model, block, prepared, self._best(model, block, prepared))
        return code.search(model, self.objective.pairs(model), rows, self.objective.link, self.tolls)

    def _best(self, model: Model, block: Tree, prepared: Tree) -> Array:
        if self.anchors is not None:
            return choose(model.pairs, model.decision.ravel(self.anchors), prepared).best
        if self.objective.kind == "mean":
            return jnp.full(width(block), -jnp.inf if model.traits.log else 0.0)  # It would cancel.
        model = replace(model, optimum_is=self.optimum_is or "decision")
        found = per_state(model.closed_form, block)
        return found if model.optimum_is == "value" else per_state(model.score, found, per_state(model.features, block))

    def with_tables(self, model: Model, code: Table) -> "Priced":
        """Turn each cost that ignores the state into a table and into tolls, which a file can hold."""
        g, limits, tolls = jax.tree.map(jnp.zeros_like, model.state.tree), [], self.tolls
        for limit in self.objective.limits:
            if limit.cost and not limit.cost.reach(code.decisions, g, source=1).depends:
                table = jax.vmap(limit.cost, (0, None))(code.decisions, g)
                tolls = tolls + limit.price * self.objective.link.expected(table)
                limit = replace(limit, cost=None, table=table)
            limits.append(limit)
        return replace(self, objective=replace(self.objective, limits=tuple(limits)), tolls=tolls)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        objective = self.objective
        limits = [
            {"limit": limit.limit, "price": limit.price}
            | ({"table": limit.table} if isinstance(limit, MeanCost) else {})
            for limit in objective.limits
        ]
        arrays = {
            "tolls": self.tolls,
            "anchors": self.anchors,
            "unit": objective.unit,
            "link": saved_link(objective.link),
        }
        return {"kind": "priced", "objective": objective.kind, "optimum_is": self.optimum_is}, arrays | {
            "limits": limits
        }


@pytree
class Nearest:
    """The nearest of some representative states (eq. 3)."""

    centroids: Array  # Flattened states, with complex numbers as two real ones.
    needs_model = False

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return size, max(64, hardware().values // (hardware().tile * max(32, self.centroids.shape[1])))

    def cells(self, model: Model, code: Code, block: Tree) -> Cells:
        flat = per_state(lambda g: Layout.of(g).ravel(g), block)
        return choose(Pairs(lambda centre, _, g: -((centre - g) ** 2).sum()), self.centroids, flat).cells

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        return {"kind": "nearest"}, {"centroids": self.centroids}


def encode_block(shared: tuple[Encoder, Any, Code], block: Tree) -> Cells:
    encoder, model, code = jax.lax.stop_gradient(shared)
    return encoder.cells(model, code, jax.lax.stop_gradient(block))
