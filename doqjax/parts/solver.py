"""The design of a code in parts: check the arguments, seed the tables, race the rival structures, and train."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax import codes
from doqjax.checks import check_count
from doqjax.engine.hardware import compiled
from doqjax.engine.model import model_of
from doqjax.engine.refusal import refuse
from doqjax.engine.states import States
from doqjax.links import Perfect
from doqjax.methods import Annealing
from doqjax.optimum import given_optima
from doqjax.parts import rules, structure, tuning
from doqjax.parts.code import Decoder, Parts
from doqjax.parts.designed import Designed
from doqjax.parts.search import BeamSearch
from doqjax.parts.trainer import Trainer
from doqjax.parts.training import Progress
from doqjax.problem import Problem
from doqjax.quantizer import Info
from doqjax.task import MAX_SIZE, Rounds, TableRounds, Task
from doqjax.trees import Scalar, Tree, held, is_concrete, length, readable, replace, working_dtype

WORKING_SET, BLACK_BOX_STATES = 2**18, 2**12
"""States that training reads, at most."""
ANCHORS = 16
"""The working set is prepared as for a table of this size."""
SETTLED = 0.002
"""A design has converged if its last round gained less than this share of the loss."""
RACE = 2
"""Rounds for which each rival structure is trained before one is chosen."""
HANDICAP = 1.5
"""A rival whose seeds lose more than so many times the sum's is not trained. Stretching can make up for less."""


def rounds(problem: Problem, states: Tree, size: Any, *, bits: Any = None, **options: Any) -> Rounds:
    """The solver for `bits`, or for the code that `size` is."""
    if bits is not None:
        bits = check_count("bits", bits)
    elif not isinstance(size, codes.Sum | codes.Product | codes.Rule):
        raise ValueError(f"size must be a number, or codes.Sum, codes.Product or codes.Rule; got {size!r}")
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be a doqjax Problem, got {problem!r}")
    link = options.pop("link", None)
    options["link"] = None if link is not None and is_concrete(link) and np.ndim(link) == 0 and link == 0 else link
    is_table = bits <= tuning.TABLE_BITS if bits else isinstance(size, codes.Sum) and len(size.sizes) == 1
    refused = ("link", "max_entropy", "constraint", *(() if is_table else ("init", "method")))
    for name in refused:
        if options.get(name) is not None:
            also = ". To score a code over a noisy link, pass link= to evaluate" if name == "link" else ""
            raise ValueError(f"{name}= does not combine with bits= or a code in parts yet: give a size instead{also}")
    source = States(problem, states, key=options.get("key"))
    if problem.members is not None and bits and length(problem.members) <= min(2**bits, MAX_SIZE):
        is_table = True
    if is_table:
        return OneTable(problem, states, source.count, 2**bits if bits else size.sizes[0], options)
    return PartRounds(problem, states, source, size, bits, options)


def _quantizer(task: Task, code: Parts, encoder: BeamSearch, info: Any, space: Any, kind: str) -> Designed:
    model = replace(task.model, numbers=[])
    return Designed(task.problem, code, encoder, Perfect(), info, model, model.state, False, space, kind)


class OneTable:
    """Few bits: a table, with indices of shape (n, 1)."""

    def __init__(self, problem: Problem, states: Tree, available: int, size: int, options: dict[str, Any]) -> None:
        self.size, filled = size, size if problem.members is None else min(size, length(problem.members))
        if size > MAX_SIZE:
            raise ValueError(f"the finite set has only {filled} members, so {(filled - 1).bit_length()} bits suffice")
        if filled > available:
            bits = (size - 1).bit_length()
            raise ValueError(f"too few states for {bits} bits: {filled} decisions need as many, got {available}")
        if isinstance(options.get("init"), Designed):
            options["init"] = options["init"].decisions
        self.table = TableRounds(Task(problem, states, filled, **options))
        self.inputs, self.init, self.update = self.table.inputs, self.table.init, self.table.update

    def quantizer(self, state: Any) -> Designed:
        task, table = self.table.task, self.table.quantizer(state)
        layout, space = task.model.decision, task.problem.space_for(task.model.state.tree)
        rows = layout.ravel(table.decisions)[np.arange(self.size) % len(table)]
        code = Parts(jnp.zeros_like(rows[0]), rows[None], Decoder.of(space, layout, layout), (self.size,))
        return _quantizer(task, code, BeamSearch(jnp.zeros((1, self.size)), "utility", 1, 1), table.info, space, "sum")


class State(NamedTuple):
    progress: Progress
    history: Array
    round: Scalar
    done: Scalar


