"""The two halves of every iteration: give states to cells (eq. 12), and total what each cell says (eq. 13)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine.blocks import Blur, Choice, cell_sums, choose, fenced, per_state, put, spread, table
from doqjax.engine.goal import WORST, Row
from doqjax.solvers import ascent
from doqjax.solvers.job import Job


class Totals(NamedTuple):
    """Weighted sums over the states that each decision serves."""

    mass: Array
    missed: Array  # What would be lost without the decision.
    worth: Array
    gain: Array  # Over the decisions that these are compared with.
    gradient: Array
    sent: Array  # The mass that is sent each index. It differs from `mass` on a noisy link.
    known: Array  # Mass and worth again, of the solved states alone. Only there is a worth a true regret.


def assign(job: Job, decisions: Array, prices: Array, rows: Row, blur: Blur | None = None) -> Choice:
    """Each state's cell."""
    return choose(
        job.worth, decisions.T, rows, prices, link=job.goal.link, blur=blur, tile=job.model.tile, used=job.size
    )


def assign_all(job: Job, decisions: Array, prices: Array, count: Any) -> Array:
    """The cells of the first `count` blocks, in an array over the whole working set."""

    def fill(index: Array, cells: Array) -> Array:
        return put(cells, assign(job, decisions, prices, job.block(index)[0]).cells, index)

    return lax.fori_loop(0, count, fill, jnp.zeros(job.weights.shape, int))


def given(cells: Array) -> Callable[[Array, Row], Choice]:
    """Cells from `assign_all`, in the form that `totals` takes."""
    return lambda index, _: Choice(cells[index], *jnp.zeros((2, cells.shape[1])))


def totals(
    job: Job,
    decisions: Array,
    cells_of: Callable[[Array, Row], Choice],
    first: Any,
    count: Any,
    *,
    versus: Array | None = None,
    gradients: bool = True,
) -> Totals:
    """Total `count` blocks from block `first` on, with the cells that `cells_of(index, rows)` gives."""

    def measure(pair: tuple[Array, Array | None], rows: Row) -> list[Array]:
        """The worth, gain and slopes at each state, of its own decision or of one that all share."""

        def each(function: Callable[[Array, Row], Any], z: Array) -> Any:
            return per_state(function, z, rows) if z.ndim > 1 else per_state(partial(function, z), rows)

        z, other = pair
        worth, gradient = each(jax.value_and_grad(job.worth), z) if gradients else (each(job.worth, z), ())
        slopes = [ascent.tame(gradient[i] * job.unit[i], 1e6) for i in range(len(gradient))]
        return [worth, worth if other is None else worth - each(job.worth, other), *slopes]

    def weighted(pair: tuple[Array, Array | None], rows: Row, weights: Array, margin: Array) -> Array:
        return jnp.stack([weights, *(column * weights for column in (margin, *measure(pair, rows)))])

    def block_sums(index: Array) -> Array:
        rows, weights = job.block(index)
        cells, best, second = cells_of(index, rows)
        margin, pairs = best - jnp.maximum(second, WORST), jax.tree.map(jnp.transpose, (decisions, versus))
        if job.goal.link is None:
            return cell_sums(fenced(weighted, spread(pairs, cells), rows, weights, margin), cells, job.capacity)

        def received(pair: tuple[Array, Array | None], arrivals: Array) -> Array:
            columns = fenced(lambda pair, rows: jnp.stack(measure(pair, rows)), pair, rows)
            return jnp.matmul(columns, weights * jnp.take(arrivals, cells, mode="clip"), precision="highest")

        sent = cell_sums(jnp.stack([weights, margin * weights]), cells, job.capacity)
        measured = lax.map(lambda each: received(*each), (pairs, job.goal.link.T))
        return jnp.hstack([jnp.matmul(job.goal.link.T, sent, precision="highest"), measured, sent[:, :1]])

    def add(offset: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = carry[0] + block_sums(lax.rem(first + offset, job.blocks))
        return sums, carry[1] if job.solved is None else jnp.where(offset < job.solved, sums, carry[1])

    linked, slopes = job.goal.link is not None, len(decisions) * gradients
    zeros = jnp.zeros((job.capacity, 4 + slopes + linked))
    sums, solved = (part.T for part in lax.fori_loop(0, count, add, (zeros, zeros)))
    known = (sums if job.solved is None else solved)[:3:2]
    return Totals(sums[0], sums[1], sums[2], sums[3], sums[4 : 4 + slopes], sums[-1 if linked else 0], known)


def loss_of(known: Array) -> Array:
    """The objective's loss, from `Totals.known`."""
    return -known[1].sum() / jnp.maximum(known[0].sum(), 1e-30)


def fit_cells(job: Job, decisions: Array, cells: Array, count: Any, steps: Any, tries: Any, seed: Any) -> Array:
    """The best decision for each of some fixed cells, by gradient `steps` and then random `tries`."""

    def means(z: Array, gradients: bool) -> tuple[Array, Array]:
        sums = totals(job, z, given(cells), 0, count, gradients=gradients)
        mass = jnp.maximum(sums.mass, 1e-30)
        return sums.worth / mass, sums.gradient / (mass * job.unit) if gradients else z

    if job.model.trace.differentiable and steps is not None:
        decisions = ascent.ascend(lambda z: means(z, True), job.project, decisions, job.unit, steps)[0]
    if not job.model.trace.smooth:
        decisions = ascent.wander(lambda z: means(z, False)[0], job.project, decisions, job.unit, tries, seed)[0]
    return decisions


@jax.jit
def best_for_cells(job: Job, decisions: Array, cells: Array, seed: Any) -> Array:
    """Eq. 13: the best decision for each cell, starting from the best of many. An empty cell keeps its own."""
    finite = job.search.kind == "finite"
    others: Any = job.search.anchors if finite else job.optima[0].T[: 8 if job.model.trace.black_box else 64]
    candidates = jnp.concatenate([decisions.T, others])

    def add(index: Array, sums: Array) -> Array:
        rows, weights = job.block(index)
        return sums + cell_sums(
            fenced(partial(table, job.worth), candidates, rows) * weights, cells[index], job.capacity
        )

    count = job.blocks if finite else min(job.blocks, max(32, job.capacity // 4))
    sums = lax.fori_loop(0, count, add, jnp.zeros((job.capacity, len(candidates))))
    if job.goal.link is not None:
        sums = jnp.matmul(job.goal.link.T, sums, precision="highest")
    decisions = jnp.where(sums.max(1) > sums.diagonal(), candidates[sums.argmax(1)].T, decisions)
    return decisions if finite else fit_cells(job, decisions, cells, job.blocks, 12, 24, seed)


def code_lengths(sent: Array) -> Array:
    """Bits for each index of an ideal code."""
    return -jnp.log2(jnp.maximum(sent / sent.sum(), 1e-12))


def open_prices(job: Job, count: Any) -> Array:
    """Prices that make the first `count` slots free and the rest unused."""
    return jnp.where(jnp.arange(job.capacity) < count, 0.0, jnp.nan)
