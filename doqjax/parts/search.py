"""The encoder of a code in parts: a beam search on the true utility, one part after another."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.engine import scoring
from doqjax.engine.hardware import fenced, hardware
from doqjax.engine.model import Model
from doqjax.engine.scoring import PerState, Rows, choose_in, per_state, per_state_fenced, pick, put
from doqjax.engine.slopes import finite
from doqjax.parts.code import PartCells, Parts, Point
from doqjax.trees import Tree, pytree, static

BeamPoints = Float[Array, "dim width states"]
BeamScores = Float[Array, "width states"]
Candidates = Float[Array, "slots width states"]

SCREENS = ("utility", "slopes", "alone")
"""How a part's entries are ranked for each place in the beam. The survivors are always scored by the utility.

"utility" scores every candidate. "slopes" predicts the scores from the gradient, in one matrix product.
"alone" adds what an entry gains at the centre, which is exact where the parts do not interact.
"""
GROUPS = 4
"""For each place in the beam. With fewer, too many good candidates push each other out."""
MEMORY = 0.5
"""The weight that a state's curvature keeps from one part to the next."""


class Beam(NamedTuple):
    cells: Int[Array, "parts width states"]
    points: BeamPoints
    scores: BeamScores
    slopes: BeamPoints | None
    # How far the scores fell short of the slopes' promise, and how far `bends` said that they would.
    shortfall: Float[Array, "2 states"] | None


@pytree
class BeamSearch:
    """The encoder. `bends` holds, for each entry, the mean amount by which a score falls short of its slope."""

    bends: Float[Array, "parts slots"]
    screen: str = static()
    width: int = static()
    sweeps: int = static()
    needs_model = True

    def block(self, model: Model, code: Parts) -> int:
        """States to encode at once."""
        _, slots, dimension = code.entries.shape
        held = max(4 * slots, 8 * max(dimension, model.dimension), len(code.sizes))
        if self.screen == "utility":
            held = max(held, min(slots, hardware().tile) * dimension)
        most = hardware().values // (held * self.width)
        return model.block(slots, dense=True) if len(code.sizes) == 1 else min(model.block(slots), scoring.padded(most))

    def cells(self, model: Model, code: Parts, block: Tree) -> PartCells:
        """Each state's indices, which are all -1 where every utility that was tried is NaN."""
        prepared, parts = model.prepared(block), len(code.sizes)
        if parts == 1:
            return scoring.choose(model.pairs, _alone(code, code.entries[0]), prepared).cells[None]
        search = _Search(self, model, code, prepared, per_state_fenced(model.features, block))
        beam = lax.fori_loop(1, parts * self.sweeps, search.extended, search.first())
        best = choose_in(beam.scores).cells
        return jnp.where(best < 0, -1, jnp.take_along_axis(beam.cells, best[None, None], 1, mode="clip")[:, 0])


class _Search(NamedTuple):
    """The search for one block of states."""

    settings: BeamSearch
    model: Model
    code: Parts
    prepared: Tree
    features: Tree

    def score(self, point: Point, features: Tree) -> Array:
        return score_of(self.model, self.code, point, features)

    def scored(self, cells: Array, points: BeamPoints, promised: BeamScores) -> Beam:
        """Empty places score NaN, or their copies would crowd out the others. The first place always counts."""
        if self.settings.screen == "slopes":
            scores, slopes = _each(jax.value_and_grad(self.score), points, self.features)
        else:
            scores, slopes = _each(self.score, points, self.features), None
        is_empty = jnp.isnan(promised) & (np.arange(len(promised)) > 0)[:, None]
        return Beam(
            cells, points, jnp.where(is_empty, jnp.nan, scores), None if slopes is None else finite(slopes), None
        )

    def first(self) -> Beam:
        """The first part's candidates are the same for all the states, so they are scored as a table is."""
        code, width = self.code, self.settings.width
        values = scoring.table(self.model.pairs, _alone(code, code.entries[0, : code.sizes[0]]), self.prepared)
        own, promised = _survivors(values, width)
        points = code.centre[:, None, None] + scoring.spread(code.entries[0], own)
        beam = self.scored(jnp.broadcast_to(own, (len(code.sizes), *own.shape)), points, promised)
        if beam.slopes is None:
            return beam
        rows = np.arange(width) % code.sizes[1]
        probes = code.entries[1, rows].T[..., None]
        missed = beam.scores + (beam.slopes * probes).sum(0) - _each(self.score, points + probes, self.features)
        return beam._replace(shortfall=_shortfall(missed, self.settings.bends[1, rows, None]))

    def extended(self, step: Array, beam: Beam) -> Beam:
        """Choose one part's entries, or in a later sweep choose them anew."""
        screen, width, parts = self.settings.screen, self.settings.width, len(self.code.sizes)
        part = step % parts
        entries, bends, size = pick((self.code.entries, self.settings.bends, jnp.asarray(self.code.sizes)), part)
        slots = max(self.code.sizes[self.settings.sweeps == 1 :])
        entries, bends = entries[:slots], bends[:slots]
        if self.settings.sweeps > 1:
            chosen = jnp.where(step < parts, 0, scoring.spread(entries, pick(beam.cells, part)))
            beam = beam._replace(points=beam.points - chosen)
        if screen == "slopes":
            values = _predicted(beam, entries, bends, size)
        else:
            if screen == "utility":
                values = every_score(self.score, entries, beam.points, self.features)
            else:
                values = (
                    scoring.table(self.model.pairs, _alone(self.code, entries), self.prepared)[:, None] + beam.scores
                )
            unused = (np.arange(len(entries)) >= size)[:, None, None] | _repeats(beam.cells, part)
            values = jnp.where(unused, jnp.nan, values)
        winners, promised = _survivors(values.reshape(-1, values.shape[-1]), width)
        own, parents = divmod(winners, width)
        cells, points = (jnp.take_along_axis(x, parents[None], 1, mode="clip") for x in (beam.cells, beam.points))
        cells, points = put(cells, own, part), points + scoring.spread(entries, own)
        if screen == "utility":
            return Beam(cells, points, promised, None, None)
        after = self.scored(cells, points, promised)
        if beam.shortfall is None:
            return after
        found = _shortfall(promised + bends[own] * _curvature(beam) - after.scores, bends[own])
        return after._replace(shortfall=MEMORY * beam.shortfall + found)


