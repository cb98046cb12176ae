"""Keeps NaN out of gradients.

`sqrt(maximum(y, 0))`, `norm(0)` and `where(y > 0, log(y), 0)` all multiply an infinite slope by 0, and the NaN
then spoils the other terms' slopes too. With each operation's own slope kept finite, such products are 0.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from doqjax.engine.jaxprs import bind

STEEPEST = 1e15
"""Stands for an infinite slope. The product of two still fits in float32."""

_VERTICAL = {"sqrt", "cbrt", "pow", "acos", "asin", "acosh"}  # A finite value can have an infinite slope.
_UNBOUNDED = {"log", "log1p", "rsqrt", "div", "mul", "exp", "exp2", "expm1", "integer_pow", "atanh"}


def finite(slope: Array) -> Array:
    """NaN becomes 0, and infinity `STEEPEST`."""
    return jnp.where(jnp.isfinite(slope), slope, jnp.where(jnp.isnan(slope), 0, jnp.sign(slope) * STEEPEST))


def with_finite_slopes(selects: bool, equation: JaxprEqn, *operands: Any) -> Any:
    """Apply an operation. In a function that `selects`, an infinite value may be dropped, so more need care."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    risky = name in _VERTICAL or (selects and name in _UNBOUNDED)
    if not (risky and all(atom.aval.dtype.kind == "f" for atom in atoms)):
        return bind(equation, *operands)

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        def term(at: int) -> Array:
            def moved(x: Array) -> Array:
                return bind(equation, *primals[:at], x, *primals[at + 1 :])

            return finite(jax.jvp(moved, (primals[at],), (jnp.ones_like(primals[at]),))[1]) * tangents[at]

        result = bind(equation, *primals)
        terms = [term(at) for at, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)

    operation = jax.custom_jvp(lambda *operands: bind(equation, *operands))
    operation.defjvp(rule, symbolic_zeros=True)
    return operation(*operands)
