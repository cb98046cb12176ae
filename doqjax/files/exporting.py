"""`export`: a quantizer for use without doqjax."""

import contextlib
import io
import math
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from doqjax.encoders import BestUtility, Priced, encode_block
from doqjax.engine.layout import Layout
from doqjax.engine.scoring import states_first, states_last
from doqjax.files.c.library import library
from doqjax.files.safety import PathLike, replacing
from doqjax.limits import lacking_costs
from doqjax.parts.quantizer import LISTED
from doqjax.quantizer import Quantizer
from doqjax.thresholds import Intervals, NoThresholds, input_layout, thresholds_of
from doqjax.trees import Tree

SUFFIXES = (".mat", ".csv", ".npy", ".c", ".jax")

Variables = dict[str, np.ndarray]


class EncoderLeftOut(UserWarning):
    """The file holds the decisions, and the best of them is not what the encoder sends."""


def export(quantizer: Quantizer, path: PathLike, *, state: Tree | None = None) -> None:
    """Write a quantizer for use without doqjax. The name's ending says how.

    ".c" holds the encoder and the decoder, and gets a header. ".jax" holds the encoder. ".mat", ".csv" and ".npy" hold
    the decisions, one to a row. Where the encoder reads one number, a ".mat" file also holds its thresholds, and
    "book.csv" gets them in "book_thresholds.csv". A warning says when a file lacks an encoder that its decisions do
    not imply.

    Args:
        quantizer: A quantizer, or one sender of a team.
        path: The file. "book.c" defines `book_encode` and `book_decode`.
        state: An example of the encoder's input, for a quantizer that has never seen any.

    Example:
        >>> export(Quantizer(problems.squared_error(1), [0, 1, 3]), "book.c")
    """
    if not hasattr(quantizer, "encoder"):
        raise ValueError(f"export takes a quantizer and then a path, got {quantizer!r} first")
    path = Path(path)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot export to {path}: the name must end in one of {', '.join(SUFFIXES)}")
    files = {".c": _c_files, ".jax": _jax_files}.get(path.suffix.lower(), _table_files)(quantizer, path, state)
    with contextlib.ExitStack() as stack:  # Files that belong together are replaced only once all are whole.
        for each, content in files.items():
            stack.enter_context(replacing(each)).write(content)


def _runnable_input(quantizer: Any, state: Tree | None) -> Layout:
    layout = input_layout(quantizer, state)
    if quantizer.encoder.needs_model and quantizer.model(layout).traits.black_box:
        raise ValueError("an encoder that calls a black box cannot be exported; export learn(quantizer, states)")
    return layout


def _intervals(quantizer: Any, state: Tree | None) -> Intervals | None:
    try:
        return thresholds_of(quantizer, state=state)
    except NoThresholds:
        return None


def _c_files(quantizer: Any, path: Path, state: Tree | None) -> dict[Path, bytes]:
    if not re.fullmatch(r"[A-Za-z][\w.-]*", path.stem, re.ASCII):
        raise ValueError(
            f"cannot export to {path}: C functions are named after the file, so its name must start with a letter and "
            "hold only ASCII letters, digits, '_', '-' and '.'"
        )
    layout, header = _runnable_input(quantizer, state), path.with_suffix(".h")
    written = library(quantizer, re.sub(r"\W", "_", path.stem), header.name, layout, _intervals(quantizer, state))
    rule = getattr(getattr(quantizer.code, "decoder", None), "rule", None)
    if written.picks_phases and (rule or quantizer.problem is None or quantizer.problem.definition.recipe is None):
        warnings.warn(
            f"eigenvectors and singular vectors in {path} may differ from Python's by a sign or a phase. If your "
            "functions depend on that, fix it in them, for example by making each vector's first entry positive",
            stacklevel=3,
        )
    return {path: written.source.encode(), header: written.header.encode()}


def _jax_files(quantizer: Any, path: Path, state: Tree | None) -> dict[Path, bytes]:
    layout = _runnable_input(quantizer, state)
    shared = (quantizer.encoder, quantizer.model(layout) if quantizer.encoder.needs_model else None, quantizer.code)
    (count,) = jax.export.symbolic_shape("n")
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), layout.tree)
    encode = jax.jit(lambda states: states_first(encode_block(shared, states_last(states))))
    with jax.default_matmul_precision("highest"):
        return {path: bytes(jax.export.export(encode, platforms=["cpu", "cuda", "tpu"])(shapes).serialize())}