class PartRounds:
    """Many bits, or a user's code."""

    def __init__(
        self, problem: Problem, states: Tree, source: States, code: Any, bits: int | None, options: dict[str, Any]
    ) -> None:
        model, weights = model_of(problem, source.given), options.get("weights")
        most = BLACK_BOX_STATES if model.traits.black_box else WORKING_SET
        available = min(source.count, most)
        if weights is not None and is_concrete(weights):
            available = min(available, int(np.count_nonzero(weights))) or available
        code = codes.Sum(tuning.sum_sizes(bits, available, model.traits.smooth)) if bits else code
        _check_sizes(code.sizes, available, getattr(code, "shared", False))
        # The size of the task only sets how many optima are searched for in earnest.
        size = min(ANCHORS, available, ANCHORS if problem.members is None else length(problem.members))
        options["method"] = Annealing(working_set=most)
        self.task = Task(problem, states, size, **options)
        # A search scores each state's own points, for which the form that suits a table is of no use.
        work = self.task.work = replace(self.task.work, rows=self.task.work.rows._replace(prepared=()))
        given: Any = given_optima(problem, work.model, self.task.source, options.get("optima"))
        given = given and work.model.decision.ravel(self.task.sample(given))
        self.inputs = work, jax.device_put(held((self.task.sample(self.task.source), given)))
        whole = structure.of_code(work.model, problem.space_for(work.model.state.tree), code)
        self.trainer = Trainer(*self.inputs, whole, available, code.width)
        self.seeds, loss = self.trainer.seeded()
        if bits and (sizes := tuning.slice_sizes(bits, work.model)):
            if not is_concrete(loss):
                raise ValueError(
                    f"the states decide which code suits {bits} bits here, and under jit, vmap or grad they cannot. "
                    f"Design outside, or pass a code such as codes.Sum({code.sizes}) in place of bits="
                )
            self._race(Trainer(*self.inputs, structure.sliced(whole, sizes), available, None), loss)

    def _race(self, rival: Trainer, own_loss: Array) -> None:
        """Take the rival if it loses less after a short training. A sum gains more from that, so most need no race."""
        seeds, loss = rival.seeded()
        if not loss < HANDICAP * own_loss:
            return
        losses = []
        for trainer, progress in ((self.trainer, self.seeds), (rival, seeds)):
            progress = trainer.stretched(progress)
            for _ in range(RACE):
                progress = trainer.trained(progress, RACE)[0]
            losses.append(trainer.loss(progress))
        if losses[1] < losses[0]:
            self.trainer, self.seeds = rival, seeds

    def init(self) -> State:
        history: Any = np.full(tuning.ROUNDS, np.nan, working_dtype())
        return State(self.trainer.stretched(self.seeds), history, np.zeros((), working_dtype(int)), np.zeros((), bool))

    def update(self, state: State) -> State:
        progress, loss = self.trainer.trained(state.progress, tuning.ROUNDS)
        return State(progress, *_advanced(state.history, state.round, loss))

    def quantizer(self, state: State) -> Designed:
        task, work, shape = self.task, self.task.work, self.trainer.structure
        code, encoder = self.trainer.finished(state.progress)
        if shape.kind == "rule":
            rules.check_inside(work.model, rules.random_decisions(code))
        history = readable(state.history)[: int(state.round)] if is_concrete(state) else state.history
        history = work.objective.in_own_units(work.model.traits.log, history)
        inputs = (task.model, task.source.data, task.source.weights, shape.decoder)
        entries, history = refuse((code.entries, history), inputs, "the design of a code in parts")
        before, last = readable(state.history)[-2:]
        info = Info(before - last < SETTLED * abs(last), state.progress.step, history, task.is_exact)
        return _quantizer(task, replace(code, entries=entries), encoder, info, shape.space, shape.kind)


@compiled
def _advanced(history: Array, index: Array, loss: Array) -> tuple[Array, Array, Array]:
    return history.at[index].set(loss), index + 1, index + 1 >= len(history)


def _check_sizes(sizes: tuple[int, ...], states: int, shared: bool) -> None:
    if max(sizes) > MAX_SIZE:
        raise ValueError(f"a part has at most {MAX_SIZE} entries, got {max(sizes)}: use more parts")
    entries = sizes[0] if shared else sum(sizes)
    if states < (needed := tuning.FEWEST_STATES_PER_ENTRY * entries):
        raise ValueError(
            f"too few states for {math.ceil(math.log2(math.prod(sizes)))} bits: tables of {entries} entries in all "
            f"need at least {needed}, got {states}. Give more states, or ask for fewer bits or smaller parts"
        )
