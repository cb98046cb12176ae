"""Finds the matrix products in a utility.

Where a utility sums many products of something of the decision and something of the state, as `h @ w` does, or
many squared differences between them, all decisions meet all states in one real matrix product. The utility then
falls into three parts: a function of the decision, a function of the state, and a small one that combines them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, jaxprs_in_params

from doqjax.engine import jaxprs
from doqjax.engine.layout import Layout
from doqjax.engine.program import Program, trace
from doqjax.trees import Tree, pytree, static

SHORTEST = 9
"""The fewest real terms for which a matrix product beats a loop over scalars."""

_DECISION, _STATE, _BOTH = 1, 2, 3
_RESHAPES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "rev"}


class _Product(NamedTuple):
    """One matrix product: (batch, rows, terms) of the decision with (batch, terms, columns) of the state."""

    decision: Array
    state: Array
    distance: bool  # It sums squared differences, and not products.


class _Form(NamedTuple):
    """How an array arises from pairs (a, b), with a of the decision and b of the state."""

    kind: str  # "product": Σ a·b; "real": its real part; "gap": a − b; "size": |a − b|; "square": Σ |a − b|².
    pairs: list[tuple[Array, Array]]

    def map(self, function: Callable[[Array], Array]) -> "_Form":
        return _Form(self.kind, [(function(a), function(b)) for a, b in self.pairs])


class _Value(NamedTuple):
    array: Any
    reads: int = 0  # A sum of _DECISION and _STATE.
    form: _Form | None = None
    conjugate_of: "_Value | None" = None


def _elementwise(equation: JaxprEqn, values: Sequence[_Value]) -> _Form | None:
    name, (first, second) = equation.primitive.name, (values[0], values[-1])
    rank, form = equation.outvars[0].aval.ndim, first.form
    if {first.reads, second.reads} == {_DECISION, _STATE} and name in ("mul", "add", "sub"):
        a, b = (jax.lax.broadcast_to_rank(jnp.asarray(value.array), rank) for value in values)
        if name == "mul":
            return _Form("product", [(a, b) if first.reads == _DECISION else (b, a)])
        b = -b if name == "add" else b
        return _Form("gap", [(a, b) if first.reads == _DECISION else (-b, -a)])
    if name in ("mul", "add") and form is None:
        first, second, form = second, first, second.form
    if form is None or form.pairs[0][0].ndim != rank:
        return None
    if jaxprs.squares(equation) or (name == "mul" and first is second):
        is_real = first.array.dtype.kind == "f"
        return _Form("square", form.pairs) if form.kind in ("gap", "size") and is_real else None
    if name == "mul" and form.kind == "gap" and (first.conjugate_of is second or second.conjugate_of is first):
        return _Form("square", form.pairs)
    if name == "real" and form.kind == "square":
        return form
    if name == "add" and second.form and second.form.kind == form.kind and form.kind in ("product", "real", "square"):
        return _Form(form.kind, form.pairs + second.form.pairs)
    if form.kind == "gap":
        if name in ("mul", "div") and not second.reads:
            return form.map(lambda side: jaxprs.bind(equation, side, second.array))
        if name in ("real", "imag", "conj", "neg"):
            return form.map(lambda side: jaxprs.bind(equation, side))
        return _Form("size", form.pairs) if name == "abs" else None
    if form.kind == "product":
        if name == "mul" and second.reads != _BOTH:
            of_state = second.reads == _STATE
            return _Form(
                "product", [(a, b * second.array) if of_state else (a * second.array, b) for a, b in form.pairs]
            )
        if name in ("conj", "real"):
            return form.map(jnp.conj) if name == "conj" else _Form("real", form.pairs)
    return None


def _aligned(equation: JaxprEqn, left: Array, right: Array) -> tuple[Array, Array, list[int]]:
    """The operands of a dot product with the result's axes and then the summed ones, and those last axes."""
    (summed_left, summed_right), (batch_left, batch_right) = equation.params["dimension_numbers"]

    def ordered(x: Array, batch: Sequence[int], summed: Sequence[int]) -> Array:
        return jnp.transpose(x, [*batch, *(k for k in range(x.ndim) if k not in (*batch, *summed)), *summed])

    rank, shared, own = equation.outvars[0].aval.ndim, len(batch_left), left.ndim - len(summed_left)
    left = jnp.expand_dims(ordered(left, batch_left, summed_left), range(own, rank))
    right = jnp.expand_dims(ordered(right, batch_right, summed_right), range(shared, own))
    return left, right, list(range(rank, left.ndim))


