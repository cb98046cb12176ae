"""A utility in plain Python, called on the host once per block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.problem import Definition, Problem
from doqjax.trees import Tree, replace, working_dtype


class BlackBox:
    """An exception cannot pass through compiled code intact, so a call that is `listening` raises it afterwards."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.failure: BaseException | None = None
        self.listening = 0
        self._callbacks: dict[Any, Callable[..., np.ndarray]] = {}

    def __call__(self, problem: Problem, x: Tree, g: Tree) -> Array:
        leaves, structure = jax.tree.flatten((x, g, replace(problem, fixed_space=None)))
        layout = (structure, tuple(leaf.ndim for leaf in leaves), working_dtype())
        callback = self._callbacks.setdefault(layout, functools.partial(self._fill, *layout))
        result = jax.ShapeDtypeStruct((), working_dtype())
        return jax.pure_callback(callback, result, *leaves, vmap_method="broadcast_all")

    def _fill(self, structure: Any, ranks: tuple[int, ...], dtype: Any, *leaves: Any) -> np.ndarray:
        batch = leaves[0].shape[: leaves[0].ndim - ranks[0]]
        rows = [
            np.array(leaf, np.promote_types(leaf.dtype, float) if leaf.dtype.kind in "fc" else None).reshape(
                -1, *leaf.shape[len(batch) :]
            )
            for leaf in leaves
        ]
        values = np.full(len(rows[0]), np.nan, dtype)
        if self.failure is None:
            x, g, problem = structure.unflatten(row[0] for row in rows)
            utility = problem.bind(self.definition.utility)
            pair: Any = jax.tree.structure((x, g))
            try:
                for row, parts in enumerate(zip(*rows[: pair.num_leaves], strict=True)):
                    x, g = pair.unflatten(parts)
                    values[row] = value = utility(x, g)
                    if value is None or value != value:
                        raise ValueError(f"it returned {'None' if value is None else 'NaN'}")
            except Exception as error:
                failure = ValueError(f"the black box failed at x={x}, g={g}: {error!r}")
                if not self.listening:
                    raise failure from error
                self.failure, failure.__cause__ = failure, error
        return values.reshape(batch)


black_box = functools.lru_cache(64)(BlackBox)


@contextlib.contextmanager
def reporting(problem: Problem | None) -> Iterator[None]:
    """Raise what the problem's black box raised inside this block, in place of the errors that followed."""
    if problem is None or not problem.definition.black_box:
        yield
        return
    box = black_box(problem.definition)
    box.listening += 1
    try:
        yield
    finally:
        jax.effects_barrier()
        failure, box.failure, box.listening = box.failure, None, box.listening - 1
        if failure:
            raise failure
