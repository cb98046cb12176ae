"""What a space is, and the arithmetic that the spaces share."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Inexact

from doqjax.checks import check_count
from doqjax.trees import working_dtype

Tree = Any
"""An array, or a pytree of arrays."""


class Space(Protocol):
    def project(self, x: Tree) -> Tree: ...

    def sample(self, key: Array) -> Tree: ...


def as_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(check_count("a dimension", size) for size in np.atleast_1d(shape))


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def as_kind(x: Inexact[Array, "*shape"], is_complex: bool) -> Inexact[Array, "*shape"]:
    """x as complex numbers, or its real part, in the working precision."""
    return jnp.asarray(x, working_dtype(complex)) if is_complex else jnp.asarray(jnp.real(x), working_dtype())


def normal(key: Array, shape: tuple[int, ...], is_complex: bool) -> Inexact[Array, "*shape"]:
    return jax.random.normal(key, shape, complex if is_complex else float)


def power(x: Inexact[Array, "*shape"]) -> Float[Array, "*shape"]:
    """|x|², with a finite gradient at zero."""
    return jnp.real(x) ** 2 + jnp.imag(x) ** 2 if jnp.iscomplexobj(x) else x**2


def times(*factors: Inexact[Array, "..."]) -> Inexact[Array, "..."]:
    """A matrix product at full precision, which is not the default on a GPU or TPU."""
    return factors[0] if len(factors) == 1 else jnp.matmul(times(*factors[:-1]), factors[-1], precision="highest")


def rescaling(x: Inexact[Array, "..."], axis: int | None = None) -> Float[Array, "..."]:
    """A factor that brings x's largest entry near 1, so that squares neither overflow nor vanish; 0 if x is 0."""
    x, tiny = lax.stop_gradient(x), jnp.finfo(x.dtype).tiny
    peak = jnp.maximum(abs(x.real), abs(x.imag)).max(axis, keepdims=True)
    return jnp.where(peak == 0, 0, 1 / jnp.clip(peak, tiny, 1 / tiny))


def unit(x: Inexact[Array, "*rows dim"]) -> Inexact[Array, "*rows dim"]:
    """Each row at length 1. A row of zeros becomes the first unit vector."""
    factor = rescaling(x, -1)
    x = x * factor + ((factor == 0) & (np.arange(x.shape[-1]) == 0))
    return x * lax.rsqrt(power(x).sum(-1, keepdims=True))
