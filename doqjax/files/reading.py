"""`read_states`: states from the files that researchers have."""

import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from doqjax.files.axes import Shape, fitted, samples_first
from doqjax.files.safety import PathLike, check_size
from doqjax.files.variables import read_npz

TEXT = (".csv", ".tsv", ".txt", ".dat")
TABLES = (*TEXT, *(f"{suffix}.gz" for suffix in TEXT), ".xlsx")
ARRAYS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".hdf", ".nc", ".nc4")


def read_states(
    path: PathLike,
    *,
    variable: str | Sequence[str] | None = None,
    sample_axis: int | Sequence[int] | None = None,
    state_shape: Shape | list[Shape] | None = None,
    fold: int | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> np.ndarray:
    """Read states from NumPy, MATLAB, HDF5, netCDF-4, CSV or Excel files, and put the samples on axis 0.

    Where a file has two readings, the error names the argument that tells them apart.

    Args:
        path: The file.
        variable: Which array to read, or in a table which columns.
        sample_axis: The axis that counts the samples, or several to merge, such as packets and subcarriers.
        state_shape: The shape of one state, with None for any length, or a list of such shapes. It settles
            where the samples are, and which axes of length 1 to drop.
        fold: Join this many consecutive readings into one state, such as 48 half hours into a day. A table with
            times is folded by them, and a warning counts the periods that were not whole.
        header: Whether a table's first row names the columns. Needed only where those names are numbers.
        decimal: A table's decimal mark, "." or ",". The other one then separates thousands.
        date_order: How to read dates such as 01/02/03: "dmy", "mdy" or "ymd".
        sheet: Which sheet of a workbook to read.

    Example:
        >>> np.save("gains.npy", states.T)
        >>> doq.read_states("gains.npy", sample_axis=1).shape
        (2000, 2)
    """
    name, series = Path(path).name.lower(), None
    if not name.endswith(TABLES + ARRAYS):
        raise ValueError(f"cannot read {path}: the name must end in one of {', '.join(TABLES + ARRAYS)}")
    if fold is not None and not (isinstance(fold, int | np.integer) and fold >= 1):
        raise ValueError(f"fold must be a whole number of at least 1, got {fold!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {decimal!r}')
    if date_order not in (None, "dmy", "mdy", "ymd"):
        raise ValueError(f'date_order must be "dmy", "mdy" or "ymd", got {date_order!r}')
    shapes = state_shape if isinstance(state_shape, list) else [] if state_shape is None else [state_shape]
    if not all(isinstance(shape, tuple) for shape in shapes):
        raise ValueError(f"state_shape must be a tuple or a list of tuples, got {state_shape!r}")
    check_size(path, os.path.getsize(path))
    try:
        if name.endswith(TABLES):
            from doqjax.files import layout, tables  # pandas is slow to import.

            table = layout.read_table(path, header, decimal, sheet)
            sample_axis = 0 if sample_axis is None else sample_axis
            down_the_rows = np.ravel(sample_axis).tolist() in ([0], [-2])
            states, series = tables.states_of(table, variable, fold if down_the_rows else None, date_order)
        else:
            states = _read_array(path, variable)
        if states.dtype.kind not in "biufc" or states.ndim == 0 or states.size == 0:
            raise ValueError(f"expected an array of numbers, found shape {states.shape} and type {states.dtype}")
        states = states.astype(states.dtype.newbyteorder("="), copy=False)
        states = samples_first(states, sample_axis, [] if fold else shapes, name.endswith(".mat"))
        if series and series.message:
            warnings.warn(f"{path}: {series.message}", stacklevel=2)
        if fold:
            if not series and len(states) % fold:
                raise ValueError(f"its {len(states)} rows do not fold into whole groups of {fold}")
            states = states[series.rows] if series else states
            states = states.reshape(-1, fold, *(states.shape[1:] if states[0].size > 1 else ()))
        return fitted(states, shapes)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_array(path: PathLike, variable: Any) -> np.ndarray:
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        return np.array(np.lib.format.open_memmap(path, "r"))  # Mapping checks the header against the file's size.
    if suffix == ".npz":
        return read_npz(path, variable)
    import h5py  # h5py and SciPy are slow to import.

    from doqjax.files.matlab import read_matlab

    if suffix != ".mat" and not h5py.is_hdf5(path):
        raise ValueError("it is not an HDF5 or netCDF-4 file; the older HDF4 and netCDF-3 are not read")
    return read_matlab(path, variable)  # It passes on any HDF5 file that MATLAB did not write.
