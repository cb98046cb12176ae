"""Power allocation over parallel bands. A state holds the bands' linear power gains."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.checks import check_all_positive
from doqjax.problem import Problem
from doqjax.problems.registry import built_in
from doqjax.spaces import Budget, Simplex

# Powers are kept within 1 / _HUGE and _HUGE, so that a silent band has finite values and gradients.
_HUGE = 1e15


def check_gains(gains: Any) -> dict[str, Any]:
    if jnp.iscomplexobj(gains):
        return {"is complex, and this problem takes power gains: pass abs(h) ** 2": True}
    return {"has a negative gain. If the gains are in dB, pass 10 ** (gains / 10)": gains < 0}


def _power_for_unit_snr(g: Array, noise: Array) -> Array:
    return noise / jnp.maximum(g, noise / _HUGE)


@built_in
def multiband_ee(bands: int, *, noise: Any, max_power: Any, c: Any = 1.0) -> Problem:
    """Energy efficiency Σ exp(−c / SNRᵢ) / Σ pᵢ with SNRᵢ = pᵢ gᵢ / noise (eqs. 17 and 18).

    `max_power` bounds the sum of the powers. `noise` may differ by band.

    Args:
        bands: A state's linear gains and a decision's powers both have shape (bands,).
        noise: The noise power, in the units of the powers.
        max_power: The limit on the total power.
        c: The constant in a packet's chance of success, exp(−c / SNR).

    Example:
        >>> problem = doq.problems.multiband_ee(2, noise=1.0, max_power=5.0)
    """

    def features(g: Array, noise: Array, c: Array) -> tuple[Array, Array]:
        return c * _power_for_unit_snr(g, noise), jnp.where(g.max() > 0, 0, -jnp.inf)

    def log_utility(p: Array, features: tuple[Array, Array]) -> Array:
        needed, dead = features
        p = jnp.maximum(p, 1 / _HUGE)
        # The floor keeps the product from fusing with the subtraction below, which would not cancel exactly.
        exponents = jnp.maximum(needed * (-1 / p), -1e37)
        top = lax.stop_gradient(exponents.max())
        return top + jnp.log(jnp.exp(exponents - top).sum() * (1 / p.sum())) + dead

    def optimum(g: Array, noise: Array, c: Array, max_power: Array) -> Array:
        # A ratio of sums is at most the largest of the ratios, so one band takes all the power.
        needed = features(g, noise, c)[0]
        first = jnp.where(needed == needed.min(), np.arange(bands), bands).min()
        return jnp.where(np.arange(bands) == first, jnp.minimum(needed, max_power), 0)

    return Problem(
        log_utility,
        lambda max_power: Budget(bands, max_power),
        params={"noise": noise, "max_power": max_power, "c": c},
        optimum=optimum,
        features=features,
        check=check_gains,
        check_params=check_all_positive,
        log=True,
        state_shape=(bands,),
        labels={"state": "gain", "decision": "power"},
    )


@built_in
def sum_rate(bands: int, *, noise: Any, max_power: Any) -> Problem:
    """Σ ln(1 + pᵢ gᵢ / noise) in nats (eq. 31). The optimum is water-filling.

    Args:
        bands: A state's linear gains and a decision's powers both have shape (bands,).
        noise: The noise power, in the units of the powers.
        max_power: The limit on the total power.

    Example:
        >>> problem = doq.problems.sum_rate(2, noise=1.0, max_power=5.0)
    """
    return Problem(
        lambda p, snr_per_power: jnp.log1p(p * snr_per_power).sum(),
        lambda max_power: Budget(bands, max_power),
        params={"noise": noise, "max_power": max_power},
        optimum=lambda g, noise, max_power: Simplex(bands, max_power).project(-_power_for_unit_snr(g, noise)),
        features=lambda g, noise: g / noise,
        check=check_gains,
        check_params=check_all_positive,
        state_shape=(bands,),
        labels={"state": "gain", "decision": "power"},
    )


def thresholds(powers: Any, *, noise: float, c: float = 1.0) -> np.ndarray:
    """The gains at which one band's energy efficiency changes power (Lemma 1 and Proposition 2).

    Entry i lies between the i-th and the next smallest power. Above it the lower power wins.

    Args:
        powers: Shape (M,). The result has shape (M − 1,).
        noise: The noise power, in the units of the powers.
        c: As in `multiband_ee`.

    Example:
        >>> doq.problems.thresholds([2, 3], noise=10).round(2).tolist()
        [4.11]
    """
    check_all_positive(powers=powers, noise=noise, c=c)
    levels = np.unique(np.asarray(powers, float))
    return c * noise * -np.diff(1 / levels) / np.diff(np.log(levels))
