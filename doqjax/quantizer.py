"""The result of a design: M decisions, and a map from state to index."""

import contextlib
import dataclasses
import html
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.codes import Table
from doqjax.encoders import BestUtility, Encoder, Priced, encode_block
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import is_resident, map_states
from doqjax.engine.hardware import compiled, on_device_of
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model, model_of
from doqjax.engine.states import States, as_states, fit_shape
from doqjax.limits import PricedLimit
from doqjax.links import Link, Perfect, as_link
from doqjax.problem import Problem
from doqjax.spaces import fit_decisions, stacked
from doqjax.thresholds import Intervals, thresholds_of
from doqjax.trees import Tree, describe, is_concrete, pytree, readable, replace, shapes, static


@pytree
class Info:
    """How a design went."""

    converged: Array  # Whether the last step gained under 0.2% of the loss; for Algorithm 1, its stop rule.
    steps: Array  # Gradient steps in all.
    history: Array  # The objective's loss after each round, on the states that the round used.
    exact: Any = None  # If False, U(g) came from a quick search and the losses are lower bounds. None in old files.


@pytree
class Shadow:
    """What a design's derivative needs beyond its held decisions and cells."""

    gain: Array  # 0, with the derivative by which the loss falls as the design follows its inputs.
    objective: str = static()


