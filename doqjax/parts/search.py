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
from doqjax.engine.scoring import Rows, choose_in, per_state, per_state_fenced, pick, put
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
        held = max(slots, 8 * max(dimension, model.dimension), len(code.sizes))
        if self.screen == "utility":
            held = max(held, hardware().tile * dimension)
        most = hardware().values // (held * self.width)
        return model.block(slots, dense=True) if len(code.sizes) == 1 else min(model.block(slots), max(16, most))

    def cells(self, model: Model, code: Parts, block: Tree) -> PartCells:
        """Each state's indices, which are all -1 where every utility that was tried is NaN."""
        (parts, slots, _), prepared = code.entries.shape, model.prepared(block)
        if parts == 1:
            return scoring.choose(model.pairs, _alone(code, code.entries[0]), prepared).cells[None]
        width, sizes = self.width, jnp.asarray(code.sizes)
        score, features = functools.partial(score_of, model, code), per_state_fenced(model.features, block)

        def scored(cells: Array, points: BeamPoints) -> Beam:
            if self.screen != "slopes":
                return Beam(cells, points, _each(score, points, features), None, None)
            scores, slopes = _each(jax.value_and_grad(score), points, features)
            return Beam(cells, points, scores, finite(slopes), None)

        def extend(step: Array, beam: Beam) -> Beam:
            part = step % parts
            entries, bends = pick((code.entries, self.bends), part)
            if self.sweeps > 1:
                chosen = jnp.where(step < parts, 0, scoring.spread(entries, pick(beam.cells, part)))
                beam = beam._replace(points=beam.points - chosen)
            if self.screen == "utility":
                values = every_score(score, entries, beam.points, features)
            elif self.screen == "alone":
                values = scoring.table(model.pairs, _alone(code, entries), prepared)[:, None] + beam.scores
            else:
                assert beam.slopes is not None and beam.shortfall is not None
                curvature = jnp.maximum(jnp.nan_to_num(beam.shortfall[0] / beam.shortfall[1]), 0)
                values = beam.scores + jnp.tensordot(entries, beam.slopes, 1) - bends[:, None, None] * curvature
            unused = (np.arange(slots) >= sizes[part])[:, None, None]
            if self.screen != "slopes":
                unused |= _repeats(beam.cells, part)
            winners, promised = _survivors(jnp.where(unused, jnp.nan, values).reshape(slots * width, -1), width)
            own, parents = divmod(winners, width)
            cells, points = (jnp.take_along_axis(x, parents[None], 1, mode="clip") for x in beam[:2])
            cells, points = put(cells, own, part), points + scoring.spread(entries, own)
            if self.screen == "utility":
                return Beam(cells, points, promised, None, None)
            if self.screen == "alone":
                return scored(cells, points)
            after = scored(cells, points)
            found = _shortfall(promised + bends[own] * curvature - after.scores, bends[own])
            return after._replace(shortfall=MEMORY * beam.shortfall + found)

        # The first part's candidates are the same for all the states, so they are scored as a table is.
        rows = np.arange(max(code.sizes[0], width)) % code.sizes[0]
        values = scoring.table(model.pairs, _alone(code, code.entries[0][rows]), prepared)
        own = _survivors(jnp.where((np.arange(len(rows)) == rows)[:, None], values, jnp.nan), width)[0]
        points = code.centre[:, None, None] + scoring.spread(code.entries[0], own)
        beam = scored(jnp.broadcast_to(own, (parts, *own.shape)), points)
        if beam.slopes is not None:
            rows = np.arange(width) % code.sizes[1]
            probes = code.entries[1][rows].T[..., None]
            missed = beam.scores + (beam.slopes * probes).sum(0) - _each(score, points + probes, features)
            beam = beam._replace(shortfall=_shortfall(missed, self.bends[1][rows, None]))
        beam = lax.fori_loop(1, parts * self.sweeps, extend, beam)
        best = choose_in(beam.scores).cells
        return jnp.where(best < 0, -1, jnp.take_along_axis(beam.cells, best[None, None], 1, mode="clip")[:, 0])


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
    """About the best `width` candidates, and their values. The very best is always among them.

    Sorting is slow, so the candidates are dealt into groups, and only the best of each is ranked. With an odd number
    of groups, neither a good entry's candidates nor a good place's meet in one.
    """
    groups = min(len(values), width * (4 if width <= 8 else 2) + 1)  # Ranking takes groups² comparisons.
    values = jnp.pad(values, [(0, -len(values) % groups), (0, 0)], constant_values=np.nan)
    cells, best, _ = (x.reshape(groups, -1) for x in choose_in(values.reshape(len(values) // groups, -1)))
    order = np.arange(groups)[:, None]

    def count(rival: Array, ranks: Array) -> Array:
        theirs = pick(best, rival)
        return ranks + ((theirs > best) | ((theirs == best) & (rival < order)))

    ranks = lax.fori_loop(0, groups, count, jnp.zeros(best.shape, int), unroll=8)
    chosen = jnp.where(ranks == np.arange(width)[:, None, None], order, 0).sum(1)
    cells, best = (jnp.take_along_axis(x, chosen, 0, mode="clip") for x in (cells, best))
    return jnp.where(cells < 0, 0, cells * groups + chosen), jnp.where(cells < 0, jnp.nan, best)


def _repeats(cells: Array, part: Array) -> Array:
    """The places of a beam that equal an earlier one in every other part."""
    ignored = (np.arange(len(cells)) == part)[:, None, None, None]
    same = ((cells[:, :, None] == cells[:, None]) | ignored).all(0)
    return (same & np.tri(cells.shape[1], k=-1, dtype=bool)[..., None]).any(1)


def _shortfall(found: BeamScores, expected: Array) -> Float[Array, "2 states"]:
    usable = jnp.isfinite(found)
    return jnp.stack([jnp.where(usable, found, 0).sum(0), jnp.where(usable, expected, 0).sum(0)])
