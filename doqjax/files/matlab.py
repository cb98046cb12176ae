"""Arrays in MATLAB files, with those inside structs and cells."""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy  # Its `io` loads on first use. Importing that sets a variable of the environment, through threadpoolctl.
import scipy.sparse

from doqjax.files.hdf5 import ELSEWHERE, dataset_variable, read_hdf5, text_attribute
from doqjax.files.safety import PathLike, check_depth, check_size
from doqjax.files.variables import Array, Other, Variables, load_one

_NUMBERS = ("double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_NEVER_STATES = ("char", "string", "datetime", "duration", "categorical", "function_handle")
_SPARSE, _EMPTY = Other("a sparse matrix"), Other("empty", could_be_states=False)
# From the MAT-file format: the header's length, two types of element, and the class of objects.
_HEADER, _MATRIX, _COMPRESSED, _OPAQUE = 128, 14, 15, 17


def read_matlab(path: PathLike, name: Any) -> np.ndarray:
    field = name.strip("/").replace(".", "/") if isinstance(name, str) else name
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if any(node is not None and "MATLAB_class" in node.attrs for node in _members(file).values()):
                return load_one(path, {key[1:]: value for key, value in _version_7(file, set()).items()}, field)
        return read_hdf5(path, name)
    try:
        return load_one(path, _version_5(path), field)
    except (scipy.io.matlab.MatReadError, TypeError, IndexError, struct.error) as error:
        raise ValueError(f"it is not a whole MATLAB file ({error})") from error


def _of_class(kind: str) -> Other:
    return Other(f"a MATLAB {kind}", kind not in _NEVER_STATES)


def _struct(fields: dict[str, Variables]) -> Variables:
    """Each function here names what lies in a value by the path from that value, which is empty for itself."""
    return {f"/{field}{key}": value for field, inside in fields.items() for key, value in inside.items()}


def _cell(shape: tuple[int, ...], items: list[Variables]) -> Variables:
    """Equal arrays are stacked, and others go by their position. The items are in MATLAB's order."""
    if len(items) < 2:
        return items[0] if items else {"": _EMPTY}
    found: Variables = {}
    for key in dict.fromkeys(key for item in items for key in item):
        values = [item.get(key, _EMPTY) for item in items]
        arrays = [value for value in values if isinstance(value, Array)]
        if len(arrays) == len(values) and len({array.shape for array in arrays}) == 1:
            found[key] = _stack(shape, arrays)
        elif arrays:
            found |= {f"{{{at}}}{key}": item[key] for at, item in enumerate(items, 1) if key in item}
        else:
            found[key] = max(values, key=lambda value: value.could_be_states)
    return found


def _stack(shape: tuple[int, ...], arrays: list[Array]) -> Array:
    # MATLAB has no vectors or single numbers, only matrices with axes of length 1.
    outer, inner = (tuple(n for n in s if n > 1 or len(s) > 2) for s in (shape, arrays[0].shape))

    def load() -> np.ndarray:
        order = np.arange(len(arrays)).reshape(outer, order="F").ravel()
        return np.stack([arrays[at].load() for at in order]).reshape(outer + (inner or (1,)))

    return Array(outer + (inner or (1,)), max(array.itemsize for array in arrays), load)


def _members(group: h5py.Group) -> dict[str, Any]:
    """A group's members, with None for those in other files. Names that start with # are MATLAB's own."""
    links = {key: type(group.get(key, getlink=True)) for key in group if not key.startswith("#")}
    return {key: group[key] if link is h5py.HardLink else None for key, link in links.items() if link != h5py.SoftLink}


def _version_7(node: Any, seen: set[Any], depth: int = 0) -> Variables:
    check_depth(depth)
    if node is None or (isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)):
        return {"": ELSEWHERE}
    kind = text_attribute(node, "MATLAB_class")
    if "MATLAB_sparse" in node.attrs or node.attrs.get("MATLAB_empty"):
        return {"": _SPARSE if "MATLAB_sparse" in node.attrs else _EMPTY}
    if kind not in ("", "struct", "cell", *_NUMBERS):
        return {"": _of_class(kind)}
    if isinstance(node, h5py.Group) or h5py.check_ref_dtype(node.dtype):
        if node.id in seen:  # A small file could otherwise unfold without end.
            raise ValueError("it refers to one struct or cell twice; save the states as a plain array")
        seen.add(node.id)
    if isinstance(node, h5py.Group):
        return _struct({key: _version_7(member, seen, depth + 1) for key, member in _members(node).items()})
    if h5py.check_ref_dtype(node.dtype):  # It is a cell, or one field of an array of structs.
        check_size(node.file.filename, node.nbytes)
        file = node.file
        return _cell(node.shape[::-1], [_version_7(file[item], seen, depth + 1) for item in np.ravel(node)])
    stored = dataset_variable(node)
    if isinstance(stored, Other) or not kind:
        return {"": stored}
    return {"": Array(stored.shape[::-1], stored.itemsize, lambda: stored.load().T)}  # The axes are stored in reverse.


