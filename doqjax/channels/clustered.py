"""The clustered delay lines of 3GPP TR 38.901, section 7.7.1.

`cdl_profiles.json` holds that report's Tables 7.7.1-1 to 7.7.1-5, as transcribed in NVlabs/sionna (Apache-2.0). It
leaves out the angles of arrival, which do not matter to an omnidirectional receiver that stands still.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float

from doqjax.channels.rays import check_number, in_blocks, phasor
from doqjax.checks import check_count
from doqjax.spaces import Sphere, power

_PROFILES = {"A": "A", "B": "B", "C": "C", "D": "D", "E": "E", "mixed": "ABC"}
_MIXED_TURN = 60.0  # Degrees either way, which covers a sector of a three-sector site.
# The angles of a cluster's 20 rays from its centre, in units of its spread.
_OFFSETS = np.outer([0.0447, 0.1413, 0.2492, 0.3715, 0.5129, 0.6797, 0.8844, 1.1481, 1.5195, 2.1551], [1, -1]).ravel()
# An element's gain at boresight and its largest loss from that, in dB, and its half-power beamwidth in degrees.
_PEAK_GAIN, _LARGEST_LOSS, _BEAMWIDTH = 8, 30, 65
# The vertical and horizontal parts of a ±45° pair's fields, one element in each row.
_SLANTS = np.array([[1, 1], [1, -1]]) / 2**0.5
# A random byte picks a phase, which spares the trigonometry. Moments below order 256 are those of a uniform phase.
_PHASES = np.exp(2j * np.pi * np.arange(256) / 256)


class _Clusters(NamedTuple):
    """A profile. Angles are in degrees, and delays in units of the delay spread."""

    delay: Float[Any, " clusters"]
    azimuth: Float[Any, " clusters"]
    azimuth_spread: Float[Any, " clusters"]
    zenith: Float[Any, "clusters rays"]
    amplitude: Float[Any, "clusters rays"]
    # How much of each polarisation arrives in each, and whether the phases between them are fixed.
    coupling: Float[Any, "clusters 2 2"]
    direct: Any


def _clusters(names: str) -> _Clusters:
    """These profiles stacked on axis 0, and filled up to one length with clusters of no power."""
    tables = json.loads(resources.files(__package__).joinpath("cdl_profiles.json").read_text())
    count = max(len(tables[name]["delay"]) for name in names)

    def read(table: dict[str, Any]) -> _Clusters:
        columns = np.array([table["delay"], table["aod"], table["zod"], 10 ** (np.array(table["power_db"]) / 10)])
        delay, azimuth, zenith, powers = np.pad(columns, ((0, 0), (0, count - columns.shape[1])))
        direct = (np.arange(count) == 0) & table["line_of_sight"]
        shares = np.where(direct[:, None], np.arange(len(_OFFSETS)) == 0, 1 / len(_OFFSETS))
        cross = 10 ** (-table["xpr_db"] / 20)
        return _Clusters(
            delay,
            azimuth,
            ~direct * table["aod_spread"],
            zenith[:, None] + np.outer(~direct * table["zod_spread"], _OFFSETS),
            np.sqrt(shares * powers[:, None] / powers.sum()),
            np.where(direct[:, None, None], np.diag([1, -1]), [[1, cross], [cross, 1]]),
            direct,
        )

    return jax.tree.map(lambda *fields: np.stack(fields), *(read(tables[name]) for name in names))


def cdl(
    key: Array,
    n: int,
    profile: str = "C",
    *,
    vectors: bool = False,
    columns: int = 4,
    rows: int = 4,
    subbands: int = 8,
    subcarriers: int = 256,
    spacing: Any = 30e3,
    delay_spread: Any = 100e-9,
    turn: Any = None,
) -> Complex[Array, "n subbands *rx ports"]:
    """5G's CDL channels, from a panel of ±45° pairs at half a wavelength to one omnidirectional ±45° pair.

    Ports are numbered (polarisation · columns + column) · rows + row. The clusters' powers add up to 1, before the
    elements' gain of up to 8 dB.

    Args:
        key: A JAX key.
        n: The number of draws.
        profile: "A" to "E", of which D and E have a line of sight; or "mixed", which draws A, B and C alike.
        vectors: Give each subband's strongest right singular vector, of shape (n, subbands, ports), in place of its
            channel, of shape (n, subbands, 2, ports).
        columns: The panel's width. It has 2 · columns · rows ports.
        rows: Its height.
        subbands: Equal parts of the band. Each has the mean of its subcarriers' channels.
        subcarriers: The number in the whole band.
        spacing: Their spacing in hertz.
        delay_spread: In seconds.
        turn: Each draw is turned in azimuth by a uniform angle within ± this many degrees. The default is 60 for
            "mixed", and 0 otherwise.

    Example:
        >>> states = cdl(key, 1000, "mixed", vectors=True)
    """
    if not isinstance(profile, str) or profile not in _PROFILES:
        raise ValueError(f"profile must be one of {', '.join(_PROFILES)}, got {profile!r}")
    if check_count("subcarriers", subcarriers) % check_count("subbands", subbands):
        raise ValueError(f"{subcarriers} subcarriers do not divide into {subbands} equal subbands")
    turn = _MIXED_TURN * (profile == "mixed") if turn is None else turn
    for name, value in (("spacing", spacing), ("delay_spread", delay_spread), ("turn", turn)):
        check_number(name, value)
    panel = (check_count("columns", columns), check_count("rows", rows))
    offsets = (np.arange(subcarriers) - (subcarriers - 1) / 2).reshape(subbands, -1)
    return _cdl(key, offsets * (spacing * delay_spread), turn, check_count("n", n), profile, panel, bool(vectors))


@functools.partial(jax.jit, static_argnames=("n", "profile", "panel", "vectors"))
def _cdl(
    key: Array,
    frequencies: Float[Array, "subbands subcarriers"],
    turn: Float[Array, ""],
    n: int,
    profile: str,
    panel: tuple[int, int],
    vectors: bool,
) -> Array:
    """`frequencies` are in cycles for each delay spread."""
    profiles = _clusters(_PROFILES[profile])
    bands = phasor(-2 * np.pi * profiles.delay[..., None, None] * frequencies).mean(-1)
    zenith = np.radians(profiles.zenith)
    by_row = np.exp(1j * np.pi * np.cos(zenith)[..., None] * np.arange(panel[1]))
    tables = jax.tree.map(jnp.asarray, (profiles, bands, np.sin(zenith), by_row))

    def draw(key: Array) -> Array:
        choice, turning, pairing, phases = jax.random.split(key, 4)
        chosen = jax.random.randint(choice, (), 0, len(bands)) if len(bands) > 1 else 0
        clusters, by_band, sin_zenith, by_row = jax.tree.map(lambda table: table[chosen], tables)
        azimuth = _azimuths(pairing, clusters) + turn * jax.random.uniform(turning, minval=-1)
        by_column = phasor(np.pi * (sin_zenith * jnp.sin(jnp.radians(azimuth)))[..., None] * np.arange(panel[0]))
        by_column *= (clusters.amplitude * _element(clusters.zenith, azimuth))[..., None]
        steering = (by_column[..., None] * by_row[..., None, :]).reshape(*azimuth.shape, -1)
        taps = jnp.einsum("crpq,cre->cpqe", _couplings(phases, clusters), steering, precision="highest")
        h = jnp.einsum("cs,cpqe,up,vq->suve", by_band, taps, _SLANTS, _SLANTS, precision="highest")
        h = h.reshape(len(h), 2, -1)
        return _strongest(h) if vectors else h

    return in_blocks(draw, key, n, zenith[0].size * (len(_OFFSETS) + panel[0] * panel[1]))


def _azimuths(key: Array, clusters: _Clusters) -> Float[Array, "clusters rays"]:
    """The rays' azimuths, shuffled within each cluster to pair them with the zeniths at random."""
    lots = jax.random.uniform(key, clusters.zenith.shape)
    ranks = (lots[:, None] < lots[..., None]).sum(-1)  # Much faster than sorting so few.
    return clusters.azimuth[:, None] + clusters.azimuth_spread[:, None] * jnp.asarray(_OFFSETS)[ranks]


