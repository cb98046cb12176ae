"""A link for each sender, which act independently."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.engine import noise
from doqjax.links import Perfect, as_link, matrix_of
from doqjax.trees import Tree, array_library, pytree, static, working_dtype

LISTED, DRAWN = 256, 32
"""A report scores up to LISTED outcomes of the links. Where there are more, each state draws DRAWN."""


def arrivals(links: Array, sent: Int[Array, "senders *states"], luck: Array, sizes: tuple[int, ...]) -> Array:
    """What each sender's link delivers, given `luck` between 0 and 1."""
    reached = jax.vmap(lambda sums, cells: jnp.take(sums, cells, 0, mode="clip"))(jnp.cumsum(links, -1), sent)
    return jnp.minimum((reached < luck[..., None]).sum(-1).T, np.array(sizes) - 1).T


def all_outcomes(links: Array, sent: Int[Array, "senders states"], sizes: tuple[int, ...]) -> tuple[Any, Array]:
    """All that can arrive, with shape (senders, outcomes), and the chances, with shape (outcomes, states)."""
    every = np.indices(sizes).reshape(len(sizes), -1)
    each = [
        jnp.take(link[:, own].T, cells, 1, mode="clip") for link, own, cells in zip(links, every, sent, strict=True)
    ]
    return every, math.prod(each[1:], start=each[0])


@pytree
class Links:
    matrices: Float[Array, "senders indices indices"]  # Padded with zeros.
    sizes: tuple[int, ...] = static()

    @property
    def ways(self) -> int:
        """The outcomes that a state is scored with."""
        return every if (every := math.prod(self.sizes)) <= LISTED else DRAWN

    def outcomes(self, measure: Callable[[Array], Tree], cells: Array, mean: Callable[..., Tree]) -> Tree:
        if math.prod(self.sizes) <= LISTED:
            every, chances = all_outcomes(self.matrices, cells, self.sizes)
            return mean(lax.map(lambda own: measure(own[:, None] + 0 * cells), every.T), chances)
        seed = noise.seed_from(cells)

        def drawn(draw: Array) -> Tree:
            return measure(
                arrivals(self.matrices, cells, noise.uniform(noise.mix(seed, draw), cells.shape), self.sizes)
            )

        return mean(lax.map(drawn, jnp.arange(DRAWN)), jnp.full((DRAWN, 1), 1 / DRAWN))


def as_links(link: Any, sizes: tuple[int, ...]) -> Links | Perfect:
    """A user's `link`: one for all the senders, or a list with one for each."""

    def is_row(each: Any) -> bool:
        return each is not None and np.ndim(each) == 1

    is_list = isinstance(link, list | tuple) and not any(map(is_row, link))
    if is_list and len(link) != len(sizes):
        raise ValueError(f"give one link for all {len(sizes)} senders, or a list with one for each; got {len(link)}")
    matrices = [
        matrix_of(as_link(each, size))
        for each, size in zip(link if is_list else [link] * len(sizes), sizes, strict=True)
    ]
    if all(matrix is None for matrix in matrices):
        return Perfect()
    xp = array_library(matrices)
    padded = [
        xp.pad(np.eye(size) if m is None else xp.asarray(m), (0, max(sizes) - size))
        for m, size in zip(matrices, sizes, strict=True)
    ]
    return Links(xp.stack(padded).astype(working_dtype()), sizes)
