"""The determinant of a tiny matrix, in operations that vectorise over states. LAPACK takes one matrix at a time."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

LARGEST = 4


def is_tiny_slogdet(equation: JaxprEqn) -> bool:
    """Whether this calls `jnp.linalg.slogdet` itself, and not a user's function of that name, on one tiny matrix."""
    shapes = [atom.aval.shape for atom in [*equation.invars, *equation.outvars]]
    if shapes not in ([(size, size), (), ()] for size in range(1, LARGEST + 1)):
        return False
    inner = equation.params.get("jaxpr")
    source = inner and inner.jaxpr.debug_info.func_src_info or ""
    return source.startswith("slogdet at ") and "numpy/linalg.py" in source.replace("\\", "/")


def _eliminated(matrix: Array) -> tuple[Array, Array]:
    """As `jnp.linalg.slogdet`, by elimination with partial pivoting."""
    rows, sign, log = list(matrix), jnp.ones((), matrix.dtype), jnp.zeros((), matrix.real.dtype)
    while rows:
        top, *rows = rows
        for index, row in enumerate(rows):
            swap = _size(row[0]) > _size(top[0])
            top, rows[index], sign = jnp.where(swap, row, top), jnp.where(swap, top, row), jnp.where(swap, -sign, sign)
        scale = jax.lax.stop_gradient(1 / jnp.where(_size(top[0]) > 0, _size(top[0]), 1))
        pivot = top[0] * scale
        length = jnp.sqrt(pivot.real**2 + pivot.imag**2)
        inverse = 1 / jnp.where(length > 0, length, 1)
        sign, log = sign * pivot * inverse, log + jnp.log(length / scale)
        rows = [row[1:] - row[0] * (scale * inverse**2) * pivot.conj() * top[1:] for row in rows]
    return sign, log


# As a custom derivative, its comparisons are not taken for jumps.
slogdet = jax.custom_jvp(_eliminated)
slogdet.defjvp(lambda primals, tangents: jax.jvp(_eliminated, primals, tangents))


def _size(number: Array) -> Array:
    return abs(number.real) + abs(number.imag)
