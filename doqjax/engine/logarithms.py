"""A sum of logarithms, such as a rate over several bands, with one logarithm in place of many."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sum_of_logs(numbers: Sequence[Array], plus_one: bool) -> Array:
    """Σ log(number), or Σ log1p(number), for up to 64 float32 arrays of one shape.

    Mantissas are multiplied and exponents added, so the product can neither overflow nor underflow.
    """
    bits = [lax.bitcast_convert_type(1 + number if plus_one else number, np.int32) for number in numbers]
    mantissas = [lax.bitcast_convert_type((b & 0x007FFFFF) | 0x3F800000, np.float32) for b in bits]
    excess = functools.reduce(lax.mul, mantissas) - 1
    exponent = functools.reduce(lax.add, [b >> 23 for b in bits]) - 127 * len(bits)
    # Read as integers, the bits order the numbers: -0, negative, 0, normal, infinite, NaN.
    low, high = functools.reduce(lax.min, bits), functools.reduce(lax.max, bits)
    # Near 1 the product rounds the result away, and (1 + a)(1 + b) - 1 = a + b + ab keeps it.
    # That form cancels in turn once a factor is well below 1.
    direct = functools.reduce(lambda a, b: a + b + a * b, numbers if plus_one else [n - 1 for n in numbers])
    small = (abs(direct) < 0.5) & (low > np.float32(0.75).view(np.int32))
    excess, exponent = jnp.where(small, direct, excess), jnp.where(small, 0, exponent)
    total = jnp.log1p(excess) + np.float32(np.log(2)) * exponent.astype(np.float32)
    total += jnp.where(low < 0x00800000, -np.inf, 0) + jnp.where(high == 0x7F800000, np.inf, 0)
    return jnp.where(((low < 0) & (low != -(2**31))) | (high > 0x7F800000), np.nan, total)
