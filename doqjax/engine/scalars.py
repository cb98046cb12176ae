"""Runs a function of small arrays as a function of their separate entries.

A utility sums over a few bands or antennas. Mapped over many states, such a tiny axis defeats XLA's
vectoriser, and complex numbers do too. Split into real scalars, the same utility becomes one loop over the
states. Operations that are large, or that this module does not know, run unchanged.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from doqjax.engine import jaxprs
from doqjax.engine.jaxprs import bind
from doqjax.engine.logarithms import sum_of_logs
from doqjax.trees import Tree

LARGEST = 16
"""Arrays with more entries than this stay whole, so that compiling takes no longer for larger ones."""

_ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow real rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
_MOVES = ["broadcast_in_dim", "concatenate", "custom_jvp_call", "jit", "reshape", "slice", "squeeze"]
_REDUCTIONS = {
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


class _Entry:
    """One number: its real part, and its imaginary part if it is complex."""

    def __init__(self, re: Any, im: Any = None) -> None:
        self.re, self.im = re, im
        self.origin: tuple[Any, ...] = (None,)  # The operation that made it, and that operation's entries.

    @staticmethod
    def of(value: Any) -> "_Entry":
        return _Entry(lax.real(value), lax.imag(value)) if jnp.iscomplexobj(value) else _Entry(value)

    def value(self) -> Any:
        return self.re if self.im is None else lax.complex(self.re, self.im)

    def __add__(self, other: "_Entry") -> "_Entry":
        return _Entry(lax.add(self.re, other.re), None if self.im is None else lax.add(self.im, other.im))

    def __mul__(self, other: "_Entry") -> "_Entry":
        if self.im is None:
            return _Entry(lax.mul(self.re, other.re))
        return _Entry(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)


_COMPLEX: dict[str, Callable[..., _Entry]] = {
    "add": operator.add,
    "add_any": operator.add,
    "mul": operator.mul,
    "sub": lambda a, b: _Entry(a.re - b.re, a.im - b.im),
    "neg": lambda a: _Entry(-a.re, -a.im),
    "conj": lambda a: _Entry(a.re, -a.im),
    "real": lambda a: _Entry(a.re),
    "imag": lambda a: _Entry(a.im),
}


class _Value:
    """An array, held whole or as a NumPy array of entries, and converted when the other form is needed."""

    def __init__(
        self, whole: Any = None, entries: Any = None, origin: tuple[Any, ...] = (None,), equation: Any = None
    ) -> None:
        self._whole, self._entries = whole, None if entries is None else np.asarray(entries, object)
        self.origin = origin  # For an array that stayed whole, the operation that made it and its operands.
        self.equation = equation  # That operation, if it works entry by entry.

    def part(self, axis: int, start: int, stop: int, known: dict[int, Any]) -> Any:
        """A slice, computed from slices of the operands, so that the whole array is never held in memory."""
        if id(self) not in known:
            whole = self.whole()
            if np.ndim(whole) == 0 or whole.shape[axis] == 1:
                known[id(self)] = whole
            elif self.equation is None:
                known[id(self)] = lax.slice_in_dim(whole, start, stop, axis=axis)
            else:
                known[id(self)] = bind(self.equation, *(x.part(axis, start, stop, known) for x in self.origin[1:]))
        return known[id(self)]

    def whole(self) -> Any:
        if self._whole is None:
            assert self._entries is not None
            values = [entry.value() for entry in self._entries.flat]
            self._whole = jnp.stack(values).reshape(self._entries.shape) if self._entries.ndim else values[0]
        return self._whole

    def entries(self) -> np.ndarray:
        if self._entries is None:
            shape = np.shape(self._whole)
            self._entries = np.empty(shape, object)
            for at in np.ndindex(shape):
                part = lax.slice(self._whole, at, [i + 1 for i in at]).reshape(()) if at else self._whole
                self._entries[at] = _Entry.of(part)
        return self._entries


def _elementwise(equation: JaxprEqn, *entries: _Entry) -> _Entry:
    name, first = equation.primitive.name, entries[0]
    if name in _COMPLEX and all(entry.im is not None for entry in entries):
        return _COMPLEX[name](*entries)
    if name == "select_n" and entries[1].im is not None:
        return _Entry(*(bind(equation, first.re, *(getattr(e, part) for e in entries[1:])) for part in ("re", "im")))
    if name == "complex":
        return _Entry(first.re, entries[1].re)
    if jaxprs.squares(equation) and first.origin[0] == "abs" and (z := first.origin[1]).im is not None:
        return _Entry(z.re * z.re + z.im * z.im)
    if name == "convert_element_type" and first.im is None and equation.outvars[0].aval.dtype.kind == "c":
        real = lax.convert_element_type(first.re, jnp.finfo(equation.outvars[0].aval.dtype).dtype)
        return _Entry(real, np.zeros((), real.dtype))
    result = _Entry.of(bind(equation, *(entry.value() for entry in entries)))
    result.origin = (name, *entries)
    return result


def _sum(entries: Sequence[_Entry]) -> _Entry:
    """Add entries. Logarithms cost several times more than anything else in a rate, so they are merged."""
    origins = [entry.origin for entry in entries]
    name = origins[0][0]
    if len(entries) > 1 and entries[0].im is None and all(origin[0] == name for origin in origins):
        if name in ("log", "log1p") and entries[0].re.dtype == np.float32:
            return _Entry(sum_of_logs([origin[1].re for origin in origins], plus_one=name == "log1p"))
        for shared, varied in {"mul": [(1, 2), (2, 1)], "div": [(2, 1)]}.get(name, []):
            factor, terms = origins[0][shared], [origin[varied] for origin in origins]
            if all(o[shared] is factor for o in origins) and terms[0].origin[0] in ("log", "log1p"):
                return _Entry(getattr(lax, name)(_sum(terms).re, factor.re))
    return functools.reduce(operator.add, entries)


def _reduce(name: str, x: np.ndarray, axes: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    result = np.empty(shape, object)
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    for at in np.ndindex(shape):
        entries = list(np.ravel(x[at]))
        if name == "reduce_sum":
            result[at] = _sum(entries)
        else:
            result[at] = _Entry.of(functools.reduce(_REDUCTIONS[name], [entry.value() for entry in entries]))
    return result


def _dot(a: np.ndarray, b: np.ndarray, numbers: Any) -> np.ndarray:
    def arrange(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return x.transpose(*batch, *free, *summed).reshape(sizes)

    (summed_a, summed_b), (batch_a, batch_b) = numbers
    return arrange(a, summed_a, batch_a) @ arrange(b, summed_b, batch_b).swapaxes(1, 2)


def _rule(equation: JaxprEqn) -> Callable[..., Any] | None:
    """How to compute an equation on arrays of entries, or None to leave it alone."""
    name, params = equation.primitive.name, equation.params
    shape = equation.outvars[0].aval.shape
    if name in _ELEMENTWISE:
        return np.frompyfunc(functools.partial(_elementwise, equation), len(equation.invars), 1)
    if name == "reduce_sum" or name in _REDUCTIONS:
        return lambda x: _reduce(name, x, params["axes"], shape)
    if name == "dot_general" and len({atom.aval.dtype for atom in [*equation.invars, *equation.outvars]}) == 1:
        summed = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        if summed * math.prod(shape) <= 4 * LARGEST:
            return lambda a, b: _dot(a, b, params["dimension_numbers"]).reshape(shape)
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        return lambda x: np.broadcast_to(np.expand_dims(x, new), shape)
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        return lambda x: x[tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]
    if name == "pad" and all(low >= 0 and high >= 0 and not gap for low, high, gap in params["padding_config"]):
        return lambda x, fill: np.pad(x, [c[:2] for c in params["padding_config"]], constant_values=fill.item())
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return lambda x: x.reshape(shape)
    return {
        "transpose": lambda x: x.transpose(params["permutation"]),
        "rev": lambda x: np.flip(x, params["dimensions"]),
        "concatenate": lambda *xs: np.concatenate(xs, params["dimension"]),
        "stack": lambda *xs: np.stack(xs, params["axis"]),
        "unstack": lambda x: list(np.moveaxis(x, params["axis"], 0)),
        "split": lambda x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    }.get(name)


def _in_one_loop(total: Any) -> Any:
    """The same numbers. XLA hands a sum to a library along with the additions before it, but stops at a choice."""
    return lax.select(total == 0, jnp.zeros_like(total), total)


def is_plain(operations: Iterable[str]) -> bool:
    """Whether these operations all take about one step for each entry."""
    return set(operations) <= {*_ELEMENTWISE, *_REDUCTIONS, *_MOVES, "reduce_sum"}


def _folded(value: _Value, axes: Sequence[int]) -> Any:
    """The sum of a large array, by way of a few slices, which XLA adds in one loop with the work that makes them."""
    name, x = value.origin[0], value.whole()
    merges = name in ("log", "log1p") and x.dtype == np.float32
    terms, axis = value.origin[1] if merges else value, max(axes, key=x.shape.__getitem__)
    length = x.shape[axis]
    # Where no number of slices divides the axis, the entries that are left over are summed apart.
    slices = min(range(1, min(LARGEST, length) + 1), key=lambda k: sum(divmod(length, k)) + k / 4)
    step, totals = length // slices, []
    for edges in (range(0, step * slices + 1, step), range(step * slices, length + 1)):
        if parts := [terms.part(axis, *ends, {}) for ends in itertools.pairwise(edges)]:
            total = sum_of_logs(parts, name == "log1p") if merges else _in_one_loop(functools.reduce(lax.add, parts))
            totals.append(jnp.sum(total, axes))
    return functools.reduce(lax.add, totals)


def _apply(equation: JaxprEqn, *operands: _Value) -> Any:
    name, several = equation.primitive.name, equation.primitive.multiple_results
    avals: list[Any] = [atom.aval for atom in [*equation.invars, *equation.outvars]]
    if inner := jaxprs.called(equation):
        return _run(inner, operands)
    small = all(0 < aval.size <= LARGEST and isinstance(aval.dtype, np.dtype) for aval in avals)
    if small and equation.outvars and (rule := _rule(equation)):
        split = rule(*(operand.entries() for operand in operands))
        return [_Value(entries=entries) for entries in split] if several else _Value(entries=split)
    if name == "reduce_sum" and avals[0].size and avals[0].dtype.kind == "f" and equation.params["axes"]:
        return _Value(_folded(operands[0], equation.params["axes"]))
    if (
        jaxprs.squares(equation)
        and operands[0].origin[0] == "abs"
        and jnp.iscomplexobj(z := operands[0].origin[1].whole())
    ):
        return _Value(z.real * z.real + z.imag * z.imag)
    whole = bind(equation, *(operand.whole() for operand in operands))
    if several:
        return list(map(_Value, whole))
    return _Value(whole, origin=(name, *operands), equation=equation if name in _ELEMENTWISE else None)


def _run(closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
    return jaxprs.interpret(closed.jaxpr, [*map(_Value, closed.consts), *inputs], _apply, _Value)


def in_scalars(function: Callable[..., Tree], *args: Tree) -> tuple[list[Any], Tree]:
    """Compute `function(*args)` entry by entry. Do not differentiate through this: custom rules are lost.

    Returns the result's leaves, each as an array or as a flat list of its entries, and the result's shapes.
    """
    closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    results = _run(closed, [_Value(leaf) for leaf in jax.tree.leaves(args)])
    return [
        value.whole() if value._whole is not None else [entry.value() for entry in value.entries().flat]
        for value in results
    ], output
