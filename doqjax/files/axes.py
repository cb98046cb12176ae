"""Finds which axis of an array counts the samples."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int | None, ...]
"""The shape of one state, with None for a length that is not known."""


def samples_first(array: np.ndarray, sample_axis: Any, shapes: Sequence[Shape], matlab: bool) -> np.ndarray:
    axes = np.atleast_1d(_sample_axis(array.shape, shapes, matlab) if sample_axis is None else sample_axis).tolist()
    array = np.moveaxis(array, axes, range(len(axes)))
    return np.ascontiguousarray(array.reshape(-1, *array.shape[len(axes) :]))


def fitted(states: np.ndarray, shapes: Sequence[Shape]) -> np.ndarray:
    """The states without their spare axes of length 1, where one of the shapes says which those are."""
    for shape in sorted(shapes, key=lambda shape: len(shape) != states.ndim - 1):
        if len(ways := _ways(states.shape[1:], shape)) == 1:
            return states.reshape(-1, *ways.pop())
    return states


def _ways(given: tuple[int, ...], shape: Shape) -> set[tuple[int, ...]]:
    """What `given` can become by losing axes of length 1, and that fits `shape`."""
    long = [length for length in given if length > 1]
    ways = {way for way in itertools.combinations(given, len(shape)) if [n for n in way if n > 1] == long}
    return {way for way in ways if all(wanted in (None, n) for n, wanted in zip(way, shape, strict=True))}


def _sample_axis(given: tuple[int, ...], shapes: Sequence[Shape], matlab: bool) -> int:
    axes = list(range(len(given)))
    long = [axis for axis in axes if given[axis] > 1]
    if shapes and 1 < len(long) <= max(map(len, shapes)) + 1 < len(given):  # The axes of length 1 are spare.
        axes = long
    first_fits, last_fits = (
        any(_ways(given[:axis] + given[axis + 1 :], shape) for shape in shapes) for axis in (axes[0], axes[-1])
    )
    *others, last = (given[axis] for axis in axes)
    if not others or (first_fits and not last_fits):
        return axes[0]
    longer = last > others[0]
    if others == [1] or (len(others) > 1 and last >= 100 * max(others)) or (longer and last_fits and not first_fits):
        return axes[-1]
    # MATLAB's users put the samples last as often as first, and a cell may hold a long array for each user.
    if (last >= 20 * others[0] and last > max(others)) or (matlab and (longer or max(others) >= 20 * others[0])):
        raise ValueError(
            f"its shape {given} does not tell which axis counts the samples: pass sample_axis= (--sample-axis), "
            "such as 0 for the first or -1 for the last"
        )
    return axes[0]
