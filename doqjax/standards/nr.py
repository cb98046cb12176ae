"""The Type I and enhanced Type II codebooks of 3GPP TS 38.214, section 5.2.2.2, for one layer."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Complex, Float, Int

from doqjax.channels.rays import phasor
from doqjax.checks import check_count
from doqjax.problems import wideband
from doqjax.spaces.base import power, unit
from doqjax.standards.scheme import Indices, Scheme, Standard, level
from doqjax.trees import pytree, static

Beams = Complex[Array, "subbands ports"]

OVERSAMPLING = 4
MOST_SUBBANDS = 19
"""With more, eType II picks its taps from a window."""
REFERENCES, AMPLITUDES, PHASES = 15, 8, 16
"""The levels of the weaker polarisation's amplitude, and of a coefficient's amplitude and phase."""


@pytree
class _Panel(Scheme):
    columns: int = static()
    rows: int = static()
    subbands: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.subbands, 2 * self.columns * self.rows

    @property
    def oversampling(self) -> tuple[int, int]:
        return OVERSAMPLING if self.columns > 1 else 1, OVERSAMPLING if self.rows > 1 else 1

    @property
    def grid(self) -> Complex[np.ndarray, "across down elements"]:
        """Every beam of one polarisation."""
        across, down = (
            np.exp(2j * np.pi * np.outer(np.arange(factor * n), np.arange(n)) / (factor * n))
            for n, factor in zip((self.columns, self.rows), self.oversampling, strict=True)
        )
        return np.einsum("lc,mr->lmcr", across, down).reshape(len(across), len(down), -1)

    def _along(self, beams: np.ndarray, state: Beams) -> Complex[Array, "subbands 2 *beams"]:
        """Each subband's coefficient for each polarisation of each beam."""
        return jnp.tensordot(unit(state).reshape(self.subbands, 2, -1), beams.conj(), (-1, -1), precision="highest")


