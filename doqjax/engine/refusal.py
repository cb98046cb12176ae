"""Derivatives that would be wrong are refused, but only if someone asks for them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from doqjax.trees import Tree, is_concrete


def _not_a_number(tangent: Array, *, reason: str) -> Array:
    return jnp.full_like(tangent, jnp.nan)


def _transpose(cotangent: Any, tangent: Any, *, reason: str) -> list[None]:
    if not isinstance(cotangent, ad.Zero):
        raise ValueError(f"doqjax cannot differentiate {reason}")
    return [None]


_refused = Primitive("doqjax_refused")
_refused.def_impl(_not_a_number)
_refused.def_abstract_eval(lambda tangent, *, reason: tangent)
mlir.register_lowering(_refused, mlir.lower_fun(_not_a_number, multiple_results=False))
batching.defvectorized(_refused)
ad.deflinear2(_refused, _transpose)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard(reason: str, sources: list[Any]) -> Array:
    return jnp.zeros(())


@functools.partial(_guard.defjvp, symbolic_zeros=True)
def _guard_jvp(reason: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    moving = [t.real.sum() for t in tangents[0] if not isinstance(t, SymbolicZero) and t.dtype.kind in "fc"]
    zero = jnp.zeros(())
    return zero, _refused.bind(sum(moving, zero).astype(zero.dtype), reason=reason) if moving else zero


def refuse(values: Tree, sources: Tree, reason: str) -> Tree:
    """`values`, whose derivative by `sources` raises in reverse mode and is NaN in forward mode."""
    if is_concrete(sources):
        return values
    zero = _guard(reason, [leaf for leaf in jax.tree.leaves(sources) if not is_concrete(leaf)])
    return jax.tree.map(lambda value: value + zero, values)
