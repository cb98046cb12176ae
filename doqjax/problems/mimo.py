"""Problems on a channel matrix H of shape (rx, tx)."""

import functools
import itertools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float

from doqjax.checks import check_all_positive, check_count
from doqjax.problem import Problem
from doqjax.problems.registry import built_in
from doqjax.spaces import Budget, Covariance, Sphere, Stiefel, power


def _subsets(size: int, largest: int) -> list[tuple[int, ...]]:
    return [s for order in range(1, largest + 1) for s in itertools.combinations(range(size), order)]


def _principal_minors(h: Array) -> Array:
    """Those of HᴴH that can be nonzero, as sums of squared minors of H (Cauchy–Binet)."""
    rx, tx = h.shape

    @functools.cache
    def minor(rows: tuple[int, ...], columns: tuple[int, ...]) -> Array:
        if len(rows) == 1:
            return h[rows[0], columns[0]]
        terms = [
            minor(rows[:1], (column,)) * minor(rows[1:], columns[:at] + columns[at + 1 :])
            for at, column in enumerate(columns)
        ]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    squares = [
        [power(minor(rows, columns)) for rows in itertools.combinations(range(rx), len(columns))]
        for columns in _subsets(tx, min(rx, tx))
    ]
    return jnp.stack([functools.reduce(operator.add, terms) for terms in squares])


def _log_det(excess: Array) -> Array:
    """ln det(I + excess) for a positive semidefinite matrix, by a Cholesky elimination that vectorises."""
    if len(excess) > 8:
        return jnp.linalg.slogdet(jnp.eye(len(excess)) + excess)[1]
    pivot = jnp.maximum(excess[0, 0].real, 0)
    if len(excess) == 1:
        return jnp.log1p(pivot)
    return jnp.log1p(pivot) + _log_det(excess[1:, 1:] - excess[1:, :1] * (1 / (1 + pivot)) * excess[:1, 1:])


@built_in
def mimo_ee(
    *, rx: int, tx: int, noise: Any, circuit_power: Any, max_power: Any, rate: Any = 1.0, full: bool = False
) -> Problem:
    """Energy efficiency rate · log₂|I + H Q Hᴴ / noise| / (tr Q + circuit_power) (eq. 27).

    A decision is the diagonal of Q, a vector of antenna powers, or with `full` the whole covariance.

    Args:
        rx: Receive antennas. A state H has shape (rx, tx).
        tx: Transmit antennas.
        noise: The noise power, in the units of the powers.
        circuit_power: What the circuits draw.
        max_power: The limit on tr Q.
        rate: A factor on the utility, such as the bandwidth.
        full: Decide a matrix of shape (tx, tx), and not its diagonal of shape (tx,).

    Example:
        >>> problem = doq.problems.mimo_ee(rx=2, tx=3, noise=5, circuit_power=10, max_power=10)
    """
    # For diagonal Q the determinant is linear in the minors of HᴴH, which depend on the state alone.
    by_minors = not full and math.comb(rx + tx, tx) <= 70

    def features(h: Array, noise: Array) -> Array:
        h = h * noise**-0.5
        return _principal_minors(h) if by_minors else h

    def utility(x: Array, features: Array, circuit_power: Array, rate: Array) -> Array:
        if by_minors:
            products = [math.prod(x[i] for i in subset) for subset in _subsets(tx, min(rx, tx))]
            nats = jnp.log1p(jnp.stack(products) @ features)
        elif full:
            nats = _log_det(features @ x @ features.conj().T)
        else:
            nats = _log_det((features[:, None] * features.conj()) @ x)
        return nats * (rate / math.log(2) / ((jnp.trace(x).real if full else x.sum()) + circuit_power))

    return Problem(
        utility,
        lambda max_power: (Covariance if full else Budget)(tx, max_power),
        params={"noise": noise, "circuit_power": circuit_power, "max_power": max_power, "rate": rate},
        features=features,
        check_params=check_all_positive,
        state_shape=(rx, tx),
    )


def equal_gain(tx: int, total: float) -> np.ndarray:
    """The 2**tx − 1 ways to share `total` equally among some of the antennas (eq. 28), fewest first.

    Args:
        tx: Transmit antennas. The result has shape (2**tx − 1, tx).
        total: The power to share.

    Example:
        >>> doq.problems.equal_gain(2, 10).tolist()
        [[10.0, 0.0], [0.0, 10.0], [5.0, 5.0]]
    """
    if check_count("tx", tx) > 20:
        raise ValueError(f"equal_gain lists every subset, and takes at most 20 antennas; got {tx}")
    masks = np.arange(1, 2**tx)
    active = masks[np.argsort(np.bitwise_count(masks), kind="stable"), None] >> np.arange(tx) & 1
    return total * active / active.sum(1, keepdims=True)


def _outer(h: Array) -> list[Array]:
    """The real numbers that make up HᴴH: its diagonal, then the parts of the entries above it."""
    tx = h.shape[1]
    above = [(h[:, i].conj() * h[:, j]).sum() for i, j in itertools.combinations(range(tx), 2)]
    return [*power(h).sum(0), *(entry.real for entry in above), *(entry.imag for entry in above)]


