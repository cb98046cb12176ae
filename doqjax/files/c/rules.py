"""How each of JAX's operations on arrays is written in C."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from doqjax.files.c.arrays import Array, At, Index, Shape, Writer, flat, laid_out
from doqjax.files.c.numbers import Untranslatable, converted, literal, operation, type_name

Rule = Callable[..., list[Array]]
INT = np.dtype("int32")


def _result(equation: JaxprEqn, position: int = 0) -> tuple[Shape, np.dtype]:
    aval = equation.outvars[position].aval
    return aval.shape, aval.dtype


def _with(at: At, axis: int, index: Any) -> At:
    return (*at[:axis], index, *at[axis + 1 :])


def _merged(*groups: tuple[Sequence[int], At]) -> At:
    """A position, from groups of axes with their coordinates."""
    coordinates = {axis: index for axes, at in groups for axis, index in zip(axes, at, strict=True)}
    return [coordinates[axis] for axis in range(len(coordinates))]


def _others(array: Array, *axes: int) -> list[int]:
    return [axis for axis in range(len(array.shape)) if axis not in axes]


def _along(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


# Operations that only rearrange entries.


def _broadcast(writer: Writer, x: Array, shape: Shape, axes: Sequence[int]) -> Array:
    x = writer.stored(x) if math.prod(shape) > x.size else x
    return x.view(shape, lambda at: [0 if size == 1 else at[axis] for axis, size in zip(axes, x.shape, strict=True)])


def _reshaped(writer: Writer, x: Array, shape: Shape) -> Array:
    if x.in_order:
        return laid_out(shape, x.dtype, x.in_order, x.name)
    groups, taken = [], 0  # The new axes that each old one splits into.
    for size in x.shape:
        first = taken
        while math.prod(shape[first:taken]) < size:
            taken += 1
        groups.append(slice(first, taken))
        if math.prod(shape[first:taken]) != size:
            if x.known is not None:
                return writer.constant(x.known.reshape(shape), x.name)
            return _reshaped(writer, writer.copy(x), shape)
    return x.view(shape, lambda at: [flat(at[group], shape[group]) for group in groups])


def _reshape(writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return [_reshaped(writer, x if order is None else _transposed(x, order), _result(equation)[0])]


def _transposed(x: Array, order: Sequence[int]) -> Array:
    return x.view(_along(x.shape, order), lambda at: _merged((order, at)))


def _window(x: Array, shape: Shape, starts: At, steps: At | None = None) -> Array:
    steps = steps or [1] * len(shape)
    return x.view(shape, lambda at: [i * step + start for i, step, start in zip(at, steps, starts, strict=True)])


def _rev(_: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    steps = [-1 if axis in equation.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return [_window(x, x.shape, [(size - 1) * (step < 0) for size, step in zip(x.shape, steps, strict=True)], steps)]


def _pieces(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    starts, origin = itertools.accumulate(sizes, initial=0), [0] * len(x.shape)
    pairs = zip(sizes, starts, strict=False)
    return [_window(x, tuple(_with(x.shape, axis, size)), _with(origin, axis, start)) for size, start in pairs]


def _unstacked(x: Array, axis: int) -> list[Array]:
    return [_transposed(x, [axis, *_others(x, axis)]).row(index) for index in range(x.shape[axis])]


def _iota(writer: Writer, equation: JaxprEqn) -> list[Array]:
    (shape, dtype), axis = _result(equation), equation.params["dimension"]
    return [_broadcast(writer, writer.constant(np.arange(shape[axis], dtype=dtype)), shape, [axis])]


VIEWS: dict[str, Rule] = {
    "broadcast_in_dim": lambda w, e, x: [_broadcast(w, x, _result(e)[0], e.params["broadcast_dimensions"])],
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda _, e, x: [_transposed(x, e.params["permutation"])],
    "slice": lambda _, e, x: [_window(x, _result(e)[0], e.params["start_indices"], e.params["strides"])],
    "rev": _rev,
    "split": lambda _, e, x: _pieces(x, e.params["axis"], list(map(int, e.params["sizes"]))),
    "unstack": lambda _, e, x: _unstacked(x, e.params["axis"]),
    "iota": _iota,
    **dict.fromkeys(
        ["copy", "stop_gradient", "optimization_barrier", "xla_metadata_value", "device_put", "name", "stage"],
        lambda _, __, *arrays: list(arrays),
    ),
}


# Operations on each entry.


def _map(writer: Writer, equation: JaxprEqn, function: Callable[..., str], *operands: Array) -> list[Array]:
    shape, dtype = _result(equation)
    arrays = [x if x.shape == shape else _broadcast(writer, x, shape, range(len(x.shape))) for x in operands]
    name, work = equation.primitive.name.split("_")[0], 1 + sum(x.work for x in arrays)
    return [Array(shape, dtype, lambda at: function(*(x[at] for x in arrays)), work, name=name)]


def _is_all(x: Array, number: int) -> bool:
    return x.known is not None and bool((x.known == number).all())


def _as_type(writer: Writer, x: Array, dtype: np.dtype) -> Array:
    if x.dtype == dtype:
        return x
    source = writer.stored(x) if x.dtype.kind == "c" else x
    return Array(x.shape, dtype, lambda at: converted(source[at], x.dtype, dtype), source.work + 1, name=x.name)


def elementwise(writer: Writer, equation: JaxprEqn, *operands: Array) -> list[Array]:
    name, first = equation.primitive.name, operands[0]
    name = "add" if name == "add_any" else name
    if name == "round" and equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "rint"
    if name in ("mul", "pow"):  # Their operands may differ in type from the result.
        operands = tuple(_as_type(writer, x, _result(equation)[1]) for x in operands)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name)
    if neutral is not None and _is_all(operands[1], neutral) and first.shape == _result(equation)[0]:
        return [operands[0]]
    (result,) = _map(writer, equation, functools.partial(operation, name, operands[0].dtype), *operands)
    return [replace(result, work=first.work) if name in ("real", "imag") else result]


def _select(writer: Writer, equation: JaxprEqn, which: Array, *cases: Array) -> list[Array]:
    if always := [case for number, case in enumerate(cases) if _is_all(which, number)]:
        return always

    def entry(index: str, *entries: str) -> str:
        chosen = entries[0]
        for number, case in enumerate(entries[1:], 1):
            test = index if which.dtype.kind == "b" else operation("eq", which.dtype, index, str(number))
            chosen = operation("select", cases[0].dtype, test, chosen, case)
        return chosen

    return _map(writer, equation, entry, writer.stored(which) if len(cases) > 2 else which, *cases)


def _integer_pow(writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    exponent, one = equation.params["y"], literal(x.dtype.type(1))

    def power(base: str, exponent: int) -> str:
        if exponent < 2:
            return (
                base if exponent == 1 else operation("div", x.dtype, one, power(base, -exponent)) if exponent else one
            )
        square = operation("square", x.dtype, power(base, exponent // 2))
        return operation("mul", x.dtype, square, base) if exponent % 2 else square

    reads_once = abs(exponent).bit_count() == 1
    return _map(writer, equation, lambda base: power(base, exponent), x if reads_once else writer.stored(x))


def _bitcast(writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    if x.dtype.itemsize != (new := _result(equation)[1]).itemsize:
        raise Untranslatable("the operation bitcast_convert_type between types of different sizes")
    union = f"union {{ {type_name(x.dtype)} from; {type_name(new)} to; }}"
    return _map(writer, equation, lambda number: f"(({union}){{{number}}}).to", x)


# Sums and their like.


def _neutral(name: str, dtype: np.dtype) -> str:
    if name in ("max", "min") and dtype.kind != "b":
        low, high = (-np.inf, np.inf) if dtype.kind in "fc" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return literal(dtype.type(low if name == "max" else high))
    return literal(~dtype.type(0) if name == "and" else dtype.type(name in ("mul", "min")))


def _reduce(name: str, writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    kept = _others(x, *equation.params["axes"])
    if x.size == math.prod(shape := _along(x.shape, kept)):
        return [_reshaped(writer, x, shape)]
    total = writer.variable(shape, x.dtype, equation.primitive.name.split("_")[1], _neutral(name, x.dtype))
    with writer.loops(x.shape) as at:
        if x.size:
            entry = total[[at[axis] for axis in kept]]
            writer.set(entry, operation(name, x.dtype, entry, x[at]))
    return [total]


def _cumulative(name: str, writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    axis, total = equation.params["axis"], writer.copy(x, "running")
    step, first = (-1, x.shape[axis] - 2) if equation.params["reverse"] else (1, 1)
    with writer.loops(_with(x.shape, axis, x.shape[axis] - 1)) as at:
        before, here = (total[_with(at, axis, at[axis] * step + start)] for start in (first - step, first))
        writer.set(here, operation(name, x.dtype, here, before))
    return [total]


def _arg_extreme(beats: str, writer: Writer, equation: JaxprEqn, x: Array) -> list[Array]:
    """The first of the extreme entries, or the first NaN."""
    (axis,), found = equation.params["axes"], writer.variable(*_result(equation), equation.primitive.name, "0")
    with writer.loops(found.shape) as at:
        best = writer.variable((), x.dtype, "best", _neutral("max" if beats == "gt" else "min", x.dtype))[()]
        with writer.loops([x.shape[axis]]) as (index,):
            value = writer.variable((), x.dtype, "value", x[(*at[:axis], index, *at[axis:])])[()]
            first_nan = f" || ({value} != {value} && {best} == {best})" if x.dtype.kind == "f" else ""
            with writer.block(f"if ({operation(beats, x.dtype, value, best)}{first_nan})"):
                writer.set(best, value)
                writer.set(found[at], str(index))
    return [found]


def _dot(writer: Writer, equation: JaxprEqn, left: Array, right: Array) -> list[Array]:
    (shape, dtype), (summed, batch) = _result(equation), equation.params["dimension_numbers"]
    terms = _along(left.shape, summed[0])
    operands = [_as_type(writer, x, dtype) for x in (left, right)]
    operands = [writer.stored(x) if x.size < math.prod(shape + terms) else x for x in operands]
    total = writer.variable(shape, dtype, "product", _neutral("add", dtype))
    with writer.loops(shape, str(equation.source_info.name_stack)) as at, writer.loops(terms) as term:
        factors, first = [], len(batch[0])
        for x, own_summed, own_batch in zip(operands, summed, batch, strict=True):
            free = _others(x, *own_summed, *own_batch)
            groups = (own_batch, at[: len(own_batch)]), (free, at[first : first + len(free)]), (own_summed, term)
            factors.append(x[_merged(*groups)] if x.size else _neutral("add", dtype))
            first += len(free)
        writer.set(total[at], operation("add", dtype, total[at], operation("mul", dtype, *factors)))
    return [total]


def _first_in_order(writer: Writer, length: int, kept: int, comes_first: Callable[[Any, Any], str]) -> Array:
    """The positions of the first `kept` of `length` entries, by insertion, so that equal ones keep their order."""
    order = writer.variable((kept + 1,), INT, "order", "0")  # The last place takes whatever drops out.
    with writer.loops([length]) as (new,):
        place = writer.variable((), INT, "place", operation("min", INT, str(new), str(kept)))[()]
        before = order[[Index.of(place) + -1]]
        with writer.block(f"while ({place} > 0 && ({comes_first(new, Index.of(before))}))"):
            writer.set(order[[Index.of(place)]], before)
            writer.set(place, f"{place} - 1")
        writer.set(order[[Index.of(place)]], str(new))
    return order


def _sort(writer: Writer, equation: JaxprEqn, *operands: Array) -> list[Array]:
    """`sort`, and `top_k`, which sorts in the other direction and also returns the positions."""
    params, is_top = equation.params, equation.primitive.name == "top_k"
    arrays = [writer.stored(x) for x in operands]
    axis = params.get("axis", len(arrays[0].shape) - 1) if is_top else params["dimension"]
    results = [writer.variable(*_result(equation, at), "sorted") for at in range(len(equation.outvars))]
    with writer.loops(_with(arrays[0].shape, axis, 1)) as at:

        def comes_first(a: Any, b: Any) -> str:
            test = ""
            for key in reversed(arrays[: params.get("num_keys", 1)]):
                x, y = (key[_with(at, axis, index)] for index in ((b, a) if is_top else (a, b)))
                tie = f" || (!({operation('before', key.dtype, y, x)}) && ({test}))" if test else ""
                test = operation("before", key.dtype, x, y) + tie
            return test

        order = _first_in_order(writer, arrays[0].shape[axis], results[0].shape[axis], comes_first)
        with writer.loops([results[0].shape[axis]]) as (rank,):
            source = order[[rank]]
            values = [x[_with(at, axis, Index.of(source))] for x in arrays] + [source] * is_top
            for result, value in zip(results, values, strict=True):
                writer.set(result[_with(at, axis, rank)], value)
    return results


# Operations that join arrays, or index them by other arrays.


def _join(writer: Writer, equation: JaxprEqn, *operands: Array) -> list[Array]:
    if equation.primitive.name == "stack":
        whole = writer.variable(*_result(equation), "joined")
        pieces = _unstacked(whole, equation.params["axis"])
    else:
        if len(filled := [x for x in operands if x.size]) == 1:
            return filled
        whole, axis = writer.variable(*_result(equation), "joined"), equation.params["dimension"]
        pieces = _pieces(whole, axis, [x.shape[axis] for x in operands])
    for piece, x in zip(pieces, operands, strict=True):
        writer.assign(piece, x)
    return [whole]


def _pad(writer: Writer, equation: JaxprEqn, x: Array, fill: Array) -> list[Array]:
    shape, config = _result(equation)[0], equation.params["padding_config"]
    uncut = tuple(size - min(low, 0) - min(high, 0) for size, (low, high, _) in zip(shape, config, strict=True))
    whole = writer.variable(uncut, x.dtype, "padded", writer.stored(fill)[()])
    writer.assign(_window(whole, x.shape, [max(low, 0) for low, _, _ in config], [gap + 1 for *_, gap in config]), x)
    return [_window(whole, shape, [max(-low, 0) for low, _, _ in config])]


def _clamped(start: str, dtype: np.dtype, last: int) -> str:
    if start.isdigit() or not last:
        return str(min(int(start), last) if last else 0)
    return converted(operation("clamp", dtype, "0", start, str(last)), dtype, INT)


def _moving_window(writer: Writer, x: Array, shape: Shape, starts: Sequence[Array]) -> Array:
    pairs = zip(starts, x.shape, shape, strict=True)
    corner = [writer.index(_clamped(start[()], start.dtype, whole - part)) for start, whole, part in pairs]
    return _window(replace(x, known=None, entry=x.__getitem__), shape, corner)


def _dynamic_update_slice(writer: Writer, _: JaxprEqn, x: Array, update: Array, *starts: Array) -> list[Array]:
    whole = writer.copy(x, "updated")
    writer.assign(_moving_window(writer, whole, update.shape, starts), update)
    return [whole]


def _looked_up(x: Array, indices: Array, numbers: Any, sizes: Shape, at: At) -> tuple[At, str]:
    """For a position in what is gathered or scattered: the position in x, and the test that it lies inside x."""
    window_axes, dropped, indexed, x_batch, index_batch = numbers
    outer = [index for axis, index in enumerate(at) if axis not in window_axes]
    position = [0] * len(x.shape)
    for axis, window_axis in zip(_others(x, *dropped, *x_batch), window_axes, strict=True):
        position[axis] = at[window_axis]
    for axis, index_axis in zip(x_batch, index_batch, strict=True):
        position[axis] = outer[index_axis]
    tests = []
    for column, axis in enumerate(indexed):
        start, last = indices[(*outer, column)], x.shape[axis] - sizes[axis]
        is_safe = indices.known is not None and 0 <= indices.known[..., column].min() <= indices.known.max() <= last
        position[axis] += Index.of(start if is_safe else _clamped(start, indices.dtype, last))
        tests += [] if is_safe else [f"({start}) >= 0 && ({start}) <= {last}"]
    return position, " && ".join(tests)


def _gather(writer: Writer, equation: JaxprEqn, x: Array, indices: Array) -> list[Array]:
    params, (shape, dtype) = equation.params, _result(equation)
    x, indices = writer.stored(x) if math.prod(shape) > x.size else x, writer.stored(indices)

    def entry(at: At) -> str:
        position, inside = _looked_up(x, indices, params["dimension_numbers"], params["slice_sizes"], at)
        if inside and params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return operation("select", dtype, inside, literal(dtype.type(params["fill_value"])), x[position])
        return x[position]

    return [Array(shape, dtype, entry, x.work + 1, name="picked")]


def _scatter(name: str, writer: Writer, equation: JaxprEqn, x: Array, indices: Array, updates: Array) -> list[Array]:
    whole, indices, numbers = writer.copy(x, "updated"), writer.stored(indices), equation.params["dimension_numbers"]
    if name == "copy" and equation.params["update_jaxpr"] and equation.params["update_jaxpr"].eqns:
        raise Untranslatable("the operation scatter with a function, as in x.at[i].apply(f)")
    windows = dict(zip(_others(x, *numbers[1], *numbers[3]), _along(updates.shape, numbers[0]), strict=True))
    sizes = tuple(windows.get(axis, 1) for axis in range(len(x.shape)))
    if not updates.size:
        return [whole]
    with writer.loops(updates.shape) as at:
        position, inside = _looked_up(whole, indices, numbers, sizes, at)
        value = updates[at] if name == "copy" else operation(name, x.dtype, whole[position], updates[at])
        if inside and equation.params["mode"] != lax.GatherScatterMode.CLIP:
            value = operation("select", x.dtype, inside, whole[position], value)
        writer.set(whole[position], value)
    return [whole]


_COMBINING = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
RULES: dict[str, Rule] = {
    "add_any": elementwise,
    "convert_element_type": lambda w, e, x: [_as_type(w, x, _result(e)[1])],
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "integer_pow": _integer_pow,
    **{f"reduce_{word}": functools.partial(_reduce, name) for word, name in _COMBINING.items()},
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in ("and", "or", "xor")},
    **{f"cum{word}": functools.partial(_cumulative, name) for word, name in _COMBINING.items()},
    "argmax": functools.partial(_arg_extreme, "gt"),
    "argmin": functools.partial(_arg_extreme, "lt"),
    "dot_general": _dot,
    "sort": _sort,
    "top_k": _sort,
    "concatenate": _join,
    "stack": _join,
    "pad": _pad,
    "dynamic_slice": lambda w, e, x, *starts: [_moving_window(w, x, _result(e)[0], starts)],
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, "copy"),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "sub", "mul", "min", "max")},
}