def _curvature(beam: Beam) -> PerState:
    assert beam.shortfall is not None
    return jnp.maximum(jnp.nan_to_num(beam.shortfall[0] / beam.shortfall[1], posinf=0), 0)


def _predicted(beam: Beam, entries: Rows, bends: Array, size: Array) -> Candidates:
    """score + slopes · entry − curvature · bend, as one matrix product. Unused slots get NaN."""
    assert beam.slopes is not None
    ones = jnp.where(np.arange(len(entries)) < size, 1, jnp.nan)
    rows = jnp.concatenate([entries, ones[:, None], -bends[:, None]], 1)
    columns = [beam.slopes, beam.scores[None], jnp.broadcast_to(_curvature(beam), beam.scores.shape)[None]]
    return jnp.tensordot(rows, jnp.concatenate(columns), 1)


def score_of(model: Model, code: Parts, point: Point, features: Tree) -> Array:
    return model.score(code.decoder(point), features)


def _alone(code: Parts, entries: Rows) -> Rows:
    """The decisions that these entries give without the other parts."""
    return jax.vmap(code.decoder)(code.centre + entries)


def _each(function: Callable[[Point, Tree], Any], points: BeamPoints, features: Tree) -> Any:
    """Map a function of one point and one state over a beam."""
    return fenced(jax.vmap(functools.partial(per_state, function), (1, None), -2), points, features)


def every_score(score: Callable[[Point, Tree], Array], entries: Rows, points: BeamPoints, features: Tree) -> Candidates:
    """The score of each point with each entry added."""

    def one(entry: Point) -> BeamScores:
        return jax.vmap(lambda own: per_state(lambda z, g: score(z + entry, g), own, features), 1)(points)

    tile = int(np.gcd(len(entries), hardware().tile))
    values = lax.map(functools.partial(fenced, jax.vmap(one)), entries.reshape(-1, tile, entries.shape[1]))
    return values.reshape(len(entries), *points.shape[1:])


def _survivors(values: Float[Array, "candidates states"], width: int) -> tuple[Array, BeamScores]:
    """About the best `width` candidates, and their values. Places that stay empty get candidate 0 and NaN.

    Sorting is slow, so the candidates are dealt into groups, and only the best of each is ranked. With an odd number
    of groups, neither a good entry's candidates nor a good place's meet in one.
    """
    groups = min(max(len(values), width), GROUPS * width + 1)
    rounds = max(1, len(values) // groups)
    dealt, rest = values[: rounds * groups], values[rounds * groups :]
    dealt, rest = (jnp.pad(x, [(0, -len(x) % groups), (0, 0)], constant_values=np.nan) for x in (dealt, rest))
    cells, best, _ = (x.reshape(groups, -1) for x in choose_in(dealt.reshape(rounds, -1)))
    if len(rest):
        cells, best = jnp.where(rest > best, rounds, cells), jnp.where(rest > best, rest, best)
    numbers = jnp.where(cells < 0, -1, cells * groups + np.arange(groups)[:, None])
    best, chosen = lax.top_k(best.T, width)
    numbers = jnp.take_along_axis(numbers, chosen.T, 0, mode="clip")
    return jnp.maximum(numbers, 0), jnp.where(numbers < 0, jnp.nan, best.T)


def _repeats(cells: Array, part: Array) -> Array:
    """The places of a beam that equal an earlier one in every other part."""
    ignored = (np.arange(len(cells)) == part)[:, None, None, None]
    same = ((cells[:, :, None] == cells[:, None]) | ignored).all(0)
    return (same & np.tri(cells.shape[1], k=-1, dtype=bool)[..., None]).any(1)


def _shortfall(found: BeamScores, expected: Array) -> Float[Array, "2 states"]:
    usable = jnp.isfinite(found)
    return jnp.stack([jnp.where(usable, found, 0).sum(0), jnp.where(usable, expected, 0).sum(0)])
