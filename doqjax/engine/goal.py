"""The objective, as the worth of one decision for one state.

Every objective is a mean of worths. A worth is 0 for a state's best decision and negative otherwise, and it
is scaled to be about 1 in size, so that solvers never meet the problem's units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.trees import Tree, array_library, as_numbers, is_concrete, pytree, static

OBJECTIVES = ("mean", "relative", "squared")

WORST = -1e12
"""The worth of a decision whose utility is NaN or minus infinity."""


class Row(NamedTuple):
    """What a worth needs to know of one state."""

    features: Tree
    state: Tree  # Kept only for a cost that reads it.
    best: Array  # The score of U(g).
    unit: Array  # The score that counts as 1.


def is_null(model: Model, best: Any) -> Any:
    """Where U(g) is 0, so that a relative loss has no meaning."""
    return best == -jnp.inf if model.trace.log else abs(best) < jnp.finfo(best.dtype).tiny


@jax.custom_jvp
def _at_least_worst(worth: Array) -> Array:
    return jax.lax.select(worth > WORST, worth, jnp.full_like(worth, WORST))


# A derivative that asked whether the floor is reached would compute the utility again for each coordinate.
_at_least_worst.defjvp(lambda primals, tangents: (_at_least_worst(*primals), tangents[0]))


@pytree
class Goal:
    objective: str = static()
    unit: Any  # A typical regret, as a score.
    link: Array | None = None
    cost: Program | None = None  # cost(x, g), which is paid for at `price`.
    price: Any = 0.0

    def row(self, model: Model, g: Tree, features: Tree, best: Array) -> Row:
        unit = jnp.broadcast_to(self.unit, best.shape)
        if self.objective == "relative":
            unit = jnp.where(is_null(model, best), unit, best if model.trace.log else abs(best))
        return Row(features, g if self.cost else (), best, unit)

    def regret(self, model: Model, score: Array, row: Row) -> Array:
        """What this objective charges for a score."""
        if model.trace.log:
            gap = jnp.exp(row.best - row.unit) - jnp.exp(score - row.unit)
        else:
            gap = (row.best - score) * (1 / row.unit)
        return gap * abs(gap) if self.objective == "squared" else gap

    def worth(self, model: Model, x: Tree, row: Row) -> Array:
        worth = -self.regret(model, model.score(x, row.features), row)
        if self.cost:
            worth -= self.price * self.cost(x, row.state)
        return _at_least_worst(worth)

    def in_own_units(self, model: Model, loss: Any) -> Any:
        """A mean of negated worths, as the objective's value in the utility's units."""
        xp = array_library(self.unit, loss)
        unit = xp.exp(xp.asarray(self.unit)) if model.trace.log else xp.asarray(self.unit)
        return loss * unit ** {"relative": 0, "mean": 1, "squared": 2}[self.objective]


def check_link(link: Any, size: int) -> Any:
    link = as_numbers(link)
    if link.shape != (size, size):
        raise ValueError(f"a link for {size} decisions has shape {(size, size)}, got shape {link.shape}")
    if is_concrete(link):
        wrong = ~(abs(link.sum(1) - 1) < 1e-4) | (link < 0).any(1)
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(
                f"each row of a link holds probabilities that sum to 1; row {row} sums to {link[row].sum():g} "
                f"and its least entry is {link[row].min():g}"
            )
    return link
