"""Unit vectors, and matrices with orthonormal columns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Inexact

from doqjax.spaces.base import as_kind, as_shape, is_complex, normal, power, rescaling, times, unit
from doqjax.trees import pytree, static

Matrix = Inexact[Array, "rows cols"]

# Of a column that is parallel to another, Gram–Schmidt leaves less than this many roundings.
_NOISE = 32


@pytree
class Sphere:
    """Vectors of unit length, real or complex.

    `dim` may be a shape, and then every row along the last axis has length 1: `Sphere((8, 32), complex)` holds a
    beam of 32 antennas for each of 8 subbands.
    """

    shape: tuple[int, ...] = static()
    is_complex: bool = static()

    def __init__(self, dim: int | tuple[int, ...], dtype: Any = float) -> None:
        if not as_shape(dim):
            raise ValueError("a Sphere needs at least one axis, got the shape ()")
        vars(self).update(shape=as_shape(dim), is_complex=is_complex(dtype))

    @property
    def dim(self) -> int:
        """The number of entries in a row."""
        return self.shape[-1]

    def project(self, x: Inexact[Array, "*rows dim"]) -> Inexact[Array, "*rows dim"]:
        return unit(as_kind(x, self.is_complex))

    def sample(self, key: Array) -> Inexact[Array, "*rows dim"]:
        return self.project(normal(key, self.shape, self.is_complex))


def _polar_of_two(x: Inexact[Array, "rows 2"]) -> Inexact[Array, "rows 2"]:
    """Gram–Schmidt, and then the closed form for the polar factor of its 2 × 2 triangle."""
    a, b = x.T
    first = unit(a)
    corner = (first.conj() * b).sum()
    rest = b - corner * first
    # Where the rank is 1, an axis that is far from the first column stands in for the second.
    parallel = power(rest).sum() <= (_NOISE * jnp.finfo(x.dtype).eps) ** 2
    rest = jnp.where(parallel, np.arange(len(x)) == (power(first[0]) > 0.5), rest)
    rest = rest - (first.conj() * rest).sum() * first
    second = rest * lax.rsqrt(power(rest).sum())
    trace = (first.conj() * a + second.conj() * b).real.sum()
    trace = jnp.where((trace == 0) & (corner == 0), 1, trace)
    turned = jnp.stack([trace * first - corner.conj() * second, corner * first + trace * second], 1)
    return turned * lax.rsqrt(trace**2 + power(corner))


@jax.custom_jvp
def _polar(x: Matrix) -> Matrix:
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return times(left, right)


@_polar.defjvp
def _polar_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    """Written out, because the derivative of the SVD is infinite at equal singular values."""
    left, values, right = jnp.linalg.svd(primals[0], full_matrices=False)
    change, values = times(tangents[0], right.conj().T), jnp.maximum(values, jnp.finfo(values.dtype).eps)
    inner = times(left.conj().T, change)
    turn = times(left, (inner - inner.conj().T) / (values + values[:, None]))
    return times(left, right), times(turn + (change - times(left, inner)) / values, right)


@pytree
class Stiefel:
    """Matrices of shape (rows, cols) with orthonormal columns: `Stiefel(32, 2, complex)` holds precoders of rank 2."""

    shape: tuple[int, ...] = static()
    is_complex: bool = static()

    def __init__(self, rows: int, cols: int, dtype: Any = float) -> None:
        vars(self).update(shape=as_shape((rows, cols)), is_complex=is_complex(dtype))
        if cols > rows:
            raise ValueError(f"{cols} orthonormal columns need at least {cols} rows, got {rows}")

    def project(self, x: Matrix) -> Matrix:
        x = as_kind(x, self.is_complex)
        if self.shape[1] == 1:
            return unit(x.T).T
        return (_polar_of_two if self.shape[1] == 2 else _polar)(x * rescaling(x))

    def sample(self, key: Array) -> Matrix:
        return self.project(normal(key, self.shape, self.is_complex))
