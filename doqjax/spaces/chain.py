"""Projection onto bounds on each entry and on each difference of neighbours, by dynamic programming."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from doqjax.spaces.base import times

# Stands for a missing limit. Infinity would turn sums into NaN, and millions of these add up without overflow.
_OPEN = 1e30


def chain_slots(a: Float[np.ndarray, "rows dim"]) -> tuple[int, ...] | None:
    """What each row bounds, as an index into x, −x, diff(x) and −diff(x) laid end to end; None if it is none of them.

    The rows' largest entries are ±1. A difference has the place of its later entry.
    """
    dim, count = a.shape[1], np.count_nonzero(a, axis=1)
    last = dim - 1 - np.argmax(a[:, ::-1] != 0, axis=1)
    sign, before = a[np.arange(len(a)), last], a[np.arange(len(a)), last - 1]
    if not np.all((count == 1) | ((count == 2) & (before == -sign))):
        return None
    return tuple(((2 * (count - 1) + (sign < 0)) * dim + last).tolist())


def project_chain(x: Float[Array, " dim"], slots: tuple[int, ...], b: Float[Array, " rows"]) -> Float[Array, " dim"]:
    """The nearest point to x at which what `slots` names is at most b.

    The least cost of the entries so far is a convex function of the latest one, made of parabolas. Each is kept as
    its interval, its vertex and its curvature. A pass forwards finds the function's lowest point after each entry,
    and a pass backwards stays as near to those points as the differences allow.
    """
    dim, place = len(x), np.arange(2 * len(x))
    high, low, rise, fall = jnp.full(4 * dim, _OPEN, x.dtype).at[np.array(slots)].min(b).reshape(4, dim)

    def forwards(carry: tuple[Array, Array, Array], entry: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        (pieces, best, top), (at, target, low, high, rise, fall) = carry, entry
        # The piece that holds the lowest point is cut there. The two sides move apart, and a flat piece joins them.
        cut = times(pieces, ((pieces[0] < best) & (best < pieces[1])).astype(x.dtype))
        start, end, vertex, curvature = (jnp.where(place == at, *pair) for pair in zip(cut, pieces, strict=True))
        start = jnp.where((place == at) & (start < end), best, start)
        move = jnp.where(start < best, -fall, rise)
        end = jnp.where(start < best, jnp.minimum(end, best), end)
        flat = place == dim + at
        start = jnp.clip(jnp.where(flat, best - fall, start + move), low, high)
        end = jnp.clip(jnp.where(flat, best + rise, end + move), low, high)
        curvature = jnp.where(flat, 1, curvature + 1)
        vertex = (vertex + move) * ((curvature - 1) / curvature) + target / curvature
        top = jnp.clip(top + rise, low, high)
        best = jnp.where((start < end) & (vertex < end), jnp.maximum(vertex, start), top).min()
        return (jnp.stack([start, end, vertex, curvature]), best, top), best

    def backwards(entry: Array, before: tuple[Array, ...]) -> tuple[Array, Array]:
        best, rise, fall = before
        return jnp.clip(best, entry - rise, entry + fall), entry

    zero = jnp.zeros((), x.dtype)
    first = (jnp.zeros((4, 2 * dim), x.dtype), zero, zero)
    best = lax.scan(jax.checkpoint(forwards), first, (place[:dim], x, -low, high, rise, fall))[1]
    return lax.scan(backwards, best[-1], (jnp.roll(best, 1), rise, fall), reverse=True)[1]
