"""Random numbers for the solvers' inner loops. Each use of `jax.random` there would add to compile time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.trees import array_library


def seed_of(key: Array | None) -> Any:
    """A 31-bit seed for a JAX key. No key means `jax.random.key(0)`."""
    if key is not None and not hasattr(key, "dtype"):
        raise ValueError(f"key must be a JAX key such as jax.random.key(0), got {key!r}")
    words: Any = np.zeros(2, np.uint32) if key is None else jax.random.key_data(key)
    words = array_library(words).asarray(words)
    return (mix(words[:1], words[-1:])[0] >> 1).astype(np.int32)


@np.errstate(over="ignore")  # The products are meant to wrap round.
def mix(seed: Any, *counters: Any) -> Any:
    """Hash counters into a seed, with the finaliser of MurmurHash3."""
    for counter in counters:
        counter = np.uint32(counter) if isinstance(counter, int) else counter.astype(np.uint32)
        seed = (seed.astype(np.uint32) + np.uint32(0x7F4A7C15)) * np.uint32(0x9E3779B1) + counter
        seed = (seed ^ (seed >> 16)) * np.uint32(0x85EBCA6B)
        seed = (seed ^ (seed >> 13)) * np.uint32(0xC2B2AE35)
        seed = seed ^ (seed >> 16)
    return seed


def bits(seed: Any, shape: tuple[int, ...]) -> Array:
    return mix(seed, jnp.arange(math.prod(shape), dtype=np.uint32)).reshape(shape)


def seed_from(cells: Array) -> Array:
    """A seed from a block's indices, so that no two blocks share their draws."""
    return mix(bits(np.uint32(0), cells.shape), cells).sum(dtype=np.uint32)


def uniform(seed: Any, shape: tuple[int, ...]) -> Array:
    """Strictly between 0 and 1."""
    return ((bits(seed, shape) >> 9).astype(float) + 0.5) / 2**23


def logistic(seed: Any, shape: tuple[int, ...]) -> Array:
    """Bell-shaped, with variance 1."""
    u = uniform(seed, shape)
    return jnp.log(u / (1 - u)) * 3**0.5 / np.pi
