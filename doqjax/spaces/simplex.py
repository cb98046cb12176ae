"""Non-negative vectors with a fixed or bounded sum."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from doqjax.checks import check_count, check_positive
from doqjax.spaces.base import as_kind, times
from doqjax.trees import as_numbers, is_concrete, pytree, static

Vector = Float[Array, " dim"]
Number = Float[Array, ""]

# Up to this many entries, trying every entry as the last one in use is as fast as a loop, in far fewer kernels.
_ALL_PAIRS = 16
# XLA's CPU backend splits longer sums into slow stages, and a product with ones is then twice as fast.
_SHORT_SUM = 32
# Newton's method may stop this many roundings from the total, which is what a long sum is off by anyway.
_ROUNDINGS = 32


def _sum(x: Vector) -> Number:
    return x.sum() if len(x) <= _SHORT_SUM else times(x, jnp.ones_like(x))


def _newton_steps(dim: int, eps: float) -> int:
    """Enough steps for any input.

    The factors by which a step shrinks the excess and the number of entries in use add up to at most 1. The excess
    starts below `dim` totals, and the entries can shrink by `dim` in all.
    """
    return next(k for k in itertools.count(1) if dim * (1 - dim ** (-1 / k)) ** k <= _ROUNDINGS * eps)


def _fill(x: Vector, total: Number) -> Vector:
    """max(x − level, 0), at the level where it sums to `total`."""
    x = jnp.maximum(x - lax.stop_gradient(x.max()), -2 * total)
    if len(x) <= _ALL_PAIRS:
        # The k largest entries sum to the least of k·xⱼ + Σ max(x − xⱼ, 0). Comparing entries would be unsafe:
        # XLA may compute x twice with different rounding, and then count an entry that it did not add.
        excess = jnp.maximum(x - x[:, None], 0).sum(1) - total
        levels = (x + excess * (1 / np.arange(1, len(x) + 1, dtype=x.dtype))[:, None]).min(1)
        return jnp.maximum(x - levels.max(), 0)
    fixed, wanted = lax.stop_gradient((x, total))

    def newton(_: Array, level: Number) -> Number:
        return level + (_sum(jnp.maximum(fixed - level, 0)) - wanted) / _sum((fixed >= level).astype(x.dtype))

    level = lax.fori_loop(1, _newton_steps(len(x), float(jnp.finfo(x.dtype).eps)), newton, -wanted)
    # The last step moves the entries themselves, which makes the sum exact and carries the level's derivative.
    used = (x >= level).astype(x.dtype)
    x = used * (x - level)
    return jnp.maximum(x + used * ((total - _sum(x)) / _sum(used)), 0)


def _bracket(x: Vector, total: Number, cap: Vector) -> tuple[Number, Number]:
    """Two levels between which clip(x − level, 0, cap) is linear to rounding, and its sum passes `total`."""
    info = jnp.finfo(x.dtype)
    if 2 * len(x) <= _ALL_PAIRS:
        kinks = jnp.concatenate([x, x - jnp.maximum(cap, info.eps * abs(x))])
        enough = jnp.clip(x - kinks[:, None], 0, cap).sum(1) >= total
        return jnp.where(enough, kinks, info.min).max(), jnp.where(enough, info.max, kinks).min()

    # Bisecting the floats' ranks, and not their values, takes a step for each bit at any scale.
    places = 2 ** np.arange(info.bits, dtype=f"uint{info.bits}")[::-1]
    sign, lowest = places[0], ~np.array(info.min).view(places.dtype)

    def level(rank: Array) -> Number:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank - sign, ~rank), x.dtype)

    def bisect(rank: Array, place: Array) -> tuple[Array, None]:
        return jnp.where(_sum(jnp.clip(x - level(rank + place), 0, cap)) >= total, rank + place, rank), None

    rank = lax.scan(bisect, jnp.asarray(lowest), jnp.asarray(places))[0]
    return level(rank), level(rank + 1)


def _fill_capped(x: Vector, total: Number, upper: Float[Array, "..."]) -> Vector:
    """clip(x − level, 0, upper), at the level where it sums to `total`; `upper` if that sums to less."""
    cap = jnp.broadcast_to(jnp.where(upper < 2 * total, upper, 2 * total), x.shape)
    fixed, wanted, room = lax.stop_gradient((x, total, cap))
    low, high = _bracket(fixed, wanted, room)
    more, less = jnp.clip(fixed - low, 0, room), jnp.clip(fixed - high, 0, room)
    # A point between the two is feasible even where x is so large that no level is.
    share = (wanted - _sum(less)) / jnp.maximum(_sum(more - less), jnp.finfo(x.dtype).tiny)
    return _follow(jnp.minimum(less + jnp.clip(share, 0, 1) * (more - less), room), x, total, cap)


@jax.custom_jvp
def _follow(filled: Vector, x: Vector, total: Number, cap: Vector) -> Vector:
    """`filled`, with the derivative of the projection of x that it is."""
    return filled


@_follow.defjvp
def _follow_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Vector, Vector]:
    (filled, x, _, cap), (_, x_change, total_change, cap_change) = primals, tangents
    free = (filled > 0) & (filled < cap)
    # An entry with a cap of 0 follows its cap only if it lies above the level.
    level = jnp.where(free, x - filled, -jnp.inf).max()
    change = jnp.where(free, x_change, jnp.where((filled == cap) & (x > level), cap_change, 0))
    return filled, change + free * ((total_change - change.sum()) / jnp.maximum(free.sum(dtype=x.dtype), 1))


@pytree
class Simplex:
    """x ≥ 0 with sum(x) = total, of shape (dim,).

    `upper` caps each entry: one number, or one for each. `Simplex(3, 2, upper=1)` holds [1, 0.4, 0.6].
    """

    dim: int = static()
    total: Number
    upper: Float[Array, "..."] | None

    def __init__(self, dim: int, total: Any, *, upper: Any = None) -> None:
        check_positive("total", total)
        if upper is not None:
            check_positive("upper", upper, or_zero=True)
            upper = as_numbers(upper)
            if upper.shape not in ((), (dim,)):
                raise ValueError(f"upper must be one number or have shape ({dim},), got shape {upper.shape}")
        vars(self).update(dim=check_count("dim", dim), total=as_numbers(total), upper=upper)
        if type(self) is Simplex and upper is not None and is_concrete(upper, total):
            room = np.broadcast_to(upper, dim).sum()
            if room < total * (1 - 1e-6):
                raise ValueError(f"upper allows a sum of at most {room:g}, less than the total {total:g}")

    def project(self, x: Vector) -> Vector:
        x, total = as_kind(x, False), as_kind(self.total, False)
        return _fill(x, total) if self.upper is None else _fill_capped(x, total, self.upper)

    def sample(self, key: Array) -> Vector:
        shares = jax.random.exponential(key, (self.dim,)) ** 2
        return self.project(self.total * shares / shares.sum())


@pytree
class Budget(Simplex):
    """x ≥ 0 with sum(x) ≤ total. `upper` caps each entry.

    Example:
        >>> doq.spaces.Budget(2, total=5.0).project(jnp.array([4.0, 4.0])).tolist()
        [2.5, 2.5]
    """

    __init__ = Simplex.__init__

    def project(self, x: Vector) -> Vector:
        return jnp.minimum(jnp.maximum(x, 0), Simplex.project(self, x))

    def sample(self, key: Array) -> Vector:
        shares = jax.random.exponential(key, (self.dim + 1,)) ** 2
        return self.project(self.total * shares[1:] / shares.sum())
