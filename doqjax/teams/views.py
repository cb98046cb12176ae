"""Checks what the senders see, and sorts a view that is one number or a few categories into bins."""

from typing import Any, NamedTuple

import jax
import numpy as np

from doqjax.encoders import Encoder
from doqjax.engine.layout import Layout
from doqjax.engine.states import States
from doqjax.teams.encoders import Lookup, Thresholds
from doqjax.trees import Tree

CATEGORIES, REPEATS = 256, 16
"""A view holds categories if it takes at most so many values, and each so many times on average."""


def listed(senders: Any, wanted: int | None = None) -> tuple[Tree, ...]:
    """A user's list of views."""
    if not isinstance(senders, list | tuple) or not senders:
        raise ValueError(
            "give a list with what each sender sees, such as [states[:, 0], states[:, 1]]; got "
            + (f"one array of shape {senders.shape}" if hasattr(senders, "shape") else repr(senders))
        )
    if wanted is not None and len(senders) != wanted:
        raise ValueError(f"this team has {wanted} senders, and got {len(senders)} views: give one for each, in order")
    return tuple(senders)


def checked(source: States, view: Tree, name: str) -> States:
    """A view, if it has a finite row for each state."""
    seen = States(None, view, name=name)
    if not (source.sampler or seen.sampler) and seen.count != source.count:
        raise ValueError(f"got {seen.count} {name} for {source.count} states: give one for each state, on axis 0")
    source.beside(seen).check()
    return seen


class Bins(NamedTuple):
    of_states: np.ndarray
    marks: Any  # The edges between the bins of one number, or a row for each category.
    ordered: bool

    @property
    def used(self) -> int:
        return len(self.marks) + (self.marks.ndim == 1)

    def encoder(self, labels: Any) -> Encoder:
        labels = labels[: self.used]
        if self.marks.ndim > 1:
            return Lookup(self.marks, labels)
        changes = np.flatnonzero(np.diff(labels))
        return Thresholds(self.marks[changes], labels[np.append(changes, -1)])


def bins_of(view: Tree, most: int) -> Bins | None:
    """Up to `most` bins for views on axis 0, or None if they are neither one number nor a few categories."""
    layout = Layout.of(view, 1)
    if (
        sum(layout.sizes) > 1
        and len(np.unique(layout.ravel(jax.tree.map(lambda x: x[: 4 * CATEGORIES], view), np), axis=0)) > CATEGORIES
    ):
        return None
    rows = layout.ravel(view, np)
    few = min(CATEGORIES, max(len(rows) // REPEATS, REPEATS))
    if rows.shape[1] > 1:
        _, first, bins = np.unique((rows + 0).view(f"V{rows[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
        return Bins(bins, rows[first], False) if len(first) <= few else None
    values, places, counts = np.unique(rows[:, 0], return_inverse=True, return_counts=True)
    cuts = np.arange(1, len(values))
    if len(values) > most:
        cuts = np.searchsorted(np.cumsum(counts), np.arange(1, most) * (len(rows) / most)) + 1
        cuts = np.unique(cuts[cuts < len(values)])
    low, high = values[cuts - 1], values[cuts]
    edges = np.where(low / 2 + high / 2 > low, low / 2 + high / 2, high)
    return Bins(np.searchsorted(cuts, np.arange(len(values)), "right")[places], edges, len(values) > few)
