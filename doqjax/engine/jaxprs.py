"""Walks through the equations of a traced function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

_STEPS = {"sign", "floor", "ceil", "round", "rem"}
_KINKS = {"max", "min", "reduce_max", "reduce_min", "clamp", "sort", "top_k", "cummax", "cummin", "sqrt", "abs"}


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations, with those of loops and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def bind(equation: JaxprEqn, *operands: Any) -> Any:
    """Apply an equation's operation to other operands."""
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def needed(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], set[int]]:
    """The equations that the results depend on, and the identities of the variables that those read."""
    read, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(id(var) in read for var in equation.outvars):
            kept.append(equation)
            read |= set(map(id, equation.invars))
    return kept[::-1], read


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    apply: Callable[..., Any] = bind,
    literal: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Run the needed equations through `apply(equation, *operands)`. `inputs` start with the constants."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return literal(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in needed(jaxpr)[0]:
        results = apply(equation, *map(read, equation.invars))
        known.update(zip(equation.outvars, results if equation.primitive.multiple_results else [results], strict=True))
    return list(map(read, jaxpr.outvars))


def called(equation: JaxprEqn) -> Any:
    """The closed jaxpr of a plain call or of a function with a custom derivative; otherwise None."""
    if equation.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return None


def squares(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name == "square" or (name == "integer_pow" and equation.params["y"] == 2)


class Reach(NamedTuple):
    """What lies between some inputs and the result."""

    depends: bool  # The result depends on them.
    jumps: bool  # Some operation could make it discontinuous.
    kinks: bool  # Some operation could make its gradient discontinuous.
    opaque: bool  # A callback or an open-ended loop keeps JAX from taking the gradient.


def reach(jaxpr: Jaxpr, marks: Sequence[bool]) -> Reach:
    """Follow the marked ones among the last inputs."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    reached = {id(var) for var, mark in zip(inputs[len(inputs) - len(marks) :], marks, strict=True) if mark}
    kept, read = needed(jaxpr)
    jumps = kinks = opaque = False
    for equation in kept:
        if not any(id(atom) in reached for atom in equation.invars):
            continue
        reached |= set(map(id, equation.outvars))
        inner = [each for body in jaxprs_in_params(equation.params) for each in equations(body)]
        names = {each.primitive.name for each in [equation, *inner]}
        kinks |= bool(names & _KINKS) and not _is_complex(equation.invars[0])
        if not equation.primitive.name.startswith("custom_"):  # A custom derivative vouches for itself.
            results = [var for var in equation.outvars if id(var) in read]
            jumps |= _may_jump(equation, results) or any(_may_jump(each, each.outvars) for each in inner)
            opaque |= bool(names & {"while", "pure_callback"})
    return Reach(any(id(atom) in reached for atom in jaxpr.outvars), jumps, kinks or jumps, opaque)


def _is_complex(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.complexfloating)


def is_inexact(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.inexact)


def _may_jump(equation: JaxprEqn, results: Sequence[Any]) -> bool:
    """Comparisons, `argsort` and their like all turn real numbers into whole numbers or truth values."""
    discrete = equation.primitive.name in _STEPS or not all(map(is_inexact, results))
    return discrete and any(map(is_inexact, equation.invars))
