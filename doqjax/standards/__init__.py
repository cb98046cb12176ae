"""The feedback of 5G and Wi-Fi, as quantizers that `evaluate` and `compare` take."""

from typing import Any

from doqjax.standards.nr import etype_ii, type_i
from doqjax.standards.wifi import givens
from doqjax.trees import replace

__all__ = ["etype_ii", "givens", "type_i"]


def restore(problem: Any, description: dict[str, Any], *_: Any, **__: Any) -> Any:
    """The quantizer that `Standard.saved` described."""
    try:
        build: Any = {"type_i": type_i, "etype_ii": etype_ii, "givens": givens}[description["scheme"]]
        standard = build(**description["settings"])
    except (LookupError, TypeError) as error:
        raise ValueError(f"this is not a whole doqjax quantizer file: {error}") from error
    return standard if problem is None else replace(standard, problem=problem)