def _summed(form: _Form, axes: Sequence[int], multiply: Callable[[_Product], Array]) -> Array | None:
    """The sum of a form over some axes, as a matrix product. None where that would not pay."""
    shapes = {(a.shape, b.shape) for a, b in form.pairs}
    left, right = min(shapes)
    full = np.broadcast_shapes(left, right)
    is_complex = any(jnp.iscomplexobj(side) for pair in form.pairs for side in pair)
    terms = math.prod(full[k] for k in axes) * len(form.pairs) * (1 + is_complex)
    if form.kind not in ("product", "real", "square") or len(shapes) > 1 or terms < SHORTEST:
        return None
    kept = [k for k in range(len(full)) if k not in axes]
    rows, columns = [k for k in kept if right[k] == 1], [k for k in kept if left[k] == 1 != right[k]]
    batch = [k for k in kept if k not in rows + columns]

    def matrix(side: Array, *groups: Sequence[int]) -> Array:
        used = [k for group in groups for k in group]
        side = jnp.broadcast_to(side, [full[k] if k in used else 1 for k in range(len(full))])
        side = side.transpose(used + [k for k in range(len(full)) if k not in used])
        return side.reshape([math.prod(full[k] for k in group) for group in groups])

    a = jnp.concatenate([matrix(a, batch, rows, axes) for a, _ in form.pairs], 2)
    b = jnp.concatenate([matrix(b, batch, axes, columns) for _, b in form.pairs], 1)
    if is_complex:
        b = jnp.concatenate([b.real, b.imag], 1)
        real = jnp.concatenate([a.real, a.imag if form.kind == "square" else -a.imag], 2)
        a = jnp.concatenate([real, jnp.concatenate([a.imag, a.real], 2)], 1) if form.kind == "product" else real
    result = multiply(_Product(a, b, form.kind == "square"))
    if is_complex and form.kind == "product":
        result = jax.lax.complex(*jnp.split(result, 2, 1))
    order = batch + rows + columns
    return result.reshape([full[k] for k in order]).transpose([order.index(k) for k in kept])


class _Split:
    """One run of a traced utility, which notes its matrix products and what else crosses between its parts.

    With `given` results for the products and the crossings, it is the part that combines them.
    """

    def __init__(self, score: Program, numbers: Tree, x: Tree, features: Tree, given: Tree = None) -> None:
        self.products: list[_Product] = []
        self.crossings: dict[int, list[Array]] = {_DECISION: [], _STATE: []}
        self._given = given
        self._crossed: dict[int, tuple[Array, _Value]] = {}
        self._repeats: dict[Any, tuple[Any, Sequence[_Value]]] = {}
        inputs = score.inputs((numbers, x, features))
        reads = [_DECISION] * len(jax.tree.leaves(x)) + [_STATE] * len(jax.tree.leaves(features))
        values = list(map(_Value, inputs, [0] * (len(inputs) - len(reads)) + reads))
        (result,) = jaxprs.interpret(score.graph.jaxpr, values, self._apply, _Value)
        self.score = self._cross(result)

    def _cross(self, value: _Value) -> Any:
        """An array for use in the combining part."""
        if value.reads not in self.crossings:
            return value.array
        if id(value) not in self._crossed:
            found = self.crossings[value.reads]
            given = value.array if self._given is None else self._given[value.reads][len(found)]
            self._crossed[id(value)] = (given, value)
            found.append(value.array)
        return self._crossed[id(value)][0]

    def _multiply(self, product: _Product) -> Array:
        self.products.append(product)
        if self._given is None:
            return jnp.zeros((*product.decision.shape[:2], product.state.shape[2]), product.decision.dtype)
        return self._given[0][len(self.products) - 1]

    def _apply(self, equation: JaxprEqn, *values: _Value) -> Any:
        """An operation that is written twice gives one value, so that `(x - g) @ (x - g)` shows as a square."""
        if any(jaxprs_in_params(equation.params)):
            return self._result(equation, values)
        key = (equation.primitive, str(equation.params), *map(id, values))
        if key not in self._repeats:
            self._repeats[key] = (self._result(equation, values), values)
        return self._repeats[key][0]

    def _result(self, equation: JaxprEqn, values: Sequence[_Value]) -> Any:
        reads = int(np.bitwise_or.reduce([0, *(value.reads for value in values)]))
        form = array = None
        if reads == _BOTH and jaxprs.is_inexact(equation.outvars[0]) and not equation.primitive.multiple_results:
            form, array = self._analyse(equation, values)
        if array is None:
            array = jaxprs.bind(equation, *(self._cross(v) if reads == _BOTH else v.array for v in values))
        if equation.primitive.multiple_results:
            return [_Value(part, reads) for part in array]
        return _Value(array, reads, form, values[0] if equation.primitive.name == "conj" else None)

    def _analyse(self, equation: JaxprEqn, values: Sequence[_Value]) -> tuple[_Form | None, Array | None]:
        """The form of an operation's result or, where it is a matrix product, the result itself."""
        name, first, second = equation.primitive.name, values[0], values[-1]
        form = first.form
        if name == "reduce_sum":
            total = form and _summed(form, equation.params["axes"], self._multiply)
            return None, None if total is None else total.astype(first.array.dtype)
        if name in _RESHAPES:
            fits = form and all(side.shape == first.array.shape for pair in form.pairs for side in pair)
            return form.map(lambda side: jaxprs.bind(equation, side)) if form and fits else None, None
        if name != "dot_general":
            return _elementwise(equation, values), None
        if {first.reads, second.reads} == {_DECISION, _STATE}:
            a, b, axes = _aligned(equation, first.array, second.array)
            pair = (a, b) if first.reads == _DECISION else (b, a)
            return None, _summed(_Form("product", [pair]), axes, self._multiply)
        for gap, other in ((first, second), (second, first)):
            if gap.form and gap.form.kind == "gap" and gap.array.dtype.kind == "f":
                whole = gap.form.map(lambda side, like=gap.array: jnp.broadcast_to(side, like.shape))  # type: ignore[misc]
                if other is gap and gap.array.ndim == 1 and not equation.outvars[0].aval.ndim:
                    return None, _summed(_Form("square", whole.pairs), [0], self._multiply)
                if not other.reads:  # A linear map of a difference is the difference of the maps.
                    operands = [[side if v is gap else v.array for v in values] for side in whole.pairs[0]]
                    a, b = (jaxprs.bind(equation, *each) for each in operands)
                    return _Form("gap", [(a, b)]), None
        return None, None


