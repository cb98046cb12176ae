"""Operations that XLA leaves to libraries, written with those that can be translated."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jaxtyping import Float, Inexact, Int

from doqjax.files.c.numbers import Untranslatable
from doqjax.spaces import power

Matrix = Inexact[Array, "rows columns"]

SWEEPS = 12
"""Jacobi's method converges quadratically, and 64 columns take about 8 sweeps in float32 and 10 in float64."""


def _lu(a: Matrix) -> tuple[Matrix, Int[Array, " steps"], Int[Array, " rows"]]:
    """Elimination with partial pivoting, as `lax.linalg.lu`."""
    rows, columns = jnp.arange(a.shape[0], dtype="int32"), jnp.arange(a.shape[1])

    def eliminate(carry: tuple[Matrix, Array], k: Array) -> tuple[tuple[Matrix, Array], Array]:
        a, order = carry
        pivot = jnp.where(rows >= k, abs(a[:, k].real) + abs(a[:, k].imag), -1).argmax().astype("int32")
        swapped = jnp.where(rows == k, pivot, jnp.where(rows == pivot, k, rows))
        a = a[swapped]
        factors = jnp.where((rows > k) & (a[k, k] != 0), a[:, k] / a[k, k], 0)[:, None]
        a = jnp.where((rows > k)[:, None] & (columns == k), factors, a - factors * jnp.where(columns > k, a[k], 0))
        return (a, order[swapped]), pivot

    (a, order), pivots = lax.scan(eliminate, (a, rows), rows[: min(a.shape)])
    return a, pivots, order


def _triangular_solve(a: Matrix, b: Matrix, *, left_side: bool, lower: bool, **options: bool) -> Matrix:
    a, rows = a.conj() if options["conjugate_a"] else a, jnp.arange(len(a))
    if options["transpose_a"] == left_side:
        a, lower = a.T, not lower

    def substitute(x: Matrix, k: Array) -> tuple[Matrix, None]:
        row = x[k] - jnp.where(rows < k if lower else rows > k, a[k], 0) @ x
        return x.at[k].set(row if options["unit_diagonal"] else row / a[k, k]), None

    x = lax.scan(substitute, b if left_side else b.T, rows, reverse=not lower)[0]
    return x if left_side else x.T


def _cholesky(a: Matrix) -> Matrix:
    rows = jnp.arange(len(a))

    def eliminate(a: Matrix, k: Array) -> tuple[Matrix, Array]:
        column = jnp.where(rows >= k, a[:, k], 0) * lax.rsqrt(a[k, k].real)
        return a - jnp.outer(column, column.conj()), column

    factor = lax.scan(eliminate, a, rows)[1].T
    return jnp.where(jnp.isfinite(factor).all(), factor, jnp.nan)


def _orthogonalised(a: Matrix) -> tuple[Matrix, Matrix]:
    """A·V with orthogonal columns, and the unitary V, by Jacobi's rotations. A's entries are at most about 1."""
    count = a.shape[1]

    def rotate(both: Matrix, pair: Array) -> tuple[Matrix, None]:
        x, y = both[pair[0]], both[pair[1]]
        cross = jnp.vdot(x[:-count], y[:-count])
        half = (power(y[:-count]).sum() - power(x[:-count]).sum()) / 2
        turns = abs(cross) > jnp.finfo(a.dtype).tiny
        tangent = jnp.where(turns, cross / (half + jnp.where(half < 0, -1, 1) * jnp.hypot(half, abs(cross))), 0)
        cosine = lax.rsqrt(1 + power(tangent))
        return both.at[pair[0]].set(cosine * (x - tangent.conj() * y)).at[pair[1]].set(cosine * (y + tangent * x)), None

    both = jnp.concatenate([a, jnp.eye(count, dtype=a.dtype)]).T
    if pairs := list(itertools.combinations(range(count), 2)):
        both = lax.fori_loop(0, SWEEPS, lambda _, both: lax.scan(rotate, both, jnp.array(pairs, "int32"))[0], both)
    return both.T[:-count], both.T[-count:]


def _peak(a: Matrix) -> Float[Array, ""]:
    return jnp.where(abs(a).max() > 0, abs(a).max(), 1)


def _svd(a: Matrix, *, compute_uv: bool, full_matrices: bool, **_: Any) -> list[Array]:
    if compute_uv and full_matrices and a.shape[0] != a.shape[1]:
        raise Untranslatable("the operation svd unless it has full_matrices=False")
    is_wide = a.shape[0] < a.shape[1]
    scaled, right = _orthogonalised((a.conj().T if is_wide else a) / _peak(a))
    lengths = jnp.sqrt(power(scaled).sum(0))
    order = jnp.argsort(-lengths)
    left, right = (scaled / jnp.where(lengths > 0, lengths, 1))[:, order], right[:, order]
    left, right = (right, left) if is_wide else (left, right)
    return [lengths[order] * _peak(a), left, right.conj().T][: 3 if compute_uv else 1]


