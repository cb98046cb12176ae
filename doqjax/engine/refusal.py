"""Refuses what would be wrong: a derivative, if someone asks for it, and a result that fails a check."""

import functools
from collections.abc import Callable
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
    zero, moved = jnp.zeros(()), _movement(tangents[0])
    return zero, _refused.bind(moved, reason=reason) if _moving(tangents[0]) else zero


def _moving(tangents: list[Any]) -> list[Array]:
    return [tangent for tangent in tangents if not isinstance(tangent, SymbolicZero) and tangent.dtype.kind in "fc"]


def _movement(tangents: list[Any]) -> Array:
    return sum((tangent.real.sum().astype(float) for tangent in _moving(tangents)), jnp.zeros(()))


@jax.custom_jvp
def _spoil(when: Array, sources: list[Any]) -> Array:
    return jnp.zeros(())


@functools.partial(_spoil.defjvp, symbolic_zeros=True)
def _spoil_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jnp.zeros(()), _movement(tangents[1]) * jnp.where(primals[0], jnp.nan, 0)


def refuse(values: Tree, sources: Tree, reason: str, when: Any = True) -> Tree:
    """`values`, whose derivative by `sources` raises in reverse mode and is NaN in forward mode.

    If only a traced `when` says so, it is NaN in both.
    """
    if is_concrete(sources) or (is_concrete(when) and not when):
        return values
    traced = [leaf for leaf in jax.tree.leaves(sources) if not is_concrete(leaf)]
    zero = _guard(reason, traced) if is_concrete(when) else _spoil(when, traced)
    return jax.tree.map(lambda value: value + zero, values)


def fault(when: Any, message: Callable[[], str]) -> Any:
    """Raise an error if `when`. Under `jit` nothing can be raised, so pass the result on to `spoiled`."""
    if is_concrete(when) and when:
        raise ValueError(message())
    return when


def spoiled(values: Tree, when: Any) -> Tree:
    """`values`, or NaN with NaN derivatives if a `fault` was found."""
    if is_concrete(when):
        return values
    return jax.tree.map(lambda value: value * jnp.where(when, jnp.nan, 1), values)
