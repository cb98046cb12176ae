"""Limits on averages. Each has a price, which the objective charges for what is spent."""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_positive
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.scoring import PerSlot
from doqjax.trees import Scalar, Tree, as_numbers, is_concrete, pytree, static


class Limit(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def limit(self) -> Scalar: ...

    @property
    def price(self) -> Scalar:
        """The worth that is charged for each unit spent."""

    @property
    def cost(self) -> Program | None:
        """What a decision x spends on a state g, as `cost(x, g)`, if that is what is limited."""

    def index_costs(self, sent: PerSlot) -> PerSlot | Scalar:
        """What each index spends, given how much weight is sent with each."""


@pytree
class MeanCost:
    """A limit on the mean of `cost(x, g)`."""

    limit: Scalar
    price: Scalar
    cost: Program | None  # None once it is a table, or after loading without it.
    table: PerSlot | None = None  # Each decision's cost, where that does not depend on the state.
    name: str = static(default="constraint")

    def index_costs(self, sent: PerSlot) -> Scalar:
        return 0.0


@pytree
class Entropy:
    """A limit on the entropy of the index, which is the mean length of an ideal code's words."""

    limit: Scalar
    price: Scalar
    cost = None
    name = "max_entropy"

    def index_costs(self, sent: PerSlot) -> PerSlot:
        return -jnp.log2(jnp.maximum(sent / sent.sum(), 1e-12))


def charge(limits: tuple[Limit, ...], x: Tree, g: Tree) -> Array | float:
    """The price of what decision x spends on state g."""
    return sum(limit.price * limit.cost(x, g) for limit in limits if limit.cost)


def as_limits(model: Model, constraint: Any, max_entropy: Any) -> tuple[Limit, ...]:
    """A user's `constraint`, which is a pair (cost, limit) or a list of them, and `max_entropy`."""
    is_one = not isinstance(constraint, tuple | list) or (len(constraint) > 0 and callable(constraint[0]))
    limits: list[Limit] = []
    for at, pair in enumerate([] if constraint is None else [constraint] if is_one else constraint):
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ValueError(f"constraint must be a pair (cost, limit) or a list of them, got {constraint!r}")
        if np.ndim(pair[1]) or (is_concrete(pair[1]) and not np.isfinite(pair[1])):
            raise ValueError(f"the constraint's limit must be one finite number, got {pair[1]}")
        name = "constraint" if is_one else f"constraint[{at}]"
        limits.append(MeanCost(as_numbers(pair[1]), as_numbers(0), model.measure(pair[0], "cost"), None, name))
    if max_entropy is not None:
        check_positive("max_entropy", max_entropy, or_zero=True)
        limits.append(Entropy(as_numbers(max_entropy), as_numbers(0)))
    return tuple(limits)
