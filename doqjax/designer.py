"""`design`, the front door: it checks its input and calls the solvers."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from doqjax.encoders import BestUtility, Encoder, Priced
from doqjax.engine.black_box import reporting
from doqjax.engine.goal import OBJECTIVES, check_link
from doqjax.engine.model import feasible, model_of
from doqjax.engine.refusal import refuse
from doqjax.engine.states import States, gather, readable
from doqjax.methods import Alternating, Annealing, Selection
from doqjax.problem import Problem
from doqjax.quantizer import Info, Quantizer
from doqjax.solvers import driver, limits, sensitivity
from doqjax.solvers.driver import Method, State
from doqjax.solvers.job import Job, in_blocks, prepare
from doqjax.solvers.noise import seed_of
from doqjax.trees import Tree, array_library, check_count, check_positive, held, is_concrete, length, replace

MAX_SIZE = 2**14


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
    given = {"link": link, "max_entropy": max_entropy, "constraint": constraint, "observations": observations}
    _check_combination({name for name, value in given.items() if value is not None}, method)
    if constraint is not None and not (isinstance(constraint, tuple | list) and len(constraint) == 2):
        raise ValueError(f"constraint must be a pair (cost, limit), got {constraint!r}")
    cost, limit = constraint or (None, max_entropy)
    if max_entropy is not None:
        check_positive("max_entropy", max_entropy, or_zero=True)
    elif limit is not None and is_concrete(limit) and not (np.ndim(limit) == 0 and np.isfinite(limit)):
        raise ValueError(f"the constraint's limit must be one finite number, got {limit}")

    with reporting(problem):
        options = {"key": key, "objective": objective, "weights": weights, "init": init, "link": link}
        solver = Solver(problem, states, size, method=method, _limit=(cost, limit), **options)
        if observations is not None or getattr(method, "learned", False):
            return solver._with_network(observations)
        if limit is not None:
            return solver._within(limit)
        quantizer = solver.quantizer(state := driver.solve(solver.method, solver.job, solver._start))
    if link is None and is_concrete(state) and (spare := int((np.asarray(state.missed)[:size] <= 0).sum())):
        warnings.warn(f"fewer decisions suffice: {spare} of these {size} gain nothing", SpareDecisions, 2)
    return quantizer


def _check_combination(given: set[str], method: Any) -> None:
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
        _limit: tuple[Any, Any] = (None, None),
    ) -> None:
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a doqjax Problem, got {problem!r}")
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, got {objective!r}")
        self.problem, self.size, seed = problem, check_count("size", size), seed_of(key)
        self._source = source = States(problem, states, weights, key=key)
        members = problem.members
        for limit, what in [
            (source.count, "states"),
            (length(members) if members is not None else size, "members of the finite set"),
        ]:
            if size > limit:
                raise ValueError(f"cannot design {size} decisions from {limit} {what}")
        if size > MAX_SIZE:
            raise ValueError(f"size is at most {MAX_SIZE}, got {size}")
        source.check()
        self._model = model = model_of(problem, source.layout)
        self._link = link = None if link is None else check_link(link, size)
        self._cost = _limit[0] and model.measure(_limit[0], "cost")
        limited = _limit[1] is not None
        plain = link is None and not limited
        self.method = method or (Selection() if members is not None and plain else Annealing())
        if isinstance(self.method, Selection) and members is None:
            raise ValueError("Selection needs a finite set of decisions: use problem.restrict(decisions)")
        self._start = None if init is None else self._flat(init)

        # Nothing is differentiated through the solver; `quantizer` attaches the derivatives afterwards.
        fixed = held((model, members, link, self._cost))
        self.job, self._draw = prepare(
            fixed[0], source, fixed[1], size, objective, seed,
            states=self.method.working_set, link=fixed[2], cost=fixed[3],
            priced=limited or (link is not None and objective == "squared"),
        )  # fmt: skip

    def _flat(self, init: Any) -> Array:
        decisions = Quantizer(self.problem, init.decisions if isinstance(init, Quantizer) else init).decisions
        if length(decisions) > self.size:
            raise ValueError(f"init holds {length(decisions)} decisions, more than the size {self.size}")
        decisions = jax.tree.map(readable, held(decisions))
        flat = self._model.trace.decision.ravel(decisions, array_library(decisions))
        return readable(feasible(held(self._model), flat)).T

    def init(self) -> State:
        """The state before the first round."""
        return self.method.init(self.job, self._start)

    def update(self, state: State) -> State:
        """Run one round. `state.done` says when the method would stop; after that nothing changes."""
        if is_concrete(state.done):
            with reporting(self.problem):
                return state if state.done else self.method.update(self.job, state)
        return lax.cond(state.done, lambda: state, lambda: self.method.update(self.job, state))

    def quantizer(self, state: State) -> Quantizer:
        """The best quantizer so far."""
        if is_concrete(state.round) and int(state.round) == 0:
            raise ValueError("there are no decisions before the first update")
        return self._finish(state, BestUtility() if self._link is None else self._priced(self.job, state))

    def _within(self, limit: Any) -> Quantizer:
        assert isinstance(self.method, Annealing)
        job, state = limits.meet_limit(self.method, self.job, self._start, held(limit))
        encoder = self._priced(job, state)
        if job.goal.cost:
            encoder = encoder.with_limit(job.model, self._decisions(state), limit)
        return self._finish(state, encoder, limit)

    def _with_network(self, observations: Tree | None) -> Quantizer:
        from doqjax.neural.joint import design_jointly  # flax is slow to import, and most designs need none.

        source, job = self._source, self.job
        if observations is None:
            seen, blocks = source, job.states
        else:
            if source.sampler or callable(observations):
                raise ValueError("observations need arrays that match row by row, not a sampler")
            seen = States(None, observations, name="observations")
            if seen.count != source.count:
                raise ValueError(f"got {seen.count} observations for {source.count} states")
            seen.check()
            blocks = in_blocks(source, held(gather(seen.data, self._draw.rows)), job.weights.shape)
        state, encoder = design_jointly(self.method, job, self._start, blocks, observations is not None)
        return replace(self._finish(state, encoder, seen.data), inputs=seen.layout, observes=observations is not None)

    def _priced(self, job: Job, state: State) -> Priced:
        anchors = None
        if job.goal.objective != "mean" and job.search.anchors is not None:
            anchors = job.model.trace.decision.unravel(job.search.anchors)
        return Priced(job.goal, _local(state.prices)[: self.size], anchors)

    def _decisions(self, state: State) -> Tree:
        return self._model.trace.decision.unravel(_local(state.decisions)[:, : self.size].T)

    def _finish(self, state: State, encoder: Encoder, *further: Tree) -> Quantizer:
        job, model, source = self.job, self._model, self._source
        decisions = self._decisions(state)
        inputs = (model, source.data, source.weights, self._link, self._cost, further)
        if not is_concrete(inputs):
            decisions = self._differentiable(state, encoder, inputs)
        history = _local(state.history)
        history = history[: int(state.round)] if is_concrete(history) else history
        loss = job.goal.in_own_units(job.model, history)
        info = Info(_local(state.converged), _local(state.steps), refuse(loss, inputs, "a design's history"))
        quantizer = Quantizer(None, decisions, encoder=encoder)
        return replace(quantizer, problem=self.problem, info=info, trace=model.trace, inputs=source.layout)

    def _differentiable(self, state: State, encoder: Encoder, inputs: Tree) -> Tree:
        job, model, layout = self.job, self._model, self._model.trace.decision
        if not isinstance(encoder, BestUtility):
            return refuse(self._decisions(state), inputs, "a design with a link, a limit or a learned encoder")
        flat = state.decisions[:, : self.size]
        if self.problem.members is not None:
            return layout.unravel(feasible(model, flat.T))
        if not model.trace.differentiable or (is_concrete(job.jumps) and job.jumps):
            return refuse(self._decisions(state), inputs, "a design whose utility jumps or has no gradient")
        sample = in_blocks(self._source, self._draw[:2], job.weights.shape)
        moving = sensitivity.Inputs(model, *sample)
        return layout.unravel(sensitivity.attach(job, flat, -state.worth, moving).T)


def _local(array: Any) -> Any:
    """A solver's small result, which every device holds, as a plain array."""
    return np.asarray(array) if is_concrete(array) else array
