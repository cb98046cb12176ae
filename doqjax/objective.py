"""The one definition of what an index is worth to a state: its regret over the link, less the limits' prices.

A worth is 0 for a state's best decision and negative otherwise. It is scaled to be about 1 in size, so that
solvers never meet the problem's units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from doqjax.engine.model import Model
from doqjax.engine.scoring import Pairs, PerSlot
from doqjax.limits import PricedLimit, charge
from doqjax.links import Link, Perfect
from doqjax.trees import Scalar, Tree, array_library, pytree, static

OBJECTIVES = ("mean", "relative", "squared")

WORST = -1e12
"""The worth of a decision whose utility is NaN or minus infinity."""


class Row(NamedTuple):
    """What a worth needs to know of one state."""

    prepared: Tree
    state: Tree  # Kept only for a cost that reads it.
    best: Array  # The score of U(g).
    unit: Array  # The score that counts as 1.


def is_null(model: Model, best: Any) -> Any:
    """Where U(g) is 0, so that a relative loss has no meaning."""
    return best == -jnp.inf if model.traits.log else abs(best) < jnp.finfo(best.dtype).tiny


@jax.custom_jvp
def _at_least_worst(worth: Array) -> Array:
    return jax.lax.select(worth > WORST, worth, jnp.full_like(worth, WORST))


# A derivative that asked whether the floor is reached would compute the utility again for each coordinate.
_at_least_worst.defjvp(lambda primals, tangents: (_at_least_worst(*primals), tangents[0]))


@pytree
class Objective:
    kind: str = static()  # One of OBJECTIVES.
    unit: Scalar  # A typical regret, as a score.
    link: Link = Perfect()
    limits: tuple[PricedLimit, ...] = ()

    @property
    def has_costs(self) -> bool:
        return any(limit.cost for limit in self.limits)

    def row(self, model: Model, g: Tree, prepared: Tree, best: Array) -> Row:
        unit = jnp.broadcast_to(self.unit, best.shape)
        if self.kind == "relative":
            unit = jnp.where(is_null(model, best), unit, best if model.traits.log else abs(best))
        return Row(prepared, g if self.has_costs else (), best, unit)

    def worth(self, model: Model, score: Array, row: Row, charged: Scalar = None) -> Array:
        if model.traits.log:
            gap = jnp.exp(row.best - row.unit) - jnp.exp(score - row.unit)
        else:
            gap = (row.best - score) * (1 / row.unit)
        worth = -gap * abs(gap) if self.kind == "squared" else -gap
        return _at_least_worst(worth if charged is None else worth - charged)

    def pairs(self, model: Model, unit: Array | None = None) -> Pairs:
        """The worth of each decision for each `Row`. The decisions are given as multiples of `unit`."""
        scores, dimension = model.pairs, model.dimension

        def split(z: Array) -> tuple[list[Array], Array]:
            z = z if unit is None else z * unit
            factors, rest = scores.split(z)
            return factors, jnp.concatenate([rest, z]) if factors and self.has_costs else rest

        def value(rest: Array, products: list[Array], row: Row) -> Array:
            score = scores.value(rest, products, row.prepared)
            if not self.has_costs:
                return self.worth(model, score, row)
            return self.worth(
                model, score, row, charge(self.limits, model.decision.unravel(rest[-dimension:]), row.state)
            )

        return Pairs(
            value,
            split,
            lambda factors, rows, *cells: scores.multiply(factors, rows.prepared, *cells),
            scores.tile,
            scores.long and not self.has_costs,
        )

    def tolls(self, sent: PerSlot) -> PerSlot:
        """What the limits charge for sending each index, given how much weight is sent with each."""
        return sum((limit.price * limit.index_costs(sent) for limit in self.limits), jnp.zeros_like(sent))

    def in_own_units(self, log: bool, loss: Any) -> Any:
        """A mean of negated worths, as the objective's value in the utility's units."""
        xp = array_library(self.unit, loss)
        unit = xp.exp(xp.asarray(self.unit)) if log else xp.asarray(self.unit)
        return loss * unit ** {"relative": 0, "mean": 1, "squared": 2}[self.kind]
