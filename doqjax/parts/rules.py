"""What a design needs to find out about a user's rule."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.engine import noise
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.scoring import Rows
from doqjax.parts.code import Decoder, Parts
from doqjax.trees import Scalar, is_concrete, readable

TRIALS = 256
"""Random points, on which a rule is checked and among which each state finds a start."""


def is_smooth(decoder: Decoder) -> bool:
    """Whether the decision has a gradient by the point, and no jumps."""
    assert decoder.rule
    point = decoder.project.graph.output
    reaches = [program.reach(point, source=0) for program in (decoder.project, decoder.rule)]
    discrete = decoder.project.graph.operations & {"round", "floor", "ceil", "argmin"}
    return not (discrete or any(reach.jumps or reach.opaque for reach in reaches))


@compiled
def random_points(space: Any, decoder: Decoder, seed: Scalar) -> tuple[Array, Rows, Rows]:
    """The unit of each coordinate, random points, and their decisions."""
    keys = jax.random.wrap_key_data(noise.bits(seed, (TRIALS, 2)), impl="threefry2x32")
    points = decoder.point.ravel(jax.vmap(space.sample)(keys))
    # Each leaf has one unit. An unbounded space draws from many orders of magnitude, so it is their median.
    gaps = jnp.split(abs(points - jnp.roll(points, 1, 0)), np.cumsum(decoder.point.sizes)[:-1], 1)
    units = [jnp.nanmedian(jnp.where(gap.any(1), gap.mean(1), jnp.nan)) for gap in gaps]
    unit = jnp.repeat(jnp.nan_to_num(jnp.stack(units), nan=1), np.array(decoder.point.sizes))
    return unit, points, jax.vmap(decoder)(points)


@compiled
def random_decisions(code: Parts) -> Rows:
    cells = noise.bits(jnp.uint32(0), (len(code.sizes), TRIALS)) % np.array(code.sizes, np.uint32)[:, None]
    return jax.vmap(code.decoder)(code.points(cells.astype(int)).T)


@compiled
def _outside(model: Model, decisions: Rows) -> tuple[Array, Array]:
    return abs(jax.vmap(model.project)(decisions) - decisions).max(1), abs(decisions).max(1)


def check_inside(model: Model, decisions: Rows) -> None:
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
