"""Shared problems and states. Tests reuse their shapes where they can, since each new one compiles."""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

import doqjax as doq

os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "0")  # Commands that tests start leave the user's cache alone.

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

LARGE, SMALL = 300_000, 2000


def gains(count, bands=2, seed=0):
    return np.random.default_rng(seed).exponential(size=(count, bands))


def normals(count, dim=1, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim))


def channels(*shape, seed=0):
    random = np.random.default_rng(seed)
    return (random.normal(size=shape) + 1j * random.normal(size=shape)) / 2**0.5


def reloaded(quantizer, folder, **options):
    doq.save(quantizer, folder / "book.npz")
    return doq.load(folder / "book.npz", **options)


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


EE = doq.problems.multiband_ee(2, noise=1.0, max_power=5.0)
RATE = doq.problems.sum_rate(2, noise=1.0, max_power=5.0)
SQUARED = doq.problems.squared_error(1)


@pytest.fixture(scope="session")
def book():
    return doq.design(EE, gains(LARGE), 16, objective="relative")


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("DOQJAX_DATA"):
        pytest.skip("DOQJAX_DATA does not name the folder of measured data")
    return Path(os.environ["DOQJAX_DATA"])
