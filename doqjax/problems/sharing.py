"""Several users who share a band, and disturb each other."""

import dataclasses
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float

from doqjax.checks import check_all_positive
from doqjax.problem import Problem
from doqjax.problems.multiband import check_gains
from doqjax.problems.registry import built_in
from doqjax.spaces import Box, Sphere, power


@dataclasses.dataclass(frozen=True)
class _Precoders:
    """One precoder in each row, with a power of 1 in all."""

    users: int
    tx: int

    def project(self, x: Complex[Array, "users tx"]) -> Complex[Array, "users tx"]:
        return Sphere(self.users * self.tx, complex).project(x.ravel()).reshape(self.users, self.tx)

    def sample(self, key: Array) -> Complex[Array, "users tx"]:
        return Sphere(self.users * self.tx, complex).sample(key).reshape(self.users, self.tx)


def _check_each(name: str, value: Any, count: int) -> None:
    check_all_positive(**{name: value})
    if jnp.shape(value) not in ((), (count,)):
        raise ValueError(f"{name} must be one number or have shape ({count},), got shape {jnp.shape(value)}")


def _sum_rate(signal: Float[Array, " users"], disturbance: Float[Array, " users"]) -> Float[Array, ""]:
    return jnp.log1p(signal / disturbance).sum() / math.log(2)


@built_in
def multiuser(*, users: int, tx: int, noise: Any) -> Problem:
    """The downlink's sum-rate Σₖ log₂(1 + |hₖ·wₖ|² / (noise + Σⱼ≠ₖ |hₖ·wⱼ|²)), with Σ ‖wₖ‖² = 1.

    A state holds user k's channel hₖ in row k, and a decision its precoder wₖ. Both have shape (users, tx). The
    optimum has no closed form.

    Args:
        users: Users, with one antenna each.
        tx: Transmit antennas.
        noise: The noise power: one number, or one for each user.

    Example:
        >>> problem = multiuser(users=2, tx=64, noise=0.1)
    """
    own = np.eye(users)

    def utility(w: Complex[Array, "users tx"], h: Complex[Array, "users tx"], noise: Array) -> Float[Array, ""]:
        received = power(jnp.einsum("kt,jt->kj", h, w))
        return _sum_rate((received * own).sum(1), noise + (received * (1 - own)).sum(1))

    return Problem(
        utility,
        lambda: _Precoders(users, tx),
        params={"noise": noise},
        check_params=lambda noise: _check_each("noise", noise, users),
        state_shape=(users, tx),
    )


@built_in
def interference(links: int, *, noise: Any, max_power: Any) -> Problem:
    """Power control for the sum-rate Σᵢ log₂(1 + gᵢᵢ pᵢ / (noise + Σⱼ≠ᵢ gᵢⱼ pⱼ)), with 0 ≤ pᵢ ≤ max_power.

    A state holds the linear gain gᵢⱼ from transmitter j to receiver i, and has shape (links, links). A decision
    holds the powers, of shape (links,). With up to two links the optimum turns each fully on or off; with more it
    has no closed form.

    Args:
        links: Pairs of a transmitter and its receiver.
        noise: The noise power: one number, or one for each receiver.
        max_power: One number, or one for each transmitter.

    Example:
        >>> problem = interference(4, noise=0.1, max_power=1.0)
    """

    def features(g: Float[Array, "links links"]) -> tuple[Array, Array]:
        return jnp.diagonal(g), g * (1 - np.eye(links))

    def utility(p: Float[Array, " links"], features: tuple[Array, Array], noise: Array) -> Float[Array, ""]:
        direct, cross = features
        return _sum_rate(direct * p, noise + cross @ p)

    def optimum(g: Float[Array, "links links"], noise: Array, max_power: Array) -> Float[Array, " links"]:
        corners = jnp.array(list(itertools.product((1, 0), repeat=links))) * max_power
        return corners[jnp.argmax(jnp.stack([utility(p, features(g), noise) for p in corners]))]

    def check_params(noise: Array, max_power: Array) -> None:
        _check_each("noise", noise, links)
        _check_each("max_power", max_power, links)

    return Problem(
        utility,
        lambda max_power: Box(np.zeros(links), max_power),
        params={"noise": noise, "max_power": max_power},
        optimum=optimum if links <= 2 else None,
        features=features,
        check=check_gains,
        check_params=check_params,
        state_shape=(links, links),
    )
