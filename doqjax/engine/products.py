"""The matrix products of a utility, for all pairs of a decision and a state, or for one pair."""

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from doqjax.engine.hardware import hardware
from doqjax.engine.scoring import Cells, cell_sums

OfDecisions = Float[Array, "slots batch rows terms"]
OfStates = Float[Array, "batch terms columns states"]
OfPairs = Float[Array, "slots batch rows columns states"]

CANCELLED = 1e-4
"""A squared distance below this share of the squared lengths keeps fewer than three digits in float32."""


def products(a: OfDecisions, b: OfStates) -> OfPairs:
    (slots, batch, rows, terms), states = a.shape, b.shape[2:]
    chex.assert_shape(b, (batch, terms, None, None))
    # As plain matrices, since a CPU takes many small products where an operand has further axes.
    a, b = a.swapaxes(0, 1).reshape(batch, slots * rows, terms), b.reshape(batch, terms, -1)
    result = jnp.matmul(*((a[0], b[0]) if batch == 1 else (a, b)), precision="highest")
    return result.reshape(batch, slots, rows, *states).swapaxes(0, 1)


def products_with_rows(a: OfDecisions, b: OfStates) -> OfPairs:
    """`products` for states that came in rows and are scored once."""
    if not b.shape[0] == b.shape[2] == 1:
        return products(a, b)
    rows = jnp.moveaxis(b, -1, 0).reshape(-1, a.shape[-1])
    return jnp.inner(a.reshape(-1, a.shape[-1]), rows, precision="highest").reshape(*a.shape[:3], *b.shape[2:])


def _centred(a: OfDecisions, b: OfStates) -> tuple[OfDecisions, OfStates]:
    centre = b[:, :, 0, 0]  # Any one state removes a common offset.
    return a - centre[:, None], b - centre[..., None, None]


@jax.custom_jvp
def distances(a: OfDecisions, b: OfStates) -> OfPairs:
    """Σ (a − b)² as |a|² + |b|² − 2ab or, where that would cancel, term by term."""
    near_a, near_b = _centred(a, b)
    lengths = (near_a**2).sum(-1)[..., None, None] + (near_b**2).sum(1)[:, None]
    expanded = lengths - 2 * products(near_a, near_b)
    # A decision may coincide with one state, which then is still the nearest to it and hardly moves a mean.
    unsafe = ~(jnp.where(expanded >= CANCELLED * lengths, 0.0, 1.0).sum() <= len(a))

    def direct() -> OfPairs:
        return lax.map(lambda one: ((one[..., None, None] - b[:, None]) ** 2).sum(2), a)

    return lax.cond(unsafe, direct, lambda: expanded)


@distances.defjvp
def _distances_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """By the decisions alone, which is all that solvers ask for."""
    (a, b), moved = _centred(*primals), tangents[0]
    return distances(*primals), 2 * ((a * moved).sum(-1)[..., None, None] - products(moved, b))


@jax.custom_vjp
def _rows_for_accelerators(a: OfDecisions, cells: Cells) -> Array:
    """`a[cells]`, whose own derivative would add in a different order on each run."""
    return jnp.take(a, cells, axis=0, mode="clip")


def _summed_by_cell(kept: tuple[Array, Cells], slopes: Array) -> tuple[Array, None]:
    a, cells = kept
    return cell_sums(slopes.reshape(len(cells), -1).T, cells, len(a)).reshape(a.shape), None


_rows_for_accelerators.defvjp(lambda a, cells: (_rows_for_accelerators(a, cells), (a, cells)), _summed_by_cell)


def with_own(a: OfDecisions, b: OfStates, cells: Cells, distance: bool) -> Float[Array, "batch rows columns states"]:
    """Each state's product with its own decision alone."""
    own = (
        _rows_for_accelerators(a, cells)
        if hardware().accelerator
        else a.at[cells].get(mode="clip", wrap_negative_indices=False)
    )
    if b.shape[2] > 1 and not distance:
        return jnp.einsum("nbrt,nbtc->brcn", own, jnp.moveaxis(b, -1, 0))
    own, b = own[:, :, :, None], b.transpose(3, 0, 2, 1)[:, :, None]
    # As a product with ones, since a CPU is slow both to sum a short axis and to take many tiny products.
    return jnp.moveaxis(((own - b) ** 2 if distance else own * b) @ jnp.ones(a.shape[-1], a.dtype), 0, -1)