def _element(zenith: Float[Array, "*rays"], azimuth: Float[Array, "*rays"]) -> Float[Array, "*rays"]:
    """An element's gain in amplitude."""
    azimuth = azimuth - 360 * jnp.round(azimuth / 360)
    loss = 12 * ((zenith - 90) ** 2 + azimuth**2) / _BEAMWIDTH**2
    return jnp.exp((_PEAK_GAIN - jnp.minimum(loss, _LARGEST_LOSS)) * (np.log(10) / 20))


def _couplings(key: Array, clusters: _Clusters) -> Complex[Array, "clusters rays 2 2"]:
    """Each ray's four random phases, weakened across polarisations. A line of sight has one phase for all four."""
    lots = jax.random.bits(key, clusters.zenith.shape, "uint32")[..., None, None]
    shifts = jnp.where(clusters.direct[:, None, None, None], 0, np.array([[0, 8], [16, 24]], np.uint32))
    return jnp.asarray(_PHASES)[(lots >> shifts) & 255] * clusters.coupling[:, None]


def _strongest(h: Complex[Array, "subbands 2 ports"]) -> Complex[Array, "subbands ports"]:
    """The strongest right singular vectors, from the closed form for the eigenvectors of the 2 × 2 matrix HHᴴ."""
    a, b = h[:, 0].conj(), h[:, 1].conj()
    half, corner = (power(a) - power(b)).sum(1, keepdims=True) / 2, (a * b.conj()).sum(1, keepdims=True)
    large = abs(half) + jnp.sqrt(half**2 + power(corner))
    return Sphere(a.shape, complex).project(jnp.where(half >= 0, large * a + corner * b, corner.conj() * a + large * b))
