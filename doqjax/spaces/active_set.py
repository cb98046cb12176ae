"""Projection onto any linear inequalities, by the dual active-set method of Goldfarb and Idnani."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.spaces.base import times

# Up to this many roundings, a violation or an angle between rows is noise, and acting on it would cycle.
_NOISE = 8


class _Search(NamedTuple):
    point: Float[Array, " dim"]
    # Each slot holds an active row's number, its multiplier, and the move that changes that row alone, by 1.
    # Empty slots hold the number −1, and their moves are an orthonormal basis of what changes no active row.
    rows: Int[Array, " dim"]
    multipliers: Float[Array, " dim"]
    moves: Float[Array, "dim dim"]
    # The row that is being made active and its multiplier so far, or −1 and 0.
    entering: Int[Array, ""]
    pressure: Float[Array, ""]


def _steps(rows: int, dim: int) -> int:
    """A third more than the most that any point needed, on random and structured polytopes of up to 2,000 rows."""
    return math.ceil((dim + 2) * (3 + 2 * math.log2(max(rows / dim, 1))))


def _step(a: Float[Array, "rows dim"], b: Float[Array, " rows"], far: Float[Array, ""], search: _Search) -> _Search:
    """Press on the most violated row until it holds and becomes active, or until an active row lets go."""
    point, rows, multipliers, moves, entering, pressure = search
    noise, active = _NOISE * jnp.finfo(point.dtype).eps, rows >= 0
    # A long step leaves the active rows off by its rounding, which would look like a contradiction between rows.
    point = point - times(jnp.where(active, (times(a, point) - b)[rows], 0), moves)
    excess = times(a, point) - b
    beyond = excess - noise * (abs(point).max() + abs(b) + noise * far)
    entering = jnp.where(entering < 0, jnp.argmax(beyond), entering)
    parts = times(moves, a[entering])
    relief, free = jnp.where(active, parts, 0), jnp.where(active, 0, parts)
    direction, room = times(free, moves), (free**2).sum()

    floor = noise * (1 + abs(relief).sum())
    to_hold = jnp.where(room > floor**2, jnp.maximum(excess[entering], 0) / room, jnp.inf)
    to_let_go = jnp.where(relief > floor, multipliers / relief, jnp.inf)
    holds, size = to_hold <= to_let_go.min(), jnp.minimum(to_hold, to_let_go.min())
    busy = ((beyond[entering] > 0) | (pressure > 0)) & (size < jnp.inf)
    size = jnp.where(busy, size, 0)
    slot = jnp.argmin(jnp.where(holds, active, to_let_go))
    here, own = (np.arange(len(point)) == slot) & busy, moves[slot]

    # A row that holds takes an empty slot, after a Householder reflection has turned that slot's move its way.
    pivot = jnp.copysign(jnp.sqrt(room), free[slot])
    mirror = free / (room + pivot * free[slot])
    by_direction = jnp.where(here, 1 / room, -relief / room - mirror)
    by_own = jnp.where(here, -1, -mirror * pivot)
    # A row that lets go adds its move to the basis, and the other rows' moves give up their part along it.
    overlap = times(moves, own)
    by_own = jnp.where(holds, by_own, jnp.where(here, lax.rsqrt(overlap[slot]) - 1, -overlap / overlap[slot]))
    by_direction, by_own = jnp.where(busy & holds, by_direction, 0), jnp.where(busy, by_own, 0)
    return _Search(
        point - jnp.where(to_hold < jnp.inf, size, 0) * direction,
        jnp.where(here, jnp.where(holds, entering, -1), rows),
        jnp.where(here, jnp.where(holds, pressure + size, 0), jnp.maximum(multipliers - size * relief, 0)),
        moves + by_direction[:, None] * direction + by_own[:, None] * own,
        jnp.where(busy & ~holds, entering, -1),
        jnp.where(busy & ~holds, pressure + size, 0),
    )


def project_rows(
    x: Float[Array, " dim"], a: Float[Array, "rows dim"], b: Float[Array, " rows"]
) -> Float[Array, " dim"]:
    """The nearest point to x with a·x ≤ b, for rows of length near 1."""
    fixed, normals, limits = lax.stop_gradient((x, a, b))
    none, zeros = jnp.full(len(x), -1), jnp.zeros_like(fixed)
    far = abs(fixed).max()
    first = _Search(fixed, none, zeros, jnp.eye(len(x), dtype=x.dtype), none[0], zeros[0])
    last = lax.fori_loop(0, _steps(*a.shape), lambda _, search: _step(normals, limits, far, search), first)
    # This adds only rounding, and carries the derivative: the point follows x within its face, and b across it.
    along, across = times(last.moves, x - fixed), b - times(a, last.point)
    return last.point + times(jnp.where(last.rows < 0, along, across[last.rows]), last.moves)
