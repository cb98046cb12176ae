"""Walks through a jaxpr, and writes its calls, loops and branches."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from doqjax.engine import jaxprs
from doqjax.files.c import numbers, rules
from doqjax.files.c.arrays import Array, Writer, compact
from doqjax.files.c.numbers import Untranslatable
from doqjax.files.c.rewrites import rewritten
from doqjax.files.c.source import names_in

_CALLS = {"jit", "closed_call", "eval_jaxpr", "xla_metadata_call", "composite", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}

LONGEST = 6
"""The operations in an expression that is still easy to read. Large arrays get more, to spare memory."""
SMALL = 64
"""The entries of an array that is cheap to hold, as a variable or as a further table."""


class Translator(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.picks_phases = False  # Whether it computes vectors that are defined only up to a sign or a phase.

    def run(self, closed: Any, inputs: Sequence[Array]) -> list[Array]:
        """Write a jaxpr's statements, and return its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        equations = jaxprs.needed(jaxpr)[0]
        readers = collections.Counter(id(atom) for each in equations for atom in each.invars)
        readers.update(map(id, jaxpr.outvars))
        arrays: dict[Any, Array] = {}

        def keep(variables: Sequence[Any], values: Sequence[Array]) -> None:
            for var, array in zip(variables, values, strict=True):
                is_long = array.work > (LONGEST if array.size <= SMALL else 4 * LONGEST)
                arrays[var] = self.stored(array) if readers[id(var)] > 1 or is_long else array

        def read(atom: Any) -> Array:
            return self.constant(np.asarray(atom.val, atom.aval.dtype)) if isinstance(atom, Literal) else arrays[atom]

        for var in [*jaxpr.constvars, *(var for each in equations for var in each.outvars)]:
            numbers.type_name(var.aval.dtype)
        keep(jaxpr.constvars, [self.constant(value) for value in getattr(closed, "consts", ())])
        keep(jaxpr.invars, inputs)
        for equation in equations:
            vectors = {"eigh": equation.outvars[:1], "svd": equation.outvars[1:]}.get(equation.primitive.name, [])
            self.picks_phases |= any(readers[id(var)] for var in vectors)
            if equation.outvars:  # The others only print or check.
                keep(equation.outvars, self._apply(equation, list(map(read, equation.invars))))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        name, results = equation.primitive.name, [var.aval for var in equation.outvars]
        if not any(result.size for result in results):
            return [self.constant(np.zeros(result.shape, result.dtype)) for result in results]
        if name in rules.VIEWS:
            return rules.VIEWS[name](self, equation, *operands)
        if name not in _CALLS and _is_worth_folding(equation, operands):
            return self._folded(equation, operands)
        if function := rewritten(equation):
            with jax.default_matmul_precision("highest"):
                return self.run(jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars)), operands)
        if name in _CALLS:
            key = next(key for key in ("jaxpr", "call_jaxpr", "call") if key in equation.params)
            return self.run(equation.params[key], operands)
        own: dict[str, Callable[..., list[Array]]] = {"scan": _scan, "while": _while, "cond": _cond}
        rule = (own | {"custom_linear_solve": _solve} | rules.RULES).get(name)
        if rule is None and not numbers.is_operation(name):
            raise Untranslatable(f"the operation {name}")
        return (rule or rules.elementwise)(self, equation, *operands)

    def _folded(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        """Compute now what does not depend on the input."""
        with jax.core.eval_context():
            values = jaxprs.bind(equation, *(operand.known for operand in operands))
        name = max(operands, key=lambda operand: operand.size).name if operands else "table"
        return [self.constant(value, name) for value in (values if equation.primitive.multiple_results else [values])]


def _is_worth_folding(equation: JaxprEqn, operands: list[Array]) -> bool:
    """Whether the results are known, and their tables would be little larger than those of the operands."""
    if equation.effects or any(operand.known is None for operand in operands):
        return False
    held = [compact(operand.known).shape for operand in operands if operand.known is not None]
    if numbers.is_operation(equation.primitive.name):
        size = math.prod(np.broadcast_shapes(*held))
    else:
        size = sum(var.aval.size for var in equation.outvars)
    return size <= max(SMALL, 2 * sum(map(math.prod, held)))


def _advance(writer: Writer, carried: list[Array], following: Sequence[Array]) -> None:
    """Give a loop's variables their next values, none of which may read one that has changed already."""
    ready = []
    changed: set[Any] = set()
    for variable, value in zip(carried, following, strict=True):
        with writer.loops(value.shape) as at:
            entry, own = (value[at], variable[at]) if value.size else ("", "")
        clashes = names_in(entry) & changed or variable.name in names_in(entry.replace(own, ""))
        ready.append(writer.copy(value, "next") if clashes else value)
        changed.add(variable.name)
    for variable, value in zip(carried, ready, strict=True):
        writer.assign(variable, value)


def _scan(writer: Translator, equation: JaxprEqn, *operands: Array) -> list[Array]:
    params, length = equation.params, equation.params["length"]
    if "ft_in" in params:  # Newer versions of JAX.
        fixed, moving, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, moving = params["num_consts"], params["num_carry"]
    constants = [writer.stored(array) for array in operands[:fixed]]
    carried = [writer.copy(array, "carried") for array in operands[fixed : fixed + moving]]
    remark = str(equation.source_info.name_stack)
    stacked = [writer.variable(var.aval.shape, var.aval.dtype, "each") for var in equation.outvars[moving:]]
    if not length:
        return [*carried, *stacked]
    with writer.loops([length], remark) as (step,):
        step = step * -1 + (length - 1) if params["reverse"] else step
        rows = [array.row(step) for array in operands[fixed + moving :]]
        results = writer.run(params["jaxpr"], [*constants, *carried, *rows])
        for whole, row in zip(stacked, results[moving:], strict=True):
            writer.assign(whole.row(step), row)
        _advance(writer, carried, results[:moving])
    return [*carried, *stacked]


def _while(writer: Translator, equation: JaxprEqn, *operands: Array) -> list[Array]:
    params = equation.params
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants = [writer.stored(array) for array in operands[:fixed]]
    carried = [writer.copy(array, "carried") for array in operands[fixed:]]
    more = writer.variable((), np.dtype(bool), "more", "1")[()]
    with writer.block(f"while ({more})"):
        # Under `vmap` each member of the batch has its own test, on the leading axes of what is carried.
        busy = writer.copy(writer.run(params["cond_jaxpr"], [*constants[:tested], *carried])[0], "busy")
        writer.set(more, "0")
        with writer.loops(busy.shape) as at:
            writer.set(more, f"{more} || {busy[at]}")

        def kept_unless_busy(old: Array, new: Array) -> Array:
            def entry(at: Any) -> str:
                return numbers.operation("select", old.dtype, busy[at[: len(busy.shape)]], old[at], new[at])

            return new if busy.size == 1 else Array(old.shape, old.dtype, entry, new.work + 1)

        with writer.block(f"if ({more})"):
            results = writer.run(params["body_jaxpr"], [*constants[tested:], *carried])
            _advance(writer, carried, list(map(kept_unless_busy, carried, results)))
    return carried


def _cond(writer: Translator, equation: JaxprEqn, which: Array, *operands: Array) -> list[Array]:
    branches = equation.params["branches"]
    if which.known is not None:
        return writer.run(branches[int(which.known)], operands)
    results = [writer.variable(var.aval.shape, var.aval.dtype, "chosen") for var in equation.outvars]
    index = writer.index(which[()], "branch")
    for number, branch in enumerate(branches):
        with writer.block(f"if ({index} == {number})"):
            for result, value in zip(results, writer.run(branch, operands), strict=True):
                writer.assign(result, value)
    return results


def _solve(writer: Translator, equation: JaxprEqn, *operands: Array) -> list[Array]:
    """The operands are the constants of four functions, of which one solves, and then the right-hand side."""
    counts = equation.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    inputs = [*operands[first : first + counts.solve], *operands[sum(counts) :]]
    return [replace(array, name="solution") for array in writer.run(equation.params["jaxprs"].solve, inputs)]
