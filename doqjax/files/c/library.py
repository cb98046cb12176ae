"""A quantizer as a C source file and its header."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import doqjax
from doqjax.codes import Table
from doqjax.engine.hardware import plainly
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.engine.scoring import Cells, Pairs, PerPair, PerSlot, PerState, per_state
from doqjax.files.c import numbers
from doqjax.files.c.arrays import Array, flat, laid_out
from doqjax.files.c.source import (
    WIDTH,
    Block,
    Nodes,
    Statement,
    as_comment,
    declared_bytes,
    lines,
    pruned,
    sharing_memory,
)
from doqjax.files.c.translation import Translator
from doqjax.links import Link
from doqjax.thresholds import Intervals
from doqjax.trees import Tree, pytree, replace, working_dtype

INT = np.dtype("int32")
STATE, INDICES, DECISION = "state", "indices", "decision"


class Library(NamedTuple):
    source: str
    header: str
    picks_phases: bool  # Whether it computes eigenvectors or singular vectors.


@pytree
class _PlainTable(Table):
    """A table that is searched one decision at a time. It decodes from the same flat rows, so C holds them once."""

    def search(self, model: Model, pairs: Pairs, block: Tree, link: Link, tolls: PerSlot | None = None) -> Cells:
        with jax.named_scope("Score each decision."):
            values = lax.map(lambda z: per_state(lambda g: pairs.value(z, [], g), block), self.rows(model))
        with jax.named_scope("Average over what may arrive."):
            values = link.expected(values)
        return self.best(values, tolls)

    def best(self, values: PerPair, tolls: PerSlot | None) -> Cells:
        def better(choice: tuple[Cells, PerState], entry: tuple[jax.Array, PerState]) -> tuple[Any, None]:
            (cells, best), (index, value) = choice, entry
            wins = value >= best
            return (jnp.where(wins, index, cells), jnp.where(wins, value, best)), None

        values = values if tolls is None else values - tolls[:, None]
        nothing = (jnp.full(values.shape[1], -1), jnp.full_like(values[0], -jnp.inf))
        with jax.named_scope("Take the best. The lowest index wins a tie, and NaN never wins."):
            return lax.scan(better, nothing, (jnp.arange(len(values)), values), reverse=True)[0][0]

    def spread(self, cells: Cells) -> Tree:
        layout = Layout.of(self.decisions, 1)
        row = lax.dynamic_index_in_dim(layout.ravel(self.decisions), cells[0], 0, False, allow_negative_indices=False)
        return jax.tree.map(lambda leaf: leaf[..., None], layout.unravel(row))


def _encode(shared: Tree, state: Tree) -> jax.Array:
    encoder, model, code = shared
    return encoder.cells(model, code, jax.tree.map(lambda leaf: leaf[..., None], state))[..., 0]


def _look_up(intervals: Intervals, state: Tree) -> jax.Array:
    number = jax.tree.leaves(state)[0].reshape(())
    interval = (number >= intervals.thresholds).sum()
    indices = lax.dynamic_index_in_dim(intervals.indices, interval, 0, False, allow_negative_indices=False)
    return jnp.where(jnp.isnan(number), -1, indices)


def _decode(code: Any, indices: jax.Array) -> Tree:
    is_known = ((indices >= 0) & (indices < np.array(code.sizes))).all()
    decision = code.spread(indices[..., None])
    return jax.tree.map(lambda x: jnp.where(is_known, x[..., 0], np.nan * (1j if x.dtype.kind == "c" else 1)), decision)


def _named(tree: Tree, name: str) -> Iterator[tuple[int, str]]:
    """The identity of each leaf, with the name of the field that holds it."""
    if dataclasses.is_dataclass(tree) or hasattr(tree, "_asdict"):
        for field, part in (vars(tree) if dataclasses.is_dataclass(tree) else tree._asdict()).items():
            yield from _named(part, field)
    elif jax.tree_util.all_leaves([tree]):
        yield id(tree), name
    else:
        for part in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree):
            yield from _named(part, name)


def _read(pointer: str, held: np.dtype, layout: Layout) -> Iterator[Array]:
    """The leaves of a pytree that lie one after another, with complex numbers as pairs."""

    def leaf_at(first: int, leaf: Any) -> Array:
        def entry(place: Any) -> str:
            if leaf.dtype.kind != "c":
                return numbers.converted(f"{pointer}[{place + first}]", held, leaf.dtype)
            return numbers.operation("complex", held, *(f"{pointer}[{place * 2 + first + at}]" for at in (0, 1)))

        return laid_out(leaf.shape, leaf.dtype, entry, pointer)

    return map(leaf_at, np.cumsum([0, *layout.sizes]).tolist(), layout.leaves)


def _write(writer: Translator, pointer: str, held: np.dtype, arrays: list[Array]) -> None:
    first = 0
    for array in arrays:
        with writer.loops(array.shape) as at:
            parts = [array[at]]
            if array.dtype.kind == "c":
                number = writer.variable((), array.dtype, "entry", array[at])[()]
                parts = [f"{number}.re", f"{number}.im"]
            for offset, part in enumerate(parts):
                part = part if array.dtype.kind == "c" else numbers.converted(part, array.dtype, held)
                writer.set(f"{pointer}[{flat(at, array.shape) * len(parts) + first + offset}]", part)
        first += array.size * len(parts)


class Function(NamedTuple):
    head: str
    body: Nodes
    result: Layout


def translated(
    writer: Translator, name: str, function: Callable[..., Tree], shared: Tree, given: Layout, source: str, target: str
) -> Function:
    """`function(shared, given)` in C. It reads from the pointer named `source`, and writes to `target`."""
    source_type, target_type = (INT if pointer == INDICES else working_dtype() for pointer in (source, target))
    with plainly(), jax.default_matmul_precision("highest"):
        closed, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(shared, given.tree)
    names, writer.body = dict(_named(shared, "table")), []
    pairs = zip(jax.tree.leaves(shared), closed.in_avals, strict=False)
    known = [writer.constant(np.asarray(leaf, aval.dtype), names.get(id(leaf), "table")) for leaf, aval in pairs]
    _write(writer, target, target_type, writer.run(closed, [*known, *_read(source, source_type, given)]))
    head = f"void {name}(const {numbers.type_name(source_type)} *{source}, {numbers.type_name(target_type)} *{target})"
    body = sharing_memory(pruned(writer.body, {target}))
    unused = [] if any(f"{source}[" in line for line in lines(body)) else [Statement(f"(void){source};", target)]
    return Function(head, [*unused, *body], Layout.of(result))


def source_of(writer: Translator, functions: list[Function]) -> str:
    """The functions, after the helpers and tables that they use."""
    helpers, tables = numbers.helpers(), list(writer.tables.values())
    blocks = [Block(each.head, each.body) for each in functions]
    needed = pruned([*helpers, *tables, *blocks], {INDICES, DECISION})[: -len(blocks)]
    sections: list[Nodes] = [[node for node in group if node in needed] for group in (helpers, tables)]
    sections += [[block] for block in blocks]
    return "\n\n".join(["#include <math.h>", *("\n".join(lines(section)) for section in sections if section)]) + "\n"


def _described(layout: Layout, pointer: str) -> Iterator[str]:
    first = 0
    for (path, leaf), size in zip(jax.tree.leaves_with_path(layout.tree), layout.sizes, strict=True):
        kind = {"c": "complex", "f": "real", "b": "0 or 1"}.get(leaf.dtype.kind, "whole")
        name = f"{as_comment(jax.tree_util.keystr(path))}, " if path else ""
        yield f"  {pointer}[{first}] to [{first + size - 1}]: {name}shape {leaf.shape}, {kind}"
        first += size


def _comment(*paragraphs: str) -> str:
    rows = [row for text in paragraphs for row in textwrap.wrap(text, WIDTH - 6, break_on_hyphens=False)]
    return "/* " + "\n   ".join(rows) + " */"


def library(quantizer: Any, stem: str, header: str, layout: Layout, intervals: Intervals | None) -> Library:
    """`stem` starts the name of each function, and `header` is the name of the header's file."""
    code, encoder, writer = quantizer.code, quantizer.encoder, Translator()
    model = quantizer.model(layout) if encoder.needs_model else None
    layout = model.state if model else layout
    if type(code) is Table:
        code, model = _PlainTable(code.decisions), model and replace(model, factors=None)
    function, shared = (_encode, (encoder, model, code)) if intervals is None else (_look_up, intervals)
    encode = translated(writer, f"{stem}_encode", function, shared, layout, STATE, INDICES)
    decode = translated(writer, f"{stem}_decode", _decode, code, encode.result, INDICES, DECISION)
    sizes, macro = np.atleast_1d(code.sizes).tolist(), stem.upper()
    stack = [math.ceil(declared_bytes(each.body) / 16) * 16 for each in (encode, decode)]

    declarations = [
        _comment(
            f"Written by doqjax {doqjax.__version__}. Arrays are in C order, with complex numbers as pairs of a real "
            "and an imaginary part. The functions keep no state and allocate nothing. They need an int of 32 bits, "
            "and must not be compiled with -ffast-math."
        ),
        f"#ifndef DOQJAX_{macro}_H\n#define DOQJAX_{macro}_H",
        f"#define {macro}_STATE_LENGTH {sum(layout.sizes)}\n#define {macro}_PARTS {len(sizes)}\n"
        f"#define {macro}_SIZES {{{', '.join(map(str, sizes))}}} /* How many values each index takes. */\n"
        f"#define {macro}_DECISION_LENGTH {sum(decode.result.sizes)}",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        _comment(
            f"Writes the {macro}_PARTS indices of one state, or -1 where every utility is NaN. The state is not "
            f"checked. Its variables take up to {stack[0]} bytes of stack.",
            *_described(layout, "state"),
        )
        + f"\n{encode.head};",
        _comment(
            "Writes the decision, or NaN for an index out of range. "
            f"Its variables take up to {stack[1]} bytes of stack.",
            *_described(decode.result, "decision"),
        )
        + f"\n{decode.head};",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]
    opening = f'/* Written by doqjax {doqjax.__version__}. The header says how to call it. */\n#include "{header}"\n'
    return Library(opening + source_of(writer, [encode, decode]), "\n\n".join(declarations) + "\n", writer.picks_phases)
