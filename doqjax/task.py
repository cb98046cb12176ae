"""Between the user and the solvers: arguments become a job, and a solver's state becomes a quantizer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_count
from doqjax.encoders import BestUtility, Encoder, Priced, encode_block
from doqjax.engine.devices import map_states
from doqjax.engine.goal import OBJECTIVES, check_link
from doqjax.engine.model import feasible, model_of
from doqjax.engine.refusal import refuse
from doqjax.engine.sampling import FEW_STATES
from doqjax.engine.states import States
from doqjax.methods import Annealing, Selection
from doqjax.problem import Problem
from doqjax.quantizer import Info, Quantizer
from doqjax.solvers import driver, sensitivity
from doqjax.solvers.annealing import has_tiny_cells
from doqjax.solvers.driver import Method, State
from doqjax.solvers.job import Job, in_blocks, prepare
from doqjax.solvers.noise import seed_of
from doqjax.solvers.selection import choose_among_optima
from doqjax.trees import Tree, array_library, held, is_concrete, length, readable, replace

MAX_SIZE = 2**14


class Task:
    """The arguments of `design`, checked. `limited` says that a limit on `cost` or on the entropy will follow."""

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
        cost: Callable[[Tree, Tree], Array] | None = None,
        limited: bool = False,
    ) -> None:
        if not isinstance(problem, Problem):
            raise ValueError(f"problem must be a doqjax Problem, got {problem!r}")
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, got {objective!r}")
        self.problem, self.size, seed = problem, check_count("size", size), seed_of(key)
        self.source = source = States(problem, states, weights, key=key)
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
        self._cost = None if cost is None else model.measure(cost, "cost")
        plain = link is None and not limited
        self.method = method or (Selection() if members is not None and plain else Annealing())
        if isinstance(self.method, Selection) and members is None:
            raise ValueError("Selection needs a finite set of decisions: use problem.restrict(decisions)")
        self.start = None if init is None else self._flat(init)

        # Nothing is differentiated through the solver; `quantizer` attaches the derivatives afterwards.
        fixed = held((model, members, link, self._cost))
        self._prepare = functools.partial(
            prepare, fixed[0], source, fixed[1], size, objective, seed,
            states=self.method.working_set, link=fixed[2], cost=fixed[3],
            priced=limited or (link is not None and objective == "squared"),
        )  # fmt: skip
        self.job, self.draw = self._prepare()

    def solve(self) -> State:
        """Run the method. Where its result is known to be rough, run the default one again from a better start."""
        state, method = driver.solve(self.method, self.job, self.start), self.method
        if not (isinstance(method, Annealing) and method.max_steps is None and is_concrete(state, self.draw)):
            return state
        if self._link is not None or self._model.trace.black_box:
            return state
        start = state.decisions
        if self.source.count <= FEW_STATES and self.job.jumps:
            start = choose_among_optima(self.job, state)
        elif self.source.count > FEW_STATES and self.start is None and has_tiny_cells(state):
            model, codebook = self.job.model, Quantizer(None, self.decisions(state)).codebook
            encode = functools.partial(map_states, encode_block, model.block, (BestUtility(), model, codebook))
            self.job, self.draw = self._prepare(encode=encode)
        else:
            return state
        again = driver.solve(method, self.job, readable(start)[:, : self.size])
        return again._replace(steps=int(state.steps) + np.asarray(again.steps))

    def _flat(self, init: Any) -> Array:
        decisions = Quantizer(self.problem, init.decisions if isinstance(init, Quantizer) else init).decisions
        if length(decisions) > self.size:
            raise ValueError(f"init holds {length(decisions)} decisions, more than the size {self.size}")
        decisions = jax.tree.map(readable, held(decisions))
        flat = self._model.trace.decision.ravel(decisions, array_library(decisions))
        return readable(feasible(held(self._model), flat)).T

    def priced(self, job: Job, state: State) -> Priced:
        anchors = None
        if job.goal.objective != "mean" and job.search.anchors is not None:
            anchors = job.model.trace.decision.unravel(job.search.anchors)
        return Priced(job.goal, readable(state.prices)[: self.size], anchors)

    def decisions(self, state: State) -> Tree:
        return self._model.trace.decision.unravel(readable(state.decisions)[:, : self.size].T)

    def quantizer(self, state: State, encoder: Encoder | None = None, further: Tree = ()) -> Quantizer:
        """`further` is whatever else the design has read, which a derivative could be taken by."""
        job, model, source = self.job, self._model, self.source
        encoder = encoder or (BestUtility() if self._link is None else self.priced(job, state))
        decisions = self.decisions(state)
        inputs = (model, source.data, source.weights, self._link, self._cost, further)
        if not is_concrete(inputs):
            decisions = self._differentiable(state, encoder, inputs)
        history = readable(state.history)
        history = history[: int(state.round)] if is_concrete(history) else history
        loss = job.goal.in_own_units(job.model, history)
        info = Info(readable(state.converged), readable(state.steps), refuse(loss, inputs, "a design's history"))
        quantizer = Quantizer(None, decisions, encoder=encoder)
        return replace(quantizer, problem=self.problem, info=info, trace=model.trace, inputs=source.layout)

    def _differentiable(self, state: State, encoder: Encoder, inputs: Tree) -> Tree:
        job, model, layout = self.job, self._model, self._model.trace.decision
        if not isinstance(encoder, BestUtility):
            return refuse(self.decisions(state), inputs, "a design with a link, a limit or a learned encoder")
        flat = state.decisions[:, : self.size]
        if self.problem.members is not None:
            return layout.unravel(feasible(model, flat.T))
        if not model.trace.differentiable or (is_concrete(job.jumps) and job.jumps):
            return refuse(self.decisions(state), inputs, "a design whose utility jumps or has no gradient")
        sample = in_blocks(self.source, self.draw[:2], job.weights.shape)
        moving = sensitivity.Inputs(model, *sample)
        loss = jnp.take(state.history, state.round - 1, mode="clip")
        return layout.unravel(sensitivity.attach(job, flat, loss, moving).T)