@pytree
class Factors:
    """A utility that holds matrix products, in three parts. The first two each return (factors, the rest)."""

    of_decision: Program
    of_state: Program
    combine: Program
    rest: Layout = static()  # What `combine` takes of a decision besides the products.
    distances: tuple[bool, ...] = static()  # For each product, whether it sums squared differences.


def factorise(score: Program, numbers: Tree, x: Tree, features: Tree) -> Factors | None:
    """The three parts of a traced utility, or None if it holds no matrix product."""
    if not score.graph.operations & {"dot_general", "reduce_sum"} or "pure_callback" in score.graph.operations:
        return None
    kinds: list[bool] = []

    def parts(*args: Tree) -> Tree:
        split = _Split(score, *args)
        kinds[:] = [product.distance for product in split.products]
        return [product[:2] for product in split.products], *split.crossings.values()

    def blank(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)

    pairs, *crossings = jax.eval_shape(parts, numbers, x, features)
    if not pairs:
        return None
    own = [a.update(shape=(*a.shape[:2], b.shape[2])) for a, b in pairs]

    def combine(numbers: Tree, *given: Tree) -> Array:
        return _Split(score, numbers, blank(x), blank(features), given).score

    # Most of what crosses is read only by the operations that the products replace.
    jaxpr = jax.make_jaxpr(lambda *args: combine(*args))(numbers, own, *crossings).jaxpr
    read, inputs = jaxprs.needed(jaxpr)[1], iter(jaxpr.invars[len(jax.tree.leaves((numbers, own))) :])
    used = [[id(next(inputs)) in read for _ in side] for side in crossings]

    def kept(side: int, arrays: list[Any]) -> list[Any]:
        return [array if needed else None for array, needed in zip(arrays, used[side], strict=True)]

    def half(side: int, *args: Tree) -> Tree:
        pairs, *crossing = parts(*args)
        return [pair[side] for pair in pairs], kept(side, crossing[side])

    def whole(numbers: Tree, own: Tree, *rests: list[Any]) -> Array:
        sides = zip(rests, crossings, strict=True)
        return combine(
            numbers, own, *([blank(s) if a is None else a for a, s in zip(*side, strict=True)] for side in sides)
        )

    return Factors(
        trace(lambda numbers, x: half(0, numbers, x, blank(features)), numbers, x),
        trace(lambda numbers, features: half(1, numbers, blank(x), features), numbers, features),
        trace(whole, numbers, own, kept(0, crossings[0]), kept(1, crossings[1])),
        Layout.of(kept(0, crossings[0])),
        tuple(kinds),
    )
