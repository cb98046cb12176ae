"""How many decisions, or bits, are enough."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from doqjax.analysis.pooling import frame
from doqjax.analysis.report import Report
from doqjax.analysis.splits import Point, Sample, Study
from doqjax.checks import check_count, check_positive
from doqjax.codes import Table
from doqjax.designer import SpareDecisions
from doqjax.encoders import BestUtility
from doqjax.problem import Problem
from doqjax.progress import progress_bar
from doqjax.quantizer import Quantizer
from doqjax.task import MAX_SIZE
from doqjax.trees import Tree, length, replace, take


def messages(quantizer: Quantizer) -> int:
    """How many different things the receiver can be told: M for a table, and otherwise far more than can be listed."""
    return math.prod(map(int, np.atleast_1d(quantizer.code.sizes)))


def bits_of(quantizer: Any) -> float:
    """The bits that a code in parts or a team sends in all, or log₂ M for a table."""
    return float(quantizer.bits) if isinstance(quantizer.code.sizes, tuple) else math.log2(len(quantizer))


def names_of(sizes: Sequence[Any]) -> list[int | str]:
    """A short name for each size, such as 16, "8x4" or "Sum 256^4". Different sizes get different names."""

    def short(size: Any) -> int | str:
        kind, each = (f"{type(size).__name__} ", size.sizes) if hasattr(size, "sizes") else ("", size)
        if not isinstance(each, tuple):
            return each
        return kind + (f"{each[0]}^{len(each)}" if len(each) > 3 and len(set(each)) == 1 else "x".join(map(str, each)))

    names, firsts = list(map(short, sizes)), list(map(sizes.index, sizes))
    return [name if names.index(name) == at else f"{name} ({at + 1})" for name, at in zip(names, firsts, strict=True)]


class Sweep(list[Point]):
    """A `(quantizer, report)` pair for each size, in the order asked for. It prints as a table.

    Attributes:
        sizes: The sizes that were asked for, or in a sweep over bits, those.
        by: "size" or "bits".
    """

    def __init__(self, points: Iterable[Point], sizes: Sequence[Any] | None = None, by: str = "size") -> None:
        super().__init__(points)
        self.sizes, self.by = [len(point.quantizer) for point in self] if sizes is None else list(sizes), by

    @property
    def bits(self) -> list[float]:
        """The bits of each quantizer, over all its parts and senders: log₂ M for a table."""
        return [bits_of(point.quantizer) for point in self]

    def _smallest(self, relative_loss: float) -> int:
        for at in sorted(range(len(self)), key=lambda at: messages(self[at].quantizer)):
            if _is_within(self[at].report, relative_loss):
                return at
        least = min(point.report.relative_loss for point in self)
        raise ValueError(f"no size in this sweep loses {relative_loss:g} or less; the least is {least:g}")

    def size_for(self, relative_loss: float) -> Any:
        """M(σ): the smallest of `sizes` within this loss, which is a fraction."""
        return self.sizes[self._smallest(relative_loss)]

    def compression_rate(self, relative_loss: float, reference: float = 0.01) -> float:
        """γ(σ) = M(1%) / M(σ), where M counts decisions even in a sweep over bits."""
        fine, coarse = (messages(self[self._smallest(loss)].quantizer) for loss in (reference, relative_loss))
        return fine / coarse

    def to_frame(self) -> Any:
        """A pandas frame with a row for each size."""
        return frame({name: point.report for name, point in zip(names_of(self.sizes), self, strict=True)}, self.by)

    def __repr__(self) -> str:
        return str(self.to_frame().to_string())

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html())


def _is_within(report: Report, relative_loss: float) -> bool:
    if np.isnan(report.relative_loss):
        raise ValueError("U(g) is 0 for every state, so a relative loss has no meaning: compare a sweep's mean_regret")
    if report.relative_loss <= relative_loss and not report.settled:
        raise ValueError(
            f"the search for U(g) has not settled, so a loss of at least {report.relative_loss:g} may exceed "
            f"{relative_loss:g}: give the Problem an optimum, or pass optima="
        )
    return bool(report.relative_loss <= relative_loss)


def _listed(sizes: Any, bits: Any) -> tuple[list[Any], str]:
    """The sizes or the bits, checked, and which of the two they are."""
    if (sizes is None) == (bits is None):
        raise ValueError("give either sizes, such as [2, 4, 8], or bits=, such as [8, 16, 32]")
    given, by = (sizes, "size") if bits is None else (bits, "bits")
    if not isinstance(given, Iterable) or not (given := list(given)):
        raise ValueError(f"expected a list of {'sizes' if bits is None else 'bits'}, such as [2, 4, 8], got {given!r}")

    def checked(size: Any) -> Any:
        if isinstance(size, tuple | list):
            return tuple(map(checked, size))
        return size if hasattr(size, "sizes") else check_count("a size" if bits is None else "bits", size)

    return [checked(size) for size in given], by


def _design(study: Study, sample: Sample, size: Any, by: str, **changes: Any) -> Quantizer:
    with warnings.catch_warnings(action="ignore", category=SpareDecisions):
        return study.design(sample, **{by: size if by == "bits" else study.for_each_sender(size)}, **changes)


def _no_worse(study: Study, sample: Sample, larger: Quantizer, smaller: Quantizer) -> Quantizer:
    """A table of the larger size that loses no more on the sample than the smaller one."""

    def loss(quantizer: Quantizer) -> Any:
        return study.evaluate(quantizer, sample).loss(study.options.get("objective", "mean"))

    assert larger.info and smaller.info
    # A clear gain on the working set needs no pass over all the states to confirm it.
    if larger.info.history[-1] < 0.98 * smaller.info.history[-1] or loss(larger) <= (bar := loss(smaller)):
        return larger
    larger = _design(study, sample, len(larger), "size", init=smaller)
    if loss(larger) <= bar:
        return larger
    added = take(larger.decisions, slice(len(smaller), None))
    joined = jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), smaller.decisions, added)
    return replace(larger, code=Table(joined))


def sweep(
    problem: Problem,
    states: Tree,
    sizes: Iterable[Any] | None = None,
    *,
    bits: Iterable[Any] | None = None,
    test: Tree | None = None,
    test_options: dict[str, Any] | None = None,
    folds: int | None = None,
    **options: Any,
) -> Sweep:
    """Design for each size, and report on `test`, on folds, or else on `states`.

    For tables without a link, a limit, observations or senders, the loss on `states` never rises with size.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0, or a sampler `(key, n) -> states`.
        sizes: Each is a `size` of `design`. With `senders`, a whole number is the size at every sender.
        bits: In place of `sizes`, a list of the `bits` of `design`.
        test: States to report on, or a sampler.
        test_options: The "senders", "observations", "optima" and "weights" of `test`, row by row.
        folds: In place of `test`, cut the states into this many consecutive blocks, and judge each block by a design
            on the others. The quantizers that are returned are designed on all the states.
        **options: Any other argument of `design`. The `link` also applies to the reports.

    Returns:
        A list of `(quantizer, report)`, with `.to_frame()` and `.size_for(loss)`.

    Example:
        >>> doq.sweep(problem, states, [1, 2, 4], objective="relative").size_for(0.01)
        4
    """
    asked, by = _listed(sizes, bits)
    study = Study(problem, states, options, test, test_options, folds, hold_out=False)
    is_ordered = by == "size" and all(isinstance(size, int) for size in asked)
    places = sorted({asked.index(size) for size in asked}, key=lambda at: asked[at] if is_ordered else at)

    def build(sample: Sample) -> dict[int, Quantizer]:
        found, last = {}, None
        for at in places:
            quantizer = _design(study, sample, asked[at], by)
            grows = is_ordered and isinstance(quantizer.encoder, BestUtility)
            found[at] = last = _no_worse(study, sample, quantizer, last) if grows and last is not None else quantizer
            bar.update()
        return found

    with progress_bar("sweeping", len(places) * (1 + len(study.blocks))) as bar:
        points = study.points(build)
    return Sweep((points[asked.index(size)] for size in asked), asked, by)


def _tables(study: Study, max_size: int) -> list[int]:
    """Every size that a table could have."""
    members, senders = study.problem.members, max(1, study.senders)
    cells = min(MAX_SIZE, study.fewest_states)
    largest = min(check_count("max_size", max_size), max_size if members is None else length(members))
    sizes = [size for size in range(1, min(largest, cells) + 1) if size**senders <= cells]
    link = study.options.get("link", 0)
    links = link if study.senders and isinstance(link, list | tuple) else [link]
    if any(np.ndim(each) for each in links):
        raise ValueError("a matrix as the link fixes the size: give the chance that a bit is flipped")
    return [size for size in sizes if size.bit_count() == 1] if any(links) else sizes


def smallest(
    problem: Problem,
    states: Tree,
    *,
    relative_loss: float,
    max_size: int = 1024,
    sizes: Iterable[Any] | None = None,
    bits: int | Iterable[Any] | None = None,
    test: Tree | None = None,
    test_options: dict[str, Any] | None = None,
    folds: int | None = None,
    **options: Any,
) -> Quantizer:
    """The smallest quantizer within `relative_loss` on `test`, on folds, or else on a random quarter held out.

    Sizes double until one is enough, and are then bisected, so the loss is taken to fall with size.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0, or a sampler `(key, n) -> states`.
        relative_loss: The most that may be lost, as a fraction.
        max_size: The largest table to try, at each sender. Over a link that flips bits, sizes are powers of two.
        sizes: In place of every table up to `max_size`, the sizes or codes to choose from, smallest first.
        bits: Search for the fewest bits, up to this number or among those of this rising list.
        test: States to judge on, or a sampler.
        test_options: The "senders", "observations", "optima" and "weights" of `test`, row by row.
        folds: In place of `test`, judge on this many consecutive blocks, as `sweep` does.
        **options: Any other argument of `design`. The `objective` is "relative" unless it is given.

    Example:
        >>> len(doq.smallest(problem, states, relative_loss=0.01))
        3
    """
    check_positive("relative_loss", relative_loss, or_zero=True)
    study = Study(problem, states, {"objective": "relative"} | options, test, test_options, folds, hold_out=True)
    if bits is not None and not isinstance(bits, Iterable):
        bits = range(1, check_count("bits", bits) + 1)
    choices, by = _listed(_tables(study, max_size) if sizes is bits is None else sizes, bits)
    if all(isinstance(size, int) for size in choices):
        choices = sorted(set(choices))

    def attempt(size: Any) -> Point:
        return study.points(lambda sample: {0: _design(study, sample, size, by)})[0]

    too_small, enough, place, found = 0, 0, 1, None  # Places among the choices count from 1.
    while found is None or enough - too_small > 1:
        quantizer, report = attempt(size := choices[place - 1])
        if _is_within(report, relative_loss):
            enough, found = place, quantizer
        elif place == len(choices):
            unit = "bits" if by == "bits" else "decisions"
            raise ValueError(
                f"no size up to {size} loses {relative_loss:g} or less; {size} {unit} lose {report.relative_loss:g}"
            )
        else:
            too_small = place
        place = min(2 * place, len(choices)) if found is None else (too_small + enough) // 2
    return found
