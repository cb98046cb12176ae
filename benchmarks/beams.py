"""Designed beams, precoders, phases and covariances against the usual codebooks, on correlated channels."""

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks import cases
from benchmarks.harness import cold_and_warm, header, row, timed

# The generating vectors and rank-2 columns of LTE's four-antenna codebook (3GPP TS 36.211, table 6.3.4.2.3-2).
_A, _B = (1 + 1j) / 2**0.5, (1 - 1j) / 2**0.5
_LTE = [
    ((1, -1, -1, -1), "14"), ((1, -1j, 1, 1j), "12"), ((1, 1, -1, 1), "12"), ((1, 1j, 1, -1j), "12"),
    ((1, -_A, -1j, _B), "14"), ((1, _B, 1j, -_A), "14"), ((1, _A, -1j, -_B), "13"), ((1, -_B, 1j, _A), "13"),
    ((1, -1, 1, 1), "12"), ((1, -1j, -1, -1j), "14"), ((1, 1, 1, -1), "13"), ((1, 1j, -1, 1j), "13"),
    ((1, -1, -1, 1), "12"), ((1, -1, 1, -1), "13"), ((1, 1, -1, -1), "13"), ((1, 1, 1, 1), "12"),
]  # fmt: skip


def lte(rank):
    """Columns of the Householder reflections of the generating vectors."""
    reflections = [(np.eye(4) - np.outer(u, np.conj(u)) / 2, columns) for u, columns in _LTE]
    return np.array([w[:, 0] if rank == 1 else w[:, [int(c) - 1 for c in columns]] for w, columns in reflections])


def dft(antennas, size):
    """Beams with entries of modulus 1."""
    return np.exp(2j * np.pi * np.outer(np.arange(size) / size, np.arange(antennas)))


def lloyd(states, size, steps=50):
    """The generalised Lloyd algorithm for beams: each is the top eigenvector of its cell's covariance."""
    grams = np.einsum("nri,nrj->nij", states.conj(), states)
    grams = grams / np.linalg.eigvalsh(grams)[:, -1, None, None]
    beams = np.linalg.eigh(grams[:size])[1][..., -1]
    for _ in range(steps):
        outer = np.einsum("ki,kj->kij", beams.conj(), beams).reshape(size, -1)
        cells = (grams.reshape(len(grams), -1) @ outer.T).real.argmax(1)
        beams = np.linalg.eigh(np.stack([grams[cells == k].sum(0) for k in range(size)]))[1][..., -1]
    return beams


def draw(count, *shape, tx=0.7):
    return [np.asarray(doq.channels.correlated(jax.random.key(k), (count, *shape), tx=tx)) for k in range(2)]


def rank_two(precoder, h):
    received = h @ precoder
    return jnp.log2(jnp.linalg.det(jnp.eye(2) + 5 * received.conj().T @ received).real)


def gain(phases, h):
    return jnp.abs(h @ phases) ** 2


def richer(name, problem, states, size, rival, codebook):
    train, test = states
    quantizer, cold, warm = cold_and_warm(lambda: doq.design(problem, train, size), 1)
    earned = jax.jit(lambda quantizer: jax.vmap(quantizer.problem.utility)(quantizer(test), test).mean())
    row(name, size, float(earned(quantizer)), rival, float(earned(codebook)), cold, warm)


def main():
    header("Channels, 2 × 4", "doqjax", "Lloyd", "LTE", "DFT", "Random", "doqjax warm (s)", "Lloyd on a tenth (s)")
    problem = doq.problems.beamforming(rx=2, tx=4)
    for name, correlation in [("Rayleigh", 0), ("correlation 0.7", 0.7)]:
        train, test = draw(10**6, 2, 4, tx=correlation)
        ours, _, warm = cold_and_warm(lambda h=train: doq.design(problem, h, 16, objective="relative").decisions, 1)
        theirs, seconds = timed(lambda h=train: lloyd(h[:100_000], 16))
        random = jax.vmap(problem.space.sample)(jax.random.split(jax.random.key(0), 16))
        books = [ours, theirs, lte(1), dft(4, 16) / 2, random]
        losses = [doq.evaluate(doq.Quantizer(problem, book), test).relative_loss for book in books]
        row(name, *(f"{100 * loss:.2f}%" for loss in losses), warm, seconds)

    header("Decisions", "M", "Mean utility", "Rival", "Its utility", "Cold (s)", "Warm (s)")
    problem = doq.Problem(rank_two, doq.spaces.Stiefel(4, 2, complex), state_shape=(2, 4))
    richer("rank-2 precoders", problem, draw(100_000, 2, 4), 16, "LTE", doq.Quantizer(problem, lte(2)))
    problem = doq.Problem(gain, doq.spaces.Phases(8))
    richer("8 phases", problem, draw(100_000, 8), 16, "DFT", doq.Quantizer(problem, dft(8, 16)))
    problem = doq.Problem(gain, doq.spaces.Phases(64, bits=1))
    signs = np.where(dft(64, 64)[np.argsort(abs(np.fft.fftfreq(64)))[:16]].real >= 0, 1.0, -1.0)
    richer(
        "64 one-bit phases",
        problem,
        draw(100_000, 64),
        16,
        "signs of the best DFT beams",
        doq.Quantizer(problem, signs),
    )
    problem = doq.problems.load_scheduling(24, energy=10, norm=20, upper=2.0 * (abs(np.arange(24) - 12) > 4))
    days = [cases.scheduling().states(100_000, k) for k in range(2)]
    richer("charging plans, unplugged by day", problem, days, 8, "k-means", doq.baselines.kmeans(problem, days[0], 8))
    settings, states = ({"rx": 2, "tx": 3, "noise": 5, "circuit_power": 10, "max_power": 10}, draw(100_000, 2, 3))
    diagonal = doq.design(doq.problems.mimo_ee(**settings), states[0], 8)
    richer("full covariances", doq.problems.mimo_ee(**settings, full=True), states, 8, "designed diagonals", diagonal)
