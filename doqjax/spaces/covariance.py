"""Transmit covariances."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Complex

from doqjax.spaces.base import as_kind, times
from doqjax.spaces.orthonormal import Stiefel
from doqjax.spaces.simplex import Budget
from doqjax.trees import pytree

Matrix = Complex[Array, "dim dim"]

# Eigenvalues closer than this share of the largest count as equal: their divided difference would be rounding.
_EQUAL = 1e-5


@jax.custom_jvp
def _project_eigenvalues(space: Budget, x: Matrix) -> Matrix:
    values, vectors = jnp.linalg.eigh(x, symmetrize_input=False)
    return times(vectors * space.project(values), vectors.conj().T)


@_project_eigenvalues.defjvp
def _project_eigenvalues_jvp(primals: tuple[Budget, Matrix], tangents: tuple[Budget, Matrix]) -> tuple[Matrix, Matrix]:
    """Written out, because the derivative of `eigh` is infinite at equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(primals[1], symmetrize_input=False)
    change = times(vectors.conj().T, tangents[1], vectors)
    kept, moved = jax.jvp(Budget.project, (primals[0], values), (tangents[0], change.diagonal().real))
    gaps = values - values[:, None]
    apart = abs(gaps) > _EQUAL * abs(values).max()
    slopes = jnp.where(apart, (kept - kept[:, None]) / jnp.where(apart, gaps, 1), kept > 0)
    turned = jnp.diag(moved) + change * slopes * (1 - jnp.eye(len(values)))
    return times(vectors * kept, vectors.conj().T), times(vectors, turned, vectors.conj().T)


@pytree
class Covariance:
    """Hermitian, positive semidefinite matrices of shape (dim, dim) with trace ≤ total.

    Example:
        >>> doq.spaces.Covariance(3, total=10.0).sample(key).shape
        (3, 3)
    """

    powers: Budget

    def __init__(self, dim: int, total: Any) -> None:
        vars(self).update(powers=Budget(dim, total))

    def project(self, x: Matrix) -> Matrix:
        return _project_eigenvalues(self.powers, as_kind(x + x.conj().T, True) / 2)

    def sample(self, key: Array) -> Matrix:
        first, second = jax.random.split(key)
        vectors = Stiefel(self.powers.dim, self.powers.dim, complex).sample(first)
        return times(vectors * self.powers.sample(second), vectors.conj().T)