def _version_5(path: PathLike) -> Variables:
    """SciPy gets one variable at a time, so that each is within the limits and none can block another."""
    data = memoryview(Path(path).read_bytes())
    header = bytes(data[:_HEADER])
    if scipy.io.matlab.matfile_version(io.BytesIO(header))[0] == 0:  # Version 4 has no nesting or compression.
        return _load(bytes(data))
    if header[-2:] not in (b"IM", b"MI"):
        raise ValueError("it is not a binary MATLAB file; if it is text, name it .txt")
    order, unpacked = "<" if header.endswith(b"IM") else ">", 0
    variables: Variables = {}
    for kind, body in _elements(data[_HEADER:], order):
        if kind == _COMPRESSED:
            size = struct.unpack(order + "II", zlib.decompressobj().decompress(body[: 2**16], 8))[1]
            check_size(path, unpacked := unpacked + size)
            stream = zlib.decompressobj()
            body = memoryview(stream.decompress(body, size + 16))[8:]
            if not stream.eof:
                raise ValueError("it is not a whole MATLAB file")
        flags, *parts = (part for _, part in _elements(body, order))
        if struct.unpack_from(order + "I", flags)[0] & 0xFF == _OPAQUE:  # SciPy does not give an object's name.
            variables[bytes(parts[0]).decode("latin1")] = _of_class(bytes(parts[2]).decode("latin1"))
        elif parts[1]:  # The variable without a name is the hidden workspace of the objects.
            _check_nesting(body, order, 1)
            variables |= _load(b"".join([header, struct.pack(order + "II", _MATRIX, len(body)), body]))
    return variables


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(data):
        kind, size = struct.unpack_from(order + "II", data, at)
        if kind >> 16:  # A short element shares its eight bytes with its tag.
            yield kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)]
            size = 0
        else:
            yield kind, data[at + 8 : at + 8 + size]
        at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)


def _check_nesting(body: memoryview, order: str, depth: int) -> None:
    check_depth(depth)
    for kind, part in _elements(body, order):
        if kind == _MATRIX:
            _check_nesting(part, order, depth + 1)


def _load(data: bytes) -> Variables:
    # MATLAB stores whole doubles as small integers. `mat_dtype` restores them, but drops imaginary parts.
    with warnings.catch_warnings(record=True, action="always") as complaints:
        typed = scipy.io.loadmat(io.BytesIO(data), mat_dtype=True)
    stored = scipy.io.loadmat(io.BytesIO(data)) if complaints else typed
    names = [name for name in stored if not name.startswith("__")]
    return {name + key: value for name in names for key, value in _loaded(stored[name], typed[name]).items()}


def _loaded(value: Any, typed: Any) -> Variables:
    if scipy.sparse.issparse(value):
        return {"": _SPARSE}
    if isinstance(value, scipy.io.matlab.MatlabFunction):
        return {"": _of_class("function_handle")}
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        return {"": _of_class(value[0][2].decode("latin1") if "s2" in (value.dtype.names or ()) else "object")}
    if isinstance(value, scipy.io.matlab.MatlabObject):
        return {"": _of_class(value.classname)}
    if value is None or value.size == 0:
        return {"": _EMPTY}
    if value.dtype.names:
        return _struct({field: _loaded(value[field], typed[field]) for field in value.dtype.names})
    if value.dtype.kind == "O":
        return _cell(value.shape, list(map(_loaded, value.ravel("F"), typed.ravel("F"))))
    if value.dtype.kind not in "biufc":
        return {"": _of_class("char")}
    dtype = np.result_type(typed, np.complex64) if value.dtype.kind == "c" else typed.dtype
    return {"": Array(value.shape, dtype.itemsize, lambda: value.astype(dtype, copy=False))}
