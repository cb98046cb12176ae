"""Patterns of flipped bits, drawn where there are too many to list."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from doqjax.engine import noise
from doqjax.engine.hardware import compiled, hardware
from doqjax.trees import Scalar

DRAWS = 8
"""The patterns with a flip that stand for all."""


def flip_chances(bits: int, chance: Scalar) -> Float[Array, " outcomes"]:
    """The weight of each outcome of `drawn_flips`."""
    some_flip = -jnp.expm1(bits * jnp.log1p(-chance))
    return jnp.where(np.arange(1 + DRAWS) == 0, 1 - some_flip, some_flip / DRAWS)


def drawn_flips(bits: int, chance: Scalar, outcome: Array, seed: Array, amount: int) -> Bool[Array, "amount bits"]:
    """Outcome 0 has no flip. The others draw their first flip, each from its own stretch of the chances."""
    lots, places = noise.uniform(noise.mix(seed, outcome), (amount, bits + 1)), np.arange(bits)
    reached = (outcome - lots[:, -1:]) * flip_chances(bits, chance)[1]
    first = jnp.clip(jnp.floor(jnp.log1p(-reached) / jnp.log1p(-chance)), 0, bits - 1)
    return (outcome > 0) & ((places == first) | ((places > first) & (lots[:, :-1] < chance)))


@compiled
def patterns(chance: Scalar, *, bits: int) -> tuple[Int[Array, "outcomes draws"], Float[Array, " outcomes"]]:
    """`drawn_flips` as whole numbers, enough for a block of states, and the weight of each outcome."""
    flips = jax.vmap(lambda k: drawn_flips(bits, chance, k, jnp.uint32(0), hardware().batch))(jnp.arange(1 + DRAWS))
    return (flips << np.arange(bits)).sum(-1), flip_chances(bits, chance)
