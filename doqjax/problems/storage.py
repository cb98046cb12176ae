"""Planning a battery's charge under a tariff."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from doqjax.checks import check_count, check_positive
from doqjax.problem import Problem
from doqjax.problems.registry import built_in
from doqjax.spaces import Polytope
from doqjax.trees import is_concrete


def _time_of_use(slots: int, hours: float) -> Float[np.ndarray, " slots"]:
    hour = np.arange(slots) * hours / slots % 24
    return np.select([(hour >= 14) & (hour < 20), (hour >= 7) & (hour < 22)], [0.5, 0.25], 0.12)


def _cheapest(
    load: Float[Array, " slots"], prices: Float[Array, "2 slots"], capacity: Array, most: Array, charge: Array
) -> Float[Array, " slots-1"]:
    """The plan with the least bill, by dynamic programming. `load` and `most` are energies in one slot.

    The bill so far is convex in the charge, and its slopes are among the prices. A pass forwards finds the charge
    at which it has each slope, and a pass backwards covers the load wherever no price says otherwise.
    """
    cover = jnp.clip(-load, -most, most)

    def forwards(levels: Array, slot: tuple[Array, ...]) -> tuple[Array, Array]:
        at, cover, (sell, buy) = slot
        flow = jnp.where(prices <= sell, -most, jnp.where(prices <= buy, cover, most))
        return jnp.clip(levels + flow, 0, capacity), levels[:, at]

    def backwards(after: Array, slot: tuple[Array, ...]) -> tuple[Array, Array]:
        cover, (low, high) = slot
        before = jnp.clip(jnp.clip(after - cover, low, high), after - most, after + most)
        return before, before

    ranges = lax.scan(forwards, jnp.full(prices.shape, charge), (jnp.arange(len(load)), cover, prices.T))[1]
    return jnp.clip(lax.scan(backwards, charge, (cover[1:], ranges[1:]), reverse=True)[1], 0, capacity)


@built_in
def battery(
    slots: int = 48,
    *,
    buy: Any = None,
    sell: Any = 0.05,
    capacity: Any = 5.0,
    max_power: Any = 2.5,
    charge: Any = 1.0,
    hours: float = 24,
) -> Problem:
    """Minus a home's bill, u = −Σₜ (buyₜ · max(eₜ, 0) + sellₜ · min(eₜ, 0)), with a battery that loses nothing.

    The home draws eₜ = gₜ · hours / slots + xₜ − xₜ₋₁ from the grid in slot t. A state g is its load less its own
    generation in kW, of shape (slots,). A decision x is the charge in kWh after each slot but the last, of shape
    (slots − 1,). The optimum is exact, and needs no linear program.

    Args:
        slots: Equal slots in a plan.
        buy: The price of a kWh: one number, or one for each slot. For a plan that starts at midnight, the default is
            0.5 from 14:00 to 20:00, 0.25 in the rest of 7:00 to 22:00, and 0.12 at night.
        sell: What a kWh fed into the grid earns, at most `buy`: one number, or one for each slot.
        capacity: The largest charge, in kWh.
        max_power: The limit on charging and on discharging, in kW.
        charge: The charge at the start and at the end, in kWh.
        hours: The length of a plan, a fixed number.

    Example:
        >>> problem = battery(24, buy=np.linspace(0.1, 0.4, 24), capacity=13.5, max_power=5)
    """
    check_count("slots", slots, least=2)
    if not is_concrete(hours) or np.ndim(hours) or not 0 < hours < np.inf:
        raise ValueError(f"hours must be a fixed positive number, got {hours}")
    length = float(hours) / slots
    entries, flows = np.eye(slots - 1), np.eye(slots, slots - 1) - np.eye(slots, slots - 1, -1)
    ends = np.r_[-1.0, np.zeros(slots - 2), 1.0]  # A slot's flow is flows @ x + ends · charge.

    def utility(
        x: Float[Array, " slots-1"], g: Float[Array, " slots"], buy: Array, sell: Array, charge: Array
    ) -> Array:
        drawn = g * length + (jnp.diff(jnp.pad(x, 1)) + ends * charge)
        return -jnp.maximum(buy * drawn, sell * drawn).sum()

    def space(capacity: Array, max_power: Array, charge: Array) -> Polytope:
        most = max_power * length
        limits = [jnp.full(slots - 1, capacity), jnp.zeros(slots - 1), most - ends * charge, most + ends * charge]
        return Polytope(np.concatenate([entries, -entries, flows, -flows]), jnp.concatenate(limits))

    def optimum(g: Array, buy: Array, sell: Array, capacity: Array, max_power: Array, charge: Array) -> Array:
        prices = jnp.stack([jnp.broadcast_to(price, (slots,)) for price in (sell, buy)])
        return _cheapest(g * length, prices, capacity, max_power * length, charge)

    def check_params(buy: Array, sell: Array, **sizes: Array) -> None:
        for name, price in (("buy", buy), ("sell", sell)):
            if jnp.shape(price) not in ((), (slots,)):
                raise ValueError(f"{name} must be one number or have shape ({slots},), got shape {jnp.shape(price)}")
        for name, size in sizes.items():
            check_positive(name, size, or_zero=True)
            if jnp.ndim(size):
                raise ValueError(f"{name} must be one number, got shape {jnp.shape(size)}")
        if is_concrete(buy, sell) and not np.all(np.isfinite(buy) & np.isfinite(sell) & np.less_equal(sell, buy)):
            raise ValueError("prices must be finite, and sell must be at most buy in every slot")
        if is_concrete(sizes) and float(sizes["charge"]) > float(sizes["capacity"]):
            raise ValueError(f"charge must be at most the capacity of {sizes['capacity']}, got {sizes['charge']}")

    buy = _time_of_use(slots, hours) if buy is None else buy
    return Problem(
        utility,
        space,
        params={"buy": buy, "sell": sell, "capacity": capacity, "max_power": max_power, "charge": charge},
        optimum=optimum,
        check=lambda loads: {"is complex, and a load is real": jnp.iscomplexobj(loads)},
        check_params=check_params,
        state_shape=(slots,),
        labels={"state": "net load (kW)", "decision": "charge (kWh)"},
    )
