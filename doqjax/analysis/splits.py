"""Which states a study designs on, and which it judges on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.pooling import pooled
from doqjax.analysis.report import Report
from doqjax.checks import check_count
from doqjax.designer import design
from doqjax.engine.devices import gather
from doqjax.engine.states import States, as_states
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.solvers.tuning import FEW_STATES
from doqjax.trees import Tree, length

ROW_BY_ROW = ("senders", "observations", "optima", "weights")
"""The options of `design` and `evaluate` that have a row for each state."""

Key = TypeVar("Key")


class Point(NamedTuple):
    """A quantizer and its report."""

    quantizer: Quantizer
    report: Report


class Sample(NamedTuple):
    """States, and the options that go with them row by row."""

    states: Tree
    options: dict[str, Any]

    def rows(self, rows: np.ndarray) -> "Sample":
        return Sample(*gather((self.states, self.options), rows))

    def padded(self, count: int) -> "Sample":
        """The same with copies of weight 0, up to `count` rows."""
        rows, own = np.arange(count), length(self.states)
        states, options = self.rows(rows % own)
        return Sample(states, options | {"weights": options.get("weights", 1.0) * (rows < own)})


class Study:
    """The arguments that `sweep`, `smallest` and `compare` share, checked, and the splits that they lead to.

    Without `test` and `folds` it judges on the states that it designs on or, with `hold_out`, on a random quarter.
    """

    def __init__(
        self,
        problem: Problem,
        states: Tree,
        options: dict[str, Any],
        test: Tree | None,
        test_options: dict[str, Any] | None,
        folds: int | None,
        *,
        hold_out: bool,
    ) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        self.problem, self.options = problem, {name: given[name] for name in given.keys() - set(ROW_BY_ROW)}
        self.train = self.test = Sample(states, {name: given[name] for name in given.keys() & set(ROW_BY_ROW)})
        self.blocks: list[np.ndarray] = []
        if not isinstance(self.train.options.get("senders", []), list | tuple):
            raise ValueError("senders must be a list of what each sender sees")
        if test is not None:
            if folds is not None:
                raise ValueError("give test or folds, not both: folds judge on each block of the states in turn")
            self.test = Sample(test, _test_options(self.train.options, test_options))
            if not callable(test):
                _aligned(problem, self.test)  # A mistake should not wait for the designs.
        elif test_options:
            raise ValueError("test_options go with the rows of test=, which is missing")
        elif folds is not None:
            if callable(states):
                raise ValueError("folds need an array of states; a sampler gives unseen states without them")
            self.train, count = _aligned(problem, self.train)
            self.blocks = _blocks(count, folds, self.train.options.get("weights"))
        elif hold_out and not callable(states):
            whole, count = _aligned(problem, self.train)
            if count < 4:
                raise ValueError(f"{count} states are too few to hold some out: pass test=")
            order = np.random.default_rng(0).permutation(count)
            self.test, self.train = (whole.rows(np.sort(rows)) for rows in np.split(order, [count // 4]))

    @property
    def senders(self) -> int:
        """How many `senders` were listed, or 0."""
        return len(self.train.options.get("senders", ()))

    @property
    def fewest_states(self) -> int:
        """The fewest states that any of its designs has."""
        return States(self.problem, self.train.states).count - max(map(len, self.blocks), default=0)

    def for_each_sender(self, size: Any) -> Any:
        """A whole number stands for that size at every sender."""
        return (size,) * self.senders if self.senders and isinstance(size, int | np.integer) else size

    def design(self, sample: Sample, size: Any = None, **changes: Any) -> Quantizer:
        # With few states, compiling is much of the work, so a fold's table takes the shapes of the one on all states.
        if (
            self.blocks
            and isinstance(size, int)
            and size <= length(sample.states) < length(self.train.states) <= FEW_STATES
        ):
            sample = sample.padded(length(self.train.states))
        return design(self.problem, sample.states, size, **self.options | sample.options | changes)

    def evaluate(self, quantizer: Quantizer, sample: Sample, **changes: Any) -> Report:
        shared = {name: self.options.get(name) for name in ("key", "link")}
        return evaluate(quantizer, sample.states, **shared | sample.options | changes)

    def points(
        self,
        build: Callable[[Sample], dict[Key, Quantizer]],
        score: Callable[[Quantizer, Sample], Report] | None = None,
    ) -> dict[Key, Point]:
        """What `build` makes of the training states, and its reports. With folds it is also built without each one."""
        score = score or self.evaluate
        reports = []
        for at, block in enumerate(self.blocks):
            rest = self.train.rows(np.concatenate(self.blocks[:at] + self.blocks[at + 1 :]))
            held_out = self.train.rows(block)
            reports.append({key: score(quantizer, held_out) for key, quantizer in build(rest).items()})
        quantizers = build(self.train)
        if not self.blocks:
            return {key: Point(quantizer, score(quantizer, self.test)) for key, quantizer in quantizers.items()}
        weights = self.train.options.get("weights")
        masses = [len(rows) if weights is None else np.asarray(weights)[rows].sum(dtype=float) for rows in self.blocks]
        return {
            key: Point(quantizer, pooled(score(quantizer, self.train), [fold[key] for fold in reports], masses))
            for key, quantizer in quantizers.items()
        }


def _test_options(training: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given or {}, dict) or (given or {}).keys() - set(ROW_BY_ROW):
        found = list(given) if isinstance(given, dict) else type(given).__name__
        raise ValueError(f"test_options is a dict with keys among {ROW_BY_ROW}, got {found}")
    given = {name: value for name, value in (given or {}).items() if value is not None}
    if "senders" in training.keys() - given.keys() or "observations" in training.keys() - given.keys():
        name = "senders" if "senders" in training else "observations"
        raise ValueError(
            f"a design with {name} needs those of the test states too: pass test_options={{{name!r}: ...}}"
        )
    return given


def _aligned(problem: Problem, sample: Sample) -> tuple[Sample, int]:
    """The sample as checked arrays that all have the same number of rows, and that number."""
    source = States(problem, sample.states, sample.options.get("weights"))
    source.check()

    def beside(value: Tree, name: str) -> Tree:
        source.beside(States(None, value, name=name)).check()
        return as_states(value, name)

    options = {
        name: [beside(view, f"views of sender {at}") for at, view in enumerate(value)]
        if name == "senders"
        else beside(value, name)
        for name, value in sample.options.items()
    }
    return Sample(source.data, options), source.count


def _blocks(count: int, folds: int, weights: Sequence[float] | None) -> list[np.ndarray]:
    """Consecutive rows for each fold, so that neighbours in time are held out together."""
    if check_count("folds", folds, least=2) > count:
        raise ValueError(f"cannot make {folds} folds of {count} states")
    blocks = np.array_split(np.arange(count), folds)
    for rows in blocks if weights is not None else ():
        if not np.asarray(weights)[rows].any():
            raise ValueError(f"rows {rows[0]} to {rows[-1]} make a fold and all have weight 0: leave those states out")
    return blocks
