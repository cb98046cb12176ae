"""States from an array, a memory map, many devices or a sampler, checked and read in pieces."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import USE_FLOAT64
from doqjax.engine.devices import gather, is_resident
from doqjax.engine.hardware import compiled
from doqjax.engine.layout import Layout
from doqjax.problem import Problem
from doqjax.trees import Tree, as_arrays, describe, is_concrete, length, readable, working_dtype

CHUNK = 2**21
"""Numbers that are read from the host, or drawn from a sampler, at once."""


def as_states(states: Tree, name: str = "states") -> Tree:
    """A user's states as arrays of numbers. Nothing is copied."""

    def convert(leaf: Any) -> Any:
        if np.ma.is_masked(leaf):
            raise ValueError(f"the {name} have masked entries: drop their rows, or fill them with .filled(value)")
        leaf = leaf if isinstance(leaf, Array) or not is_concrete(leaf) else np.asarray(leaf)
        leaf = jnp.asarray(leaf) if isinstance(leaf, list) else leaf
        if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
            raise ValueError(f"{name} must be numbers, got an array of type {leaf.dtype}")
        return leaf

    return as_arrays(states, convert)


def _not_finite(leaf: Any, xp: Any) -> Any:
    # NumPy is several times quicker on the real numbers in a complex array.
    if xp is np and leaf.dtype.kind == "c" and leaf.flags.c_contiguous:
        return ~np.isfinite(leaf.reshape(len(leaf), -1).view(leaf.real.dtype))
    return ~xp.isfinite(leaf)


def _faults(problem: Problem | None, states: Tree, xp: Any) -> dict[str, Any]:
    """For each complaint, a mask of the entries or rows that deserve it."""
    leaves = jax.tree.leaves(states)
    masks = {
        f"holds NaN or infinity, or a number too large for {leaf.dtype}{' ' * at}": _not_finite(leaf, xp)
        for at, leaf in enumerate(leaves)
    }
    return masks | (problem.bind(problem.definition.check)(states) if problem and problem.definition.check else {})


@compiled
def _any_fault(problem: Problem | None, states: Tree) -> Array:
    return jnp.stack([jnp.any(jnp.asarray(mask)) for mask in _faults(problem, states, jnp).values()]).any()


def check_values(problem: Problem | None, states: Tree, first: int = 0, name: str = "states") -> None:
    """Refuse states that are not finite or that the problem complains of, naming the first such row."""
    if not is_concrete(states):
        return
    if any(map(is_resident, jax.tree.leaves(states))):
        try:
            found = _any_fault(problem if problem and problem.definition.check else None, states)
        except jax.errors.JAXTypeError:  # The problem's check is NumPy code.
            found = jnp.array(True)
        if not (is_concrete(found) and found):
            return
    for complaint, mask in _faults(problem, jax.tree.map(np.asarray, states), np).items():
        if is_concrete(mask) and np.any(mask := np.asarray(mask)):
            row = mask.reshape(len(mask), -1).any(1).argmax() if mask.ndim else 0
            raise ValueError(f"row {first + int(row)} of the {name} {complaint.strip()}")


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


class States:
    """A user's states. Rows are converted to `layout`, which a model may change to the one that it was traced for."""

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
            states = self.draw(0, 2)
        self.data = self._shaped(states)
        self.given = Layout.of(self.data, 1)
        self.layout = self.given.in_floats()
        self.count = (samples or 2**62) if self.sampler else length(self.data)
        self.weights = None if weights is None else check_weights(weights, self.count)

    def _shaped(self, states: Tree) -> Tree:
        states = as_states(states, self.name)
        counts = {leaf.shape[:1] for leaf in jax.tree.leaves(states)}
        if len(counts) != 1 or counts & {(), (0,)}:
            raise ValueError(f"expected one or more {self.name} on axis 0, got shape {describe(states)}")
        return fit_shape(states, self.problem.definition.state_shape if self.problem else None)

    def draw(self, index: int, count: int) -> Tree:
        """Piece number `index` of a sampler's states."""
        assert self.sampler and self.key is not None
        states = self._shaped(self.sampler(jax.random.fold_in(self.key, index), count))
        if length(states) != count:
            raise ValueError(f"the sampler was asked for {count} states and returned {length(states)}")
        return states

    def converted(self, states: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(states)
        pairs = zip(leaves, self.layout.leaves, strict=True)
        return jax.tree.unflatten(structure, [self._convert(leaf, like.dtype) for leaf, like in pairs])

    def _convert(self, leaf: Any, dtype: np.dtype) -> Any:
        if leaf.dtype == dtype:
            return leaf
        if leaf.dtype.kind == "c" != dtype.kind:
            raise ValueError(f"this quantizer was made for real {self.name}, and these are complex")
        leaf = leaf if is_resident(leaf) else np.asarray(leaf)
        with np.errstate(over="ignore", invalid="ignore"):  # What is too large becomes infinite, and is then refused.
            converted = leaf.astype(dtype)
        if dtype.kind in "iub" and is_concrete(converted) and not np.array_equal(converted, leaf):
            raise ValueError(f"the utility reads these {self.name} as {dtype}, which cannot hold them: {USE_FLOAT64}")
        return converted

    def pieces(self, numbers: int | None = None) -> Iterator[tuple[slice, Tree]]:
        """All the states as they were given, in pieces that fit in memory."""
        step = max(1, (numbers or CHUNK) // max(2, sum(self.layout.sizes)))
        if not self.sampler and any(isinstance(leaf, Array) for leaf in jax.tree.leaves(self.data)):
            step = self.count
        for index, first in enumerate(range(0, self.count, step)):
            rows = slice(first, min(first + step, self.count))
            yield rows, self.draw(index + 1, rows.stop - first) if self.sampler else self._given(rows)

    def chunks(self, numbers: int | None = None) -> Iterator[tuple[slice, Tree]]:
        """The pieces, converted and checked."""
        return ((rows, self.checked(piece, rows.start)) for rows, piece in self.pieces(numbers))

    def checked(self, states: Tree, first: int) -> Tree:
        states = self.converted(states)
        check_values(self.problem, states, first, self.name)
        return states

    def _given(self, rows: slice) -> Tree:
        return (
            self.data if rows.stop - rows.start == self.count else jax.tree.map(lambda x: readable(x)[rows], self.data)
        )

    def part(self, rows: slice) -> Tree:
        """Some consecutive rows of an array of states, checked."""
        return self.checked(self._given(rows), rows.start)

    def rows(self, rows: Any) -> Tree:
        """Any rows of an array of states."""
        return self.converted(gather(self.data, rows))

    def beside(self, other: "States") -> "States":
        """`other`, if it has a row for each of these states."""
        if self.sampler or other.sampler:
            raise ValueError(f"{other.name} need arrays that match row by row, not a sampler")
        if other.count != self.count:
            raise ValueError(f"got {other.count} {other.name} for {self.count} states")
        return other

    def check(self) -> None:
        """Check every state of an array. A sampler's states are checked as they are drawn."""
        if not self.sampler:
            for _ in self.chunks():
                pass