def _eigh(a: Matrix, *, lower: bool, **_: Any) -> tuple[Matrix, Float[Array, " rows"]]:
    """Shifted until it is positive definite, a Hermitian matrix has its eigenvectors as singular vectors."""
    below = jnp.tril(a if lower else a.conj().T, -1)
    a = below + below.conj().T + jnp.diag(a.diagonal().real)
    scaled = a / _peak(a)
    vectors = _orthogonalised(scaled + 1.25 * jnp.sqrt(power(scaled).sum()) * jnp.eye(len(a)))[1]
    values = (vectors.conj() * (a @ vectors)).real.sum(0)
    order = jnp.argsort(values)
    return vectors[:, order], values[order]


def _fft(x: Array, *, fft_type: lax.FftType, fft_lengths: tuple[int, ...]) -> Array:
    """The sums that define the transform, with one table of the roots of unity for each axis."""
    if fft_type == lax.FftType.IRFFT:
        if len(fft_lengths) > 1:
            raise Untranslatable("the operation irfft over several axes")
        x = jnp.concatenate([x, x[..., 1 : (fft_lengths[0] + 1) // 2][..., ::-1].conj()], -1)
    is_inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    for axis, length in enumerate(fft_lengths, -len(fft_lengths)):
        roots = np.exp(2j * np.pi * np.arange(length) / length)
        x = _transformed(jnp.moveaxis(x, axis, -1), jnp.asarray(roots / length if is_inverse else roots.conj()))
        x = jnp.moveaxis(x, 0, axis)
    if fft_type == lax.FftType.RFFT:
        return x[..., : fft_lengths[-1] // 2 + 1]
    return x.real if fft_type == lax.FftType.IRFFT else x


def _transformed(x: Array, roots: Array) -> Array:
    steps = jnp.arange(len(roots))
    return lax.map(lambda k: x @ roots.astype(jnp.result_type(x, 1j))[k * steps % len(roots)], steps)


def _convolution(x: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """A product of the kernel with the windows of the padded input."""
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        raise Untranslatable("the operation conv_general_dilated with groups")
    x, kernel = x.transpose(dimension_numbers.lhs_spec), kernel.transpose(dimension_numbers.rhs_spec)
    padding = [(*ends, step - 1) for ends, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (0, 0, 0), *padding])
    axes = range(2, x.ndim)
    for size, stride, step in zip(kernel.shape[2:], params["window_strides"], params["rhs_dilation"], strict=True):
        starts = np.arange(0, x.shape[2] - (size - 1) * step, stride)
        x = jnp.moveaxis(x, 2, -1)[..., starts[:, None] + step * np.arange(size)]
    result = jnp.tensordot(x, kernel, ([1, *(2 * axis - 1 for axis in axes)], [1, *axes]))
    return jnp.moveaxis(result, -1, 1).transpose(np.argsort(dimension_numbers.out_spec))


def _tile(x: Array, *, reps: tuple[int, ...]) -> Array:
    spread = jnp.broadcast_to(
        jnp.expand_dims(x, range(0, 2 * x.ndim, 2)), tuple(itertools.chain(*zip(reps, x.shape, strict=True)))
    )
    return spread.reshape(np.multiply(reps, x.shape))


def _for_each_matrix(function: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(*stacks: Array, **params: Any) -> Any:
        batch = stacks[0].shape[:-2]
        rows = [stack.reshape(math.prod(batch), *stack.shape[-2:]) for stack in stacks]
        results = lax.map(lambda matrices: function(*matrices, **params), rows)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return mapped


_OF_MATRICES: dict[str, Callable[..., Any]] = {
    "lu": _lu,
    "triangular_solve": _triangular_solve,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "svd": _svd,
}
_REWRITES: dict[str, Callable[..., Any]] = {
    **{name: _for_each_matrix(function) for name, function in _OF_MATRICES.items()},
    **{"fft": _fft, "conv_general_dilated": _convolution, "tile": _tile},
    **dict.fromkeys(["fma", "fmuladd"], lambda a, b, c, **_: a * b + c),
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
}


def rewritten(equation: JaxprEqn) -> Callable[..., Any] | None:
    """A function of the equation's operands that gives its results, or None if it needs no rewriting."""
    name = equation.primitive.name
    # Newer versions of JAX trace `searchsorted` and its like as one operation, which knows its own steps.
    function = equation.primitive.to_lojax if name == "call_hi_primitive" else _REWRITES.get(name)
    return function and functools.partial(function, **equation.params)
