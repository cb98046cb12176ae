"""Sets of feasible decisions.

A space has `project(x)`, the nearest feasible decision, and `sample(key)`, a random one. Any object with
these two methods is a space, and a dict of spaces is their product.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.checks import check_count, check_positive
from doqjax.trees import (
    Tree,
    as_arrays,
    as_numbers,
    describe,
    is_concrete,
    length,
    pytree,
    shapes,
    static,
    take,
    working_dtype,
)

__all__ = ["Box", "Budget", "Covariance", "Finite", "Phases", "Reals", "Simplex", "Sphere", "Stiefel"]


class Space(Protocol):
    def project(self, x: Tree) -> Tree: ...

    def sample(self, key: Array) -> Tree: ...


def _shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(check_count("a dimension", size) for size in np.atleast_1d(shape))


def _is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def _normal(key: Array, shape: tuple[int, ...], is_complex: bool) -> Array:
    return jax.random.normal(key, shape, complex if is_complex else float)


def power(x: Array) -> Array:
    """|x|², with a finite gradient at zero."""
    return jnp.real(x) ** 2 + jnp.imag(x) ** 2 if jnp.iscomplexobj(x) else x**2


@pytree
class Reals:
    """Every array of this shape; of complex numbers with `dtype=complex`."""

    shape: tuple[int, ...] = static()
    is_complex: bool = static()

    def __init__(self, shape: int | tuple[int, ...] = (), dtype: Any = float) -> None:
        vars(self).update(shape=_shape(shape), is_complex=_is_complex(dtype))

    def project(self, x: Array) -> Array:
        return x

    def sample(self, key: Array) -> Array:
        # The set has no scale of its own, so draws cover many orders of magnitude.
        size, direction = jax.random.split(key)
        return 10 ** jax.random.uniform(size, minval=-13, maxval=8) * _normal(direction, self.shape, self.is_complex)


@pytree
class Box:
    """low ≤ x ≤ high, entry by entry. A decision has the shape that the two bounds broadcast to."""

    low: Array
    high: Array

    def __init__(self, low: Any, high: Any) -> None:
        low, high = as_numbers(low), as_numbers(high)
        if is_concrete(low, high) and not np.all(np.isfinite(low) & np.isfinite(high) & (low <= high)):
            raise ValueError(f"a Box needs finite bounds with low <= high, got low={low} and high={high}")
        vars(self).update(low=low, high=high)

    def project(self, x: Array) -> Array:
        return jnp.clip(x, self.low, self.high)

    def sample(self, key: Array) -> Array:
        width = self.high - self.low
        return self.low + width * jax.random.uniform(key, jnp.shape(width))


def _fill(x: Array, total: Array, upper: Array | None) -> Array:
    """clip(x - level, 0, upper), at the level where it sums to `total`."""
    if upper is None and x.size <= 16:
        x = jnp.maximum(x - lax.stop_gradient(x.max()), -2 * total)
        above = (x >= x[:, None]).astype(x.dtype)
        return jnp.maximum(x - ((above @ x - total) / above.sum(1)).max(), 0)

    cap = jnp.broadcast_to(total if upper is None else jnp.minimum(upper, total), x.shape)

    def narrow(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        """Newton's step, which is exact once the free entries are the right ones, or else a bisection."""
        level, low, high, left = carry
        excess = jnp.clip(fixed - level, 0, room).sum() - wanted
        low, high = jnp.where(excess > 0, level, low), jnp.where(excess > 0, high, level)
        newton = level + excess / ((fixed > level) & (fixed - level < room)).sum()
        done = abs(excess) <= 32 * jnp.finfo(x.dtype).eps * wanted
        moved = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        return jnp.where(done, level, moved), low, high, jnp.where(done, 0, left - 1)

    x = x - lax.stop_gradient(jnp.where(cap > 0, x, x.min()).max())
    fixed, room, wanted = lax.stop_gradient((x, cap, total))
    lowest = -wanted if upper is None else fixed.min() - wanted
    first = (lowest / 2, lowest, 0 * lowest, jnp.array(2 * jnp.finfo(x.dtype).nmant))
    level = lax.while_loop(lambda carry: carry[3] > 0, narrow, first)[0]
    # Spreading the remainder over the free entries makes the sum exact and carries the level's derivative.
    free = (x > level) & (x - level < cap)
    x = jnp.where(free, x - level, jnp.where(x > level, cap, 0))
    return jnp.clip(x + free * (total - x.sum()) / jnp.maximum(free.sum(), 1), 0, cap)


