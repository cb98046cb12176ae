"""Codes in parts beside 5G's and Wi-Fi's feedback, faiss, and on-off power."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import doqjax as doq
from benchmarks.harness import cold_and_warm, header, in_new_process, peak_megabytes, row, timed
from doqjax import standards

TRAIN, TEST = 100_000, 10_000
ETYPE_II = [(2, 1 / 4, 1 / 4), (2, 1 / 4, 1 / 2), (4, 1 / 4, 1 / 2), (4, 1 / 4, 3 / 4), (4, 1 / 2, 1 / 2)]
TIMES = ("Design (s)", "Encoding (µs a state)")


def designed(problem, train, test, bits):
    """The quantizer, and its `TIMES`."""
    quantizer, seconds = timed(lambda: doq.design(problem, train, bits=bits))
    return quantizer, seconds, 1e6 * cold_and_warm(lambda: quantizer.encode(test), 1)[2] / len(test)


def wideband():
    header("Channels", "Scheme", "Bits", "Similarity", *TIMES)
    space = doq.spaces.Sphere((8, 32), complex)
    problem = doq.Problem(lambda w, v: jnp.mean(abs((v.conj() * w).sum(-1)) ** 2), space)
    for profile, lengths in (("C", (32, 64)), ("mixed", (48, 64))):
        train, test = np.split(
            np.asarray(doq.channels.cdl(jax.random.key(0), TRAIN + TEST, profile, vectors=True)), [TRAIN]
        )
        rows = [("Type I", standards.type_i(), "", "")]
        rows += [(f"eType II {settings}", standards.etype_ii(*settings), "", "") for settings in ETYPE_II]
        for name, quantizer, *times in rows + [("doqjax", *designed(problem, train, test, bits)) for bits in lengths]:
            row(profile, name, quantizer.bits, f"{jax.vmap(problem.utility)(quantizer(test), test).mean():.4f}", *times)


def wifi():
    header("Channels", "Angles' bits", "Their loss (%)", "doqjax's bits", "Its loss (%)", *TIMES)
    cases = [
        (
            f"Rayleigh, {tx} antennas",
            {"tx": tx},
            bits,
            *np.split(doq.channels.rayleigh(jax.random.key(0), (2 * TRAIN, tx)), 2),
        )
        for tx, bits in ((4, 15), (8, 32))
    ]
    if folder := os.environ.get("DOQJAX_DATA"):
        office = [np.load(Path(folder) / f"office_wifi_{name}.npz")["H"] for name in ("train", "test")]
        cases += [("Office, 2 × 3", {"tx": 3, "rx": 2}, bits, *office) for bits in (8, 12)]
    for name, shape, bits, train, test in cases:
        angles = standards.givens(**shape)
        quantizer, *times = designed(angles.problem, train, test, bits)
        theirs, ours = (100 * float(doq.evaluate(each, test).relative_loss) for each in (angles, quantizer))
        row(name, angles.bits, theirs, bits, ours, *times)


def squared_error():
    import faiss

    header("16 Gaussian numbers, 32 bits", "Squared error", *TIMES)
    train, test = np.split(np.random.default_rng(0).normal(size=(TRAIN + 4 * TEST, 16)).astype("f"), [TRAIN])
    quantizer, *times = designed(doq.problems.squared_error(16), train, test, 32)
    row("doqjax", f"{np.mean((quantizer(test) - test) ** 2):.5f}", *times)
    rival = faiss.ResidualQuantizer(16, 4, 8)
    rival.max_beam_size = 32
    seconds = timed(lambda: rival.train(train))[1]
    for name, tables in (("faiss, beam of 32", 0), ("The same with use_beam_LUT", 1)):
        rival.use_beam_LUT = tables
        rival.compute_codebook_tables()
        codes, _, encoding = cold_and_warm(lambda: rival.compute_codes(test), 1)
        row(name, f"{np.mean((rival.decode(codes) - test) ** 2):.5f}", seconds, 1e6 * encoding / len(test))


def sum_rate():
    header("32 bands, 32 bits", "Loss (%)", *TIMES)
    problem = doq.problems.sum_rate(32, noise=1.0, max_power=16.0)
    train, test = np.split(np.random.default_rng(0).exponential(size=(TRAIN + TEST, 32)), [TRAIN])
    quantizer, *times = designed(problem, train, test, 32)
    row("doqjax", f"{100 * doq.evaluate(quantizer, test).relative_loss:.4f}", *times)
    gains, on = -np.sort(-test), np.arange(1, 33)
    level = ((16 + np.cumsum(1 / gains, 1)) / on).min(1, keepdims=True)
    on_off = np.max([np.log1p(gains[:, :k] * 16 / k).sum(1) for k in on], 0)
    row(
        "The best on-off pattern",
        f"{100 * np.mean(1 - on_off / np.log(np.maximum(level * gains, 1)).sum(1)):.4f}",
        "",
        "",
    )


def with_bits(bits):
    train, test = np.split(np.asarray(doq.channels.multipath(jax.random.key(0), TRAIN + TEST, antennas=64)), [TRAIN])
    test = test[: TEST * 32 // max(bits, 32)]  # Long codes are slow to encode, and their losses vary little.
    quantizer, *times = designed(doq.problems.beamforming(tx=64), train, test, bits)
    return len(quantizer.sizes), 100 * float(doq.evaluate(quantizer, test).relative_loss), *times, peak_megabytes()


def growth():
    header("64 antennas: bits", "Parts", "Loss (%)", *TIMES, "Peak memory (MB)")
    for bits in (10, 11, 12, 13, 16, 32, 64, 128, 256, 512):
        row(bits, *in_new_process(with_bits, bits))


def main():
    wideband()
    wifi()
    squared_error()
    sum_rate()
    growth()
