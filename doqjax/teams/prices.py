"""Refits the prices given what is spent. A price rises while its limit is broken, and falls while there is room."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.teams.scene import Draft, PerLimit, Scene
from doqjax.trees import Scalar

FIRST, LEAST, MOST = 2.0**-5, 2.0**-16, 2.0**14
"""Prices, where both the worth and the cost are about 1. They start low, since a high one empties cells for good."""
SHORTEST, LONGEST = 2.0**-9, 1.0
"""Moves of a price, in octaves."""
GROWTH = 1.25
"""A move grows while it keeps its direction. It halves when it turns."""
ROOM = 0.004
"""A price stands still while less than this share of its limit is unused."""


def scales_of(scene: Scene) -> Array:
    """How much each limit's cost differs between decisions."""
    work, scales = scene.work, jnp.ones(len(scene.work.objective.limits))
    if not scene.costs or work.extras is None:
        return scales[:, None, None]
    costs = scene.values_for_all(work.extras[:16], work.block(0)[0])[1:]
    gaps = jnp.nanmedian(abs(costs[:, 1:] - costs[:, :-1]).mean(-1), -1)
    return scales.at[np.array(scene.costs)].set(jnp.where(gaps > 0, gaps, 1))[:, None, None]


def _limits(scene: Scene) -> Array:
    return jnp.array([limit.limit for limit in scene.work.objective.limits], float)[:, None, None]


def excess(scene: Scene, draft: Draft) -> PerLimit:
    """By how much each limit is broken. Rounding does not count."""
    return draft.spent - _limits(scene) - 1e-6 * abs(_limits(scene))


def merit(scene: Scene, draft: Draft) -> Array:
    """A cautious guess at the worth that the draft would have if it just met its limits."""
    over = excess(scene, draft)
    return draft.worth - (draft.prices * draft.shares * over * jnp.where(over > 0, 1.5, 0.75)).sum()


def refit_prices(scene: Scene, draft: Draft, scales: Array, may_fall: Scalar) -> Draft:
    over, room = excess(scene, draft), ROOM * jnp.clip(abs(_limits(scene)), 1e-3 * scales, scales)
    direction = jnp.where(over > 0, 1, jnp.where((over < -room) & may_fall, -1, 0))
    change = jnp.where(direction * draft.strides > 0, GROWTH, jnp.where(direction == 0, 0.8, 0.5))
    lengths = jnp.clip(abs(draft.strides) * change, SHORTEST, LONGEST)
    unit = 1 / (scales * len(scene.sizes))  # The senders share the price of a state's cost.
    prices = jnp.clip(draft.prices * 2 ** (direction * lengths), LEAST * unit, MOST * unit)
    strides = lengths * jnp.where(direction == 0, jnp.sign(draft.strides), direction)
    return draft._replace(prices=prices, strides=strides)


def pooled(draft: Draft) -> Draft:
    """The draft with one price for all the indices, as suits cells that are new."""
    mean = (draft.prices * draft.shares).sum(-1, keepdims=True).mean(1, keepdims=True)
    return draft._replace(prices=jnp.broadcast_to(mean, draft.prices.shape), strides=0 * draft.strides + LONGEST / 4)