def _table_files(quantizer: Any, path: Path, state: Tree | None) -> dict[Path, bytes]:
    suffix, sizes = path.suffix.lower(), quantizer.code.sizes
    if isinstance(sizes, tuple) and math.prod(sizes) > LISTED:
        raise ValueError(
            f"a code of {quantizer.bits} bits has too many decisions to list in {path}: export it to .c, or use save"
        )
    variables = _variables(quantizer.decisions, "decisions")
    senders = {f"_{at}": (each, None) for at, each in enumerate(getattr(quantizer, "senders", []))}
    senders = senders or {"": (quantizer, state)}
    searched = {tag: _intervals(*each) for tag, each in senders.items() if suffix != ".npy" and _can_encode(each[0])}
    found = {tag: intervals for tag, intervals in searched.items() if intervals is not None}
    if suffix == ".mat":
        further = {name + tag: values for tag, each in found.items() for name, values in each._asdict().items()}
        files = {path: _mat(variables, further | ({"sizes": np.array(sizes)} if isinstance(sizes, tuple) else {}))}
    elif suffix == ".csv":
        files = {path: _csv(variables)}
        for tag, (thresholds, indices) in found.items():
            edges = np.concatenate([[-np.inf], thresholds, [np.inf]])
            table = {"from": edges[:-1], "below": edges[1:], "index": indices}
            files[path.with_stem(f"{path.stem}_thresholds{tag}")] = _csv(table)
    else:
        files = {path: _npy(variables)}
    if len(found) < len(senders) and not isinstance(quantizer.encoder, BestUtility):
        warnings.warn(
            f"{path} holds the decisions without an encoder that does not simply take the best of them. "
            "Export to .c or .jax for the encoder",
            EncoderLeftOut,
            3,
        )
    return files


def _can_encode(quantizer: Any) -> bool:
    """Whether it has all of its code. One that was loaded from a file may lack the user's."""
    encoder = quantizer.encoder
    lacks_problem = encoder.needs_model and quantizer.problem is None
    lacks_costs = isinstance(encoder, Priced) and lacking_costs(encoder.objective.limits)
    return not (lacks_problem or lacks_costs or getattr(encoder, "network", ()) is None)


def _variables(tree: Tree, name: str) -> Variables:
    """Each array of a pytree under its key, or under `name` if it has none."""
    variables: Variables = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        key = jax.tree_util.keystr(path, simple=True, separator="_") or name
        if key in variables:
            raise ValueError(f"two arrays of the decision would both be called {key!r}: rename one")
        variables[key] = np.asarray(leaf)
    return variables


def _mat(variables: Variables, further: Variables) -> bytes:
    import scipy.io  # Slow to import.

    if wrong := [name for name in variables if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII)]:
        raise ValueError(f"MATLAB cannot name a variable {wrong[0]!r}")
    if both := sorted(variables.keys() & further.keys()):
        raise ValueError(f"a .mat file needs the name {both[0]!r} for the encoder: rename that key of the decision")
    scipy.io.savemat(file := io.BytesIO(), variables | further, oned_as="column")
    return file.getvalue()


def _npy(variables: Variables) -> bytes:
    fields = [(name, values.dtype, values.shape[1:]) for name, values in variables.items()]
    arrays = list(variables.values())
    np.save(file := io.BytesIO(), arrays[0] if len(arrays) == 1 else np.rec.fromarrays(arrays, fields))
    return file.getvalue()


def _csv(variables: Variables) -> bytes:
    import pandas  # Slow to import.

    columns: list[tuple[str, np.ndarray]] = []
    for name, values in variables.items():
        # A spreadsheet would run a name that starts like a formula.
        name = "'" + name if name.lstrip()[:1] in "=+-@" else name
        for at in np.ndindex(values.shape[1:]):
            label, column = "_".join([name, *map(str, at)]), values[:, *at]
            is_complex = np.iscomplexobj(column)
            columns += [(f"{label}_re", column.real), (f"{label}_im", column.imag)] if is_complex else [(label, column)]
    table = pandas.DataFrame({at: column for at, (_, column) in enumerate(columns)})
    return table.to_csv(index=False, header=[label for label, _ in columns]).encode()
