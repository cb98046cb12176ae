"""The quantizers that this package designs: one sender's, and a team's."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from doqjax.codes import Table
from doqjax.encoders import BestUtility, Encoder
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.engine.states import States
from doqjax.limits import PricedLimit, lacking_costs
from doqjax.links import Perfect
from doqjax.parts.quantizer import InParts
from doqjax.quantizer import Quantizer
from doqjax.teams.links import as_links
from doqjax.teams.views import listed
from doqjax.trees import Tree, describe, pytree, replace, static, working_dtype


@pytree
class Sender(Quantizer):
    """The quantizer of one sender who does not see the state, or who has a limit on each index."""

    priced: tuple[PricedLimit, ...] = ()
    state: Layout | None = static(default=None)  # Of one state, which the costs of the limits read.

    @property
    def limits(self) -> tuple[PricedLimit, ...]:
        return known(self.priced)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        from doqjax.teams.saving import saved_sender  # It imports this module.

        return saved_sender(self)


def known(limits: tuple[PricedLimit, ...]) -> tuple[PricedLimit, ...]:
    """Without the limits whose costs were not given back on loading."""
    lacking = lacking_costs(limits)
    return tuple(each for at, each in enumerate(limits) if at not in lacking)


@pytree
class Joint:
    """A decision for each choice of the senders' indices. The last sender's index runs fastest."""

    table: Table
    sizes: tuple[int, ...] = static()

    def spread(self, cells: Int[Array, "senders states"]) -> Tree:
        return self.table.spread(sum(own * math.prod(self.sizes[at + 1 :]) for at, own in enumerate(cells)))  # type: ignore[arg-type]

    @property
    def layout(self) -> Layout:
        return Layout.of(self.table.decisions, 1)


@pytree
class Together:
    """The encoders of a team. A block is a tuple with each sender's view, unless they all read `one_view`."""

    encoders: tuple[Encoder, ...]
    one_view: bool = static(default=False)
    needs_model = False

    def block(self, model: Model, code: Any) -> int:
        return min(encoder.shape(model, size)[1] for encoder, size in zip(self.encoders, code.sizes, strict=True))

    def cells(self, model: Model, code: Any, block: Tree) -> Int[Array, "senders states"]:
        views = [block] * len(self.encoders) if self.one_view else block
        return jnp.stack([each.cells(model, code, view) for each, view in zip(self.encoders, views, strict=True)])


@pytree
class Team(InParts):
    """Several senders, each with its own view and encoder, and the code of their receiver.

    Attributes:
        senders: A quantizer for each sender, whose `encode` takes that sender's view alone.
        central: The same code with one sender, who sees the state.
    """

    central: Any
    priced: tuple[PricedLimit, ...]
    state: Layout | None = static()

    @property
    def senders(self) -> list[Sender]:
        return self._senders(None if isinstance(self.code, Joint) else self.parts)

    def _senders(self, tables: list[Tree] | None = None) -> list[Sender]:
        """Without tables of their own, the senders' decisions are their indices."""
        assert self.inputs
        views = [self.inputs.tree] * len(self.sizes) if self.encoder.one_view else self.inputs.tree
        tables = tables or [np.arange(size, dtype=working_dtype()) for size in self.sizes]
        return [
            Sender(None, Table(table), encoder, Perfect(), None, None, Layout.of(view), True)
            for table, encoder, view in zip(tables, self.encoder.encoders, views, strict=True)
        ]

    @property
    def parts(self) -> list[Tree]:
        """Each sender's table of entries, or the joint table with an axis for each sender."""
        if isinstance(self.code, Joint):
            return [jax.tree.map(lambda leaf: leaf.reshape(*self.sizes, *leaf.shape[1:]), self.code.table.decisions)]
        return self.central.parts

    @property
    def limits(self) -> tuple[PricedLimit, ...]:
        return known(self.priced)

    def encode(self, states: Any) -> Int[Array, "*batch senders"]:
        """The indices for a list of what each sender sees."""
        indices = self._for_each(Sender.encode, states)
        _check_alike([each.shape for each in indices])
        return jnp.stack(indices, -1)

    def _for_each(self, function: Callable[[Sender, Tree], Any], views: Any) -> list[Any]:
        views, results = [views] * len(self.sizes) if self.encoder.one_view else listed(views, len(self.sizes)), []
        for at, (sender, view) in enumerate(zip(self._senders(), views, strict=True)):
            try:
                results.append(function(sender, view))
            except ValueError as error:
                raise ValueError(f"the view of sender {at} does not fit: {error}") from error
        return results

    def inputs_from(self, inputs: Tree, weights: Any = None, **options: Any) -> States:
        if not self.encoder.one_view:
            seen = self._for_each(Sender.inputs_from, inputs)
            _check_alike([each.count for each in seen])
            inputs = tuple(each.data for each in seen)
        return super().inputs_from(inputs, weights, **options)

    def link_from(self, link: Any) -> Any:
        return as_links(link, self.sizes)

    def further_figures(self, score: Callable[[Quantizer], Any]) -> dict[str, Any]:
        if self.priced or self.encoder.one_view:  # A sender who kept to no limits would be no fair measure.
            return {}
        return {"central_regret": score(replace(self.central, problem=self.problem)).mean_regret}

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        from doqjax.teams.saving import saved_team  # It imports this module.

        return saved_team(self)

    def __repr__(self) -> str:
        pairs = zip(self.sizes, self.encoder.encoders, strict=True)
        senders = ", ".join(f"{type(encoder).__name__} of {size}" for size, encoder in pairs)
        return f"Team({senders}; decisions {describe(self.code.layout.tree)}, {self.problem})"


def _check_alike(counts: list[Any]) -> None:
    if len(set(counts)) > 1:
        raise ValueError(f"every sender needs a view of each state, on axis 0; they have {counts}")


def joint_central(problem: Any, decisions: Tree, traced: Model | None, state: Layout | None) -> Quantizer:
    return replace(Quantizer(None, decisions, encoder=BestUtility()), problem=problem, traced=traced, inputs=state)
