"""Arrays as C expressions of their indices, and the writer that stores them in variables when that saves work."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from doqjax.files.c.numbers import literal, type_name
from doqjax.files.c.source import Block, Nodes, Statement, enclosed

Shape = tuple[int, ...]
At = Sequence[Any]
"""A position in an array. Each coordinate is a whole number or an `Index`."""


@dataclass(frozen=True)
class Index:
    """A sum of multiples of C expressions, and a whole number."""

    terms: tuple[tuple[str, int], ...]
    offset: int = 0

    @staticmethod
    def of(expression: str) -> Any:
        return int(expression) if expression.isdigit() else Index(((enclosed(expression), 1),))

    def __add__(self, other: Any) -> "Index":
        other = other if isinstance(other, Index) else Index((), int(other))
        return Index(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple((term, times * factor) for term, times in self.terms if factor), self.offset * factor)

    __radd__ = __add__

    def __str__(self) -> str:
        parts = [
            term if times == 1 else f"-{term}" if times == -1 else f"{times} * {term}" for term, times in self.terms
        ]
        parts += [str(self.offset)] if self.offset or not parts else []
        return " + ".join(sorted(parts, key=lambda part: part.startswith("-"))).replace("+ -", "- ")


def flat(at: At, shape: Shape) -> Any:
    """A position's place in C order."""
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(at) if shape[axis] != 1)


@dataclass(frozen=True)
class Array:
    shape: Shape
    dtype: np.dtype
    entry: Callable[[At], str]
    work: int = 0  # The operations in one entry. With none, reading it twice costs nothing more.
    known: np.ndarray | None = None  # Its values, if they do not depend on the input.
    name: str = "value"  # For a variable that holds it.
    in_order: Callable[[Any], str] | None = None  # The entry at a place in C order, if that is how it is stored.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, at: At) -> str:
        if self.known is not None and self.size:
            values = compact(self.known)
            at_values = tuple(0 if size == 1 else index for index, size in zip(at, values.shape, strict=True))
            if not any(isinstance(index, Index) for index in at_values):
                return literal(values[at_values])
        return self.entry(at)

    def view(self, shape: Sequence[int], source: Callable[[At], At]) -> "Array":
        """The array whose entry at each position is this one's at `source(position)`."""
        shape, known = tuple(shape), None
        if self.known is not None:
            known = np.broadcast_to(self.known[tuple(source(np.indices(shape, sparse=True)))], shape)
        return Array(shape, self.dtype, lambda at: self[source(at)], self.work, known, self.name)

    def row(self, index: Any) -> "Array":
        source = replace(self, known=None) if isinstance(index, Index) else self
        return source.view(self.shape[1:], lambda at: (index, *at))


def laid_out(shape: Shape, dtype: np.dtype, in_order: Callable[[Any], str], name: str = "value") -> Array:
    return Array(shape, dtype, lambda at: in_order(flat(at, shape)), name=name, in_order=in_order)


def compact(values: np.ndarray) -> np.ndarray:
    """The values without their repeats along axes that they do not vary on."""
    for axis in range(values.ndim):
        first = values[(slice(None),) * axis + (slice(1),)]
        if not values.strides[axis] or np.array_equal(np.broadcast_to(first, values.shape), values, equal_nan=True):
            values = first
    return values


class Writer:
    """Collects the tables and the statements of one C file."""

    def __init__(self) -> None:
        self.tables: dict[tuple[str, bytes], Statement] = {}
        self.body: Nodes = []
        self._count, self._depth = itertools.count(1), 0

    def _fresh(self, name: str) -> str:
        """A name of letters and a number, which can be neither a keyword nor a name from math.h."""
        return f"{'_'.join(re.findall('[a-z]+', name.lower()))[:24] or 'value'}_{next(self._count)}"

    def constant(self, values: Any, name: str = "table") -> Array:
        """Known values. They become a table only if they are read at positions that are not known."""
        values = np.asarray(values)
        held = compact(values)
        table: list[Any] = []
        counts = held.dtype.kind == "i" and np.array_equal(held.ravel(), np.arange(held.size))

        def in_order(place: Any) -> str:
            if counts:
                return str(place)
            if not table:
                table.append(self._table(held, name))
            return f"{table[0]}[{place}]"

        array = laid_out(held.shape, values.dtype, in_order, name)
        return replace(array, shape=values.shape, known=values, in_order=None)

    def _table(self, values: np.ndarray, name: str) -> str:
        key = (values.dtype.name, values.tobytes())
        if key not in self.tables:
            name, entries = self._fresh(name), ", ".join(literal(value, in_table=True) for value in values.flat)
            text = f"static const {type_name(values.dtype)} {name}[{values.size}] = {{{entries}}};"
            self.tables[key] = Statement(text, name)
        return self.tables[key].writes

    @contextlib.contextmanager
    def block(self, head: str, remark: str = "") -> Iterator[None]:
        outer, block = self.body, Block(head, [], remark)
        outer.append(block)
        self.body = block.body
        yield
        self.body = outer

    @contextlib.contextmanager
    def loops(self, shape: Sequence[int], remark: str = "") -> Iterator[At]:
        """Run the statements written inside for each position in C order."""
        depth, at = self._depth, []
        with contextlib.ExitStack() as stack:
            for size in shape:
                name = "ijklmnpqrstu"[self._depth % 12] * (1 + self._depth // 12)
                at.append(0 if size == 1 else Index.of(name))
                if size != 1:
                    stack.enter_context(self.block(f"for (int {name} = 0; {name} < {size}; {name}++)", remark))
                    self._depth, remark = self._depth + 1, ""
            yield tuple(at)
        self._depth = depth

    def variable(self, shape: Shape, dtype: np.dtype, name: str, first: str | None = None) -> Array:
        """Declare a variable. `first` is the value of all its entries."""
        name, size = self._fresh(name), max(1, math.prod(shape))
        rest = f"[{size}]" if size > 1 else f" = {first or literal(dtype.type(0))}"
        self.body.append(Statement(f"{type_name(dtype)} {name}{rest};", name, size * dtype.itemsize))
        array = laid_out(shape, dtype, lambda place: name if size == 1 else f"{name}[{place}]", name)
        if first and size > 1:
            with self.loops([size]) as (place,):
                self.set(f"{name}[{place}]", first)
        return array

    def set(self, entry: str, value: str) -> None:
        update = re.fullmatch(rf"{re.escape(entry)} \+ (.*)", value) if enclosed(value) != value else None
        is_sum = update and enclosed(update[1]) == update[1]
        text = f"{entry} += {update[1]};" if update and is_sum else f"{entry} = {value};"
        self.body.append(Statement(text, entry.split("[")[0]))

    def assign(self, target: Array, source: Array) -> None:
        with self.loops(source.shape) as at:
            if source.size and target[at] != source[at]:
                self.set(target[at], source[at])

    def copy(self, array: Array, name: str | None = None) -> Array:
        """A new variable with these values."""
        if array.size == 1:
            return self.variable(array.shape, array.dtype, name or array.name, array[(0,) * len(array.shape)])
        target = self.variable(array.shape, array.dtype, name or array.name)
        self.assign(target, array)
        return target

    def stored(self, array: Array) -> Array:
        """The same values, in a form that can be read many times."""
        return self.copy(array) if array.work and array.known is None else array

    def index(self, expression: str, name: str = "index") -> Any:
        """A whole number that is computed once."""
        if re.fullmatch(r"\w+", expression):
            return Index.of(expression)
        return Index.of(self.variable((), np.dtype("int32"), name, expression)[()])
