"""`design`, the front door, and `Solver`, the same work one round at a time."""

import warnings
from typing import Any

import numpy as np
from jax import Array, lax

from doqjax import parts, teams
from doqjax.engine.black_box import reporting
from doqjax.engine.hardware import on_device_of
from doqjax.files.checkpoints import register_state
from doqjax.limits import is_per_index
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.solvers.driver import Method, run
from doqjax.task import Rounds, TableRounds, Task
from doqjax.trees import Tree, is_concrete


class SpareDecisions(UserWarning):
    """A smaller quantizer would do as well."""


def design(
    problem: Problem,
    states: Tree,
    size: Any = None,
    *,
    bits: Any = None,
    senders: Any = None,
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
        size: The number of decisions, M; a tuple with a number for each sender; or one of `doqjax.codes`.
        bits: In place of `size`, the bits that each sender sends. doqjax then picks a code in parts.
        senders: What each of several senders sees, row by row with the states.
        key: A JAX key. None means a fixed one.
        objective: "mean" utility (eq. 10), "relative" loss (eq. 32) or "squared" regret (eq. 7).
        weights: Shape (n,): how much each state counts.
        init: A quantizer, or up to `size` decisions, to start from. The default methods end no worse.
        method: One of `doqjax.methods`, with its settings.
        optima: Each state's best decision, row by row, from any solver that you have.
        link: The chance that a bit of the index is flipped or, with shape (size, size), that i arrives as j.
        max_entropy: A limit on the entropy of the index, in bits.
        constraint: `(cost, limit)` keeps the mean of `cost(x, g)` within `limit`. A `Limit` or a list will do too.
        observations: What the sender sees in place of the states, row by row. `encode` then takes these.

    Example:
        >>> doq.design(problem, states, 4, objective="relative").decisions.shape
        (4, 2)
    """
    options = {"bits": bits, "senders": senders, "key": key, "objective": objective, "weights": weights, "init": init}
    options |= {"method": method, "optima": optima, "link": link, "max_entropy": max_entropy, "constraint": constraint}
    with reporting(problem), on_device_of(states):
        rounds = _rounds(problem, states, size, observations=observations, **options)
        state = run(rounds.update, rounds.init(), rounds.inputs)
        quantizer = rounds.quantizer(state)
    if isinstance(rounds, TableRounds) and rounds.task.is_plain and is_concrete(state):  # noqa: SIM102
        if spare := int((np.asarray(state.best.missed)[:size] <= 0).sum()):
            warnings.warn(f"fewer decisions suffice: {spare} of these {size} gain nothing", SpareDecisions, 2)
    return quantizer


def _rounds(
    problem: Problem,
    states: Tree,
    size: Any,
    *,
    bits: Any = None,
    senders: Any = None,
    observations: Any = None,
    **options: Any,
) -> Rounds:
    """The solver that suits the kind of quantizer that is asked for."""
    if (size is None) == (bits is None):
        raise ValueError("give either a size, such as 16 decisions, or bits=")
    is_learned = getattr(options.get("method"), "learned", False)
    if senders is not None or observations is not None or is_learned or is_per_index(options.get("constraint")):
        return teams.rounds(problem, states, size, bits=bits, senders=senders, observations=observations, **options)
    if bits is not None or hasattr(size, "sizes"):
        return parts.rounds(problem, states, size, bits=bits, **options)
    return TableRounds(Task(problem, states, size, **options))


class Solver:
    """`design` as an `init`/`update` pair, for those who own the loop. It takes `design`'s arguments.

    The state is a pytree of arrays. With a solver built from the same arguments, a saved state resumes.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0.
        size: As in `design`.
        **options: Any other argument of `design`.

    Example:
        >>> solver = doq.Solver(problem, states, 4)
        >>> state = solver.init()
        >>> while not state.done:
        ...     state = solver.update(state)
        >>> len(solver.quantizer(state))
        4
    """

    def __init__(self, problem: Problem, states: Tree, size: Any = None, **options: Any) -> None:
        register_state()
        with reporting(problem), on_device_of(states):
            self._problem, self._rounds = problem, _rounds(problem, states, size, **options)

    def init(self) -> Any:
        """The state before the first round."""
        return self._rounds.init()

    def update(self, state: Any) -> Any:
        """Run one round. `state.done` says when the method would stop; after that nothing changes."""
        if is_concrete(state.done):
            with reporting(self._problem):
                return state if state.done else self._rounds.update(state)
        return lax.cond(state.done, lambda: state, lambda: self._rounds.update(state))

    def quantizer(self, state: Any) -> Quantizer:
        """The best quantizer so far."""
        if is_concrete(state.round) and int(state.round) == 0:
            raise ValueError("there are no decisions before the first update")
        return self._rounds.quantizer(state)
