"""The matrix products of a utility, for all pairs of a decision and a state, or for one pair."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

OfDecisions = Float[Array, "slots batch rows terms"]
OfStates = Float[Array, "batch terms columns states"]
OfPairs = Float[Array, "slots batch rows columns states"]

CANCELLED = 1e-3
"""A squared distance below this share of the squared lengths keeps fewer than four digits in float32."""


def products(a: OfDecisions, b: OfStates) -> OfPairs:
    return jnp.moveaxis(lax.dot_general(a, b, (((3,), (1,)), ((1,), (0,))), precision="highest"), 0, 1)


def _centred(a: OfDecisions, b: OfStates) -> tuple[OfDecisions, OfStates]:
    centre = b[:, :, 0, 0]  # Any one state removes a common offset.
    return a - centre[:, None], b - centre[..., None, None]


@jax.custom_jvp
def distances(a: OfDecisions, b: OfStates) -> OfPairs:
    """Σ (a − b)² as |a|² + |b|² − 2ab or, where that would cancel, term by term."""
    near_a, near_b = _centred(a, b)
    lengths = (near_a**2).sum(-1)[..., None, None] + (near_b**2).sum(1)[:, None]
    expanded = lengths - 2 * products(near_a, near_b)
    # One cancelled distance still shows a state's nearest decision, and a few of those hardly move a mean.
    cancelled = (expanded < CANCELLED * lengths).astype(a.dtype).sum(0)
    unsafe = (cancelled.max() > 1) | (cancelled.mean() > 1 / 8) | ~jnp.isfinite(lengths[0]).all()

    def direct() -> OfPairs:
        return lax.map(lambda one: ((one[..., None, None] - b[:, None]) ** 2).sum(2), a)

    return lax.cond(unsafe, direct, lambda: expanded)


@distances.defjvp
def _distances_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """By the decisions alone, which is all that solvers ask for."""
    (a, b), moved = _centred(*primals), tangents[0]
    return distances(*primals), 2 * ((a * moved).sum(-1)[..., None, None] - products(moved, b))


def for_one_pair(
    a: Float[Array, "batch rows terms"], b: Float[Array, "batch terms columns"], distance: bool
) -> Float[Array, "batch rows columns"]:
    a, b = a[..., None], b[:, None]
    return ((a - b) ** 2 if distance else a * b).sum(2)
