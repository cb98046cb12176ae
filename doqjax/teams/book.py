"""A team's code as its solver sees it: one joint table, or a table of entries for each sender."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from doqjax.engine import noise
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Flat, Model, feasible
from doqjax.engine.scoring import Cells, Rows, cell_sums, spread
from doqjax.parts.code import Decoder, Parts
from doqjax.parts.structure import Structure
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar, pytree, readable, replace, static

Tables = Float[Array, "parts entries dim"]
"""In multiples of `Book.unit`. A smaller table leaves its last rows and columns unused."""

POOL = 256
"""The candidates that entries start from."""
LONG = 32
"""Longer decisions are quicker to fetch and to score in rows than in columns."""


@jax.custom_vjp
def _fetched(table: Rows, rows: Cells) -> Float[Array, "dim states"]:
    return jnp.take(table, rows, 0, mode="clip").T if table.shape[1] > LONG else spread(table, rows)


# An accelerator must add the slopes in the same order in every run.
_fetched.defvjp(
    lambda table, rows: (_fetched(table, rows), (table, rows)),
    lambda kept, slopes: (cell_sums(slopes, kept[1], len(kept[0])), None),
)


@pytree
class Book:
    candidates: Float[Array, "parts candidates dim"]
    unit: Float[Array, "parts dim"]
    decoder: Decoder | None  # None for a joint table.
    sizes: tuple[int, ...] = static()
    columns: tuple[tuple[int, ...], ...] = static(default=())  # Each part's coordinates in the decoder's point.
    apart: bool = static(default=True)  # Each entry can be kept feasible by itself.
    is_finite: bool = static(default=False)  # The candidates are all that there is.

    @property
    def is_joint(self) -> bool:
        return self.decoder is None

    @property
    def length(self) -> int:
        """The rows of the longest table."""
        return math.prod(self.sizes) if self.is_joint else max(self.sizes)

    def is_differentiable(self, model: Model) -> bool:
        return model.traits.differentiable and not self.is_finite

    def joint_index(self, indices: Int[Array, "senders *states"]) -> Int[Array, "*states"]:
        return sum(own * math.prod(self.sizes[at + 1 :]) for at, own in enumerate(indices))  # type: ignore[return-value]

    def rows(self, indices: Int[Array, "senders *states"]) -> Int[Array, "parts *states"]:
        return self.joint_index(indices)[None] if self.is_joint else indices

    def entries(self, tables: Tables, indices: Any) -> Float[Array, "parts dim states"]:
        return jnp.stack([_fetched(*pair) for pair in zip(tables, self.rows(indices), strict=True)])

    def _point(self, entries: Float[Array, "parts dim"]) -> Array:
        own = [(entry * unit)[: len(at)] for entry, unit, at in zip(entries, self.unit, self.columns, strict=True)]
        places = np.concatenate(self.columns)
        if len(set(places)) < len(places):
            return sum(own)  # type: ignore[return-value]
        return jnp.concatenate(own) if (np.diff(places) > 0).all() else jnp.concatenate(own)[np.argsort(places)]

    def _slices(self, point: Any) -> Any:
        width = max(map(len, self.columns))
        return point[..., np.array([np.resize(at, width) for at in self.columns])]

    def decision(self, model: Model, entries: Float[Array, "parts dim"]) -> Flat:
        if self.decoder is None:
            return entries[0] * self.unit[0]
        return (self.decoder.finish if self.apart else self.decoder)(self._point(entries))

    def project(self, model: Model, tables: Tables) -> Tables:
        if self.decoder is None:
            return jax.vmap(model.project)(tables[0] * self.unit)[None] / self.unit
        if not self.apart:
            return tables
        project = self.decoder.project
        return jax.vmap(lambda entries: self._slices(project(self._point(entries))) / self.unit, 1, 1)(tables)

    def code(self, tables: Tables) -> Parts:
        assert self.decoder
        scaled = np.asarray(tables) * np.asarray(self.unit)[:, None]
        entries = np.zeros((*scaled.shape[:2], sum(self.decoder.point.sizes)), scaled.dtype)
        for part, at in enumerate(self.columns):
            entries[part][:, at] = scaled[part, :, : len(at)]
        return Parts(jnp.zeros_like(entries[0, 0]), jnp.asarray(entries), self.decoder, self.sizes)


def _pool(work: WorkingSet) -> np.ndarray:
    """The optima of random states, and whatever else the working set would try."""
    optima = readable(work.optima)[0, :, :POOL].T
    return optima if work.extras is None else np.concatenate([optima[: POOL // 2], readable(work.extras)[: POOL // 2]])


def joint_book(work: WorkingSet, sizes: tuple[int, ...], members: Rows | None) -> Book:
    unit = readable(work.unit)[None]
    return Book(
        (_pool(work) if members is None else members)[None] / unit, unit, None, sizes, is_finite=members is not None
    )


def book_in_parts(work: WorkingSet, structure: Structure) -> Book:
    own, decoder, parts = structure.masks.own > 0, structure.decoder, len(structure.sizes)
    columns = tuple(tuple(np.flatnonzero(mask).tolist()) for mask in own)
    groups = np.array(work.model.traits.groups)
    apart = structure.kind == "rule" or (
        structure.kind == "product" and sum(len(set(groups[m])) for m in own) == len(set(groups))
    )
    book = Book(None, None, decoder, structure.sizes, columns, apart)  # type: ignore[arg-type]
    if structure.kind == "rule":
        points = readable(_samples(structure.space, work.seed, point=decoder.point))
        _check_rule(work.model, decoder, points)
        gaps = book._slices(abs(points[1:] - points[:-1]))
        unit = np.broadcast_to(np.median(gaps.mean(-1), 0)[:, None], gaps.shape[1:])
        unit = np.where(unit > 0, unit, 1)
    else:
        points, unit = _pool(work), book._slices(readable(work.unit))
    if structure.kind == "sum":
        points = points.mean(0) / parts + (points - points.mean(0)) / parts**0.5
    return replace(book, candidates=np.moveaxis(book._slices(points) / unit, 0, 1), unit=unit)


@compiled
def _samples(space: Any, seed: Scalar, *, point: Any) -> Array:
    keys = jax.random.wrap_key_data(noise.bits(seed, (POOL, 2)), impl="threefry2x32")
    return jax.vmap(lambda key: point.ravel(space.sample(key)))(keys)


@compiled
def _finished(decoder: Decoder, points: Array) -> Rows:
    return jax.vmap(decoder.finish)(points)


def _check_rule(model: Model, decoder: Decoder, points: Any) -> None:
    decisions = readable(_finished(decoder, points))
    decisions = decisions[np.isfinite(decisions).all(1)]
    if not len(decisions):
        raise ValueError("the rule returns NaN for every choice of entries that was tried")
    if abs(readable(feasible(model, decisions)) - decisions).max() > 2e-3 * abs(decisions).max():
        raise ValueError("the rule leaves the problem's space: scale or project what it returns")
