"""Between the user and the solvers: arguments become a working set, and a solver's state becomes a quantizer."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_count
from doqjax.codes import Table
from doqjax.encoders import BestUtility, Encoder, Priced
from doqjax.engine.model import feasible, model_of
from doqjax.engine.noise import seed_of
from doqjax.engine.refusal import refuse
from doqjax.engine.scoring import Rows
from doqjax.engine.states import States
from doqjax.limits import as_limits
from doqjax.links import as_link
from doqjax.methods import Annealing, Selection
from doqjax.objective import OBJECTIVES, Objective
from doqjax.optimum import given_optima, with_reading
from doqjax.problem import Problem
from doqjax.quantizer import Info, Quantizer, Shadow
from doqjax.solvers import derivatives
from doqjax.solvers.cells import tolls_of
from doqjax.solvers.driver import Method, State
from doqjax.solvers.preparing import prepare
from doqjax.solvers.prices import Pricing
from doqjax.solvers.tuning import enough_states
from doqjax.trees import Tree, array_library, held, is_concrete, length, readable, replace, working_dtype

MAX_SIZE = 2**14


class Task:
    """The arguments of `design`, checked, and the working set that they lead to."""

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
        max_entropy: Any = None,
        constraint: Any = None,
        optima: Tree | None = None,
    ) -> None:
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a doqjax Problem, got {problem!r}")
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, got {objective!r}")
        if method is not None and not hasattr(method, "working_set"):
            raise ValueError(
                "method must be doq.methods.Annealing(), Alternating() or Selection(); an optimiser goes in "
                f"Annealing(optimizer=...). Got {method!r}"
            )
        self.problem, self.size, seed, members = problem, check_count("size", size), seed_of(key), problem.members
        source = States(problem, states, weights, key=key)
        for limit, what in [
            (source.count, "states"),
            (size if members is None else length(members), "members of the finite set"),
        ]:
            if size > limit:
                raise ValueError(f"cannot design {size} decisions from {limit} {what}")
        if size > MAX_SIZE:
            raise ValueError(f"size is at most {MAX_SIZE}, got {size}")

        model = model_of(problem, source.given)
        given, wanted = given_optima(problem, model, source, optima), method.working_set if method else None
        if source.sampler:
            exact = model.optimum_is == "decision"
            source = States(
                problem, source.draw(1, max(size, wanted or enough_states(model, members, size, objective, exact)))
            )
        source.layout = model.state
        self.source, self.model = source, with_reading(model, source)
        limits = as_limits(model, constraint, max_entropy)
        self.objective = Objective(objective, np.ones((), working_dtype()), as_link(link, size), limits)
        self.is_plain = not limits and self.objective.link.ways == 1
        self.method = _checked(method, members is not None, self.is_plain)
        self.start = None if init is None else self._flat(init)
        # Nothing is differentiated through the solver; `quantizer` attaches the derivatives afterwards.
        self.work, self.draw = prepare(
            held(self.model), held(self.objective), source, given, held(members), size, seed, self.method.working_set
        )

    @property
    def is_exact(self) -> Any:
        """Whether the working set has each state's true U(g)."""
        return np.asarray(self.work.search.is_exact(self.model))

    def _flat(self, init: Any) -> Rows:
        decisions = Quantizer(self.problem, init.decisions if isinstance(init, Quantizer) else init).decisions
        if length(decisions) > self.size:
            raise ValueError(f"init holds {length(decisions)} decisions, more than the size {self.size}")
        decisions = jax.tree.map(readable, held(decisions))
        return readable(feasible(held(self.model), self.model.decision.ravel(decisions, array_library(decisions))))

    def sample(self, source: States) -> Tree:
        """The working set's rows of these states or observations, with shape (blocks, states, ...)."""
        return source.rows(self.draw.rows.reshape(self.work.weights.shape))

    def decisions(self, state: State) -> Tree:
        return self.model.decision.unravel(state.decisions[: self.size])

    def _encoder(self, state: State) -> Encoder:
        if self.is_plain:
            return BestUtility()
        work, model = self.work.at(readable(state.prices)), self.work.model
        stands_in = work.objective.kind != "mean" and work.search.anchors is not None and model.optimum_is != "value"
        anchors = model.decision.unravel(work.search.anchors) if stands_in else None
        encoder = Priced(work.objective, tolls_of(work, state.best.shares)[: self.size], anchors, model.optimum_is)
        return encoder.with_tables(model, Table(self.decisions(state)))

    def quantizer(self, state: State, encoder: Encoder | None = None, further: Tree = ()) -> Quantizer:
        """`further` is whatever else the design has read, which a derivative could be taken by."""
        work, source = self.work, self.source
        encoder, decisions = encoder or self._encoder(state), self.decisions(state)
        inputs = (self.model, source.data, source.weights, self.objective, further)
        shadow = None
        if not is_concrete(inputs):
            decisions = self._differentiable(state, encoder, inputs)
            if isinstance(encoder, Priced):
                shadow = self.shadow(derivatives.shadow(work.at(state.prices), state.best, self.model, self.objective))
        history = readable(state.history)
        history = history[: int(state.round)] if is_concrete(history) else history
        loss = refuse(work.objective.in_own_units(work.model.traits.log, history), inputs, "a design's history")
        return replace(
            Quantizer(None, decisions, encoder=encoder),
            problem=self.problem,
            link=self.objective.link,
            info=Info(readable(state.converged), readable(state.steps), loss, self.is_exact),
            traced=replace(self.model, numbers=[]),
            inputs=self.model.state,
            shadow=shadow,
        )

    def shadow(self, gain: Array) -> Shadow:
        work, source = self.work, self.source
        gain = refuse(gain, (source.data, source.weights), "a design with a link or a limit by its states")
        return Shadow(work.objective.in_own_units(work.model.traits.log, gain), work.objective.kind)

    def _differentiable(self, state: State, encoder: Encoder, inputs: Tree) -> Tree:
        work, model, flat = self.work, self.model, state.decisions[: self.size]
        if not isinstance(encoder, BestUtility):
            return refuse(
                self.decisions(state), inputs, "the decisions of a design with a link, a limit or a learned encoder"
            )
        if self.problem.members is not None:
            return model.decision.unravel(feasible(model, flat))
        reason = "a design whose utility jumps or has no gradient"
        if not model.traits.differentiable:
            return refuse(self.decisions(state), inputs, reason)
        weights = self.draw.weights
        if self.source.weights is not None:
            own = jnp.asarray(self.source.weights)[self.draw.rows]
            weights = weights * own / held(own)
        moving = derivatives.Inputs(model, self.sample(self.source), weights.reshape(work.weights.shape))
        decisions = model.decision.unravel(derivatives.attach(work, flat, -state.best.worth, moving))
        return refuse(decisions, inputs, reason, work.jumps)


