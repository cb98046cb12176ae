"""A user's function, traced once and compared by what it computes.

`jit` caches by function identity: it would miss a changed global, and compile again for each new lambda.
A `Program` passes the arrays that a function closes over as leaves, and keys JAX's caches on its jaxpr.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from doqjax.trees import Tree, pytree, static

_JUMPS = {"lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _embedded(jaxpr: Jaxpr) -> Iterator[Any]:
    """The numbers inside a jaxpr, which its text shows rounded or not at all."""
    yield from (atom.val for atom in jaxpr.outvars if isinstance(atom, Literal))
    for equation in _equations(jaxpr):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for param in equation.params.values():
            for inner in param if isinstance(param, tuple) else [param]:
                yield from getattr(inner, "consts", ())


def _bytes(value: Any) -> Any:
    opaque = isinstance(value, jax.core.Tracer) or not isinstance(jax.typeof(value).dtype, np.dtype)
    return id(value) if opaque else np.asarray(value).tobytes()


class Code:
    """A jaxpr with its output's shapes. Equal to any other that computes the same."""

    def __init__(self, jaxpr: Jaxpr, output: Tree) -> None:
        self.jaxpr, self.output = jaxpr, output
        callbacks = [e.params["callback"] for e in _equations(jaxpr) if "callback" in e.params]
        self._key = (str(jaxpr), jax.tree.structure(output), *map(_bytes, _embedded(jaxpr)), *callbacks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def widest(self) -> int:
        """The size of the largest intermediate array."""
        return max((var.aval.size for e in _equations(self.jaxpr) for var in e.outvars), default=1)

    @property
    def rounds(self) -> bool:
        """Whether it rounds to whole numbers somewhere."""
        return any(e.primitive.name in ("round", "floor", "ceil", "argmin") for e in _equations(self.jaxpr))

    @property
    def differentiable(self) -> bool:
        """Whether JAX can take its gradient, which callbacks and open-ended loops prevent."""
        return not any(e.primitive.name in ("while", "pure_callback") for e in _equations(self.jaxpr))


class Reach(NamedTuple):
    depends: bool  # The result depends on an argument.
    jumps: bool  # Some operation on the way could make it discontinuous in that argument.


@pytree
class Program:
    """A traced function. Call it with arguments of the shapes that it was traced for."""

    code: Code = static()
    constants: list[Any]

    def __call__(self, *args: Tree) -> Tree:
        inputs: list[Any] = self.code.jaxpr.invars[-len(jax.tree.leaves(args)) :]
        leaves = [
            leaf if (leaf.shape, leaf.dtype) == (var.aval.shape, var.aval.dtype) else _cast(leaf, var.aval)
            for leaf, var in zip(jax.tree.leaves(args), inputs, strict=True)
        ]
        results = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.code.output), results)

    def reach(self, *args: Tree, source: int) -> Reach:
        """How the result depends on argument number `source` of `args`."""
        marks = [index == source for index, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        return _follow(self.code.jaxpr, marks)


def _cast(leaf: Any, aval: Any) -> Any:
    return jax.lax.convert_element_type(leaf, aval.dtype).reshape(aval.shape)


def _follow(jaxpr: Jaxpr, marks: list[bool]) -> Reach:
    inputs = jaxpr.invars[len(jaxpr.invars) - len(marks) :]
    reached, jumps = {id(var) for var, mark in zip(inputs, marks, strict=True) if mark}, False
    for equation in jaxpr.eqns:
        marks = [id(atom) in reached for atom in equation.invars]
        if not any(marks):
            continue
        reached |= set(map(id, equation.outvars))
        inner = list(jaxprs_in_params(equation.params))
        if equation.primitive.name == "jit":
            jumps |= _follow(inner[0], marks).jumps
        elif not equation.primitive.name.startswith("custom_"):  # A custom derivative vouches for itself.
            jumps |= any(map(_may_jump, [equation, *(e for body in inner for e in _equations(body))]))
    return Reach(any(id(atom) in reached for atom in jaxpr.outvars), jumps)


def _may_jump(equation: Any) -> bool:
    real = [jax.dtypes.issubdtype(atom.aval.dtype, np.inexact) for atom in equation.invars[:1]]
    rounds = not jax.dtypes.issubdtype(equation.params.get("new_dtype", float), np.inexact)
    return any(real) and (rounds or equation.primitive.name in _JUMPS)


def trace(function: Callable[..., Any], *shapes: Tree) -> Program:
    """Trace `function` afresh, for any mesh, with full-precision matrix products on every backend."""
    with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*shapes)
    # NumPy arrays are copied, since their owner may overwrite them later.
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Program(Code(closed.jaxpr, output), constants)
