"""`export`: a codebook or an encoder for use without doqjax."""

import re
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import pandas
import scipy  # Its `io` loads on first use. Importing that sets a variable of the environment, through threadpoolctl.

from doqjax.encoders import encode_block
from doqjax.engine.layout import Layout
from doqjax.engine.scoring import states_last
from doqjax.engine.states import as_states
from doqjax.files.safety import PathLike, replacing
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree

SUFFIXES = (".mat", ".csv", ".npy", ".jax")


def export(quantizer: Quantizer, path: PathLike, *, state: Tree | None = None) -> None:
    """Write the decisions to .mat, .csv or .npy, one to a row, or the encoder to .jax.

    A .jax file runs as `jax.export.deserialize(bytearray(data)).call(states)`, for any number of states on
    axis 0. `state` is an example of one, for a quantizer that has never seen any.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot export to {path}: the name must end in one of {', '.join(SUFFIXES)}")
    parts = {
        jax.tree_util.keystr(key, simple=True, separator="_") or "decisions": np.asarray(leaf)
        for key, leaf in jax.tree.leaves_with_path(quantizer.decisions)
    }
    with replacing(path) as file:
        if suffix == ".jax":
            file.write(_encoder(quantizer, state))
        elif suffix == ".csv":
            _write_csv(file, parts)
        elif suffix == ".mat":
            if wrong := [name for name in parts if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII)]:
                raise ValueError(f"MATLAB cannot name a variable {wrong[0]!r}")
            scipy.io.savemat(file, parts, oned_as="column")
        elif len(parts) == 1:
            np.save(file, next(iter(parts.values())))
        else:
            np.save(file, np.rec.fromarrays(parts.values(), [(k, v.dtype, v.shape[1:]) for k, v in parts.items()]))


def _write_csv(file: IO[bytes], parts: dict[str, np.ndarray]) -> None:
    columns: dict[str, Any] = {}
    for name, values in parts.items():
        # A spreadsheet would run a name that starts like a formula.
        name = "'" + name if name.lstrip()[:1] in "=+-@" else name
        for at in np.ndindex(values.shape[1:]):
            label, column = "_".join([name, *map(str, at)]), values[:, *at]
            is_complex = np.iscomplexobj(column)
            columns |= {f"{label}_re": column.real, f"{label}_im": column.imag} if is_complex else {label: column}
    pandas.DataFrame(columns).to_csv(file, index=False)


def _encoder(quantizer: Quantizer, state: Tree | None) -> bytearray:
    layout = quantizer.inputs if state is None else Layout.of(as_states(state)).in_floats()
    if layout is None:
        raise ValueError("this quantizer has seen no states: pass an example of one as state=")
    model = quantizer.model(layout) if quantizer.encoder.needs_model else None
    if model and model.traits.black_box:
        raise ValueError("an encoder that calls a black box cannot be exported; export learn(quantizer, states)")
    shared = (quantizer.encoder, model, quantizer.code)
    (count,) = jax.export.symbolic_shape("n")
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), layout.tree)
    encode = jax.jit(lambda states: encode_block(shared, states_last(states)))
    return jax.export.export(encode, platforms=["cpu", "cuda", "tpu"])(shapes).serialize()
