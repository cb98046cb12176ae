"""Keeps the finished parts of a study on disk, so that the same command can resume."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import platformdirs

from doqjax import __version__
from doqjax.cli import say
from doqjax.files.safety import replacing

_PRESENTATION = {"out", "plot", "json", "show", "restart"}
"""Options that change no number."""


def _digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _contents(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Journal:
    """The results of a study's jobs, in order. Earlier ones count only if the options and the files are the same."""

    def __init__(self, options: Namespace, files: Sequence[Path]) -> None:
        command = _digest(sorted(pair for pair in vars(options).items() if pair[0] not in _PRESENTATION))
        versions = (__version__, jax.__version__, jax.config.values["jax_enable_x64"])
        self.fingerprint = _digest(command, versions, [_contents(path) for path in files])
        output = options.out[0] if options.out else options.plot
        cached = platformdirs.user_cache_path("doqjax", appauthor=False) / "studies" / _digest(command, Path.cwd())
        self.path = Path(f"{output or cached}.progress")
        self.done: list[Any] = [] if options.restart or not self.path.exists() else self._earlier()
        self.is_kept = True

    def _earlier(self) -> list[Any]:
        try:
            kept = json.loads(self.path.read_text())
            if kept["study"] == self.fingerprint and kept["check"] == _digest(kept["done"]):
                return list(kept["done"])
        except (ValueError, LookupError, TypeError):
            pass
        say(f"{self.path} is from other options or files, or is damaged, so this study starts afresh")
        return []

    def add(self, result: Any, *, is_last: bool) -> None:
        self.done.append(json.loads(json.dumps(result, default=float)))  # As a later run would read it.
        if not self.is_kept or (is_last and len(self.done) == 1):
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(
                    json.dumps({"study": self.fingerprint, "check": _digest(self.done), "done": self.done}).encode()
                )
        except OSError as error:
            self.is_kept = False
            say(f"this study cannot be resumed: {error}")

    def discard(self) -> None:
        if self.is_kept:
            self.path.unlink(missing_ok=True)
