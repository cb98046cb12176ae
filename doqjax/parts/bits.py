"""Indices as bits, and a link that flips them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from doqjax.parts.code import PartCells
from doqjax.solvers import noise
from doqjax.trees import Scalar, Tree, pytree, static

LISTED = 10
"""Up to this many bits, every pattern of flips is scored."""
DRAWS = 8
"""With more, the patterns that each state draws among those with a flip."""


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
    def matrix(self) -> Any:
        """A row for each outcome that a state is scored with. The whole matrix could not be listed."""
        bits = sum(widths(self.sizes))
        return np.empty((2**bits if bits <= LISTED else DRAWS + 1, 0))

    def outcomes(self, measure: Callable[[PartCells], Tree], cells: PartCells, mean: Callable[..., Tree]) -> Tree:
        bits, p, states = sum(widths(self.sizes)), self.chance, cells.shape[1]
        places, outcomes = np.arange(bits), np.arange(len(self.matrix))
        some_flip = -jnp.expm1(bits * jnp.log1p(-p))
        seed = noise.seed_from(cells)

        def listed(outcome: Array) -> Array:
            return outcome >> places & 1

        def drawn(outcome: Array) -> Array:
            """Outcome 0 has no flip. The others draw their first flip, each from its own stretch of the chances."""
            lots = noise.uniform(noise.mix(seed, outcome), (states, bits + 1))
            share = (outcome - lots[:, -1:]) / DRAWS
            first = jnp.clip(jnp.floor(jnp.log1p(-share * some_flip) / jnp.log1p(-p)), 0, bits - 1)
            return (outcome > 0) & ((places == first) | ((places > first) & (lots[:, :-1] < p)))

        if bits <= LISTED:
            flipped = np.bitwise_count(outcomes).astype(int)
            pattern, chances = listed, p**flipped * (1 - p) ** (bits - flipped)
        else:
            pattern, chances = drawn, jnp.where(outcomes == 0, 1 - some_flip, some_flip / DRAWS)
        every = lax.map(lambda k: measure((cells.T ^ from_bits(pattern(k), sizes=self.sizes)).T), outcomes)
        return mean(every, chances[:, None])
