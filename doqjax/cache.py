"""`use_cache`: keeps compiled programs on disk, so that a later process does not compile them again."""

import hashlib
import os
import platform
import stat
import tempfile
from pathlib import Path

import filelock
import jax
import platformdirs

MAX_BYTES = 2**28
MAX_PROGRAMS = 500
"""JAX looks at every stored program before it adds one, so their number needs a bound as well as their size."""


def use_cache(folder: str | os.PathLike[str] | None = None) -> str | None:
    """Turn on JAX's persistent compilation cache for this process.

    A cache that is already configured or disabled is left as it is.

    Args:
        folder: Where to keep it. None means doqjax's place in the user's cache folder.

    Returns:
        The folder that JAX uses, or None if the cache is disabled or there is no private place to write it.

    Example:
        >>> folder = doq.use_cache()  # doctest: +SKIP
    """
    if folder is not None and not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
        raise ValueError(f"folder must be a path or None, got {folder!r}")
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"] or settings["jax_compilation_cache_max_size"] == 0:
        return None
    if settings["jax_compilation_cache_dir"] is not None:
        return settings["jax_compilation_cache_dir"] or None

    try:
        path = Path(folder or platformdirs.user_cache_dir("doqjax", appauthor=False)).expanduser().resolve()
        path /= _processor()
        for part in [*reversed(path.parents), path]:
            if not part.exists():
                part.mkdir(0o700, exist_ok=True)
            if _others_can_write(part, is_last=part == path):
                if folder is None:
                    return None
                raise ValueError(f"other users can write to {part}, and the cache holds code: choose a private folder")
        path.chmod(0o700)
        tempfile.TemporaryFile(dir=path).close()
        with filelock.FileLock(path / ".lockfile", timeout=10):  # JAX takes the same lock.
            _tidy(path)
    except (OSError, RuntimeError):  # The folder is read-only or has no locks, or the user has no home.
        return None

    # These two are changed only from JAX's defaults. With a size limit, JAX also locks the folder while it works.
    if settings["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    if settings["jax_persistent_cache_min_compile_time_secs"] == 1:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    jax.config.update("jax_compilation_cache_dir", str(path))
    return str(path)


def _processor(description: Path = Path("/proc/cpuinfo")) -> str:
    """A name for this kind of CPU, since code compiled for one kind can crash on another."""
    lines = description.read_text().splitlines() if description.exists() else []
    features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    # Where the features are unknown, each host has a cache of its own.
    digest = hashlib.sha256(repr([platform.system(), features or platform.node()]).encode()).hexdigest()
    return f"{platform.machine()}-{digest[:16]}"


def _others_can_write(folder: Path, is_last: bool) -> bool:
    """Whether another user could add a program to the last folder, or replace one of the folders above it."""
    if os.name != "posix":
        return False
    status, user = folder.stat(), os.geteuid()
    if status.st_uid not in (user, 0):
        return True
    # A group with the user's own number is by convention theirs alone.
    writable = status.st_mode & (stat.S_IWOTH if status.st_gid == user else stat.S_IWOTH | stat.S_IWGRP)
    return bool(writable) and (is_last or not status.st_mode & stat.S_ISVTX)


def _tidy(folder: Path) -> None:
    """Drop the programs unused for longest, and any whose writing was cut short.

    JAX writes a program and then its time of use. While one lacks that time, JAX fails to add any other.
    """
    programs, times = ({f.name.removesuffix(end) for f in folder.glob(f"*{end}")} for end in ("-cache", "-atime"))
    whole = sorted(programs & times, key=lambda name: (folder / f"{name}-atime").stat().st_mtime_ns)
    for name in (programs | times) - set(whole[-MAX_PROGRAMS:]):
        for end in ("-cache", "-atime"):
            (folder / f"{name}{end}").unlink(missing_ok=True)
