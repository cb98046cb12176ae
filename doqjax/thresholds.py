"""The thresholds of an encoder that reads one number."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from doqjax.codes import Table
from doqjax.encoders import BestUtility, Priced, encode_block
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import map_states
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.engine.scoring import Pairs, table
from doqjax.engine.states import as_states
from doqjax.links import Link
from doqjax.objective import WORST
from doqjax.trees import Tree, pytree, replace

PROBES = 2**17
"""The numbers in each of two grids. The first has 256 to an octave in float32, and the second fills the intervals."""
BLACK_BOX_PROBES = 2**9
MOST = 2**12
"""The most intervals that are listed. A periodic utility has no end of them."""
ROUNDINGS = 4
"""Two values that differ by no more roundings than this are tied."""
HUGE = 1e15
"""Beyond this, the square of a state is near the end of float32, and a value that is not finite is an overflow."""
BLOCK = 2**11

Numbers = Float[np.ndarray, " points"]


class Intervals(NamedTuple):
    """A number from `thresholds[i - 1]` up to, but not including, `thresholds[i]` is sent as `indices[i]`."""

    thresholds: Float[np.ndarray, " intervals-1"]
    indices: Int[np.ndarray, " intervals *parts"]


class NoThresholds(ValueError):
    """The encoder is sound, and no list of thresholds describes it."""


def thresholds_of(quantizer: Any, *, low: Any = None, high: Any = None, state: Tree | None = None) -> Intervals:
    """The rising thresholds of an encoder that reads one number, and the index of each interval.

    An index may have several intervals, or none. They are found by search, which can miss an interval that has the
    same index on both sides, and is narrower than the steps of both grids.
    """
    layout = input_layout(quantizer, state)
    if not reads_one_number(layout):
        raise NoThresholds(f"thresholds need an encoder that reads one real number, and this reads {sum(layout.sizes)}")
    if not (low is None or high is None or low < high) or any(np.isnan(end) for end in (low or 0, high or 0)):
        raise ValueError(f"low must be less than high, got {low} and {high}")
    line = _Line(quantizer, layout, low, high)
    points = line.grid()
    thresholds = _intervals(line, points).thresholds
    return _intervals(line, np.union1d(points, line.between(thresholds)))


def input_layout(quantizer: Any, state: Tree | None) -> Layout:
    """One input of the encoder, from an example, or else as the design saw it, unless it is one number."""
    if state is not None:
        return quantizer.inputs_from(jax.tree.map(lambda leaf: leaf[None], as_states(state))).layout
    if quantizer.inputs is not None:
        return quantizer.inputs
    if quantizer.problem is not None and quantizer.problem.definition.state_shape in ((), (1,)):
        is_complex = any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(quantizer.code))
        return Layout.of(np.zeros(quantizer.problem.definition.state_shape, complex if is_complex else float))
    raise NoThresholds("this quantizer has seen no states: pass an example of one as state=")


def reads_one_number(layout: Layout) -> bool:
    return layout.sizes == [1]


class _Line:
    """The numbers that an encoder may read, and what it makes of them."""

    def __init__(self, quantizer: Any, layout: Layout, low: Any, high: Any) -> None:
        self.quantizer, self.probes = quantizer, PROBES
        self.model = quantizer.model(layout) if quantizer.encoder.needs_model else None
        self.layout = self.model.state if self.model else layout
        self.dtype = self.layout.leaves[0].dtype
        if self.model and self.model.traits.black_box:
            if low is None or high is None:
                raise NoThresholds("a black box is called only between bounds: pass low= and high= to thresholds")
            self.probes = BLACK_BOX_PROBES
        info: Any = np.finfo(self.dtype) if self.dtype.kind == "f" else np.iinfo("int32")
        least, most = (
            (0, 1) if self.dtype.kind == "b" else (float(info.min) * (self.dtype.kind != "u"), float(info.max))
        )
        # Beyond its outermost centre a nearest neighbour stays the same, until rounding makes all distances equal.
        if (
            centres := getattr(quantizer.encoder, "centroids", getattr(quantizer.encoder, "categories", None))
        ) is not None:
            least, most = float(centres.min()), float(centres.max())
        self.low, self.high = (
            np.clip(d if end is None else end, least, most) for end, d in [(low, least), (high, most)]
        )

    def _inside(self, numbers: np.ndarray) -> Numbers:
        return np.unique(np.clip(numbers, self.low, self.high).astype(self.dtype))

    def grid(self) -> Numbers:
        """Numbers of every size, and those that the quantizer holds, near which a narrow utility peaks."""
        ends = np.array([self.low, self.high], self.dtype if self.dtype.kind == "f" else "float32")
        shares = np.linspace(0, 1, self.probes)
        first, last = _ranks(ends).astype(float)
        spread = _numbers(first * (1 - shares[1:-1]) + last * shares[1:-1], ends.dtype)
        held = [np.ravel(leaf).real[:MOST] for leaf in jax.tree.leaves((self.quantizer.code, self.quantizer.encoder))]
        own = [numbers[np.isfinite(numbers)] for numbers in held]
        even = self.low * (1 - shares) + self.high * shares if self.high / 2 - self.low / 2 < HUGE else []
        return self._inside(np.concatenate([ends, spread, even, *own], dtype=float))

    def between(self, thresholds: Numbers) -> Numbers:
        """As many even steps in each interval, and in the same span again on both sides."""
        edges = thresholds[abs(thresholds) < HUGE].astype(float)
        if len(edges):
            span = np.ptp(edges) or abs(edges[0])
            edges = np.r_[edges[0] - span, edges, edges[-1] + span]
            edges = np.interp(np.linspace(0, len(edges) - 1, self.probes), np.arange(len(edges)), edges)
        return self._inside(edges)

    def _states(self, points: Numbers) -> Tree:
        return self.layout.structure.unflatten([points.reshape(-1, *self.layout.leaves[0].shape)])

    def _mapped(self, encoder: Any, model: Any, code: Any, points: Numbers) -> np.ndarray:
        """Pieces of one size share one compiled program."""
        size = min(BLOCK, self.probes // 8)
        pieces = np.pad(points, (0, -len(points) % size), "edge").reshape(-1, size)
        shared = jax.device_put((encoder, model, code))
        with reporting(self.quantizer.problem):
            results = [map_states(shared, self._states(piece), function=encode_block, block=size) for piece in pieces]
            return np.concatenate(results)[: len(points)]

    def encode(self, points: Numbers) -> Int[np.ndarray, "points *parts"]:
        """-1 stands for a number that `Quantizer.encode` refuses."""
        quantizer, problem = self.quantizer, self.quantizer.problem
        indices = self._mapped(quantizer.encoder, self.model, quantizer.code, points)
        if problem is not None and problem.definition.check and not quantizer.observes:
            for mask in problem.bind(problem.definition.check)(self._states(points)).values():
                indices[np.reshape(mask, (len(points), -1)).any(1) if np.ndim(mask) else bool(mask)] = -1
        return indices

    def values(self, indices: np.ndarray, points: Numbers) -> Float[np.ndarray, "points indices"] | None:
        """What the encoder maximises, if rounding can blur it over whole intervals."""
        encoder, code = self.quantizer.encoder, self.quantizer.code
        model = self.model and replace(self.model, factors=None)
        if isinstance(encoder, BestUtility | Priced):
            return self._mapped(encoder, model, _Values(code.decisions), points)[:, indices]
        if model and isinstance(code.sizes, tuple):  # A search through parts.
            return self._mapped(BestUtility(), model, _Values(self.quantizer.decode(indices)), points)
        return None


@pytree
class _Values(Table):
    """A table whose search returns the value of every index in place of the best one."""

    def search(self, model: Model, pairs: Pairs, block: Tree, link: Link, tolls: Array | None = None) -> Array:
        return self.best(link.expected(table(pairs, self.rows(model), block)), tolls)

    def best(self, values: Array, tolls: Array | None) -> Array:
        return values if tolls is None else values - tolls[:, None]


def _ranks(numbers: np.ndarray) -> Int[np.ndarray, " points"]:
    """Whole numbers in the same order, which differ by 1 for neighbouring floats."""
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64)
    return abs(numbers).view(f"i{numbers.itemsize}").astype(np.int64) * np.where(numbers < 0, -1, 1)


def _numbers(ranks: np.ndarray, dtype: np.dtype) -> Numbers:
    if dtype.kind != "f":
        return ranks.astype(dtype)
    return np.copysign(abs(ranks).astype(f"i{dtype.itemsize}").view(dtype), ranks).astype(dtype)


def _changes(indices: np.ndarray) -> Bool[np.ndarray, " points-1"]:
    return (indices[1:] != indices[:-1]).any(tuple(range(1, indices.ndim)))


def _bisected(line: _Line, points: Numbers) -> tuple[Numbers, np.ndarray]:
    """Add points until the index changes only between neighbouring numbers. Those that are refused are left out."""
    ranks, indices = _ranks(points), line.encode(points)
    while len(gaps := np.flatnonzero(_changes(indices) & (ranks[:-1] + 1 < ranks[1:]))):
        if len(gaps) > PROBES // 4:
            raise _too_many()
        middles = (ranks[gaps] >> 1) + ((ranks[gaps + 1] + 1) >> 1)
        middles = np.clip(middles, ranks[gaps] + 1, ranks[gaps + 1] - 1)
        indices = np.insert(indices, gaps + 1, line.encode(_numbers(middles, line.dtype)), 0)
        ranks = np.insert(ranks, gaps + 1, middles)
    accepted = indices.reshape(len(indices), -1).min(1) >= 0
    if not accepted.any():
        raise NoThresholds(f"the encoder accepts no number from {line.low:g} to {line.high:g}")
    return _numbers(ranks[accepted], line.dtype), indices[accepted]


def _ties(line: _Line, points: Numbers, choices: np.ndarray, chosen: np.ndarray) -> Callable[[int, int, int], bool]:
    """A test of whether a choice is as good as the chosen one, within rounding, on a stretch of the points."""
    least = isinstance(line.quantizer.encoder, Priced)  # Its worths are differences of numbers of about size 1.
    packed = []
    for first in range(0, len(points), BLOCK):
        numbers, own = points[first : first + BLOCK], chosen[first : first + BLOCK, None]
        with np.errstate(all="ignore"):
            if (values := line.values(choices, numbers)) is None:
                return lambda choice, start, stop: bool((chosen[start:stop] == choice).all())
            best = np.take_along_axis(values, own, 1)
            tied = (values == best) | (
                abs(best - values) <= ROUNDINGS * np.finfo(values.dtype).eps * (abs(best) + least)
            )
            overflows = ~np.isfinite(values) | (least & (values <= WORST))
            tied |= (overflows.any(1) & (abs(numbers) > HUGE))[:, None]
        packed.append(np.packbits(tied, 1, bitorder="little"))
    bits = np.concatenate(packed)
    return lambda choice, start, stop: bool((bits[start:stop, choice // 8] >> choice % 8 & 1).all())


def _intervals(line: _Line, points: Numbers) -> Intervals:
    """Far out, and where a utility underflows, only rounding tells the indices apart. A neighbour then serves."""
    points, indices = _bisected(line, points)
    starts = np.r_[0, np.flatnonzero(_changes(indices)) + 1]
    choices, of_run = np.unique(indices[starts], axis=0, return_inverse=True)
    if len(choices) > MOST:
        raise _too_many()
    stops = np.r_[starts[1:], len(points)]
    serves = _ties(line, points, choices, np.repeat(of_run.ravel(), stops - starts))
    kept: list[tuple[int, int]] = []
    for choice, start, stop in zip(of_run.ravel().tolist(), starts.tolist(), stops.tolist(), strict=True):
        if not (kept and serves(kept[-1][0], start, stop)):
            while kept and serves(choice, kept[-1][1], start):
                start = kept.pop()[1]
            kept.append((choice, start))
    if len(kept) > MOST:
        raise _too_many()
    order, firsts = np.array(kept).T
    return Intervals(points[firsts[1:]], choices[order])


def _too_many() -> NoThresholds:
    return NoThresholds(f"this encoder has more than {MOST} intervals: pass low= and high= to list some of them")