def _top_eigenvector(matrix: Array) -> Array:
    if len(matrix) == 1:
        return jnp.ones(1, matrix.dtype)
    if len(matrix) > 2:
        return jnp.linalg.eigh(matrix)[1][:, -1]
    half, corner = (matrix[0, 0] - matrix[1, 1]).real / 2, matrix[0, 1]
    large = abs(half) + jnp.sqrt(half**2 + power(corner) + 1e-20)
    return jnp.where(half >= 0, jnp.stack([large, corner.conj()]), jnp.stack([corner, large]))


@built_in
def beamforming(*, tx: int, rx: int | None = None) -> Problem:
    """The received power ‖Hw‖² over complex unit vectors w. A state is (rx, tx), or (tx,) without `rx`.

    Args:
        tx: Transmit antennas. A decision has shape (tx,).
        rx: Receive antennas.

    Example:
        >>> problem, states = doq.problems.beamforming(tx=4), doq.channels.rayleigh(key, (1000, 4))
    """
    by_gram = tx <= min(8, 4 * (rx or 1))  # Then wᴴ(HᴴH)w takes the fewer operations.

    def features(h: Array) -> Array:
        h = jnp.atleast_2d(h)
        return jnp.stack(_outer(h)) if by_gram else h

    def utility(w: Array, features: Array) -> Array:
        if not by_gram:
            return power(features @ w).sum()
        twice_above = np.where(np.arange(tx * tx) < tx, 1, 2)
        return (jnp.stack(_outer(w.conj()[None])) * twice_above) @ features

    def optimum(h: Array) -> Array:
        h = jnp.atleast_2d(h) + 0j
        h = h * (1 / jnp.maximum(jnp.maximum(abs(h.real), abs(h.imag)).max(), 1e-30))
        if len(h) > tx:
            return Sphere(tx, complex).project(_top_eigenvector(h.conj().T @ h))
        return Sphere(tx, complex).project(h.conj().T @ _top_eigenvector(h @ h.conj().T))

    return Problem(
        utility,
        lambda: Sphere(tx, complex),
        optimum=optimum,
        features=features,
        state_shape=(tx,) if rx is None else (rx, tx),
    )


@built_in
def precoding(*, rx: int, tx: int, rank: int, noise: Any) -> Problem:
    """The rate log₂ det(I + H W Wᴴ Hᴴ / (rank · noise)) of `rank` streams that share a power of 1 equally.

    A state is H, of shape (rx, tx), and a decision is W, of shape (tx, rank) with orthonormal columns. The optimum
    is H's strongest right singular vectors.

    Args:
        rx: Receive antennas.
        tx: Transmit antennas.
        rank: Streams, at most `tx`.
        noise: The noise power at each receive antenna.

    Example:
        >>> problem = precoding(rx=4, tx=32, rank=2, noise=0.1)
    """
    if rank > tx:
        raise ValueError(f"a precoder of rank {rank} needs at least {rank} transmit antennas, got tx={tx}")
    space = Stiefel(tx, rank, complex)

    def utility(w: Complex[Array, "tx rank"], h: Complex[Array, "rx tx"]) -> Float[Array, ""]:
        streams = h @ w if rank <= rx else (h @ w).T  # The smaller Gram matrix has the same determinant.
        return _log_det((streams.conj()[:, :, None] * streams[:, None]).sum(0)) / math.log(2)

    def optimum(h: Complex[Array, "rx tx"]) -> Complex[Array, "tx rank"]:
        h = Sphere(rx * tx, complex).project(h.ravel()).reshape(rx, tx)  # Keeps the squares in range.
        left = jnp.linalg.eigh(jnp.matmul(h, h.conj().T, precision="highest"))[1][:, -rank:]
        right = jnp.matmul(h.conj().T, left[:, ::-1], precision="highest")
        return space.project(jnp.pad(right, ((0, 0), (0, rank - right.shape[1]))))

    return Problem(
        utility,
        lambda: space,
        params={"noise": noise},
        optimum=optimum,
        features=lambda h, noise: h * (rank * noise) ** -0.5,
        check_params=check_all_positive,
        state_shape=(rx, tx),
    )


@built_in
def wideband(*, subbands: int = 8, ports: int = 32) -> Problem:
    """3GPP's squared generalised cosine similarity (SGCS): the mean of |vₛᴴwₛ|² / ‖vₛ‖² over the subbands s.

    A state holds each subband's strongest right singular vector vₛ, and a decision each subband's unit beam wₛ.
    Both have shape (subbands, ports). The optimum is the state's own directions, and earns 1.

    Example:
        >>> problem, states = wideband(), channels.cdl(key, 1000, "C", vectors=True)
    """
    space = Sphere((subbands, ports), complex)
    return Problem(
        lambda w, conjugate: power(jnp.einsum("sp,sp->s", conjugate, w)).mean(),
        lambda: space,
        optimum=lambda v: space.project(v),
        features=lambda v: space.project(v).conj(),
        check=lambda states: {"has a subband of zeros, which has no direction": (states == 0).all(-1)},
        state_shape=(subbands, ports),
    )
