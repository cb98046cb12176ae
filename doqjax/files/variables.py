"""The named things in a binary file, and the choice of one among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from doqjax.files.safety import PathLike, check_size, open_npz

_MOST_LISTED = 20


class Array(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    load: Callable[[], np.ndarray]
    could_be_states: bool = True


class Other(NamedTuple):
    """Something that cannot be read as numbers. If it could hold the states, no array is the only one."""

    description: str
    could_be_states: bool = True


Variables = dict[str, Array | Other]


def load_one(path: PathLike, variables: Variables, name: Any) -> np.ndarray:
    """The array asked for or, beside text and single numbers such as settings, the only one."""
    shown = [f"{key} {v.shape if isinstance(v, Array) else f'({v.description})'}" for key, v in variables.items()]
    listed = ", ".join(shown[:_MOST_LISTED] + ["and more"] * (len(shown) > _MOST_LISTED)) or "nothing"
    if name is None:
        possible = {key: v for key, v in variables.items() if v.could_be_states}
        names = [key for key, v in possible.items() if isinstance(v, Other) or math.prod(v.shape) > 1] or list(possible)
        if len(names) != 1:
            advice = "choose one with variable= (--variable)" if names else "there is no array of numbers"
            raise ValueError(f"it holds {listed}; {advice}")
        name = names[0]
    if not isinstance(name, str) or name not in variables:
        raise ValueError(f"it has no variable {name!r}; it holds {listed}")
    chosen = variables[name]
    if isinstance(chosen, Other):
        raise ValueError(f"{name} is {chosen.description}, which is not read; save the states as a plain array")
    check_size(path, math.prod(chosen.shape) * chosen.itemsize)
    return chosen.load()


def read_npz(path: PathLike, name: Any) -> np.ndarray:
    def variable(member: str) -> Array | Other:
        with archive.zip.open(member) as file:
            version = np.lib.format.read_magic(file)
            read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
        if dtype.kind in "biufc":
            return Array(shape, dtype.itemsize, lambda: np.asarray(archive[member]))
        kinds = {"O": "an array of pickled objects", "V": "an array of records"}
        return Other(kinds.get(dtype.kind, "text or times"), dtype.kind in kinds and math.prod(shape) > 1)

    with open_npz(path) as archive:
        return load_one(path, {key.removesuffix(".npy"): variable(key) for key in archive.zip.namelist()}, name)
