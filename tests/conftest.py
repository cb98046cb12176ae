"""Shared problems and states. Tests reuse their shapes where they can, since each new one compiles."""

import contextlib
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

import doqjax as doq

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """The workers, and the commands that tests start, share compiled programs and leave the user's cache alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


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