@pytree
class Quantizer:
    """Decisions, stacked on axis 0, and an encoder. By default a state gets its best decision.

    Attributes:
        problem: The problem, or None for a quantizer loaded without its utility.
        decisions: An array or pytree with M rows.
        info: How the design went, or None for a codebook from elsewhere.

    Example:
        >>> powers = doq.Quantizer(problem, [[5, 0], [0, 5]])
        >>> powers.encode([[2.0, 0.1], [0.1, 2.0]]).tolist()
        [0, 1]
        >>> powers(test).shape
        (2000, 2)
    """

    problem: Problem | None
    code: Table
    encoder: Encoder
    link: Link  # The one that it was designed for.
    info: Info | None
    traced: Model | None  # Kept so that encoding traces nothing, and sees the globals that the design saw.
    inputs: Layout | None = static()  # One input of the encoder, once known.
    observes: bool = static()  # The encoder takes observations in place of states.
    shadow: Shadow | None = dataclasses.field(default=None, kw_only=True)  # Only under a transform.

    def __init__(self, problem: Problem | None, decisions: Tree, *, encoder: Encoder | None = None) -> None:
        decisions = stacked(decisions)
        if problem is not None:
            decisions = fit_decisions(problem.space, decisions)
        code, encoder = Table(jax.device_put(decisions)), encoder or BestUtility()
        vars(self).update(problem=problem, code=code, encoder=encoder, link=Perfect())
        vars(self).update(info=None, traced=None, inputs=None, observes=False)

    @property
    def decisions(self) -> Tree:
        return self.code.decisions

    def __len__(self) -> int:
        return len(self.code)

    def __call__(self, states: Tree) -> Tree:
        """The decision that each state leads to."""
        return self.decode(self.encode(states))

    def encode(self, states: Tree) -> Array:
        """The index of one state, or of each state along any leading axes.

        Under `jit`, where nothing can be checked, a state whose utilities are all NaN gets the index -1.
        """
        states = as_states(states)
        batch = batch_shape(self.problem, self.decisions, states, self.inputs)
        if 0 in batch:
            return jnp.zeros(batch, int)
        with on_device_of(states):
            source = self.inputs_from(states if len(batch) == 1 else in_rows(states, batch))
            with reporting(self.problem):
                # Nothing waits for a piece, so the next one is checked and copied meanwhile.
                pieces = [self._search(source, chunk) for _, chunk in source.chunks()]
                return _checked(pieces[0] if len(pieces) == len(batch) == 1 else _joined(pieces, shape=batch))

    def decode(self, indices: Any) -> Tree:
        """The decision for each index. Under `jit`, an index out of range gives NaN."""
        indices = as_states(indices, "indices")
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(f"indices must be integers, got type {indices.dtype}")
        low, high = _extremes(indices) if indices.size else (0, 0)
        if is_concrete(low, high) and (low < 0 or high >= len(self)):
            raise ValueError(f"index {low if low < 0 else high} is outside 0 to {len(self) - 1}")
        return self.code.decode(indices)

    def thresholds(self, *, low: Any = None, high: Any = None, state: Tree | None = None) -> Intervals:
        """The rising thresholds of an encoder that reads one number, and the index of each interval.

        `indices[np.searchsorted(thresholds, x, "right")]` equals `encode(x)`, except at ties within rounding.

        Args:
            low: The least number of interest. By default every number counts that the problem accepts.
            high: The greatest.
            state: An example of the encoder's input, for a quantizer that has never seen any.

        Example:
            >>> thresholds, indices = Quantizer(problems.squared_error(1), [0, 1, 3]).thresholds()
        """
        return thresholds_of(self, low=low, high=high, state=state)

    @property
    def limits(self) -> tuple[PricedLimit, ...]:
        """What the design limited, with prices in the objective's own units."""
        if not isinstance(self.encoder, Priced):
            return ()
        objective, log = self.encoder.objective, self.problem is not None and self.problem.definition.log
        return tuple(
            replace(limit, price=objective.in_own_units(log, readable(limit.price))) for limit in objective.limits
        )

    def link_from(self, link: Any) -> Link:
        """A user's `link` for this quantizer's indices."""
        return as_link(link, len(self))

    def further_figures(self, score: Callable[["Quantizer"], Any]) -> dict[str, Any]:
        """Fields of a report that only this kind of quantizer has. `score` reports on another, on the same states."""
        return {}

    def inputs_from(self, inputs: Tree, weights: Any = None, **options: Any) -> States:
        """Check inputs of the encoder, on axis 0."""
        name = "observations" if self.observes else "states"
        source = States(None if self.observes else self.problem, inputs, weights, name=name, **options)
        given, known = source.given, self.inputs
        if known is not None:
            named_otherwise = isinstance(known.tree, dict) and given.structure != known.structure
            if named_otherwise or [leaf.shape for leaf in given.leaves] != [leaf.shape for leaf in known.leaves]:
                fit_shape(source.data, getattr(known.tree, "shape", None))
                raise ValueError(
                    f"expected each of the {name} to be like {describe(known.tree)}, got {describe(given.tree)}"
                )
            source.layout = Layout(given.structure, Layout.of(known.tree).leaves)
        if self.encoder.needs_model and self.problem is not None:
            source.layout = self.model(given if known is None else source.layout).state
        return source

    def cells(self, source: States, chunk: Tree, first: int = 0) -> Array:
        """Encode a piece of checked inputs that starts at row `first`."""
        with reporting(self.problem):
            return _checked(self._search(source, chunk), first)

    def _search(self, source: States, chunk: Tree) -> Array:
        model: Any = self.model(source.layout) if self.encoder.needs_model else None
        slots, block = self.encoder.shape(model, len(self))
        return map_states((self.encoder, model, self.code.padded(slots)), chunk, function=encode_block, block=block)

    def model(self, state: Layout) -> Model:
        """The problem, traced for these states. The design's own trace serves states of any type."""
        if self.problem is None:
            raise ValueError("this quantizer was loaded without its utility: use load(path, problem=...)")
        kept = vars(self).setdefault("_traces", {})
        model = self.traced if self.traced and _serves(self.traced.state, state) else None
        model = model or kept.get(state) or kept.get(state.in_floats())
        if model is None:
            model = replace(self._trace(self.problem, state), numbers=[])
            if is_concrete(model):
                kept[state] = kept[model.state] = model
        return replace(model, numbers=jax.tree.leaves(self.problem))

    def _trace(self, problem: Problem, state: Layout) -> Model:
        model = model_of(problem, state)
        pairs = zip(jax.tree.leaves(self.decisions), model.decision.leaves, strict=True)
        if not any(jnp.iscomplexobj(given) and taken.dtype.kind != "c" for given, taken in pairs):
            return model
        if all(leaf.dtype.kind == "c" for leaf in state.leaves) or problem.fixed_space is not None:
            raise ValueError("the decisions are complex, and the problem's space is real")
        # The space follows the states' type, so real states are read as complex ones.
        return self._trace(problem, Layout.of(jax.tree.map(lambda s: np.zeros(s.shape, complex), state.tree)))

    def __repr__(self) -> str:
        encoder = type(self.encoder).__name__
        return f"Quantizer({len(self)} decisions {describe(self.decisions)}, {encoder}, {self.problem})"

    def _repr_html_(self) -> str:
        rows = jax.tree.map(lambda leaf: np.array2string(np.asarray(leaf), precision=4), self.decisions)
        body = "\n".join(f"{k}:\n{v}" for k, v in rows.items()) if isinstance(rows, dict) else str(rows)
        return f"<b>{html.escape(repr(self))}</b><pre>{html.escape(body)}</pre>"


