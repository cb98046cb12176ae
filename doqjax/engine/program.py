"""A user's function, traced once and compared by what it computes.

`jit` caches by function identity: it would miss a changed global, and compile again for each new lambda.
A `Program` passes the numbers that a function closes over as leaves, and keys the caches on its equations.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from doqjax.engine import jaxprs
from doqjax.engine.determinants import is_tiny_slogdet, slogdet
from doqjax.engine.slopes import with_finite_slopes
from doqjax.trees import Tree, pytree, static, working_dtype


class Graph:
    """A jaxpr with its output's shapes. Equal to any other that computes the same, derivatives included."""

    def __init__(self, jaxpr: Jaxpr, output: Tree) -> None:
        self.jaxpr, self.output = jaxpr, output
        self.operations = {equation.primitive.name for equation in jaxprs.equations(jaxpr)}
        self._key = (jax.tree.structure(output), *_identity(jaxpr))
        if any(name.startswith("custom_") for name in self.operations):
            self._key += tuple(part for each in jaxprs.equations(jaxpr) for part in _custom_rule(each))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def widest(self) -> int:
        """The size of the largest intermediate array."""
        return max((var.aval.size for e in jaxprs.equations(self.jaxpr) for var in e.outvars), default=1)

    @functools.cached_property
    def work(self) -> float:
        """Roughly what one call costs, in units of a small utility's score."""
        return _work(self.jaxpr)


def _work(jaxpr: Jaxpr) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        size, name = max((var.aval.size for var in equation.outvars), default=0), equation.primitive.name
        inner = sum(map(_work, jaxprs_in_params(equation.params))) * equation.params.get(
            "length", 10 if name == "while" else 1
        )
        total += inner or (100 * size if name in ("eigh", "svd", "qr", "sort") else max(size, 4) / 4)
    return total


def _identity(jaxpr: Jaxpr, constants: Any = ()) -> Iterator[Any]:
    """A jaxpr's text, and what that shows rounded or not at all."""
    yield str(jaxpr)
    yield from map(_bytes, [*constants, *(atom.val for atom in jaxpr.outvars if isinstance(atom, Literal))])
    for equation in jaxprs.equations(jaxpr):
        yield from (_bytes(atom.val) for atom in equation.invars if isinstance(atom, Literal))
        yield equation.params.get("callback")
        for param in equation.params.values():
            for inner in param if isinstance(param, tuple) else [param]:
                yield from map(_bytes, getattr(inner, "consts", ()))


def _bytes(value: Any) -> Any:
    opaque = isinstance(value, jax.core.Tracer) or not isinstance(jax.typeof(value).dtype, np.dtype)
    return id(value) if opaque else np.asarray(value).tobytes()


def _custom_rule(equation: JaxprEqn) -> Iterator[Any]:
    """The identity of a custom derivative, which is no part of a jaxpr's text. Those of JAX and doqjax never change."""
    if not equation.primitive.name.startswith("custom_") or not jaxprs.called(equation):
        return
    source = jaxprs.called(equation).jaxpr.debug_info.func_src_info or ""
    if any(package in source.replace("\\", "/") for package in ("/jax/_src/", "/doqjax/spaces/", "/doqjax/engine/")):
        return
    fixed = equation.params.get("num_consts", 0)

    def pulled_back(*operands: Any) -> Any:
        results, pull = jax.vjp(functools.partial(jaxprs.bind, equation, *operands[:fixed]), *operands[fixed:])
        return pull([r if r.dtype.kind in "fc" else np.zeros(r.shape, jax.dtypes.float0) for r in results])

    closed = jax.make_jaxpr(pulled_back)(*(atom.aval for atom in equation.invars))
    yield from _identity(closed.jaxpr, closed.consts)


@pytree
class Program:
    """A traced function. Call it with arguments of the shapes that it was traced for."""

    graph: Graph = static()
    constants: list[Any]

    def __call__(self, *args: Tree) -> Tree:
        return self.run(functools.partial(with_finite_slopes, "select_n" in self.graph.operations), args)

    def run(self, apply: Callable[..., Any], args: Tree) -> Tree:
        """Call it with `apply(equation, *operands)` in place of each operation."""
        results = jaxprs.interpret(self.graph.jaxpr, self.inputs(args), apply)
        return jax.tree.unflatten(jax.tree.structure(self.graph.output), results)

    def inputs(self, args: Tree) -> list[Any]:
        leaves = jax.tree.leaves(args)
        expected: list[Any] = self.graph.jaxpr.invars[len(self.graph.jaxpr.invars) - len(leaves) :]
        return [*self.constants, *(_cast(leaf, var.aval) for leaf, var in zip(leaves, expected, strict=True))]

    def reach(self, *args: Tree, source: int) -> jaxprs.Reach:
        """How the result depends on argument number `source` of `args`, which are the last arguments."""
        marks = [index == source for index, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        return jaxprs.reach(self.graph.jaxpr, marks)


def _cast(leaf: Any, aval: Any) -> Any:
    if (leaf.shape, leaf.dtype) == (aval.shape, aval.dtype):
        return leaf
    return jax.lax.convert_element_type(leaf, aval.dtype).reshape(aval.shape)


def trace(function: Callable[..., Any], *shapes: Tree) -> Program:
    """Trace `function` afresh, for any mesh, with full-precision matrix products on every backend."""
    with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*shapes)
        numbers: list[float] = []
        room = sum(len(equation.invars) for equation in jaxprs.equations(closed.jaxpr))
        flat = jax.make_jaxpr(functools.partial(_flattened, closed, numbers))(
            jax.ShapeDtypeStruct((room,), working_dtype()), *closed.in_avals
        )
        # NumPy arrays are copied, since their owner may overwrite them later.
        constants = [c if isinstance(c, jax.Array) else np.array(c) for c in flat.consts]
        with np.errstate(over="ignore"):
            packed = np.pad(numbers, (0, room - len(numbers))).astype(working_dtype())
        return Program(Graph(flat.jaxpr, output), [*constants, packed])


def _flattened(closed: Any, numbers: list[float], packed: Any, *inputs: Any) -> list[Any]:
    """Run a jaxpr with its calls written out. The floats in it are added to `numbers`, and read from `packed`."""

    def hoisted(equation: JaxprEqn, position: int, value: Any) -> Any:
        aval = jax.typeof(value)
        if isinstance(value, jax.core.Tracer) or (aval.shape, aval.dtype) != ((), packed.dtype):
            return value
        if equation.primitive.name == "pow" and position == 1 and 2 * float(value) % 1 == 0:
            return value  # XLA has quick code for such powers.
        numbers.append(float(value))
        return jax.lax.index_in_dim(packed, len(numbers) - 1, keepdims=False)

    def apply(equation: JaxprEqn, *operands: Any) -> Any:
        if equation.primitive.name == "jit" and is_tiny_slogdet(equation):
            return slogdet(*(jnp.asarray(x, equation.outvars[0].aval.dtype) for x in operands))
        if equation.primitive.name == "jit":
            return run(equation.params["jaxpr"], *operands)
        return jaxprs.bind(equation, *(hoisted(equation, *each) for each in enumerate(operands)))

    def run(closed: Any, *operands: Any) -> list[Any]:
        return jaxprs.interpret(closed.jaxpr, [*closed.consts, *operands], apply)

    return run(closed, *inputs)
