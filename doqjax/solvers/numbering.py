"""Numbers the decisions so that a link's likely errors are cheap."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from doqjax.engine.hardware import Count, repeat
from doqjax.engine.scoring import Rows, cell_sums
from doqjax.links import Link, matrix_of
from doqjax.solvers.cells import Draft, worth_by_cell
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Scalar

Order = Int[Array, " slots"]

PAIRS = 2**24
"""The pairs of indices that a round may weigh. Each turn of swaps weighs them all."""


def renumber(work: WorkingSet, draft: Draft, is_new: Scalar, blocks: Count) -> Draft:
    """The same draft in a better order. One that `is_new` has no order worth keeping."""
    link, slots = work.objective.link, work.slots
    if link.ways > 1 and slots.bit_count() == 1:
        draft = _reordered(draft, jnp.where(is_new, bisected(draft.decisions), np.arange(slots)))
    if link.ways > 1 and (turns := min(slots, PAIRS // slots**2)):
        draft = _reordered(draft, swapped(link, worth_by_cell(work, draft.decisions, draft, blocks), turns))
    return draft


def _reordered(draft: Draft, order: Order) -> Draft:
    return jax.tree.map(lambda field: jnp.take(field, order, 0, mode="clip") if field.ndim else field, draft)


def bisected(decisions: Rows) -> Order:
    """Each bit halves every group along one direction, so that flipping it moves all the decisions alike."""
    places = jnp.arange(len(decisions))

    def halve(level: Array, order: Order) -> Order:
        points, groups = decisions[order], places // (len(places) >> level)
        points -= (cell_sums(points.T, groups, len(places)) / (len(places) >> level))[groups]
        # A power method finds the direction in which the groups are widest.
        direction = lax.fori_loop(0, 8, lambda _, old: jnp.sign(points @ old) @ points, points[0])
        return order[jnp.lexsort((points @ direction, groups))]

    return lax.fori_loop(0, len(places).bit_length() - 1, halve, places)


def swapped(link: Link, worth: Float[Array, "slots slots"], turns: int) -> Order:
    """Swap pairs of indices for as long as that gains. `worth[i, j]` is what cell i is worth when it arrives as j."""
    matrix, slots = jnp.asarray(matrix_of(link)), np.arange(len(worth))

    def crossed(table: Array) -> Array:
        return table + table.T - table.diagonal() - table.diagonal()[:, None]

    def turn(_: Array, carry: tuple[Order, Array]) -> tuple[Order, Array]:
        order = carry[0]
        now = worth[order][:, order]
        gains = crossed(link.expected(now.T) + link.arrived(now)) + crossed(matrix) * crossed(now)
        partners, best = gains.argmax(1), gains.max(1)
        # All who are each other's best partner swap at once, unless they clash and gain less than the best pair.
        many = jnp.where((partners[partners] == slots) & (best > 0), partners, slots)
        a, b = best.argmax(), partners[best.argmax()]
        one = jnp.where(slots == a, b, jnp.where(slots == b, a, slots))
        together = (matrix * (now[many][:, many] - now)).sum()
        return order[jnp.where(together > best[a], many, one)], a != b

    return repeat(turns, turn, (jnp.asarray(slots), jnp.array(True)), lambda _, carry: carry[1])[0]
