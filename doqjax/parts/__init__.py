"""Codes in parts."""

from typing import Any


def rounds(*_: Any, **__: Any) -> Any:
    raise ValueError("bits= and codes in parts are not available: give a size")
