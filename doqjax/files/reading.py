"""`read_states`: states from the files that researchers have."""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from doqjax.files.safety import PathLike, check_size, open_npz

TEXT = (".csv", ".tsv", ".txt", ".dat")
BINARY = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".hdf")
_MATLAB_NUMBERS = ("double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


def read_states(
    path: PathLike,
    *,
    variable: str | Sequence[str] | None = None,
    sample_axis: int | Sequence[int] | None = None,
    fold: int | None = None,
    header: bool | None = None,
) -> np.ndarray:
    """Read states from .npy, .npz, MATLAB (v5 or v7.3), HDF5 or CSV, and put the samples on axis 0.

    Args:
        path: The file.
        variable: Which array to read, or in a CSV which columns.
        sample_axis: The axis that counts the samples, or several to merge, such as packets and subcarriers.
        fold: Join this many consecutive rows into one state, such as 48 half hours into a day.
        header: Whether a CSV's first row names the columns. Needed only where those names are numbers.
    """
    suffix, times = Path(path).suffix.lower(), None
    if suffix not in TEXT + BINARY:
        raise ValueError(f"cannot read {path}: the name must end in one of {', '.join(TEXT + BINARY)}")
    check_size(path, os.path.getsize(path))
    try:
        if suffix in TEXT:
            from doqjax.files.tables import read_table  # pandas is slow to import.

            states, times = read_table(path, [variable] if isinstance(variable, str) else variable, header)
            sample_axis = 0 if sample_axis is None else sample_axis
        else:
            states = {".npy": _npy, ".npz": _npz, ".mat": _matlab}.get(suffix, _hdf5)(path, variable)
        if states.dtype.kind not in "biufc" or states.ndim == 0 or states.size == 0:
            raise ValueError(f"expected an array of numbers, found shape {states.shape} and type {states.dtype}")
        states = _samples_first(states.astype(states.dtype.newbyteorder("="), copy=False), sample_axis)
        return states if fold is None else _fold(states, fold, times)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _choose(shapes: dict[str, tuple[int, ...]], variable: Any) -> str:
    """The array asked for or, beside single numbers such as settings, the only one."""
    listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no array of numbers"
    if variable is not None:
        if not isinstance(variable, str) or variable.lstrip("/") not in shapes:
            raise ValueError(f"it has no variable {variable!r}; it holds {listed}")
        return variable.lstrip("/")
    arrays = [name for name, shape in shapes.items() if math.prod(shape) > 1] or list(shapes)
    if len(arrays) != 1:
        raise ValueError(f"it holds {listed}" + "; choose one with variable= (--variable)" * bool(arrays))
    return arrays[0]


def _npy(path: PathLike, variable: Any) -> np.ndarray:
    return np.array(np.lib.format.open_memmap(path, "r"))  # Mapping checks the header against the file's size.


def _npz(path: PathLike, variable: Any) -> np.ndarray:
    with open_npz(path) as archive:
        shapes = {}
        for member in archive.zip.namelist():
            with archive.zip.open(member) as file:
                version = np.lib.format.read_magic(file)
                read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(file)
            check_size(path, math.prod(shape) * dtype.itemsize)
            if dtype.kind in "biufc":
                shapes[member.removesuffix(".npy")] = shape
        return np.asarray(archive[_choose(shapes, variable)])


def _matlab(path: PathLike, variable: Any) -> np.ndarray:
    import h5py
    import scipy.io

    if h5py.is_hdf5(path):
        return _hdf5(path, variable)
    try:
        shapes = {name: shape for name, shape, kind in scipy.io.whosmat(path) if kind in _MATLAB_NUMBERS}
        name = _choose(shapes, variable)
        check_size(path, 8 * math.prod(shapes[name]))
        return np.asarray(scipy.io.loadmat(path, variable_names=[name])[name])
    except (scipy.io.matlab.MatReadError, TypeError, IndexError) as error:
        raise ValueError(f"it is not a whole MATLAB file ({error})") from error


def _hdf5(path: PathLike, variable: Any) -> np.ndarray:
    import h5py

    shapes: dict[str, tuple[int, ...]] = {}

    def note(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None or name.startswith("#"):
            return
        kind = node.attrs.get("MATLAB_class")
        numbers = node.dtype.kind in "biufc" or node.dtype.names in (("real", "imag"), ("re", "im"))
        # A dataset may point into other files, which a reader of this one must not open.
        if numbers and kind != b"char" and not (node.external or node.is_virtual or "MATLAB_empty" in node.attrs):
            shapes[name] = node.shape if kind is None else node.shape[::-1]

    with h5py.File(path, "r") as file:
        file.visititems(note)
        dataset = file[_choose(shapes, variable)]
        check_size(path, dataset.size * dataset.dtype.itemsize)
        array = np.asarray(dataset)
        if names := array.dtype.names:
            array = array[names[0]] + 1j * array[names[1]]
        return array.T if "MATLAB_class" in dataset.attrs else array  # MATLAB stores its axes in reverse.


def _samples_first(states: np.ndarray, sample_axis: Any) -> np.ndarray:
    if sample_axis is None:
        *others, last = states.shape
        if others == [1] or (len(others) > 1 and last >= 100 * max(others)):
            sample_axis = -1
        elif others and last >= 20 * others[0] and last > max(others):
            raise ValueError(
                f"its shape {states.shape} may have the samples first or last: pass sample_axis=0 or -1 (--sample-axis)"
            )
        else:
            sample_axis = 0
    axes = np.atleast_1d(sample_axis).tolist()
    states = np.moveaxis(states, axes, range(len(axes)))
    return np.ascontiguousarray(states.reshape(-1, *states.shape[len(axes) :]))


def _fold(states: np.ndarray, fold: int, times: Any) -> np.ndarray:
    if fold < 1 or len(states) % fold:
        raise ValueError(f"its {len(states)} rows do not fold into whole groups of {fold}")
    if times is not None and fold < len(times):
        # If the first two groups start at the same time of day, a later one that does not has slipped.
        clock = times.iloc[::fold].str.extract(r"(\d+:\d\d)")[0].fillna("00:00").to_numpy()
        if clock[0] == clock[1] and (slipped := clock != clock[0]).any():
            raise ValueError(
                f"rows are missing or repeated: a group of {fold} starts at {times.iloc[fold * slipped.argmax()]}"
            )
    return states.reshape(-1, fold, *(states.shape[1:] if states[0].size > 1 else ()))
