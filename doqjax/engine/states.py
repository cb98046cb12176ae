"""States from an array, a memory map, many devices or a sampler, reached by a sample or by a full pass."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from doqjax.engine.devices import gather
from doqjax.engine.model import Layout
from doqjax.engine.sampling import shuffle, with_rare_states
from doqjax.problem import Problem
from doqjax.trees import (
    Tree,
    array_library,
    as_arrays,
    describe,
    held,
    is_concrete,
    is_split,
    length,
    readable,
    take,
    working_dtype,
)

CHUNK = 2**21
"""Numbers that are read from the host, or drawn from a sampler, at once."""


def as_states(states: Tree, name: str = "states") -> Tree:
    """A user's states as arrays of numbers. Nothing is copied."""

    def convert(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, Array) or not is_concrete(leaf) else np.asarray(leaf)
        leaf = jnp.asarray(leaf) if isinstance(leaf, list) else leaf
        if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
            raise ValueError(f"{name} must be numbers, got an array of type {leaf.dtype}")
        return leaf

    return as_arrays(states, convert)


def in_working_precision(states: Tree) -> Tree:
    with np.errstate(over="ignore"):  # A number too large for float32 becomes infinite, and is then refused.
        return jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf.dtype), copy=False), states)


def check_values(problem: Problem | None, states: Tree, first: int = 0, name: str = "states") -> None:
    """Refuse states that are not finite or that the problem complains of, naming the first such row."""
    states = jax.tree.map(readable, states)
    if not is_concrete(states):
        return
    faults = [
        (f"holds NaN or infinity, or a number too large for {leaf.dtype}", ~finite)
        for leaf in jax.tree.leaves(states)
        if is_concrete(finite := array_library(leaf).isfinite(leaf)) and not finite.all()
    ]
    if problem and problem.definition.check:
        faults += problem.bind(problem.definition.check)(states).items()
    for complaint, mask in faults:
        if is_concrete(found := array_library(mask).any(mask)) and found:
            row = mask.reshape(len(mask), -1).any(1).argmax() if np.ndim(mask) else 0
            raise ValueError(f"row {first + int(row)} of the {name} {complaint}")


def fit_shape(states: Tree, shape: tuple[int, ...] | None) -> Tree:
    """Check that each state along axis 0 has the shape that the problem takes."""
    if shape is None:
        return states
    given = getattr(states, "shape", None)
    if given is not None and len(given) == 1 and shape == (1,):
        return states[:, None]
    if given is None or given[1:] != shape:
        hint = ""
        if given and given[:-1] == shape:
            hint = "; the samples seem to be on the last axis, so use np.moveaxis(states, -1, 0)"
        elif given and given[:0:-1] == shape:
            hint = "; the last two axes seem to be swapped"
        expected = ", ".join(map(str, ("n", *shape)))
        raise ValueError(f"expected states of shape ({expected}), got {describe(states)}{hint}")
    return states


def check_weights(weights: Any, count: int) -> Any:
    """Weights as an array whose largest entry is 1."""
    weights = readable(as_states(weights, "weights"))
    if weights.shape != (count,):
        raise ValueError(f"expected one weight for each of {count} states, got shape {weights.shape}")
    check_values(None, weights, name="weights")
    low, high = weights.min(), weights.max()
    if is_concrete(low) and (low < 0 or high == 0):
        raise ValueError(f"weights must be at least 0 and not all 0; they range from {low} to {high}")
    return (weights / high).astype(working_dtype())


class Draw(NamedTuple):
    states: Tree
    weights: Any
    rows: Any  # Where they stand among all the states; None for a sampler.


