"""The compressed beamforming report of IEEE 802.11ac, for one stream."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex

from doqjax.channels.rays import phasor
from doqjax.checks import check_count
from doqjax.problems import beamforming
from doqjax.spaces import power
from doqjax.standards.scheme import Indices, Scheme, Standard, level
from doqjax.trees import pytree, static

ANGLE_BITS = ((4, 2), (6, 4), (7, 5), (9, 7))


@pytree
class Givens(Scheme):
    """The parts are the phases φ of all the entries but the last, and then the rotations ψ."""

    tx: int = static()
    rx: int | None = static()
    angle_bits: tuple[int, int] = static()
    name = "givens"

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(2**bits for bits in self.angle_bits for _ in range(self.tx - 1))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.tx,)

    def report(self, state: Complex[Array, "*rx tx"]) -> Indices:
        optimum = beamforming(tx=self.tx, rx=self.rx).definition.optimum
        assert optimum
        v, phases, rotations = optimum(state), self.sizes[0], self.sizes[-1]
        phi = jnp.angle(v[:-1]) - jnp.angle(v[-1])
        psi = jnp.arctan2(abs(v[1:]), jnp.sqrt(jnp.cumsum(power(v))[:-1]))
        steps = jnp.minimum(psi * (2 * rotations / np.pi), rotations - 1).astype(int)
        return jnp.concatenate([level(phi - np.pi / phases, phases), steps])

    def precoder(self, indices: Indices) -> Complex[Array, " tx"]:
        phi = (indices[: self.tx - 1] + 0.5) * (2 * np.pi / self.sizes[0])
        psi = (indices[self.tx - 1 :] + 0.5) * (np.pi / 2 / self.sizes[-1])
        later = jnp.cumprod(jnp.cos(psi)[::-1])[::-1]
        return jnp.append(1.0, jnp.sin(psi)) * jnp.append(later, 1.0) * phasor(jnp.append(phi, 0.0))


def givens(*, tx: int, rx: int | None = None, angle_bits: tuple[int, int] = (4, 2)) -> Standard:
    """Wi-Fi's angles for the best beam of `problems.beamforming(tx=tx, rx=rx)`, in (tx − 1)(bφ + bψ) bits.

    Args:
        tx: Transmit antennas.
        rx: Receive antennas. A state has shape (rx, tx), or (tx,) without it.
        angle_bits: The bits (bφ, bψ) of a phase and of a rotation: (4, 2), (6, 4), (7, 5) or (9, 7).

    Example:
        >>> doq.evaluate(givens(tx=4), channels).relative_loss
    """
    if not isinstance(angle_bits, tuple | list) or tuple(angle_bits) not in ANGLE_BITS:
        raise ValueError(f"angle_bits must be one of {ANGLE_BITS}, got {angle_bits!r}")
    tx, rx = check_count("tx", tx, 2), None if rx is None else check_count("rx", rx)
    return Standard.of(Givens(tx, rx, ANGLE_BITS[ANGLE_BITS.index(tuple(angle_bits))]), beamforming(tx=tx, rx=rx))
