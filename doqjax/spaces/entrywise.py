"""Spaces that constrain each entry by itself."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from doqjax.checks import check_count
from doqjax.spaces.base import as_shape, is_complex, normal, unit
from doqjax.trees import as_numbers, is_concrete, pytree, static, working_dtype


@pytree
class Reals:
    """Every array of this shape; of complex numbers with `dtype=complex`.

    Example:
        >>> space = doq.spaces.Reals((2, 4), complex)
    """

    shape: tuple[int, ...] = static()
    is_complex: bool = static()

    def __init__(self, shape: int | tuple[int, ...] = (), dtype: Any = float) -> None:
        vars(self).update(shape=as_shape(shape), is_complex=is_complex(dtype))

    def project(self, x: Array) -> Array:
        return x

    def sample(self, key: Array) -> Array:
        # The set has no scale of its own, so draws cover many orders of magnitude.
        size, direction = jax.random.split(key)
        return 10 ** jax.random.uniform(size, minval=-13, maxval=8) * normal(direction, self.shape, self.is_complex)


@pytree
class Box:
    """low ≤ x ≤ high, entry by entry. A decision has the shape that the two bounds broadcast to.

    Example:
        >>> doq.spaces.Box(0, [1, 2]).project(jnp.array([3.0, -1.0])).tolist()
        [1.0, 0.0]
    """

    low: Array
    high: Array

    def __init__(self, low: Any, high: Any) -> None:
        low, high = as_numbers(low), as_numbers(high)
        if is_concrete(low, high) and not np.all(np.isfinite(low) & np.isfinite(high) & (low <= high)):
            raise ValueError(f"a Box needs finite bounds with low <= high, got low={low} and high={high}")
        vars(self).update(low=low, high=high)

    def project(self, x: Array) -> Array:
        return jnp.clip(x, self.low, self.high)

    def sample(self, key: Array) -> Array:
        width = self.high - self.low
        return self.low + width * jax.random.uniform(key, jnp.shape(width))


@pytree
class Integers:
    """Whole numbers from `low` to `high`, both included, stored as floats.

    A decision has the shape that the two bounds broadcast to: `Integers(0, [3, 7])` holds pairs such as [2., 7.].
    """

    low: Float[Array, "..."]
    high: Float[Array, "..."]

    def __init__(self, low: Any, high: Any) -> None:
        if is_concrete(low, high):
            largest = 2 ** (jnp.finfo(working_dtype()).nmant + 1)  # Beyond it, floats skip whole numbers.
            if not all(np.all((np.abs(end) <= largest) & (np.round(end) == end)) for end in (low, high)):
                raise ValueError(f"Integers needs whole bounds within ±{largest}, got low={low} and high={high}")
            if not np.all(np.less_equal(low, high)):
                raise ValueError(f"Integers needs low <= high, got low={low} and high={high}")
        vars(self).update(low=as_numbers(low), high=as_numbers(high))

    def project(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.clip(jnp.round(x), self.low, self.high)

    def sample(self, key: Array) -> Float[Array, "*shape"]:
        low, high = jnp.asarray(self.low), jnp.asarray(self.high)
        shape = jnp.broadcast_shapes(low.shape, high.shape)
        return jax.random.randint(key, shape, low.astype(int), high.astype(int) + 1).astype(low.dtype)


@pytree
class Phases:
    """Complex entries of modulus 1. With `bits`, each is one of 2**bits evenly spaced phases.

    Example:
        >>> shifters = doq.spaces.Phases(8, bits=2)
    """

    shape: tuple[int, ...] = static()
    bits: int | None = static()

    def __init__(self, shape: int | tuple[int, ...], *, bits: int | None = None) -> None:
        vars(self).update(shape=as_shape(shape), bits=None if bits is None else check_count("bits", bits))

    def project(self, x: Array) -> Array:
        x = x.astype(working_dtype(complex))
        if self.bits is None:
            return unit(x[..., None])[..., 0]
        if self.bits == 1:  # Spares a large surface its trigonometry.
            return (2 * jnp.floor(jnp.sign(x.real) / 2) + 1).astype(x.dtype)
        step = 2 * np.pi / 2**self.bits
        angle = step * (jnp.round(jnp.angle(x + (x == 0)) / step) % 2**self.bits)
        return lax.complex(jnp.cos(angle), jnp.sin(angle))

    def sample(self, key: Array) -> Array:
        return self.project(normal(key, self.shape, True))
