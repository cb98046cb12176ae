"""The persistent compilation cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import platformdirs
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from doqjax import cache
from doqjax.cache import use_cache

FOLDER, ENABLED = "jax_compilation_cache_dir", "jax_enable_compilation_cache"
SIZE, SECONDS = "jax_compilation_cache_max_size", "jax_persistent_cache_min_compile_time_secs"
DEFAULTS = {FOLDER: None, ENABLED: True, SIZE: -1, SECONDS: 1.0}

pytestmark = pytest.mark.filterwarnings("error")  # JAX reports a failure of its cache as a warning.


def settings():
    return {name: jax.config.values[name] for name in DEFAULTS}


def configure(values):
    for name, value in values.items():
        jax.config.update(name, value)


def compile_one(size=3):
    jax.jit(lambda x: jnp.sin(x) + 1).lower(jax.ShapeDtypeStruct((size,), "float32")).compile()


def programs(folder):
    return sorted(Path(folder).glob("*-cache"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Gives each test JAX's default settings, and a cache folder of its own."""
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(tmp_path / "cache" / name))
    before = settings()
    configure(DEFAULTS)
    reset_cache()
    yield tmp_path / "cache" / "doqjax"
    configure(before)
    reset_cache()


def test_processes_at_once_fill_a_cache_that_a_later_one_reads(tmp_path):
    program = """
import sys, jax
before = dict(jax.config.values)
from doqjax.cache import use_cache
assert jax.config.values == before
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
use_cache(sys.argv[1])
for size in range(1, 6):
    jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((size,), "float32")).compile()
print(events.count("cache_hits"), events.count("cache_misses"))
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", program, tmp_path]
    environment = {name: value for name, value in os.environ.items() if name.lower() not in DEFAULTS}
    together = [subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in together] == [0, 0]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["5", "0"]


def test_it_starts_after_other_compilations_in_a_private_folder(home):
    compile_one()
    folder = Path(use_cache())
    compile_one()
    assert folder.parent == home and len(programs(folder)) == 1
    assert [path.stat().st_mode & 0o777 for path in (folder, home)] == [0o700, 0o700]
    assert use_cache() == str(folder)


@pytest.mark.parametrize("own", [{FOLDER: "mine"}, {FOLDER: ""}, {ENABLED: False}, {SIZE: 0}])
def test_a_cache_that_is_configured_or_disabled_is_left_alone(own, home):
    configure(own)
    assert use_cache() == (own.get(FOLDER) or None)
    assert settings() == DEFAULTS | own and not home.exists()


def test_the_users_own_limits_stay():
    configure({SIZE: 10**6, SECONDS: 0.5})
    assert use_cache() and (settings()[SIZE], settings()[SECONDS]) == (10**6, 0.5)


def test_the_size_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    folder = use_cache()
    for size in range(1, 11):
        compile_one(size)
    assert 0 < len(programs(folder)) < 10 and sum(file.stat().st_size for file in programs(folder)) <= 10_000


def test_old_and_half_written_programs_are_dropped(home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    folder = home / cache._processor()
    folder.mkdir(0o700, parents=True)
    for name, used in {"a": 3, "b": 1, "c": 2}.items():
        (folder / f"{name}-cache").touch()
        (folder / f"{name}-atime").touch()
        os.utime(folder / f"{name}-atime", (used, used))
    (folder / "half-cache").touch()
    use_cache()
    assert [file.name for file in programs(folder)] == ["a-cache", "c-cache"]
    compile_one()
    assert len(programs(folder)) == 3


def test_a_folder_that_cannot_be_written_changes_nothing(tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError

    (tmp_path / "file").touch()
    assert use_cache(tmp_path / "file" / "below") is None
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Permission bits would not stop root.
    assert use_cache() is None and settings() == DEFAULTS


def test_a_folder_that_others_can_write_is_refused(home):
    home.mkdir(parents=True)
    home.chmod(0o777)
    assert use_cache() is None
    with pytest.raises(ValueError, match="other users can write to .*doqjax,"):
        use_cache(home)
    with pytest.raises(ValueError, match="must be a path"):
        use_cache(True)
    assert settings() == DEFAULTS
    home.chmod(0o1777)  # Here nobody can replace another's folder.
    assert use_cache(home)


def test_each_kind_of_processor_has_its_own_folder(tmp_path, monkeypatch):
    def name(host, description):
        monkeypatch.setattr(cache.platform, "node", lambda: host)
        (tmp_path / "cpu").write_text(description)
        return cache._processor(tmp_path / "cpu")

    assert name("a", "cpu MHz : 1\nflags : avx2\n") == name("b", "cpu MHz : 2\nflags : avx2\n" * 2)
    assert name("a", "flags : avx2\n") != name("a", "flags : avx2 avx512f\n")
    assert name("a", "") != name("b", "")
