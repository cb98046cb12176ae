"""Indices as bits, and a link that flips them."""

from collections.abc import Callable

import numpy as np
from jax import Array, lax
from jaxtyping import Int

from doqjax.engine import noise
from doqjax.flips import DRAWS, drawn_flips, flip_chances
from doqjax.parts.code import PartCells
from doqjax.trees import Scalar, Tree, pytree, static

LISTED = 10
"""Up to this many bits, every pattern of flips is scored. With more, each state draws some."""


def widths(sizes: tuple[int, ...]) -> list[int]:
    """The bits of each part."""
    return [(size - 1).bit_length() for size in sizes]


def _places(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each bit its part, and its place in that part's index. The most significant bit comes first."""
    counts = widths(sizes)
    return np.repeat(np.arange(len(sizes)), counts), np.concatenate([np.arange(count)[::-1] for count in counts])


def to_bits(indices: Int[Array, "*batch parts"], *, sizes: tuple[int, ...]) -> Int[Array, "*batch bits"]:
    parts, places = _places(sizes)
    return indices.astype(int)[..., parts] >> places & 1


def from_bits(bits: Int[Array, "*batch bits"], *, sizes: tuple[int, ...]) -> Int[Array, "*batch parts"]:
    counts = np.array(widths(sizes))
    places = np.arange(counts.max())
    where = np.maximum(np.cumsum(counts)[:, None] - 1 - places, 0)
    return (bits.astype(int)[..., where] * ((places < counts[:, None]) << places)).sum(-1)


@pytree
class Flips:
    """A link that flips each bit with the same chance. It serves `evaluate`, and no design."""

    chance: Scalar
    sizes: tuple[int, ...] = static()

    @property
    def ways(self) -> int:
        """The outcomes that a state is scored with."""
        bits = sum(widths(self.sizes))
        return 2**bits if bits <= LISTED else DRAWS + 1

    def outcomes(self, measure: Callable[[PartCells], Tree], cells: PartCells, mean: Callable[..., Tree]) -> Tree:
        bits, p, states = sum(widths(self.sizes)), self.chance, cells.shape[1]
        places, outcomes = np.arange(bits), np.arange(self.ways)
        seed = noise.seed_from(cells)

        def listed(outcome: Array) -> Array:
            return outcome >> places & 1

        def drawn(outcome: Array) -> Array:
            return drawn_flips(bits, p, outcome, seed, states)

        if bits <= LISTED:
            flipped = np.bitwise_count(outcomes).astype(int)
            pattern, chances = listed, p**flipped * (1 - p) ** (bits - flipped)
        else:
            pattern, chances = drawn, flip_chances(bits, p)
        every = lax.map(lambda k: measure((cells.T ^ from_bits(pattern(k), sizes=self.sizes)).T), outcomes)
        return mean(every, chances[:, None])
