"""Gaussian fading. Each sampler takes a JAX key and a shape whose first axis counts the draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.checks import check_positive
from doqjax.trees import is_concrete


def exponential(key: Array, shape: tuple[int, ...], *, mean: Any = 1.0) -> Array:
    """Power gains of Rayleigh fading. `mean` broadcasts against the shape.

    Args:
        key: A JAX key.
        shape: That of the result, with the number of draws first.
        mean: The mean gain.

    Example:
        >>> gains = doq.channels.exponential(key, (1000, 2), mean=np.array([1, 4]))
    """
    check_positive("mean", mean)
    return jnp.asarray(mean) * jax.random.exponential(key, shape)


def rayleigh(key: Array, shape: tuple[int, ...]) -> Array:
    """Independent CN(0, 1) entries.

    Args:
        key: A JAX key.
        shape: That of the result, with the number of draws first.

    Example:
        >>> channels = doq.channels.rayleigh(key, (1000, 2, 4))
    """
    return jax.random.normal(key, shape, complex)


def rician(key: Array, shape: tuple[int, ...], k_factor: Any = 1.0, *, line_of_sight: Any = 1.0) -> Array:
    """A fixed path plus scattering, with unit mean gain.

    `k_factor` is the linear ratio of their powers. `line_of_sight` holds the fixed path's unit-modulus
    entries and broadcasts against the shape.

    Example:
        >>> channels = doq.channels.rician(key, (1000, 4), 3.0)
    """
    check_positive("k_factor", k_factor, or_zero=True)
    return (k_factor**0.5 * jnp.asarray(line_of_sight) + rayleigh(key, shape)) / (1 + k_factor) ** 0.5


def correlated(key: Array, shape: tuple[int, ...], *, tx: Any = 0.0, rx: Any = 0.0) -> Array:
    """Kronecker-correlated Rayleigh channels Rrx^½ W Rtx^½ of shape (n, rx, tx), or (n, tx).

    `tx` and `rx` are correlation matrices, or numbers r that stand for the matrix r^|i - j|.

    Example:
        >>> channels = doq.channels.correlated(key, (1000, 2, 4), tx=0.8)
    """
    channels = jnp.matmul(rayleigh(key, shape), _root("tx", tx, shape[-1]), precision="highest")
    return jnp.matmul(_root("rx", rx, shape[-2]), channels, precision="highest") if len(shape) > 2 else channels


def _root(name: str, correlation: Any, size: int) -> Array:
    matrix = jnp.asarray(correlation)
    if matrix.ndim == 0:
        upper = jnp.triu(matrix ** np.abs(np.arange(size) - np.arange(size)[:, None]), 1)
        matrix = jnp.eye(size) + upper + upper.conj().T
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must be a number or have shape {(size, size)}, got shape {matrix.shape}")
    values, vectors = jnp.linalg.eigh(matrix)
    if is_concrete(values) and not (values[0] > -1e-5 * values[-1] and np.allclose(matrix, matrix.conj().T)):
        raise ValueError(f"{name} must be Hermitian and positive semidefinite, or a number within ±1")
    return jnp.matmul(vectors * jnp.sqrt(jnp.maximum(values, 0)), vectors.conj().T, precision="highest")