def _serves(traced: Layout, given: Layout) -> bool:
    """Whether states can be converted to the layout that a model was traced for, in the precision now in use."""
    same = traced.structure == given.structure and Layout.of(traced.tree) == traced
    return same and all(a.shape == b.shape for a, b in zip(traced.leaves, given.leaves, strict=True))


def _checked(indices: Array, first: int = 0) -> Array:
    if is_concrete(indices) and is_concrete(low := _extremes(indices)[0]) and low < 0:
        row = first + int(readable(indices).argmin())
        raise ValueError(f"the utility of every decision is NaN for row {row} of the states")
    return indices


def _extremes(indices: Array) -> tuple[Any, Any]:
    if is_resident(indices):
        return tuple(readable(_extremes_on_device(indices)))
    return np.asarray(indices).min(), np.asarray(indices).max()


@compiled
def _extremes_on_device(indices: Array) -> Array:
    return jnp.stack([indices.min(), indices.max()])


@compiled
def _joined(pieces: list[Array], *, shape: tuple[int, ...]) -> Array:
    return jnp.concatenate(pieces).reshape(shape)


def in_rows(states: Tree, batch: tuple[int, ...]) -> Tree:
    """States with these leading axes, merged into axis 0."""
    whole = jax.tree.map(lambda leaf: leaf if is_resident(leaf) else np.asarray(leaf), states)
    return jax.tree.map(lambda leaf: leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :]), whole)


def batch_shape(problem: Problem | None, decisions: Tree, states: Tree, known: Layout | None = None) -> tuple[int, ...]:
    """The leading axes of `states`, which are not part of one state."""
    given = jax.tree.leaves(states)[0].shape
    one = known.leaves[0].shape if known else problem.definition.state_shape if problem else None
    if one is None:
        return given[: _sample_axes(problem, decisions, states)]
    axes = len(given) - len(one)
    if axes >= 0 and given[axes:] == one:
        return given[:axes]
    if one == (1,) and len(given) <= 1:
        return given
    return given[:1]  # The shape is wrong, and the check of the states will say how.


def _sample_axes(problem: Problem | None, decisions: Tree, states: Tree) -> int:
    """Without a known state shape: axis 0 of an array with one or two axes, and otherwise the one reading that fits."""
    rank, fitting = min(leaf.ndim for leaf in jax.tree.leaves(states)), []
    for axes in range(rank + 1) if problem else ():
        with contextlib.suppress(TypeError, ValueError, IndexError):
            assert problem
            if (
                problem.definition.black_box
                or jax.eval_shape(problem.utility, shapes(decisions, 1), shapes(states, axes)).size == 1
            ):
                fitting.append(axes)
    if not fitting or (rank <= 2 and 1 in fitting):
        return min(1, rank)
    if len(fitting) > 1:
        readings = " or ".join(describe(shapes(states, axes)) for axes in fitting)
        raise ValueError(
            f"in states of shape {describe(states)}, one could be {readings}: give the Problem a state_shape"
        )
    return fitting[0]