class States:
    """A user's states, checked."""

    def __init__(
        self,
        problem: Problem | None,
        states: Tree | Callable[[Array, int], Tree],
        weights: Any = None,
        *,
        key: Array | None = None,
        samples: int | None = None,
        name: str = "states",
    ) -> None:
        self.problem, self.name, self.key = problem, name, key
        self.sampler = states if callable(states) else None
        if self.sampler:
            if weights is not None:
                raise ValueError("weights need an array of states, and cannot be combined with a sampler")
            self.key = jax.random.key(0) if key is None else key
            states = self._draw(0, 2)
        self.data = self._shaped(states)
        self.layout = Layout.of(self.data, 1)
        self.count = (samples or 2**62) if self.sampler else length(self.data)
        self.weights = None if weights is None else check_weights(weights, self.count)
        self.chunk = max(1, CHUNK // max(2, sum(self.layout.sizes)))

    def _shaped(self, states: Tree) -> Tree:
        states = as_states(states, self.name)
        counts = {leaf.shape[:1] for leaf in jax.tree.leaves(states)}
        if len(counts) != 1 or counts & {(), (0,)}:
            raise ValueError(f"expected one or more {self.name} on axis 0, got shape {describe(states)}")
        return fit_shape(states, self.problem.definition.state_shape if self.problem else None)

    def _draw(self, index: int, count: int) -> Tree:
        assert self.sampler and self.key is not None
        states = self._shaped(self.sampler(jax.random.fold_in(self.key, index), count))
        if length(states) != count:
            raise ValueError(f"the sampler was asked for {count} states and returned {length(states)}")
        return states

    def _checked(self, states: Tree, first: int = 0) -> Tree:
        states = in_working_precision(states)
        check_values(self.problem, states, first, self.name)
        return states

    def chunks(self) -> Iterator[tuple[slice, Tree]]:
        """All the states, checked, in pieces that fit in memory."""
        on_host = array_library(self.data) is np
        resident = all(isinstance(leaf, Array) for leaf in jax.tree.leaves(self.data))
        step = self.count if not self.sampler and (resident or not on_host) else self.chunk
        for index, first in enumerate(range(0, self.count, step)):
            rows = slice(first, min(first + step, self.count))
            yield (
                rows,
                self._checked(self._draw(index + 1, rows.stop - first), first) if self.sampler else self.part(rows),
            )

    def part(self, rows: slice) -> Tree:
        """Some consecutive rows of an array of states, checked."""
        whole = rows.stop - rows.start == self.count
        return self._checked(self.data if whole else take(self.data, rows), rows.start)

    def matching(self, observations: "States") -> "States":
        """`observations`, if they have a row for each of these states."""
        if self.sampler or observations.sampler:
            raise ValueError("observations need arrays that match row by row, not a sampler")
        if observations.count != self.count:
            raise ValueError(f"got {observations.count} observations for {self.count} states")
        return observations

    def check(self) -> None:
        """Check every state of an array. A sampler's states are checked as they are drawn."""
        if not self.sampler:
            for _ in self.chunks():
                pass

    def draw(self, count: int, seed: Any = 0, width: int | None = None) -> "Draw":
        """`count` states, with weights that make them stand for all.

        Any stretch of them is spread evenly over the states, however those are sorted. States are repeated
        with weight 0 if there are fewer than `count`. With a `width`, each block that wide has its share of rare ones.
        """
        if self.sampler:
            return Draw(self._checked(self._draw(0, count)), np.ones(count, working_dtype()), None)
        xp, total = array_library(seed, self.weights), self.count
        if count < total and self.weights is not None and not is_split(self.weights):
            # Drawing in proportion to the weights cannot miss a few states that carry most of them.
            edges = xp.cumsum(xp.asarray(held(self.weights)), dtype=float)
            marks = (shuffle(count, count) + (seed % 997 + 0.5) / 997) / count * edges[-1]
            rows = xp.minimum(xp.searchsorted(edges, marks), total - 1)
            weights = gather(self.weights, rows)
            weights = weights / held(weights)  # All 1, and still a function of the user's weights.
        else:
            rows = (shuffle(total, count) + (int(seed) if is_concrete(seed) else seed) % total) % total
            weights = (np.arange(count) < total).astype(working_dtype())
            leaves = [readable(leaf) for leaf in jax.tree.leaves(self.data)]
            if width and xp is np and all(isinstance(leaf, np.ndarray) for leaf in leaves):
                rows, weights = with_rare_states(leaves, rows, weights, width, self.chunk)
            weights = weights if self.weights is None else weights * gather(self.weights, rows)
        return Draw(in_working_precision(gather(self.data, rows)), weights, rows)

    @property
    def mesh(self) -> Mesh | None:
        """The devices that the states are split over, along one axis. A mesh that the user has set allows no other."""
        if not jax.sharding.get_abstract_mesh().empty:
            return None
        split = [leaf for leaf in jax.tree.leaves(self.data) if is_split(leaf)]
        return Mesh(sorted(split[0].devices(), key=lambda device: device.id), ("states",)) if split else None
