"""Trains all the tables together: encode a batch, and move each chosen entry up the gradient of the utility."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from doqjax.engine import noise
from doqjax.engine.hardware import Count, compiled, repeat
from doqjax.engine.scoring import cell_sums, per_state, spread
from doqjax.engine.slopes import finite
from doqjax.parts.batches import Batches
from doqjax.parts.code import Entries, Parts, Point, Points
from doqjax.parts.search import BeamSearch, every_score, score_of
from doqjax.parts.structure import Masks
from doqjax.trees import Scalar, replace

PACE = 0.05
"""An entry's first steps, as a share of the distance that is left to a state's best point. They shrink to 0."""
LONG, MOST_HASTE = 128, 2.0
"""The gradient of an entry with more numbers than this is mostly noise, so its steps are up to twice as long."""
FORGETTING = 0.01
"""The weight of the newest gradient in an entry's mean square."""
BENDERS = 16
"""States on which the entries' bends are measured in each round."""

PerEntry = Float[Array, "parts slots"]


class Progress(NamedTuple):
    centre: Point
    entries: Entries
    masks: Masks
    reach: Float[Array, " parts"]
    squares: PerEntry  # The mean square of each entry's gradient.
    stiffness: PerEntry  # An entry's bend over its squared length.
    unseen: Scalar  # What a loss on the working set lacks.
    step: Scalar

    def code(self, like: Parts) -> Parts:
        return replace(like, centre=self.centre, entries=self.entries)

    def encoder(self, like: BeamSearch, unit: Point) -> BeamSearch:
        return replace(like, bends=self.stiffness * _lengths(self.entries, unit))


def _lengths(entries: Entries, unit: Point) -> PerEntry:
    return jnp.square(entries) @ unit**-2.0


def _stiffness(data: Batches, code: Parts, encoder: BeamSearch, step: Scalar) -> PerEntry:
    """How far scores fall short of their slopes along each entry, at the points that a search adds it to."""
    model, batch = data.work.model, data.batch(step)
    features = jax.tree.map(lambda leaf: leaf[..., :BENDERS], batch.rows.prepared)
    score, lengths = functools.partial(score_of, model, code), _lengths(code.entries, data.unit)

    def measure(points: Points, part: tuple[Array, Array]) -> tuple[Points, Array]:
        entries, lengths = part
        scores, slopes = per_state(jax.value_and_grad(score), points, features)
        found = every_score(score, entries, points[:, None], features)[:, 0]
        short = jnp.nan_to_num(scores + entries @ finite(slopes) - found, posinf=0, neginf=0)
        # The search finds each state's own curvature, so here every state counts alike.
        shape = (short / (abs(short).sum(0) + 1e-30)).mean(1) * lengths.sum() / (lengths + 1e-30)
        return points + spread(entries, jnp.nan_to_num(found, nan=-jnp.inf).argmax(0)), shape

    start = jnp.broadcast_to(code.centre[:, None], (len(code.centre), min(BENDERS, data.width)))
    return jnp.clip(lax.scan(measure, start, (code.entries, lengths))[1], 1e-3, 1e3)


@compiled
def train(
    data: Batches, like: tuple[Parts, BeamSearch], progress: Progress, steps: Count, total: Scalar
) -> tuple[Progress, Array]:
    """Take `steps` more of `total` steps. Also returns the mean loss of their batches, each before its step.

    Steps beyond `total` move nothing.
    """
    masks, unit, slots = progress.masks, data.unit, progress.entries.shape[1]
    # Parts that move the same numbers share the work.
    crowd = jnp.maximum((masks.free * masks.free.sum(0)).max(1), 1)
    pace = PACE * jnp.clip(jnp.sqrt(masks.free.sum(1) / LONG), 1, MOST_HASTE) * progress.reach / crowd**0.5
    blur = unit * ((progress.reach / jnp.maximum(masks.free.sum(1), 1) ** 0.5)[:, None] * masks.free).max(0) / 2

    def step(_: Array, carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        now, sums = carry
        code, batch, remaining = now.code(like[0]), data.batch(now.step), jnp.maximum(1 - (now.step + 0.5) / total, 0)
        cells = jnp.maximum(now.encoder(like[1], unit).cells(data.work.model, code, batch.states), 0)
        points = code.points(cells)
        if data.smooth:
            worths, slopes = data.slopes(code.decoder, points, batch)
        else:
            seed = noise.mix(data.work.seed, now.step)
            worths, slopes = data.probed(code.decoder, points, batch, blur * (0.1 + remaining), seed)
        slopes = jnp.clip(slopes * unit[:, None], -1e15, 1e15)
        pulls = masks.tied(jax.vmap(lambda own: cell_sums(slopes, own, slots))(cells) * masks.free[:, None])
        newest = FORGETTING / (1 - (1 - FORGETTING) ** (now.step + 1))
        squares = now.squares + newest * ((pulls**2).sum(-1) - now.squares)
        rates = masks.tied_rates(pace)[:, None] * remaining * lax.rsqrt(squares + 1e-30)
        now = now._replace(entries=now.entries + rates[..., None] * pulls * unit, squares=squares, step=now.step + 1)
        return now, sums + jnp.stack([-worths.sum(), batch.weights.sum()])

    if like[1].screen == "slopes":
        measured = _stiffness(data, progress.code(like[0]), like[1], progress.step)
        progress = progress._replace(
            stiffness=jnp.where(progress.squares.any(), (progress.stiffness + measured) / 2, measured)
        )
    progress, sums = repeat(steps, step, (progress, jnp.zeros(2)))
    return progress, sums[0] / sums[1] + progress.unseen
