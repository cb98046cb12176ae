"""Some of a quantizer's decisions with their names, for tables, codes in parts and teams alike."""

from typing import Any, NamedTuple

import jax
import numpy as np

from doqjax.analysis.sizes import messages
from doqjax.plot.style import Label, label_of, plain
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree

MOST_LISTED = 1024
"""A code with more decisions is shown by so many random ones."""
_NAMED_PARTS = 4


def is_in_parts(quantizer: Quantizer) -> bool:
    return isinstance(quantizer.code.sizes, tuple)


def index_names(indices: np.ndarray) -> list[str]:
    """#3 for an index, and #3,1 for one in parts."""
    rows = indices.reshape(len(indices), -1)
    return ["#" + ",".join(map(str, row[:_NAMED_PARTS])) + ",…" * (len(row) > _NAMED_PARTS) for row in rows]


def checked(indices: Any, sizes: int | tuple[int, ...]) -> np.ndarray:
    """A user's choice of decisions."""
    chosen = np.asarray(indices)
    chosen = chosen[:, None] if chosen.ndim == 1 and np.shape(sizes) == (1,) else chosen
    fits = chosen.ndim and chosen.size and chosen.shape[1:] == np.shape(sizes) and chosen.dtype.kind in "iu"
    if not (fits and ((chosen >= 0) & (chosen < sizes)).all()):
        wanted = f"rows below {sizes}" if isinstance(sizes, tuple) else f"whole numbers from 0 to {sizes - 1}"
        raise ValueError(f"indices must list {wanted}, got {indices!r}")
    return chosen


def some_indices(quantizer: Quantizer) -> np.ndarray:
    """Every index, or a sample where a code has too many."""
    sizes: Any = quantizer.code.sizes
    if not is_in_parts(quantizer):
        return np.arange(sizes)
    if messages(quantizer) <= MOST_LISTED:
        return np.indices(sizes).reshape(len(sizes), -1).T
    return np.random.default_rng(0).integers(sizes, size=(MOST_LISTED, len(sizes)))


class Listing(NamedTuple):
    decisions: np.ndarray
    names: list[str]
    label: Label


def listing(quantizer: Quantizer, indices: np.ndarray, part: Any) -> Listing:
    """The decisions with these indices, or one array of them."""
    decisions, label = array_of(quantizer.decode(indices), part), None if part is None else plain(part)
    state = quantizer.problem and quantizer.problem.definition.state_shape
    if np.iscomplexobj(decisions) and decisions.shape[1:] == state:
        decisions = np.moveaxis(decisions, -1, 1)  # A beam for each row of the state, so the antennas were last.
    return Listing(decisions, index_names(indices), label or label_of(quantizer, "decision", decisions[0].size))


def array_of(decisions: Tree, part: Any) -> np.ndarray:
    if jax.tree_util.all_leaves([decisions]):
        if part is not None:
            raise ValueError(f"these decisions have no parts, and part is {part!r}")
        return np.asarray(decisions)
    parts = list(decisions if isinstance(decisions, dict) else range(len(decisions)))
    if part not in parts or not jax.tree_util.all_leaves([decisions[part]]):
        raise ValueError(f"choose an array among the decisions' parts {parts} with part=; got {part!r}")
    return np.asarray(decisions[part])
