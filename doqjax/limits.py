"""Limits on averages. Each has a price, which the objective charges for what is spent."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_positive
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.scoring import PerSlot
from doqjax.trees import Scalar, Tree, as_numbers, is_concrete, pytree, replace, static


@dataclasses.dataclass(frozen=True)
class Limit:
    """A value for the `constraint` of `design`.

    Attributes:
        cost: `cost(x, g)`, a JAX function of one decision and one state that returns a number.
        limit: The most that the mean cost may be.
        per_index: Limit the mean over the states that send each index, and not only the mean over all.

    Example:
        >>> frugal = doq.design(problem, states, 4, constraint=doq.Limit(lambda power, gain: power.sum(), 3.0))
        >>> round(float(doq.evaluate(frugal, states).constraint), 1)
        3.0
    """

    cost: Callable[[Tree, Tree], Array]
    limit: Scalar
    per_index: bool = dataclasses.field(default=False, kw_only=True)


class PricedLimit(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def per_index(self) -> bool: ...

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
    per_index: bool = static(default=False)  # Then `price` has an entry for each index.

    def index_costs(self, sent: PerSlot) -> Scalar:
        return 0.0


@pytree
class Entropy:
    """A limit on the entropy of the index, which is the mean length of an ideal code's words."""

    limit: Scalar
    price: Scalar
    cost = None
    name = "max_entropy"
    per_index = False

    def index_costs(self, sent: PerSlot) -> PerSlot:
        return -jnp.log2(jnp.maximum(sent / sent.sum(), 1e-12))


def charge(limits: tuple[PricedLimit, ...], x: Tree, g: Tree) -> Array | float:
    """The price of what decision x spends on state g."""
    return sum(limit.price * limit.cost(x, g) for limit in limits if limit.cost)


def lacking_costs(limits: tuple[PricedLimit, ...]) -> list[int]:
    """The places of the limits whose cost reads the state, and so was not in the file that they came from."""
    return [at for at, each in enumerate(limits) if isinstance(each, MeanCost) and each.cost is each.table is None]


def with_costs(limits: tuple[PricedLimit, ...], cost: Any, model: Callable[[], Model]) -> tuple[PricedLimit, ...]:
    """Loaded limits with the `cost` functions that a user gave back."""
    lacking, costs = lacking_costs(limits), cost if isinstance(cost, list | tuple) else [cost]
    if cost is None or not lacking:
        return limits
    if len(costs) != len(lacking):
        raise ValueError(f"this file needs {len(lacking)} costs that read the state, and got {len(costs)}")
    traced = model()
    given = {at: traced.measure(function, "cost") for at, function in zip(lacking, costs, strict=True)}
    return tuple(replace(each, cost=given[at]) if at in given else each for at, each in enumerate(limits))


def _listed(constraint: Any) -> list[Limit]:
    is_one = not isinstance(constraint, tuple | list) or (len(constraint) > 0 and callable(constraint[0]))
    given = [] if constraint is None else [constraint] if is_one else constraint
    if not all(isinstance(each, Limit) or (isinstance(each, tuple | list) and len(each) == 2) for each in given):
        raise ValueError(f"constraint must be a pair (cost, limit), a Limit or a list of them, got {constraint!r}")
    return [each if isinstance(each, Limit) else Limit(*each) for each in given]


def is_per_index(constraint: Any) -> bool:
    return any(each.per_index for each in _listed(constraint))


def as_limits(model: Model, constraint: Any, max_entropy: Any) -> tuple[PricedLimit, ...]:
    """A user's `constraint` and `max_entropy`, with no prices yet."""
    limits: list[PricedLimit] = []
    for at, each in enumerate(listed := _listed(constraint)):
        if np.ndim(each.limit) or (is_concrete(each.limit) and not np.isfinite(each.limit)):
            raise ValueError(f"the constraint's limit must be one finite number, got {each.limit}")
        name, cost = "constraint" if len(listed) == 1 else f"constraint[{at}]", model.measure(each.cost, "cost")
        limits.append(MeanCost(as_numbers(each.limit), as_numbers(0), cost, None, name, bool(each.per_index)))
    if max_entropy is not None:
        check_positive("max_entropy", max_entropy, or_zero=True)
        limits.append(Entropy(as_numbers(max_entropy), as_numbers(0)))
    return tuple(limits)
