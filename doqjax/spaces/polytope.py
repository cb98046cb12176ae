"""Linear inequalities and equations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from doqjax.spaces.active_set import project_rows
from doqjax.spaces.base import as_kind, times
from doqjax.spaces.chain import chain_slots, project_chain
from doqjax.trees import as_numbers, is_concrete, pytree, static, working_dtype

# A row that is off by this share of the numbers in it was not met, whatever rounding did.
_UNMET = 1e-3
# Limits may contradict each other by this many roundings, as 0.1 + 0.2 ≤ 0.3 does.
_ROUNDINGS = 4
# Draws reach from the polytope's far side down to this many powers of ten below, since a loose row may set that side.
_DECADES = 2


@pytree
class Polytope:
    """Real vectors with a·x ≤ b, and with `equal=(c, d)` also c·x = d.

    The projection is exact to rounding, and differentiable in x, b and d. It is much the fastest where every row
    bounds one entry or the difference of two neighbours, so state a store by its levels and not by its flows.

    Args:
        a: Shape (rows, dim). It and c are fixed: inside a traced function, build them with NumPy.
        b: Shape (rows,), or one number for all.
        equal: c of shape (equations, dim), and d of shape (equations,) or one number.

    Raises:
        ValueError: If no point is feasible. Where b or d is traced this cannot be known, and `project` gives NaN.

    Example:
        >>> triangle = Polytope([[-1, 0], [0, -1], [1, 2]], [0, 0, 2])
        >>> nearest = triangle.project(jnp.array([2.0, 2.0]))  # [1.2, 0.4]
    """

    # Each row is scaled to a largest entry of 1, and an equation is there as two opposite rows, at the end.
    a: Float[Array, "rows dim"]
    b: Float[Array, " rows"]
    # The points that meet the equations are inverse·d + basis·w. Both are None where nothing needs them.
    inverse: Float[Array, "dim equations"] | None
    basis: Float[Array, "dim free"] | None
    slots: tuple[int, ...] | None = static()

    def __init__(self, a: Any, b: Any, *, equal: tuple[Any, Any] | None = None) -> None:
        a, b = _scaled_rows("a", a, "b", b)
        if equal is not None:
            if not isinstance(equal, tuple | list) or len(equal) != 2:
                raise ValueError(f"equal must be a pair (c, d) that stands for c·x = d, got {equal!r}")
            c, d = _scaled_rows("c", equal[0], "d", equal[1])
            if c.shape[1] != a.shape[1]:
                raise ValueError(f"a has {a.shape[1]} columns and c has {c.shape[1]}; both need one for each entry")
            join = np.concatenate if is_concrete(b, d) else jnp.concatenate  # Keeps them readable for the check below.
            a, b = np.concatenate([a, c, -c]), join([b, d, -d])
        if is_concrete(b) and _is_empty(a, np.asarray(b, float)):
            raise ValueError(f"the polytope is empty: no x meets a·x ≤ b{'' if equal is None else ' and c·x = d'}")
        slots, inverse, basis = chain_slots(a), None, None
        if equal is not None and slots is None:
            noise = _ROUNDINGS * float(np.finfo(working_dtype()).eps)  # Equations may repeat each other.
            inverse = np.linalg.pinv(c, rtol=noise)
            basis = np.linalg.svd(c)[2][np.linalg.matrix_rank(c, rtol=noise) :].T
        a, inverse, basis = jax.tree.map(as_numbers, (a, inverse, basis))
        vars(self).update(a=a, b=b, inverse=inverse, basis=basis, slots=slots)

    def project(self, x: Float[Array, " dim"]) -> Float[Array, " dim"]:
        x, a, b = as_kind(x, False), jnp.asarray(self.a), jnp.asarray(self.b)
        rounding = jnp.finfo(x.dtype).eps * abs(x).max()
        if self.slots is not None:
            x = project_chain(x, self.slots, b)
        elif self.inverse is None or self.basis is None:
            x = project_rows(x, a, b)
        else:
            rows, basis = len(b) - 2 * self.inverse.shape[1], self.basis
            origin = times(self.inverse, b[rows : rows + self.inverse.shape[1]])
            within = (times(x, basis), times(a[:rows], basis), b[:rows] - times(a[:rows], origin))
            x = origin + (times(basis, project_rows(*within)) if basis.shape[1] else 0)
        return jnp.where((times(a, x) - b <= _UNMET * (abs(x).max() + abs(b).mean() + rounding)).all(), x, jnp.nan)

    def sample(self, key: Array) -> Float[Array, " dim"]:
        size, direction, share = jax.random.split(key, 3)
        corner = self.project(jnp.zeros(self.a.shape[1]))
        far = (self.b - times(self.a, corner)).max()
        reach = jnp.where(far > 0, far, 1) * 10 ** jax.random.uniform(size, (2, 1), minval=-_DECADES, maxval=1)
        # Projections land on the boundary, and a point between two of them lies inside.
        one, other = jax.vmap(self.project)(corner + reach * jax.random.normal(direction, (2, len(corner))))
        return one + jax.random.uniform(share) * (other - one)


def _scaled_rows(name: str, matrix: Any, side_name: str, side: Any) -> tuple[Float[np.ndarray, "rows dim"], Any]:
    """Check a matrix and its right-hand side, and scale each row to a largest entry of 1."""
    if not is_concrete(matrix):
        raise ValueError(f"{name} must be fixed numbers, and is traced: build it with NumPy, and vary {side_name} only")
    side = as_numbers(side)
    if np.iscomplexobj(matrix) or jnp.iscomplexobj(side):
        raise ValueError(f"a Polytope is real, and {name} or {side_name} is complex")
    matrix = np.asarray(matrix, float)
    if matrix.ndim != 2 or matrix.size == 0 or side.shape not in ((), matrix.shape[:1]):
        raise ValueError(
            f"{name} must have shape (rows, dim) and {side_name} shape (rows,), got {matrix.shape} and {side.shape}"
        )
    if not np.isfinite(matrix).all() or (is_concrete(side) and not np.isfinite(side).all()):
        raise ValueError(f"{name} or {side_name} holds NaN or infinity; leave out a row that sets no limit")
    largest = np.where(matrix.any(1), abs(matrix).max(1), 1)
    return matrix / largest[:, None], side / as_numbers(largest)


def _is_empty(a: Float[np.ndarray, "rows dim"], b: Float[np.ndarray, " rows"]) -> bool:
    from scipy.optimize import linprog  # SciPy's solvers are slow to import.

    typical = np.median(abs(b[b != 0])) if b.any() else 1  # The solver's tolerance is absolute.
    loosened = b + _ROUNDINGS * np.finfo(working_dtype()).eps * abs(b)
    return linprog(np.zeros(a.shape[1]), a, loosened / typical, bounds=(None, None)).status == 2
