"""Arrays in HDF5 and netCDF-4 files."""

import posixpath
from typing import Any

import h5py
import numpy as np

from doqjax.files.safety import PathLike, check_depth
from doqjax.files.variables import Array, Other, Variables, load_one

_PAIRS = [("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"), ("i", "q")]
ELSEWHERE = Other("stored in another file")  # A reader of one file must not open others.


def read_hdf5(path: PathLike, name: Any) -> np.ndarray:
    with h5py.File(path, "r") as file:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        variables: Variables = {}
        for key, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                variables[key] = ELSEWHERE
            elif isinstance(link, h5py.HardLink) and isinstance(file[key], h5py.Dataset):
                variables[key] = dataset_variable(file[key])
        if name is None:  # Two names for one dataset are no choice.
            names = {file[key].id if isinstance(links[key], h5py.HardLink) else key: key for key in variables}
            variables = {key: variables[key] for key in names.values()}
        return load_one(path, variables, _follow(name, links) if isinstance(name, str) else name)


def _follow(name: str, links: dict[str, Any], depth: int = 0) -> str:
    """The name with its soft links resolved. h5py would follow them into other files too."""
    check_depth(depth)
    parts = name.strip("/").split("/")
    for end in range(1, len(parts) + 1):
        if isinstance(link := links.get("/".join(parts[:end])), h5py.SoftLink):
            target = posixpath.join("/", *parts[: end - 1], link.path, *parts[end:])
            return _follow(posixpath.normpath(target), links, depth + 1)
    return "/".join(parts)


def text_attribute(node: Any, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def dataset_variable(dataset: h5py.Dataset) -> Array | Other:
    if dataset.external or dataset.is_virtual:
        return ELSEWHERE
    if not dataset.size or h5py.check_string_dtype(dataset.dtype):
        return Other("text" if dataset.size else "empty", could_be_states=False)
    if dataset.dtype.kind not in "biufc" and not _pair(dataset.dtype):
        fields = ", ".join(dataset.dtype.names or ())
        return Other(f"records of {fields}" if fields else "a ragged array", dataset.size > 1)
    # A dimension scale holds the coordinates of another array, such as its times.
    return Array(dataset.shape, dataset.dtype.itemsize, lambda: _load(dataset), not dataset.is_scale)


def _pair(dtype: np.dtype) -> list[str]:
    """The fields that hold the real and the imaginary part, if there are just those."""
    names = {name.lower(): name for name in dtype.names or () if dtype[name].kind in "iuf"}
    return [names[part] for pair in _PAIRS if set(pair) == set(names) and len(dtype.names or ()) == 2 for part in pair]


def _load(dataset: h5py.Dataset) -> np.ndarray:
    """The values that the stored numbers stand for, by the CF conventions, with NaN for those that are missing."""
    stored, attributes = np.asarray(dataset), dataset.attrs
    missing = np.zeros(stored.shape, bool)
    if pair := _pair(stored.dtype):
        stored = stored[pair[0]] + 1j * stored[pair[1]]
    elif stored.dtype.kind in "iuf":
        fills = [attributes[name] for name in ("_FillValue", "missing_value") if name in attributes]
        # Entries that were never written hold the dataset's own fill value. Zeros and bytes are taken as data.
        for fill in fills + [dataset.fillvalue] * bool(dataset.fillvalue and stored.itemsize > 1):
            missing |= np.isin(stored, np.asarray(fill).astype(stored.dtype if stored.dtype.kind == "f" else float))
        if text_attribute(dataset, "_Unsigned").lower() == "true":
            stored = stored.view(stored.dtype.str.replace("i", "u"))
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = (np.asarray(attributes.get(*pair), float) for pair in [("scale_factor", 1), ("add_offset", 0)])
        stored = stored * scale.reshape(()) + offset.reshape(())
    return np.where(missing, np.nan, stored) if missing.any() else stored
