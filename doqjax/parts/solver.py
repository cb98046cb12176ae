"""The design of a code in parts: check the arguments, seed the tables, race the rival structures, and train."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax import codes
from doqjax.checks import check_count
from doqjax.engine.hardware import compiled, count
from doqjax.engine.model import Model, model_of
from doqjax.engine.refusal import refuse
from doqjax.engine.scoring import Rows
from doqjax.engine.states import States
from doqjax.links import Perfect
from doqjax.methods import Annealing
from doqjax.parts import seeding, structure, tuning
from doqjax.parts.batches import Batches
from doqjax.parts.code import Decoder, Parts
from doqjax.parts.designed import Designed
from doqjax.parts.search import BeamSearch
from doqjax.parts.structure import Masks, Structure
from doqjax.parts.training import Progress, train
from doqjax.problem import Problem
from doqjax.quantizer import Info
from doqjax.solvers import noise
from doqjax.task import MAX_SIZE, Rounds, TableRounds, Task
from doqjax.trees import Scalar, Tree, held, is_concrete, length, readable, replace, where, working_dtype

WORKING_SET = 2**18
"""States that training reads, at most."""
SEED_STATES = 32
"""States for each entry of a part that seeding reads."""
TRIALS = 256
"""Random points, among which each state finds a start for a rule."""
RACE = 2
"""Rounds for which each rival structure is trained before one is chosen."""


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
        available = min(source.count, WORKING_SET)
        if weights is not None and is_concrete(weights):
            available = min(available, np.count_nonzero(weights)) or available
        sizes = tuning.sizes_for(bits, available, model.traits.smooth) if bits else code.sizes
        _check_sizes(sizes, available, getattr(code, "shared", False))
        # The working set's size only sets how many optima are searched for in earnest.
        anchors = min(16, available, length(problem.members) if problem.members is not None else 16)
        most = 2**12 if model.traits.black_box else WORKING_SET
        self.task = task = Task(problem, states, anchors, **options | {"method": Annealing(working_set=most)})
        model, space = task.work.model, held(problem).space_for(task.model.state.tree)
        self.structure = shape = (
            structure.for_bits(model, space, sizes) if bits else structure.of_code(model, space, code)
        )
        smooth = model.traits.smooth and _is_smooth(shape.decoder)
        self.plan = plan = tuning.plan(model, shape, smooth, available, None if bits else code.width)
        unit, trials = (task.work.unit, None) if shape.kind != "rule" else _trials(model, shape, task.work.seed)
        data = Batches(task.work, unit, trials, min(tuning.BATCH, task.work.width), smooth)
        dimension, blank = len(unit), np.zeros((len(sizes), max(sizes)), working_dtype())
        empty = Parts(None, None, held(shape.decoder), sizes)  # type: ignore[arg-type]
        self.like = empty, BeamSearch(None, plan.screen, plan.training_width, plan.sweeps)  # type: ignore[arg-type]
        self.inputs, self.blank = data, np.zeros((*blank.shape, dimension), blank.dtype)

    def _seeded(self, masks: Masks) -> Progress:
        data, slots = self.inputs, self.blank.shape[1]
        batches = min(len(data), 2 * -(-SEED_STATES * max(slots, 64) // (2 * data.width)))
        code, reach = seeding.seed(data, replace(self.like[0], entries=self.blank), masks, batches=batches)
        zeros = self.blank[..., 0]
        return Progress(code.centre, code.entries, masks, reach, zeros, zeros + 1, np.zeros((), working_dtype(int)))

    def _trained(self, progress: Progress, rounds: int) -> tuple[Progress, Array]:
        """One round of a training that takes so many."""
        return train(self.inputs, self.like, progress, count(self.plan.steps), np.int32(rounds * self.plan.steps))

    def _raced(self, rivals: list[Progress]) -> Progress:
        """The rival that loses least after a short training."""
        best, least = rivals[0], np.inf
        for rival in rivals:
            trial = rival
            for _ in range(RACE):
                trial, loss = self._trained(trial, RACE)
            print("rival", loss)
            best, least = where(loss < least, rival, best), jnp.fmin(loss, least)
        return best

    def init(self) -> State:
        rivals = [self._seeded(masks) for masks in self.structure.rivals]
        history = np.full(tuning.ROUNDS, np.nan, working_dtype())
        progress = rivals[0] if len(rivals) == 1 else self._raced(rivals)
        return State(progress, history, np.zeros((), working_dtype(int)), np.zeros((), bool))

    def update(self, state: State) -> State:
        progress, loss = self._trained(state.progress, tuning.ROUNDS)
        return State(progress, *_advanced(state.history, state.round, loss))

    def quantizer(self, state: State) -> Designed:
        task, work, progress = self.task, self.task.work, state.progress
        code = progress.code(self.like[0])
        encoder = replace(progress.encoder(self.like[1], self.inputs.unit), width=self.plan.width)
        if self.structure.kind == "rule":
            rows = np.arange(TRIALS) * np.arange(1, 2 * len(code.sizes), 2)[:, None] % np.array(code.sizes)[:, None]
            _check_inside(work.model, _decisions(code, rows))
        history = readable(state.history)[: int(state.round)] if is_concrete(state) else state.history
        info = Info(state.done, progress.step, work.objective.in_own_units(work.model.traits.log, history))
        inputs = (task.model, task.source.data, task.source.weights, self.structure.decoder)
        code, info = refuse((code, info.history), inputs, "the design of a code in parts")[0], info
        return _quantizer(task, code, encoder, info, self.structure.space, self.structure.kind)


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


def _is_smooth(decoder: Decoder) -> bool:
    if decoder.rule is None:
        return True
    point = decoder.project.graph.output
    reaches = [program.reach(point, source=0) for program in (decoder.project, decoder.rule)]
    discrete = decoder.project.graph.operations & {"round", "floor", "ceil", "argmin"}
    return not (discrete or any(reach.jumps or reach.opaque for reach in reaches))


def _trials(model: Model, shape: Structure, seed: Scalar) -> tuple[Array, tuple[Rows, Rows]]:
    """A rule's units, and random points with their decisions."""
    unit, points, decisions = _random_points(*held((shape.space, shape.decoder)), seed)
    _check_inside(model, decisions)
    return unit, (points, decisions)


