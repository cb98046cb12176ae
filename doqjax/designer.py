"""`design`, the front door, and `Solver`, the same work one round at a time."""

import warnings
from typing import Any

import numpy as np
from jax import Array, lax

from doqjax.engine.black_box import reporting
from doqjax.engine.hardware import on_device_of
from doqjax.engine.states import States
from doqjax.files.checkpoints import register_state
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.solvers.driver import Method, run
from doqjax.solvers.prices import Pricing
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
    optima: Tree | None = None,
    link: Any = None,
    max_entropy: Any = None,
    constraint: Any = None,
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
        optima: Each state's best decision, row by row, from any solver that you have.
        link: The chance that a bit of the index is flipped or, with shape (size, size), that i arrives as j.
        max_entropy: A limit on the entropy of the index, in bits.
        constraint: `(cost, limit)`, or a list of such pairs, keeps the mean of `cost(x, g)` within `limit`.
        observations: What the sender sees in place of the states, row by row. `encode` then takes these.
    """
    options = {"key": key, "objective": objective, "weights": weights, "init": init, "method": method}
    options |= {"optima": optima, "link": link, "max_entropy": max_entropy, "constraint": constraint}
    with reporting(problem), on_device_of(states):
        if observations is not None or getattr(method, "learned", False):
            return _with_network(Task(problem, states, size, **options), observations)
        solver = Solver(problem, states, size, **options)
        state = run(solver.update, solver.method.init(solver.task.work, solver.task.start), solver.task.work)
        quantizer = solver.quantizer(state)
    if (
        solver.task.is_plain
        and is_concrete(state)
        and (spare := int((np.asarray(state.best.missed)[:size] <= 0).sum()))
    ):
        warnings.warn(f"fewer decisions suffice: {spare} of these {size} gain nothing", SpareDecisions, 2)
    return quantizer


def _with_network(task: Task, observations: Tree | None) -> Quantizer:
    from doqjax.neural.joint import design_jointly  # flax is slow to import, and most designs need none.

    seen = task.source
    if observes := observations is not None:
        if task.objective.limits:
            raise ValueError("observations cannot be combined with max_entropy or a constraint")
        seen = task.source.beside(States(None, observations, name="observations"))
        seen.check()
    state, encoder = design_jointly(task.method, task.work, task.start, held(task.sample(seen)), observes)
    return replace(task.quantizer(state, encoder, seen.data), inputs=seen.layout, observes=observes)


class Solver:
    """`design` as an `init`/`update` pair, for those who own the loop. It takes `design`'s arguments.

    The state is a pytree of arrays. With a solver built from the same arguments, a saved state resumes.
    """

    def __init__(self, problem: Problem, states: Tree, size: int, **options: Any) -> None:
        with reporting(problem), on_device_of(states):
            self.task = Task(problem, states, size, **options)
        method: Any = self.task.method
        self.method = Pricing(method) if self.task.objective.limits else method

    def init(self) -> Any:
        """The state before the first round."""
        register_state()
        return self.method.init(self.task.work, self.task.start)

    def update(self, state: Any) -> Any:
        """Run one round. `state.done` says when the method would stop; after that nothing changes."""
        work, warm = self.task.work, self.task.start is not None
        if is_concrete(state.done):
            with reporting(self.task.problem):
                return state if state.done else self.method.update(work, state, warm)
        return lax.cond(state.done, lambda: state, lambda: self.method.update(work, state, warm))

    def quantizer(self, state: Any) -> Quantizer:
        """The best quantizer so far."""
        if is_concrete(state.round) and int(state.round) == 0:
            raise ValueError("there are no decisions before the first update")
        is_priced = isinstance(self.method, Pricing)
        return self.task.quantizer(self.method.finish(self.task.work, state) if is_priced else state)
