"""What the channels that are sums of rays share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Complex, Float

from doqjax.checks import check_positive

# The numbers that a block of draws may hold at once: a few megabytes, so that they stay in a CPU's cache.
_BLOCK = 2**20


def check_number(name: str, value: Any) -> None:
    """Refuse anything but one finite number of at least 0."""
    check_positive(name, value, or_zero=True)
    if jnp.ndim(jnp.asarray(value)):
        raise ValueError(f"{name} must be one number, got {value}")


def phasor(angle: Float[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """exp(j · angle)."""
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def in_blocks(draw: Callable[[Array], Array], key: Array, n: int, width: int) -> Array:
    """n results of `draw(key)`, which holds about `width` numbers, with little memory beside the results."""
    block = max(1, min(n, _BLOCK // width))
    one = jax.eval_shape(draw, key)

    def fill(at: Array, draws: Array) -> Array:
        # The last block is moved back to fit, and replaces some earlier draws with new ones.
        keys = jax.random.split(jax.random.fold_in(key, at), block)
        return lax.dynamic_update_slice_in_dim(draws, jax.vmap(draw)(keys), at * block, 0)

    return lax.fori_loop(0, -(-n // block), fill, jnp.zeros((n, *one.shape), one.dtype))
