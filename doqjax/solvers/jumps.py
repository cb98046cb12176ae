"""Tells a function that jumps from one that only has a comparison in it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine.scoring import PerState
from doqjax.trees import Tree, where

HALVINGS = 20
"""They shrink a continuous change a million times, which is as far as float32 can follow."""


def has_jumps(function: Callable[[Tree], PerState], first: Tree, second: Tree) -> Array:
    """Halve the segments between two blocks of points towards the larger change in value. A jump never shrinks."""

    def halve(index: Array, ends: tuple[Tree, ...]) -> tuple[Tree, ...]:
        a, at_a, b, at_b, whole = ends
        # The first two steps measure the ends, so that the function compiles once.
        middle = jax.tree.map(lambda a, b: jnp.where(index == 0, a, jnp.where(index == 1, b, (a + b) / 2)), a, b)
        value = jnp.clip(jnp.nan_to_num(function(middle)), -1e30, 1e30)
        left = jnp.where(index < 2, index == 1, abs(value - at_a) > abs(value - at_b))
        whole = jnp.where(index == 1, abs(value - at_a), whole)
        return *where(left, (a, at_a, middle, value), (middle, value, b, at_b)), whole

    zeros = jnp.zeros(jax.tree.leaves(first)[0].shape[-1])
    _, at_a, _, at_b, whole = lax.fori_loop(0, HALVINGS + 2, halve, (first, zeros, second, zeros, zeros))
    # A steep stretch or rounding leaves a small remainder too, and on a few segments a large one.
    return (abs(at_a - at_b) > 2e-3 * whole + 1e-5 * (abs(at_a) + whole)).mean() > 0.01
