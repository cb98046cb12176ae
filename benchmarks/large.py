"""Designs and encoding at the sizes of real arrays, against the scripts that a user would write."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks import cases, script
from benchmarks.harness import cold_and_warm, header, row, timed


def numpy_encode(beams, channels):
    blocks = np.array_split(channels, max(1, len(channels) * len(beams) // 2**17))
    return np.concatenate([abs(block @ beams.T).argmax(1) for block in blocks])


def numpy_lloyd(channels, size):
    """30 rounds, in which each beam becomes the top eigenvector of its cell's covariance."""
    channels = channels / np.linalg.norm(channels, axis=1, keepdims=True)
    beams = channels[:size].conj()
    for _ in range(30):
        cells = numpy_encode(beams, channels)
        members = np.split(channels[cells.argsort()], np.bincount(cells, minlength=size).cumsum()[:-1])
        beams = np.linalg.eigh(np.stack([h.conj().T @ h for h in members]))[1][..., -1]
    return beams


def own_rate(w, h):
    return jnp.log2(1 + jnp.abs(h @ w) ** 2)


def beams():
    header("Antennas, beams", "Loss (%)", "Cold (s)", "Warm (s)", "Lloyd: loss (%)", "× Lloyd", "A user's own rate, ×")
    for antennas, size in [(32, 64), (32, 256), (64, 256), (48, 100), (128, 32)]:
        case = cases.line_beams(antennas)
        train, test = case.states(200_000), case.states(200_000, 1)
        quantizer, cold, warm = cold_and_warm(functools.partial(case.design, train, size), 2)
        theirs, seconds = timed(functools.partial(numpy_lloyd, train[:100_000], size))
        own = doq.Problem(own_rate, doq.spaces.Sphere(antennas, complex))
        written = cold_and_warm(functools.partial(doq.design, own, train, size), 2)[2]
        ours, lloyd = (f"{100 * case.loss(q, test):.2f}" for q in (quantizer, doq.Quantizer(case.problem, theirs)))
        row(f"{antennas}, {size}", ours, cold, warm, lloyd, seconds / warm, written / warm)


def encoding():
    sizes = [16, 256, 4096]
    header("Antennas", *(f"{size} beams: ms, × NumPy" for size in sizes))
    for antennas in (16, 64, 256):
        case, cells = cases.line_beams(antennas), []
        for size in sizes:
            states, book = case.states(50_000), case.states(size, 1)
            quantizer = doq.Quantizer(case.problem, book)
            exact, _, theirs = cold_and_warm(functools.partial(numpy_encode, book, states))
            found, _, ours = cold_and_warm(functools.partial(quantizer.encode, states))
            assert (found == exact).mean() > 0.999
            cells.append(f"{1e3 * ours:.3g}, {theirs / ours:.2g}")
        row(antennas, *cells)


def log_det(precoder, h):
    received = h @ precoder
    return jnp.linalg.slogdet(jnp.eye(len(h)) + received @ received.conj().T)[1]


def covariance_rate(q, h):
    return jnp.linalg.slogdet(jnp.eye(len(h)) + h @ q @ h.conj().T)[1]


def line(*shape):
    return lambda seed, n: doq.channels.multipath(jax.random.key(seed), n, users=shape[0], antennas=shape[1])


def half_hours(seed, count):
    return np.repeat(cases.loads(np.random.default_rng(seed), count), 2, 1) + 0.1 * np.random.default_rng(seed).random(
        (count, 48)
    )


OTHERS = {
    "rank-2 precoders, 32 antennas": (log_det, doq.spaces.Stiefel(32, 2, complex), line(2, 32), 64),
    "8 × 8 covariances": (covariance_rate, doq.spaces.Covariance(8, 1.0), line(2, 8), 16),
    "64 bands": (script.sum_rate, doq.spaces.Budget(64, 32.0), lambda seed, n: cases.rate(64).states(n, seed), 32),
    "48-slot loads": (script.load_scheduling, doq.spaces.Simplex(48, 20.0), half_hours, 16),
}


def others(names=OTHERS):
    header("Utility written by a user", "M", "Mean utility", "Cold (s)", "Warm (s)", "Script: mean utility", "× script")
    for name in names:
        utility, space, draw, size = OTHERS[name]
        train, test = jnp.asarray(draw(0, 200_000)), jnp.asarray(draw(1, 50_000))
        problem = doq.Problem(utility, space, state_shape=train.shape[1:])
        quantizer, cold, warm = cold_and_warm(functools.partial(doq.design, problem, train, size), 1)
        start = doq.baselines.best_decisions(problem, train[:size])
        run = functools.partial(script.design, utility, space, train, jnp.ones(len(train)), start, jax.random.key(0))
        script.design.lower(*run.args).compile()
        theirs, seconds = timed(run)
        earned = [f"{jax.vmap(utility)(q(test), test).mean():.5g}" for q in (quantizer, doq.Quantizer(problem, theirs))]
        row(name, size, earned[0], cold, warm, earned[1], seconds / warm)


def main():
    beams()
    encoding()
    others()
