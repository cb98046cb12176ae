"""A quantizer whose states each get several small indices."""

import html
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from doqjax.encoders import encode_block
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import map_states
from doqjax.engine.hardware import compiled, on_device_of
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model, model_of
from doqjax.engine.states import States, as_states
from doqjax.links import Perfect
from doqjax.parts import bits as binary
from doqjax.quantizer import Quantizer, batch_shape, in_rows
from doqjax.trees import Tree, as_numbers, describe, is_concrete, pytree, readable

LISTED = 2**16
"""The most decisions that `decisions` lists."""
DECODED = 2**20
"""Numbers that are decoded at once."""


@pytree
class InParts(Quantizer):
    """A quantizer with one index for each part of its code. Indices have shape (..., parts).

    Its code has `sizes` and `spread`, and its encoder has `needs_model`, `block` and `cells`.
    """

    code: Any
    encoder: Any

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many values each part's index takes."""
        return self.code.sizes

    @property
    def bits(self) -> int:
        """The bits that are sent for each state."""
        return sum(binary.widths(self.sizes))

    def __len__(self) -> int:
        if (total := math.prod(self.sizes)) > LISTED:
            raise ValueError(
                f"a code of {self.bits} bits has too many decisions to list: use .bits, .sizes, .parts or .decode"
            )
        return total

    def __bool__(self) -> bool:
        return True

    @property
    def decisions(self) -> Tree:
        """Every decision, with the last part's index running fastest."""
        return self.decode(np.stack(np.unravel_index(np.arange(len(self)), self.sizes), -1))

    def encode(self, states: Tree) -> Int[Array, "*batch parts"]:
        """The indices of one state, or of each state along any leading axes.

        Under `jit`, where nothing can be checked, a state whose utilities are all NaN gets indices of -1.
        """
        states = as_states(states)
        batch = batch_shape(self.problem, None, states, self.inputs)
        if 0 in batch:
            return jnp.zeros((*batch, len(self.sizes)), int)
        with on_device_of(states):
            source = self.inputs_from(states if len(batch) == 1 else in_rows(states, batch))
            pieces = [self.cells(source, chunk, rows.start) for rows, chunk in source.chunks()]
            return pieces[0] if len(pieces) == len(batch) == 1 else jnp.concatenate(pieces).reshape(*batch, -1)

    def cells(self, source: States, chunk: Tree, first: int = 0) -> Int[Array, "n parts"]:
        model = self.model(source.layout) if self.encoder.needs_model else None
        block = self.encoder.block(model, self.code)
        with reporting(self.problem):
            indices = map_states((self.encoder, model, self.code), chunk, function=encode_block, block=block)
            if is_concrete(indices) and is_concrete(lost := readable(indices)[:, 0] < 0) and lost.any():
                raise ValueError(
                    f"the utility of every decision that was tried is NaN for row {first + int(lost.argmax())} of "
                    "the states"
                )
        return indices

    def decode(self, indices: Any) -> Tree:
        """The decision for each row of indices. Under `jit`, an index out of range gives NaN."""
        indices = self._checked(indices)
        block = max(16, DECODED // sum(self._decision.sizes))
        rows = indices.reshape(-1, len(self.sizes))
        decisions = map_states(self.code, rows, function=_decode_block, block=block)
        if indices.ndim == 2:
            return decisions
        return jax.tree.map(lambda leaf: leaf.reshape((*indices.shape[:-1], *leaf.shape[1:])), decisions)

    def to_bits(self, indices: Any) -> Int[Array, "*batch bits"]:
        """Zeros and ones, part after part, each with its most significant bit first."""
        return _to_bits(self._checked(indices), sizes=self.sizes)

    def from_bits(self, bits: Any) -> Int[Array, "*batch parts"]:
        """The indices that `to_bits` made these bits from."""
        bits = as_states(bits, "bits")
        if bits.shape[-1:] != (self.bits,):
            raise ValueError(f"expected bits of shape (..., {self.bits}), got shape {bits.shape}")
        if is_concrete(bits) and not np.isin(bits, (0, 1)).all():
            raise ValueError("bits must be zeros and ones")
        return self._checked(_from_bits(bits, sizes=self.sizes))

    def link_from(self, link: Any) -> Any:
        if link is None:
            return Perfect()
        chance = as_numbers(link)
        if chance.ndim or (is_concrete(chance) and not 0 <= chance <= 1):
            raise ValueError(f"for a code in parts, link is the chance that a bit is flipped, from 0 to 1; got {link}")
        if is_concrete(chance) and chance == 0:
            return Perfect()
        if uneven := [size for size in self.sizes if size & (size - 1)]:
            raise ValueError(f"a flipped bit could give an index that a part of {uneven[0]} entries does not have")
        return binary.Flips(chance, self.sizes)

    @property
    def _decision(self) -> Layout:
        return self.code.layout

    def _checked(self, indices: Any) -> Any:
        indices = as_states(indices, "indices")
        if indices.shape[-1:] != (len(self.sizes),):
            raise ValueError(
                f"expected indices of shape (..., {len(self.sizes)}), one for each part; got shape {indices.shape}"
            )
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(f"indices must be integers, got type {indices.dtype}")
        if is_concrete(indices) and is_concrete(wrong := _outside(readable(indices), self.sizes)) and wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            raise ValueError(f"index {indices[at]} of part {at[-1]} is outside 0 to {self.sizes[at[-1]] - 1}")
        return indices

    def _trace(self, problem: Any, state: Layout) -> Model:
        model = model_of(problem, state)
        if model.decision != self._decision:
            raise ValueError(
                f"this code's decisions are {_named(self._decision)}, and the problem's are {_named(model.decision)}"
            )
        return model

    def __repr__(self) -> str:
        shape = describe(self._decision.tree)
        return f"Quantizer({self.bits} bits in {len(self.sizes)} parts, decisions {shape}, {self.problem})"

    def _repr_html_(self) -> str:
        return f"<b>{html.escape(repr(self))}</b><pre>sizes: {self.sizes}</pre>"


def _named(layout: Layout) -> str:
    return f"{describe(layout.tree)} of {', '.join(str(leaf.dtype) for leaf in layout.leaves)}"


def _outside(indices: Any, sizes: tuple[int, ...]) -> Any:
    return (indices < 0) | (indices >= np.array(sizes))


def _decode_block(code: Any, cells: Array) -> Tree:
    wrong = _outside(cells.T, code.sizes).any(1)
    return jax.tree.map(lambda leaf: jnp.where(wrong, jnp.nan, leaf), code.spread(cells.astype(int)))


_to_bits, _from_bits = compiled(binary.to_bits), compiled(binary.from_bits)
