"""How many decisions are enough."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.report import Report, frame
from doqjax.checks import check_count, check_positive
from doqjax.codes import Table
from doqjax.designer import SpareDecisions, design
from doqjax.engine.devices import gather
from doqjax.engine.states import States
from doqjax.problem import Problem
from doqjax.progress import progress_bar
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree, length, replace, take


class Point(NamedTuple):
    quantizer: Quantizer
    report: Report


class Sweep(list[Point]):
    """A `(quantizer, report)` pair for each size, in the order asked for."""

    @property
    def sizes(self) -> list[int]:
        return [len(point.quantizer) for point in self]

    def size_for(self, relative_loss: float) -> int:
        """M(σ): the smallest of the sizes within this loss."""
        enough = [len(quantizer) for quantizer, report in self if report.relative_loss <= relative_loss]
        if not enough:
            least = min(point.report.relative_loss for point in self)
            raise ValueError(f"no size in this sweep loses {relative_loss:g} or less; the least is {least:g}")
        return min(enough)

    def compression_rate(self, relative_loss: float, reference: float = 0.01) -> float:
        """γ(σ) = M(1%) / M(σ)."""
        return self.size_for(reference) / self.size_for(relative_loss)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each size."""
        return frame({len(quantizer): report for quantizer, report in self}, "size")

    def __repr__(self) -> str:
        return str(self.to_frame().to_string())

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html())


def _quiet_design(problem: Problem, states: Tree, size: int, **options: Any) -> Quantizer:
    with warnings.catch_warnings(action="ignore", category=SpareDecisions):
        return design(problem, states, size, **options)


def sweep(problem: Problem, states: Tree, sizes: Iterable[int], *, test: Tree | None = None, **options: Any) -> Sweep:
    """Design for each size, and report on `test` or else on `states`. `options` go to `design`.

    Without a limit or observations, the loss on `states` never rises with size.
    """
    sizes = [check_count("a size", size) for size in sizes]
    seen = {name: options.get(name) for name in ("weights", "observations", "link")}
    if test is not None and seen["observations"] is not None:
        raise ValueError("test cannot be combined with observations; evaluate each quantizer with its own")
    plain = all(options.get(name) is None for name in ("observations", "link", "constraint", "max_entropy"))

    def loss(quantizer: Quantizer) -> Any:
        return evaluate(quantizer, states, **seen).loss(options.get("objective", "mean"))

    def no_worse(larger: Quantizer, smaller: Quantizer) -> Quantizer:
        assert larger.info and smaller.info
        # A clear gain on the working set needs no pass over all the states to confirm it.
        if larger.info.history[-1] < 0.98 * smaller.info.history[-1] or loss(larger) <= (bar := loss(smaller)):
            return larger
        larger = _quiet_design(problem, states, len(larger), **options | {"init": smaller})
        if loss(larger) <= bar:
            return larger
        added = take(larger.decisions, slice(len(smaller), None))
        return replace(
            larger, code=Table(jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), smaller.decisions, added))
        )

    points: dict[int, Point] = {}
    last = None
    with progress_bar("sweeping", len(set(sizes))) as bar:
        for size in sorted(set(sizes)):
            quantizer = _quiet_design(problem, states, size, **options)
            last = no_worse(quantizer, last) if plain and last else quantizer
            report = evaluate(last, states, **seen) if test is None else evaluate(last, test, link=seen["link"])
            points[size] = Point(last, report)
            bar.update()
    return Sweep(points[size] for size in sizes)


def hold_out(problem: Problem, states: Tree) -> tuple[Tree, Tree]:
    """Three quarters of the states to design on, and a random quarter to judge on. A sampler serves both."""
    if callable(states):
        return states, states
    source = States(problem, states)
    source.check()
    if source.count < 4:
        raise ValueError(f"{source.count} states are too few to hold some out: pass test=")
    order = np.random.default_rng(0).permutation(source.count)
    cut = source.count // 4
    return gather(source.data, np.sort(order[cut:])), gather(source.data, np.sort(order[:cut]))


def smallest(
    problem: Problem,
    states: Tree,
    *,
    relative_loss: float,
    max_size: int = 1024,
    test: Tree | None = None,
    **options: Any,
) -> Quantizer:
    """The smallest quantizer within `relative_loss` (a fraction) on `test`, or on a quarter held out.

    Sizes double until one is enough, and are then bisected. `options` go to `design`.
    """
    check_positive("relative_loss", relative_loss, or_zero=True)
    if test is None:
        states, test = hold_out(problem, states)
    largest = min(check_count("max_size", max_size), States(problem, states).count)
    largest = largest if problem.members is None else min(largest, length(problem.members))
    too_small, enough, size = 0, None, 1
    while enough is None or len(enough) - too_small > 1:
        quantizer = _quiet_design(problem, states, size, **{"objective": "relative"} | options)
        loss = evaluate(quantizer, test).relative_loss
        if loss <= relative_loss:
            enough = quantizer
        elif size == largest:
            raise ValueError(f"no size up to {size} loses {relative_loss:g} or less; {size} decisions lose {loss:g}")
        else:
            too_small = size
        size = min(2 * size, largest) if enough is None else (too_small + len(enough)) // 2
    return enough
