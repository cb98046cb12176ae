"""Scheduling a flexible load, such as a vehicle's charging, on top of a fixed one."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from doqjax.problem import Problem
from doqjax.problems.registry import built_in
from doqjax.spaces import Simplex
from doqjax.trees import is_concrete


@built_in
def load_scheduling(slots: int, *, energy: Any, norm: float, upper: Any = None) -> Problem:
    """u = −‖x + g‖ in the given norm, for x ≥ 0 with sum(x) = energy. The optimum fills the valleys of g.

    `norm` is at least 1, and `inf` gives the peak load. `upper` is a charger's limit, one number or one for
    each slot, with 0 where the vehicle is unplugged.

    Args:
        slots: A fixed load g and a schedule x both have shape (slots,).
        energy: The sum of a schedule.
        norm: The exponent of the norm.
        upper: The most in a slot.

    Example:
        >>> problem = doq.problems.load_scheduling(48, energy=20, norm=20)
    """
    if not is_concrete(norm) or not norm >= 1:
        raise ValueError(f"norm must be a fixed number of at least 1, got {norm}")

    def utility(x: Array, g: Array) -> Array:
        load = abs(x + g)
        if norm == jnp.inf:
            return -load.max()
        peak = lax.stop_gradient(jnp.maximum(load.max(), 1e-30))  # High powers of the load would overflow.
        exponent = int(norm) if norm == int(norm) else norm
        return -peak * jnp.maximum(((load * (1 / peak)) ** exponent).sum(), 1e-30) ** (1 / norm)

    def space(energy: Array, upper: Array | None) -> Simplex:
        return Simplex(slots, energy, upper=upper)

    return Problem(
        utility,
        space,
        params={"energy": energy, "upper": upper},
        optimum=lambda g, energy, upper: space(energy, upper).project(-g),
        check=lambda loads: {"is complex, and a load is real": jnp.iscomplexobj(loads)},
        check_params=space,
        state_shape=(slots,),
        labels={"state": "fixed load", "decision": "flexible load"},
    )