@compiled
def _random_points(space: Any, decoder: Decoder, seed: Scalar) -> tuple[Array, Rows, Rows]:
    keys = jax.random.wrap_key_data(noise.bits(seed, (TRIALS, 2)), impl="threefry2x32")
    points = decoder.point.ravel(jax.vmap(space.sample)(keys))
    # Each leaf has one unit. An unbounded space draws from many orders of magnitude, so it is their median.
    gaps = jnp.split(abs(points - jnp.roll(points, 1, 0)), np.cumsum(decoder.point.sizes)[:-1], 1)
    units = [jnp.nanmedian(jnp.where(gap.any(1), gap.mean(1), jnp.nan)) for gap in gaps]
    unit = jnp.repeat(jnp.nan_to_num(jnp.stack(units), nan=1), np.array(decoder.point.sizes))
    return unit, points, jax.vmap(decoder)(points)


@compiled
def _decisions(code: Parts, cells: Array) -> Rows:
    return jax.vmap(code.decoder)(code.points(cells).T)


@compiled
def _outside(model: Model, decisions: Rows) -> tuple[Array, Array]:
    return abs(jax.vmap(model.project)(decisions) - decisions).max(1), abs(decisions).max(1)


def _check_inside(model: Model, decisions: Rows) -> None:
    gaps, sizes = map(readable, _outside(model, decisions))
    if not is_concrete(gaps):
        return
    if not np.isfinite(sizes).any():
        raise ValueError("the rule returns NaN or infinity for every entry that was tried")
    if (outside := gaps > 2e-3 * np.maximum(sizes, np.nanmedian(sizes))).any():
        raise ValueError(
            f"the rule leaves the problem's space, by up to {gaps[outside].max():.3g} in one number: let it end with "
            "problem.space.project"
        )