@pytree
class Simplex:
    """x ≥ 0 with sum(x) = total. `upper` caps each entry."""

    dim: int = static()
    total: Array
    upper: Array | None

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

    def project(self, x: Array) -> Array:
        return _fill(x, self.total, self.upper)

    def sample(self, key: Array) -> Array:
        shares = jax.random.exponential(key, (self.dim,)) ** 2
        return self.project(self.total * shares / shares.sum())


@pytree
class Budget(Simplex):
    """x ≥ 0 with sum(x) ≤ total. `upper` caps each entry."""

    __init__ = Simplex.__init__

    def project(self, x: Array) -> Array:
        return jnp.minimum(jnp.maximum(x, 0), _fill(x, self.total, self.upper))

    def sample(self, key: Array) -> Array:
        shares = jax.random.exponential(key, (self.dim + 1,)) ** 2
        return self.project(self.total * shares[1:] / shares.sum())


@pytree
class Sphere:
    """Vectors of unit length, real or complex."""

    dim: int = static()
    is_complex: bool = static()

    def __init__(self, dim: int, dtype: Any = float) -> None:
        vars(self).update(dim=check_count("dim", dim), is_complex=_is_complex(dtype))

    def project(self, x: Array) -> Array:
        x = x.real + np.eye(1, self.dim)[0] * (power(x).sum() == 0) + (1j * x.imag if self.is_complex else 0)
        return x * lax.rsqrt(power(x).sum())

    def sample(self, key: Array) -> Array:
        return self.project(_normal(key, (self.dim,), self.is_complex))


@jax.custom_jvp
def _polar(x: Array) -> Array:
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return left @ right


@_polar.defjvp
def _polar_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Written out, because the derivative of the SVD is infinite at equal singular values."""
    left, values, right = jnp.linalg.svd(primals[0], full_matrices=False)
    change, values = tangents[0] @ right.conj().T, jnp.maximum(values, 1e-12)
    inner = left.conj().T @ change
    turn = left @ ((inner - inner.conj().T) / (values + values[:, None]))
    return left @ right, (turn + (change - left @ inner) / values) @ right


@pytree
class Stiefel:
    """Matrices of shape (rows, cols) with orthonormal columns, such as precoders of rank `cols`."""

    shape: tuple[int, ...] = static()
    is_complex: bool = static()

    def __init__(self, rows: int, cols: int, dtype: Any = float) -> None:
        if cols > rows:
            raise ValueError(f"{cols} orthonormal columns need at least {cols} rows, got {rows}")
        vars(self).update(shape=_shape((rows, cols)), is_complex=_is_complex(dtype))

    def project(self, x: Array) -> Array:
        return _polar(x)

    def sample(self, key: Array) -> Array:
        return self.project(_normal(key, self.shape, self.is_complex))


@pytree
class Phases:
    """Complex entries of modulus 1. With `bits`, each is one of 2**bits evenly spaced phases."""

    shape: tuple[int, ...] = static()
    bits: int | None = static()

    def __init__(self, shape: int | tuple[int, ...], *, bits: int | None = None) -> None:
        vars(self).update(shape=_shape(shape), bits=None if bits is None else check_count("bits", bits))

    def project(self, x: Array) -> Array:
        x = (x + (power(x) == 0)).astype(working_dtype(complex))
        if self.bits is None:
            return x * lax.rsqrt(power(x))
        if self.bits == 1:  # Spares a large surface its trigonometry.
            return (2 * jnp.floor(jnp.sign(x.real) / 2) + 1).astype(x.dtype)
        step = 2 * np.pi / 2**self.bits
        angle = step * (jnp.round(jnp.angle(x) / step) % 2**self.bits)
        return lax.complex(jnp.cos(angle), jnp.sin(angle))

    def sample(self, key: Array) -> Array:
        return self.project(_normal(key, self.shape, True))


@jax.custom_jvp
def _project_eigenvalues(space: Budget, x: Array) -> Array:
    values, vectors = jnp.linalg.eigh(x, symmetrize_input=False)
    return vectors * space.project(values) @ vectors.conj().T


@_project_eigenvalues.defjvp
def _project_eigenvalues_jvp(primals: tuple[Budget, Array], tangents: tuple[Budget, Array]) -> tuple[Array, Array]:
    """Written out, because the derivative of `eigh` is infinite at equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(primals[1])
    change = vectors.conj().T @ tangents[1] @ vectors
    kept, moved = jax.jvp(Budget.project, (primals[0], values), (tangents[0], change.diagonal().real))
    gaps = values - values[:, None]
    apart = abs(gaps) > 1e-5 * abs(values).max()
    slopes = jnp.where(apart, (kept - kept[:, None]) / jnp.where(apart, gaps, 1), kept > 0)
    turned = jnp.diag(moved) + change * slopes * (1 - jnp.eye(len(values)))
    return vectors * kept @ vectors.conj().T, vectors @ turned @ vectors.conj().T


