"""What the command line knows of each built-in problem."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from doqjax import channels
from doqjax.checks import check_count
from doqjax.problem import Definition, Problem
from doqjax.problems.registry import BUILT_IN

MOST_DRAWS, MOST_DRAWN_NUMBERS = 10**6, 2**25


class Entry(NamedTuple):
    axes: tuple[str, ...]  # The arguments that give a state's shape.
    defaults: dict[str, Any]  # The paper's settings, and the dimensions to use when no file gives them.
    draw: Callable[[Array, tuple[int, ...]], Array] | None


def _subbands(key: Array, shape: tuple[int, ...]) -> Array:
    if shape[2] != 32:
        raise ValueError("wideband draws CDL-C channels on 32 ports; for other panels give --states FILE")
    return channels.cdl(key, shape[0], "C", vectors=True, subbands=shape[1])


_BANDS = Entry(("bands",), {"bands": 2, "noise": 1.0, "max_power": 5.0}, channels.exponential)
_MIMO = {"rx": 2, "tx": 3, "noise": 5.0, "circuit_power": 10.0, "max_power": 10.0}
CATALOGUE = {
    "multiband_ee": _BANDS,
    "sum_rate": _BANDS,
    "mimo_ee": Entry(("rx", "tx"), _MIMO, channels.rayleigh),
    "beamforming": Entry(("rx", "tx"), {"tx": 4}, channels.rayleigh),
    "precoding": Entry(("rx", "tx"), {"rx": 2, "tx": 4, "rank": 2, "noise": 0.1}, channels.rayleigh),
    "wideband": Entry(("subbands", "ports"), {}, _subbands),
    "multiuser": Entry(("users", "tx"), {"users": 2, "tx": 4, "noise": 0.1}, channels.rayleigh),
    "interference": Entry(("links", "links"), {"links": 2, "noise": 0.1, "max_power": 1.0}, channels.exponential),
    "battery": Entry(("slots",), {}, None),
    "load_scheduling": Entry(("slots",), {"slots": 48, "energy": 20.0, "norm": 20}, None),
    "squared_error": Entry(("dim",), {"dim": 1}, jax.random.normal),
}


def shapes(name: str, params: dict[str, Any]) -> list[tuple[int | None, ...]]:
    """The shapes that a state may have, with None for the lengths that a file will give."""
    shape = tuple(params.get(axis) for axis in CATALOGUE[name].axes)
    return [shape[1:], shape] if name == "beamforming" and "rx" not in params else [shape]


def _dimensions(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    axes = CATALOGUE[name].axes
    if len(axes) == 1:
        return {axes[0]: shape[-1] if len(shape) > 1 else 1}
    if len(shape) != 3 and (name, len(shape)) != ("beamforming", 2):
        raise ValueError(
            f"{name} takes states of shape (n, {', '.join(axes)}), got {shape}; --sample-axis 0,1 merges axes of "
            f"samples, and -p {axes[0]}=N tells which axes of length 1 to drop"
        )
    return dict(zip(axes[::-1], shape[:0:-1], strict=False))


def with_noise(params: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """`params` with the noise in place of `snr`, which is the power over the noise in dB. `known` are the others."""
    if "snr" not in params or "noise" not in known:
        return params
    if "noise" in params:
        raise ValueError("snr sets the noise, so give only one of the two")
    noise = (known | params).get("max_power", 1.0) / 10 ** (params["snr"] / 10)
    return {name: value for name, value in params.items() if name != "snr"} | {"noise": noise}


def build(name: str, params: dict[str, Any], shape: tuple[int, ...] | None) -> Problem:
    """The problem, for states of this shape if a file gave them."""
    defaults, known = CATALOGUE[name].defaults, inspect.signature(BUILT_IN[name]).parameters
    params = with_noise(params, defaults)
    if unknown := params.keys() - known.keys():
        raise ValueError(f"{name} has no parameter {', '.join(unknown)}; it has {', '.join(known)}")
    return BUILT_IN[name](**defaults | ({} if shape is None else _dimensions(name, shape)) | params)


def draw(definition: Definition, key: Array, count: int | None) -> Array:
    """States from the distribution that goes with a built-in problem."""
    recipe, shape = definition.recipe, definition.state_shape
    if recipe is None or shape is None or (sampler := CATALOGUE[recipe[0]].draw) is None:
        raise ValueError("this problem has no distribution to draw states from: give --states FILE")
    count = min(MOST_DRAWS, MOST_DRAWN_NUMBERS // math.prod(shape)) if count is None else count
    return sampler(key, (check_count("--samples", count), *shape))