class Rounds(Protocol):
    """A design, one round at a time. Its state is a pytree of arrays with the fields `round` and `done`."""

    @property
    def inputs(self) -> Tree:
        """What `update` reads besides the state."""

    def init(self) -> Any: ...

    def update(self, state: Any) -> Any: ...

    def quantizer(self, state: Any) -> Quantizer: ...


class TableRounds:
    """The design of a table of decisions, for one sender who sees the state."""

    def __init__(self, task: Task) -> None:
        method: Any = task.method
        self.task, self.inputs, self.method = task, task.work, Pricing(method) if task.objective.limits else method

    def init(self) -> Any:
        return self.method.init(self.inputs, self.task.start)

    def update(self, state: Any) -> Any:
        return self.method.update(self.inputs, state, self.task.start is not None)

    def quantizer(self, state: Any) -> Quantizer:
        task = self.task
        state = self.method.finish(self.inputs, state) if task.objective.limits else state
        is_free = task.objective.link.ways == 1 and task.start is None
        return task.quantizer(_in_order(state, task.size) if is_free and task.model.dimension == 1 else state)


def _in_order(state: State, size: int) -> State:
    """Decisions of one number, from the least to the greatest."""
    best = jax.tree.map(readable, state.best)
    xp = array_library(best)
    order = xp.concatenate([xp.argsort(best.decisions[:size, 0], stable=True), xp.arange(size, len(best.decisions))])
    return replace(state, best=jax.tree.map(lambda leaf: leaf[order] if leaf.ndim else leaf, best))


def _checked(method: Any, is_finite: bool, is_plain: bool) -> Method:
    if method is None:
        return Selection() if is_finite and is_plain else Annealing()
    if isinstance(method, Selection) and not is_finite:
        raise ValueError("Selection needs a finite set of decisions: use problem.restrict(decisions)")
    if not (is_plain or isinstance(method, Annealing)):
        raise ValueError(f"{type(method).__name__} cannot be combined with link, max_entropy or constraint")
    return method
