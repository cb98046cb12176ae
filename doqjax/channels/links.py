"""Feedback links: the chance of each received index, given the one sent."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from doqjax.checks import check_count
from doqjax.trees import is_concrete


def binary_symmetric(size: int, error: Any) -> Float[Array, "size size"]:
    """The `link` matrix for `size` indices sent as bits, each flipped with probability `error`.

    Args:
        size: A power of two.
        error: From 0 to 1.

    Example:
        >>> doq.channels.binary_symmetric(2, 0.25).tolist()
        [[0.75, 0.25], [0.25, 0.75]]
    """
    bits = check_count("size", size).bit_length() - 1
    if size != 2**bits:
        raise ValueError(f"a binary link carries a power of two of indices, got {size}")
    if is_concrete(error) and not 0 <= error <= 1:
        raise ValueError(f"error is a probability between 0 and 1, got {error}")
    flips = np.bitwise_count(np.arange(size) ^ np.arange(size)[:, None]).astype(int)
    return jnp.asarray(error**flips * (1.0 - error) ** (bits - flips))
