"""The state that every method shares, and the one loop that runs them."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax import Array, lax

from doqjax.engine.scoring import Rows
from doqjax.progress import progress_bar
from doqjax.solvers.cells import Draft
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Numbers, Scalar, Tree, array_library, is_concrete, pytree, readable, working_dtype

T = TypeVar("T")

HISTORY = 1024
"""The most rounds that a method may plan."""


@pytree
class State:
    """A method's progress. Only arrays, so `flax.serialization` can save it."""

    best: Draft
    start: Draft
    unit: Array  # Of the drafts' decisions.
    stage: Scalar  # Where the method stands in its plan.
    tries: Scalar  # Rounds in this stage.
    idle: Scalar  # Those since the last gain.
    round: Scalar
    steps: Scalar
    converged: Scalar
    done: Scalar
    history: Numbers
    prices: Numbers  # Of the objective's limits.

    @property
    def decisions(self) -> Rows:
        """The best ones so far, in their own units."""
        return readable(self.best.decisions) * readable(self.unit)


class Method(Protocol):
    """Settings, and a pure `init`/`update` pair. `warm` says that the design was given a start."""

    @property
    def working_set(self) -> int | None: ...

    def init(self, work: WorkingSet, start: Rows | None) -> State: ...

    def update(self, work: WorkingSet, state: State, warm: bool) -> State: ...


def first_state(work: WorkingSet, start: Rows | None) -> State:
    """A state that holds `start` in its first slots, and nothing in the others."""
    real, zero, no = working_dtype(), np.zeros((), working_dtype(int)), np.zeros((), bool)
    given = np.zeros((0, work.model.dimension), real) if start is None else start
    xp = array_library(given, work.unit)
    decisions = xp.pad(xp.asarray(given) / xp.asarray(work.unit), [(0, work.slots - len(given)), (0, 0)])
    shares, zeros = (
        np.where(np.arange(work.slots) < len(given), 1 / max(1, len(given)), np.nan),
        np.zeros(work.slots, real),
    )
    draft = Draft._make([decisions, shares.astype(real), np.array(-np.inf, real), zeros, zeros])
    return State(
        draft,
        draft,
        work.unit,
        zero,
        zero,
        zero,
        zero,
        zero,
        no,
        no,
        np.full(HISTORY, np.nan, real),
        np.zeros(len(work.objective.limits), real),
    )


def run(update: Callable[[T], T], state: T, *inputs: Tree, label: str = "designing") -> T:
    """Update until `state.done`. `inputs` is whatever else `update` reads.

    Concrete values are driven from Python, which shows progress and hears Ctrl-C; tracers by a `lax` loop.
    """

    def busy(state: Any) -> Any:
        return ~readable(state.done)

    if is_concrete(state, inputs) and (not busy(state) or is_concrete(state := update(state))):
        with progress_bar(label) as bar:
            while busy(jax.block_until_ready(state)):
                bar.update()
                state = update(state)
        return state
    return lax.while_loop(busy, update, state)


def solve(method: Method, work: WorkingSet, start: Rows | None) -> State:
    return run(functools.partial(method.update, work, warm=start is not None), method.init(work, start), work)