@pytree
class Covariance:
    """Hermitian, positive semidefinite matrices of shape (dim, dim) with trace ≤ total."""

    powers: Budget

    def __init__(self, dim: int, total: Any) -> None:
        vars(self).update(powers=Budget(dim, total))

    def project(self, x: Array) -> Array:
        return _project_eigenvalues(self.powers, (x + x.conj().T).astype(working_dtype(complex)) / 2)

    def sample(self, key: Array) -> Array:
        first, second = jax.random.split(key)
        vectors = Stiefel(self.powers.dim, self.powers.dim, complex).sample(first)
        return vectors * self.powers.sample(second) @ vectors.conj().T


@pytree
class Finite:
    """A given set of decisions, stacked on axis 0."""

    decisions: Tree

    def __init__(self, decisions: Tree) -> None:
        vars(self).update(decisions=stacked(decisions))

    def __len__(self) -> int:
        return length(self.decisions)

    def nearest(self, x: Tree) -> Array:
        """The index of the member nearest to x."""
        gaps = jax.tree.map(lambda a, b: power(a - b).reshape(len(a), -1).sum(1), self.decisions, x)
        return jnp.argmin(sum(jax.tree.leaves(gaps)))

    def project(self, x: Tree) -> Tree:
        return take(self.decisions, self.nearest(x))

    def sample(self, key: Array) -> Tree:
        return take(self.decisions, jax.random.randint(key, (), 0, len(self)))


@pytree
class Product:
    """A dict of spaces; a decision is a dict with the same keys."""

    parts: dict[str, Space]

    def project(self, x: Tree) -> Tree:
        return {name: part.project(x[name]) for name, part in self.parts.items()}

    def sample(self, key: Array) -> Tree:
        names = sorted(self.parts)
        keys = jax.random.split(key, len(names))
        return {name: self.parts[name].sample(key) for name, key in zip(names, keys, strict=True)}


@pytree
class _Own:
    """Holds a user's space that is not a pytree."""

    space: Space = static()

    def project(self, x: Tree) -> Tree:
        return self.space.project(x)

    def sample(self, key: Array) -> Tree:
        return self.space.sample(key)


def as_space(space: Any) -> Space:
    """A pytree for a space or a dict of spaces."""
    if isinstance(space, dict):
        return Product({name: as_space(part) for name, part in space.items()})
    if not (hasattr(space, "project") and hasattr(space, "sample")):
        raise ValueError(f"a space needs project(x) and sample(key), or is a dict of spaces; got {space!r}")
    return _Own(space) if jax.tree_util.all_leaves([space]) else space


def stacked(decisions: Tree) -> Tree:
    """Check decisions that are stacked on axis 0, and return them in the working precision."""
    decisions = as_arrays(decisions, as_numbers)
    leaves = jax.tree.leaves(decisions)
    counts = {leaf.shape[:1] for leaf in leaves}
    if len(counts) != 1 or counts & {(), (0,)}:
        got = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ValueError(f"expected one or more decisions stacked on axis 0, got shape {got}")
    if is_concrete(decisions) and not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError("the decisions hold NaN or infinity")
    return decisions


def fit_decisions(space: Space, decisions: Tree) -> Tree:
    """Check that stacked decisions have the shape of the space's."""
    expected = jax.eval_shape(lambda: space.sample(jax.random.key(0)))
    if getattr(expected, "shape", None) == (1,) and getattr(decisions, "ndim", None) == 1:
        return decisions[:, None]
    if describe(shapes(decisions, 1)) != describe(expected):
        raise ValueError(
            f"expected decisions of shape {describe(expected)} stacked on axis 0, got {describe(decisions)}"
        )
    return decisions