@pytree
class TypeI(_Panel):
    """The parts are the beam's two indices, and each subband's phase between the polarisations."""

    name = "type_i"

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.grid.shape[:2], *[4] * self.subbands

    def report(self, state: Beams) -> Indices:
        first, second = self._along(self.grid.reshape(-1, self.shape[1] // 2), state).swapaxes(0, 1)
        cross = second * first.conj()
        gains = power(first) + power(second) + 2 * jnp.maximum(abs(cross.real), abs(cross.imag))
        beam = gains.sum(0).argmax()
        return jnp.concatenate([jnp.stack(divmod(beam, self.sizes[1])), level(jnp.angle(cross[:, beam]), 4)])

    def precoder(self, indices: Indices) -> Beams:
        beam = jnp.asarray(self.grid)[indices[0], indices[1]]
        turned = jnp.asarray(1j ** np.arange(4))[indices[2:], None] * beam
        return jnp.concatenate([jnp.broadcast_to(beam, turned.shape), turned], 1) / self.shape[1] ** 0.5


@pytree
class ETypeII(_Panel):
    """The parts are the set of beams, the beams, the taps, which coefficient is the strongest, the weaker
    polarisation's amplitude, a bit for each coefficient that is kept, and the others' amplitudes and phases."""

    beams: int = static()
    p: float = static()
    beta: float = static()
    name = "etype_ii"

    @property
    def taps(self) -> int:
        return math.ceil(round(self.p * self.subbands, 9))

    @property
    def kept(self) -> int:
        return math.ceil(round(2 * self.beta * self.beams * self.taps, 9))

    @property
    def choices(self) -> tuple[int, ...]:
        """The values that the first five parts can take."""
        subsets = math.comb(self.columns * self.rows, self.beams), math.comb(self.subbands - 1, self.taps - 1)
        return math.prod(self.oversampling), *subsets, self.kept, REFERENCES

    @property
    def sizes(self) -> tuple[int, ...]:
        """Whole bits, so that a report with flipped bits decodes too. Values beyond the choices wrap round."""
        whole, others = [1 << (n - 1).bit_length() for n in self.choices], self.kept - 1
        return *whole, *[2] * (2 * self.beams * self.taps), *[AMPLITUDES] * others, *[PHASES] * others

    @property
    def sets(self) -> Complex[np.ndarray, "sets beams elements"]:
        """The orthogonal sets of beams."""
        (across, down), elements = self.oversampling, self.columns * self.rows
        grid = self.grid.reshape(self.columns, across, self.rows, down, elements)
        return grid.transpose(1, 3, 0, 2, 4).reshape(-1, elements, elements)

    def _delays(self, taps: Int[Array, " taps"]) -> Complex[Array, "subbands taps"]:
        return phasor(2 * np.pi / self.subbands * np.arange(self.subbands)[:, None] * taps)

    def report(self, state: Beams) -> Indices:
        along = self._along(self.sets, state)
        energies, beams = lax.top_k(power(along).sum((0, 1)), self.beams)
        chosen = energies.sum(1).argmax()
        beams = jnp.sort(beams[chosen])
        by_band = along[:, :, chosen, beams].reshape(self.subbands, -1)
        by_band *= phasor(-jnp.angle(by_band[:, power(by_band).sum(0).argmax(), None]))
        by_tap = jnp.matmul(by_band.T, self._delays(jnp.arange(self.subbands)).conj(), precision="highest")
        taps = jnp.sort(lax.top_k(power(by_tap).sum(0)[1:], self.taps - 1)[1])
        coefficients = by_tap[:, jnp.append(0, taps + 1)].ravel()

        largest = lax.top_k(power(coefficients), self.kept)[1]
        places = jnp.sort(largest)
        strongest, is_weak = (places < largest[0]).sum(), self._weak(places, largest[0])
        relative = coefficients[places] / coefficients[largest[0]]
        reference = _amplitude_level(jnp.where(is_weak, abs(relative), 0).max(), 4, REFERENCES)
        relative /= jnp.where(is_weak, 2.0 ** (-reference / 4), 1)
        others = relative[np.arange(self.kept - 1) + (np.arange(self.kept - 1) >= strongest)]
        head = jnp.stack([chosen, _rank(beams, self.shape[1] // 2), _rank(taps, self.subbands), strongest, reference])
        bitmap = (np.arange(len(coefficients))[:, None] == places).any(1)
        amplitudes, phases = _amplitude_level(abs(others), 2, AMPLITUDES), level(jnp.angle(others), PHASES)
        return jnp.concatenate([head, bitmap, amplitudes, phases])

    def _weak(self, places: Array, strongest: Array) -> Bool[Array, " places"]:
        """Whether each coefficient has the other polarisation than the strongest."""
        return places // (self.beams * self.taps) != strongest // (self.beams * self.taps)

    def precoder(self, indices: Indices) -> Beams:
        chosen, beams, taps, strongest, reference = indices[:5] % np.array(self.choices)
        count = 2 * self.beams * self.taps
        bitmap, amplitudes, phases = jnp.split(indices[5:], [count, count + self.kept - 1])
        order = jnp.cumsum(bitmap) - 1
        is_strongest = (order == strongest) & (bitmap > 0)
        others = jnp.append(2.0 ** (-amplitudes / 2) * phasor(2 * np.pi / PHASES * phases), 0)
        values = others[jnp.clip(order - (order > strongest), 0, self.kept - 1)] * bitmap
        values *= jnp.where(self._weak(jnp.arange(count), is_strongest.argmax()), 2.0 ** (-reference / 4), 1)
        coefficients = jnp.where(is_strongest, 1, values).reshape(2, self.beams, self.taps)
        delays = self._delays(jnp.append(0, _unrank(taps, self.subbands, self.taps - 1) + 1))
        basis = jnp.asarray(self.sets)[chosen, _unrank(beams, self.shape[1] // 2, self.beams)]
        return unit(jnp.einsum("pbt,st,be->spe", coefficients, delays, basis, precision="highest").reshape(self.shape))


def _amplitude_level(amplitude: Float[Array, "*n"], per_octave: int, levels: int) -> Int[Array, "*n"]:
    """The k for which 2^(−k / per_octave) is nearest."""
    return abs(amplitude[..., None] - 2.0 ** (-np.arange(levels) / per_octave)).argmin(-1)


def _binomials(total: int, chosen: int) -> Int[Array, "chosen total"]:
    table = [[min(math.comb(n, k + 1), 2**31 - 1) for n in range(total)] for k in range(chosen)]
    return jnp.asarray(np.reshape(table, (chosen, total)), int)


def _rank(members: Int[Array, " chosen"], total: int) -> Array:
    """The number of a sorted subset of range(total), in the combinatorial number system."""
    return jnp.take_along_axis(_binomials(total, len(members)), members[:, None], 1).sum()


def _unrank(number: Array, total: int, chosen: int) -> Int[Array, " chosen"]:
    def step(rest: Array, binomials: Array) -> tuple[Array, Array]:
        member = (binomials <= rest).sum() - 1
        return rest - binomials[member], member

    return lax.scan(step, number, _binomials(total, chosen), reverse=True)[1]


def _panel(columns: int, rows: int, subbands: int) -> tuple[int, int, int]:
    return check_count("columns", columns), check_count("rows", rows), check_count("subbands", subbands)


def _standard(scheme: _Panel) -> Standard:
    return Standard.of(scheme, wideband(subbands=scheme.subbands, ports=scheme.shape[1]))


def type_i(*, columns: int = 4, rows: int = 4, subbands: int = 8) -> Standard:
    """5G's Type I feedback in mode 1: one beam for the whole band, and one of four phases for each subband.

    It takes the states of `problems.wideband`, with ports numbered as `channels.cdl` numbers them.

    Args:
        columns: The panel's width, N₁.
        rows: Its height, N₂.
        subbands: The number of subbands.

    Example:
        >>> doq.evaluate(type_i(), channels.cdl(key, 1000, vectors=True)).mean_utility
    """
    return _standard(TypeI(*_panel(columns, rows, subbands)))


def etype_ii(
    beams: int = 4, p: float = 0.25, beta: float = 0.5, *, columns: int = 4, rows: int = 4, subbands: int = 8
) -> Standard:
    """5G's enhanced Type II feedback: the largest coefficients of a few beams at a few delays.

    It takes the states of `problems.wideband`, with ports numbered as `channels.cdl` numbers them.

    Args:
        beams: L, the beams that both polarisations use.
        p: The taps, as a share of the subbands.
        beta: The share of the coefficients that is kept.
        columns: The panel's width, N₁.
        rows: Its height, N₂.
        subbands: The number of subbands, up to 19.

    Example:
        >>> etype_ii(4, 1 / 4, 1 / 2).bits
        90
    """
    for name, share in (("p", p), ("beta", beta)):
        if not (isinstance(share, int | float | np.number) and 1e-6 < share <= 1):
            raise ValueError(f"{name} is a share above 0 and at most 1, got {share!r}")
    scheme = ETypeII(*_panel(columns, rows, subbands), check_count("beams", beams), float(p), float(beta))
    if subbands > MOST_SUBBANDS:
        raise ValueError(f"etype_ii takes at most {MOST_SUBBANDS} subbands, got {subbands}")
    if not 0 < scheme.choices[1] <= 2**20:
        raise ValueError(
            f"a panel of {columns} × {rows} has {scheme.choices[1]} ways to pick {beams} beams: take fewer"
        )
    return _standard(scheme)
