"""Checks of single arguments."""

from typing import Any

import numpy as np

from doqjax.trees import is_concrete

USE_FLOAT64 = 'change the units or the origin, or turn on jax.config.update("jax_enable_x64", True)'


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Refuse a concrete value that is not finite and positive throughout."""
    if is_concrete(value):
        numbers = np.asarray(value, float)
        if not np.all(np.isfinite(numbers) & ((numbers >= 0) if or_zero else (numbers > 0))):
            raise ValueError(f"{name} must be finite and {'at least 0' if or_zero else 'positive'}, got {value}")


def check_all_positive(**params: Any) -> None:
    for name, value in params.items():
        check_positive(name, value)
