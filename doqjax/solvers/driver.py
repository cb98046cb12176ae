"""The state that every solver shares, and the one loop that runs them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax import Array, lax

from doqjax.progress import progress_bar
from doqjax.solvers.job import Job
from doqjax.trees import Tree, array_library, is_concrete, working_dtype

T = TypeVar("T")

HISTORY = 1024
"""The most rounds that a solver may plan."""


class State(NamedTuple):
    """A solver's progress. Only arrays, so `flax.serialization` can save it."""

    decisions: Any  # Flat, in columns.
    prices: Any
    worth: Any  # The mean over the states of the last round.
    missed: Any  # What those states would lose without each decision, or -1 if it served none.
    round: Any
    steps: Any
    converged: Any
    done: Any
    history: Any
    extra: Tree = ()  # What one solver alone needs.


class Method(Protocol):
    """Settings, and a pure `init`/`update` pair."""

    @property
    def working_set(self) -> int | None: ...

    def init(self, job: Job, start: Array | None) -> State: ...

    def update(self, job: Job, state: State) -> State: ...


def first_state(job: Job, start: Array | None, extra: Tree = ()) -> State:
    """A state that holds the columns of `start`, in slots whose price is 0; the other slots are unused."""
    real, whole = working_dtype(float), working_dtype(int)
    given = np.zeros((job.model.dimension, 0), real) if start is None else start
    decisions = array_library(given).pad(given, [(0, 0), (0, job.capacity - given.shape[1])])
    prices = np.where(np.arange(job.capacity) < given.shape[1], 0, np.nan).astype(real)
    zero, no = np.zeros((), whole), np.zeros((), bool)
    history = np.full(HISTORY, np.nan, real)
    return State(decisions, prices, np.array(-np.inf, real), np.zeros_like(prices), zero, zero, no, no, history, extra)


def run(update: Callable[[T], T], state: T, *inputs: Tree, label: str = "designing") -> T:
    """Update until `state.done`. `inputs` is whatever else `update` reads.

    Concrete values are driven from Python, which shows progress and hears Ctrl-C; tracers by a `lax` loop.
    """

    def busy(state: Any) -> Any:
        return ~array_library(state.done).asarray(state.done)

    if is_concrete(state, inputs) and is_concrete(state := update(state)):
        with progress_bar(label) as bar:
            while busy(jax.block_until_ready(state)):
                bar.update()
                state = update(state)
        return state
    return lax.while_loop(busy, update, state)


def solve(method: Method, job: Job, start: Array | None) -> State:
    return run(functools.partial(method.update, job), method.init(job, start), job)
