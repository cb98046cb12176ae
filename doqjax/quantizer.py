"""The result of a design: M decisions, and a map from state to index."""

import contextlib
import html
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.encoders import BestUtility, Codebook, Encoder, encode_block
from doqjax.engine.black_box import reporting
from doqjax.engine.blocks import capacity_for, tiling
from doqjax.engine.devices import map_states
from doqjax.engine.model import Layout, Model, Trace, model_of
from doqjax.engine.states import States, as_states, fit_shape
from doqjax.problem import Problem
from doqjax.spaces import fit_decisions, stacked
from doqjax.trees import Tree, array_library, describe, is_concrete, length, pytree, readable, shapes, static, take


@pytree
class Info:
    """How a design went."""

    converged: Array  # Whether the last step gained under 0.2% of the loss; for Algorithm 1, its stop rule.
    steps: Array  # Gradient steps in all.
    history: Array  # The objective's loss after each round, on the states that the round used.


@pytree
class Quantizer:
    """Decisions, stacked on axis 0, and an encoder. By default a state gets its best decision.

    Attributes:
        problem: The problem, or None for a quantizer loaded without its utility.
        decisions: An array or pytree with M rows.
        info: How the design went, or None for a codebook from elsewhere.
    """

    problem: Problem | None
    decisions: Tree
    encoder: Encoder
    info: Info | None
    trace: Trace | None  # Kept so that encoding traces nothing, and sees the globals that the design saw.
    inputs: Layout | None = static()  # One input of the encoder, once known.
    observes: bool = static()  # The encoder takes observations in place of states.

    def __init__(self, problem: Problem | None, decisions: Tree, *, encoder: Encoder | None = None) -> None:
        decisions = stacked(decisions)
        if problem is not None:
            decisions = fit_decisions(problem.space, decisions)
        vars(self).update(
            problem=problem,
            decisions=jax.device_put(decisions),
            encoder=encoder or BestUtility(),
            info=None,
            trace=None,
            inputs=None,
            observes=False,
        )

    def __len__(self) -> int:
        return length(self.decisions)

    def __call__(self, states: Tree) -> Tree:
        """The decision that each state leads to."""
        return self.decode(self.encode(states))

    def encode(self, states: Tree) -> Array:
        """The index of one state, or of each state along any leading axes.

        Under `jit`, where nothing can be checked, a state whose utilities are all NaN gets the index -1.
        """
        states = as_states(states)
        batch = self._batch_shape(states)
        if len(batch) != 1:
            count = math.prod(batch)
            states = jax.tree.map(lambda leaf: readable(leaf).reshape(count, *leaf.shape[len(batch) :]), states)
        if 0 in batch:
            return jnp.zeros(batch, int)
        source = self.inputs_from(states)
        pieces = [self.cells(chunk, rows.start) for rows, chunk in source.chunks()]
        indices = pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)
        return indices if len(batch) == 1 else jax.device_put(readable(indices).reshape(batch))

    def decode(self, indices: Any) -> Tree:
        """The decision for each index. Under `jit`, an index out of range gives NaN."""
        indices = readable(as_states(indices, "indices"))
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(f"indices must be integers, got type {indices.dtype}")
        if indices.size and is_concrete(low := indices.min(), high := indices.max()) and (low < 0 or high >= len(self)):
            raise ValueError(f"index {low if low < 0 else high} is outside 0 to {len(self) - 1}")
        return _decode(self.decisions, indices)

    def inputs_from(self, inputs: Tree, weights: Any = None, **options: Any) -> States:
        """Check inputs of the encoder, on axis 0."""
        name = "observations" if self.observes else "states"
        source = States(None if self.observes else self.problem, inputs, weights, name=name, **options)
        if self.inputs is None:
            return source
        given, known = source.layout, self.inputs
        named_otherwise = isinstance(known.tree, dict) and given.structure != known.structure
        if named_otherwise or [leaf.shape for leaf in given.leaves] != [leaf.shape for leaf in known.leaves]:
            fit_shape(source.data, getattr(known.tree, "shape", None))
            raise ValueError(
                f"expected each of the {name} to be like {describe(known.tree)}, got {describe(given.tree)}"
            )
        if any(new.dtype.kind == "c" != old.dtype.kind for new, old in zip(given.leaves, known.leaves, strict=True)):
            raise ValueError(f"this quantizer was made for real {name}, and these are complex")
        return source

    def cells(self, chunk: Tree, first: int = 0) -> Array:
        """Encode checked inputs, a piece of a larger whole that starts at row `first`."""
        if self.inputs is not None:
            leaves, structure = jax.tree.flatten(chunk)
            pairs = zip(leaves, self.inputs.leaves, strict=True)
            chunk = jax.tree.unflatten(
                structure, [x + 0j if old.dtype.kind == "c" != x.dtype.kind else x for x, old in pairs]
            )
        model = self.model(Layout.of(chunk, 1)) if self.encoder.needs_model else None
        block = getattr(self.encoder, "block", None) or (model.block if model else tiling().values // 256)
        with reporting(self.problem) if self.problem else contextlib.nullcontext():
            indices = map_states(encode_block, block, (self.encoder, model, self.codebook), chunk)
            if is_concrete(indices):
                found = readable(indices)
                if is_concrete(low := found.min()) and low < 0:
                    row = first + int(array_library(found).argmin(found))
                    raise ValueError(f"the utility of every decision is NaN for row {row} of the states")
        return indices

    @property
    def codebook(self) -> Codebook:
        """The decisions as compiled code takes them."""
        if "_codebook" in vars(self):
            return vars(self)["_codebook"]
        rows = np.minimum(np.arange(len(self) if len(self) <= 2 else capacity_for(len(self))), len(self) - 1)
        codebook = jax.device_put(Codebook(take(self.decisions, rows), np.int32(len(self))))
        if is_concrete(codebook):
            vars(self)["_codebook"] = codebook
        return codebook

    def model(self, state: Layout) -> Model:
        """The problem, traced for these states."""
        if self.problem is None:
            raise ValueError("this quantizer was loaded without its utility: use load(path, problem=...)")
        if self.trace is not None and self.trace.state == state:
            return Model(self.trace, jax.tree.leaves(self.problem))
        kept = vars(self).setdefault("_traces", {})
        trace = kept.get(state) or model_of(self.problem, state).trace
        if is_concrete(trace):
            kept[state] = trace
        pairs = zip(jax.tree.leaves(self.decisions), trace.decision.leaves, strict=True)
        if any(jnp.iscomplexobj(given) and taken.dtype.kind != "c" for given, taken in pairs):
            if all(leaf.dtype.kind == "c" for leaf in state.leaves) or self.problem.fixed_space is not None:
                raise ValueError("the decisions are complex, and the problem's space is real")
            # The space follows the states' type, so real states are read as complex ones.
            return self.model(Layout.of(jax.tree.map(lambda s: np.zeros(s.shape, complex), state.tree)))
        return Model(trace, jax.tree.leaves(self.problem))

    def _batch_shape(self, states: Tree) -> tuple[int, ...]:
        """The leading axes of `states`, which are not part of one state."""
        given = jax.tree.leaves(states)[0].shape
        if self.inputs is not None:
            one = self.inputs.leaves[0].shape
        elif self.problem is not None and self.problem.definition.state_shape is not None:
            one = self.problem.definition.state_shape
        else:
            return given[: self._infer_batch_axes(states)]
        axes = len(given) - len(one)
        if axes >= 0 and given[axes:] == one:
            return given[:axes]
        if one == (1,) and len(given) <= 1:
            return given
        return given[:1]  # The shape is wrong, and the check of the states will say how.

    def _infer_batch_axes(self, states: Tree) -> int:
        """Without a known state shape, axis 0 counts the samples unless only another reading fits.

        One vector is one state, where a decision is a vector too.
        """
        ranks = [leaf.ndim for leaf in jax.tree.leaves(states)]
        alone = ranks == [1] and jax.tree.leaves(self.decisions)[0].ndim > 1
        for axes in [0, 1] if alone else [*range(1, min(ranks) + 1), 0]:
            with contextlib.suppress(TypeError, ValueError, IndexError):
                x, g = shapes(self.decisions, 1), shapes(states, axes)
                if self.problem and jax.eval_shape(self.problem.utility, x, g).size == 1:
                    return axes
        return 0 if alone and self.problem and self.problem.definition.black_box else min(1, *ranks)

    def __repr__(self) -> str:
        encoder = type(self.encoder).__name__
        return f"Quantizer({len(self)} decisions {describe(self.decisions)}, {encoder}, {self.problem})"

    def _repr_html_(self) -> str:
        rows = jax.tree.map(lambda leaf: np.array2string(np.asarray(leaf), precision=4), self.decisions)
        body = "\n".join(f"{k}:\n{v}" for k, v in rows.items()) if isinstance(rows, dict) else str(rows)
        return f"<b>{html.escape(repr(self))}</b><pre>{html.escape(body)}</pre>"


@jax.jit
def _decode(decisions: Tree, indices: Array) -> Tree:
    def pick(leaf: Array) -> Array:
        sharding = jax.typeof(indices).sharding
        where = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
        return leaf.at[indices.astype(int)].get(mode="fill", wrap_negative_indices=False, **where)

    return jax.tree.map(pick, decisions)
