"""A few paths from a uniform line array."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex

from doqjax.channels.rays import check_number, in_blocks, phasor
from doqjax.checks import check_count


def multipath(
    key: Array,
    n: int,
    *,
    antennas: int = 32,
    users: int | None = None,
    paths: int = 3,
    max_angle: Any = 60.0,
    spread: Any = 10.0,
) -> Complex[Array, "n *users antennas"]:
    """hₖ = Σₚ αₚ exp(jπ k sin θₚ) / √paths with αₚ ~ CN(0, 1): a line array at half a wavelength, of unit mean gain.

    Args:
        key: A JAX key.
        n: The number of draws.
        antennas: The length of the array.
        users: Independent users in each draw. The shape is (n, users, antennas), or (n, antennas) without it.
        paths: The paths of each user.
        max_angle: A user's direction is uniform within ± this many degrees of broadside.
        spread: The standard deviation, in degrees, of the paths' Gaussian angles θₚ round that direction. With
            None, each path has a uniform direction of its own.

    Example:
        >>> pairs = multipath(key, 1000, antennas=64, users=2, paths=2, max_angle=30, spread=None)
    """
    check_number("max_angle", max_angle)
    if spread is not None:
        check_number("spread", spread)
    shape = (*(() if users is None else (check_count("users", users),)), check_count("paths", paths), 1)
    return _multipath(key, max_angle, spread, check_count("n", n), shape, check_count("antennas", antennas))


@functools.partial(jax.jit, static_argnames=("n", "shape", "antennas"))
def _multipath(
    key: Array, max_angle: Array, spread: Array | None, n: int, shape: tuple[int, ...], antennas: int
) -> Array:
    def draw(key: Array) -> Array:
        direction, offset, gain = jax.random.split(key, 3)
        angles = max_angle * jax.random.uniform(direction, shape, minval=-1)
        if spread is not None:
            angles = angles[..., :1, :] + spread * jax.random.normal(offset, shape)
        steering = phasor(np.pi * np.arange(antennas) * jnp.sin(jnp.radians(angles)))
        return (jax.random.normal(gain, shape, complex) * steering).sum(-2) / shape[-2] ** 0.5

    return in_blocks(draw, key, n, int(np.prod(shape)) * antennas)
