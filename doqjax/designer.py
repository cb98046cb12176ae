"""`design`, the front door, and `Solver`, the same work one round at a time."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from doqjax.checks import check_positive
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import gather, on_mesh_of
from doqjax.engine.states import States
from doqjax.methods import Alternating, Annealing, Selection
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.solvers import limits
from doqjax.solvers.driver import Method, State
from doqjax.solvers.job import in_blocks
from doqjax.task import Task
from doqjax.trees import Tree, held, is_concrete, replace


class SpareDecisions(UserWarning):
    """A smaller quantizer would do as well."""


def design(
    problem: Problem,
    states: Tree,
    size: int,
    *,
    key: Array | None = None,
    objective: str = "mean",
    weights: Any = None,
    init: Any = None,
    method: Method | None = None,
    link: Any = None,
    max_entropy: Any = None,
    constraint: tuple[Callable[[Tree, Tree], Array], Any] | None = None,
    observations: Tree | None = None,
) -> Quantizer:
    """Find the `size` decisions, and the map from state to index, that lose the least utility.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0, or a sampler `(key, n) -> states`.
        size: The number of decisions, M.
        key: A JAX key. None means a fixed one.
        objective: "mean" utility (eq. 10), "relative" loss (eq. 32) or "squared" regret (eq. 7).
        weights: Shape (n,): how much each state counts.
        init: A quantizer, or up to `size` decisions, to start from. The default methods end no worse.
        method: One of `doqjax.methods`, with its settings.
        link: Shape (size, size): `link[i, j]` is the chance that index i arrives as j.
        max_entropy: A limit on the entropy of the index, in bits.
        constraint: `(cost, limit)` keeps the mean of `cost(x, g)` within `limit`.
        observations: What the sender sees in place of the states, row by row. `encode` then takes these.
    """
    _check_combination(method, link=link, max_entropy=max_entropy, constraint=constraint, observations=observations)
    if constraint is not None and not (isinstance(constraint, tuple | list) and len(constraint) == 2):
        raise ValueError(f"constraint must be a pair (cost, limit), got {constraint!r}")
    cost, limit = constraint or (None, max_entropy)
    if max_entropy is not None:
        check_positive("max_entropy", max_entropy, or_zero=True)
    elif limit is not None and is_concrete(limit) and not (np.ndim(limit) == 0 and np.isfinite(limit)):
        raise ValueError(f"the constraint's limit must be one finite number, got {limit}")

    with reporting(problem), on_mesh_of(states):
        options = {"key": key, "objective": objective, "weights": weights, "init": init, "link": link}
        task = Task(problem, states, size, method=method, cost=cost, limited=limit is not None, **options)
        if observations is not None or getattr(method, "learned", False):
            return _with_network(task, observations)
        if limit is not None:
            return _within(task, limit)
        quantizer = task.quantizer(state := task.solve())
    if link is None and is_concrete(state) and (spare := int((np.asarray(state.missed)[:size] <= 0).sum())):
        warnings.warn(f"fewer decisions suffice: {spare} of these {size} gain nothing", SpareDecisions, 2)
    return quantizer


def _check_combination(method: Any, **options: Any) -> None:
    given = {name for name, value in options.items() if value is not None}
    for first, second in [
        ("max_entropy", "constraint"),
        ("max_entropy", "link"),
        ("observations", "max_entropy"),
        ("observations", "constraint"),
    ]:
        if {first, second} <= given:
            raise ValueError(f"{first} and {second} cannot be combined")
    if method is not None and not (hasattr(method, "init") and hasattr(method, "working_set")):
        raise ValueError(
            "method must be doq.methods.Annealing(), Alternating() or Selection(); an optimiser goes in "
            f"Annealing(optimizer=...). Got {method!r}"
        )
    if isinstance(method, Alternating | Selection) and (extra := given - {"observations"}):
        raise ValueError(f"{type(method).__name__} cannot be combined with {', '.join(sorted(extra))}")


def _within(task: Task, limit: Any) -> Quantizer:
    assert isinstance(task.method, Annealing)
    job, state = limits.meet_limit(task.method, task.job, task.start, held(limit))
    encoder = task.priced(job, state)
    if job.goal.cost:
        encoder = encoder.with_limit(job.model, task.decisions(state), limit)
    return task.quantizer(state, encoder, limit)


def _with_network(task: Task, observations: Tree | None) -> Quantizer:
    from doqjax.neural.joint import design_jointly  # flax is slow to import, and most designs need none.

    seen, blocks = task.source, task.job.states
    if observes := observations is not None:
        seen = task.source.matching(States(None, observations, name="observations"))
        seen.check()
        blocks = in_blocks(task.source, held(gather(seen.data, task.draw.rows)), task.job.weights.shape)
    state, encoder = design_jointly(task.method, task.job, task.start, blocks, observes)
    return replace(task.quantizer(state, encoder, seen.data), inputs=seen.layout, observes=observes)


class Solver:
    """`design` as an `init`/`update` pair, for those who own the loop. It takes `design`'s arguments.

    The state is a pytree of arrays. With a solver built from the same arguments, a saved state resumes.
    """

    def __init__(
        self,
        problem: Problem,
        states: Tree,
        size: int,
        *,
        key: Array | None = None,
        objective: str = "mean",
        weights: Any = None,
        init: Any = None,
        method: Method | None = None,
        link: Any = None,
    ) -> None:
        _check_combination(method, link=link)
        options = {"key": key, "objective": objective, "weights": weights, "init": init, "link": link}
        with reporting(problem):
            self._task = Task(problem, states, size, method=method, **options)

    def init(self) -> State:
        """The state before the first round."""
        return self._task.method.init(self._task.job, self._task.start)

    def update(self, state: State) -> State:
        """Run one round. `state.done` says when the method would stop; after that nothing changes."""
        task = self._task
        if is_concrete(state.done):
            with reporting(task.problem):
                return state if state.done else task.method.update(task.job, state)
        return lax.cond(state.done, lambda: state, lambda: task.method.update(task.job, state))

    def quantizer(self, state: State) -> Quantizer:
        """The best quantizer so far."""
        if is_concrete(state.round) and int(state.round) == 0:
            raise ValueError("there are no decisions before the first update")
        return self._task.quantizer(state)
