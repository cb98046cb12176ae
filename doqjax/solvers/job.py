"""Everything that a solver needs: a bounded working set of states, with U(g) and the problem's scales."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from doqjax.engine.blocks import capacity_for, padded, per_state, pick, tiling
from doqjax.engine.devices import gather
from doqjax.engine.goal import Goal, Row, is_null
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.sampling import FEW_DIMENSIONS, FEW_STATES, evened
from doqjax.engine.states import Draw, States
from doqjax.solvers import ascent
from doqjax.solvers.optima import Optima, Search, by_group, plan_search, random_decisions, solve_blocks
from doqjax.trees import Tree, held, is_concrete, length, pytree, readable, replace, static, where

MAX_STATES, MAX_BYTES = 2**20, 2**28
"""The most states in a working set by default, and the most that they may take."""


@pytree
class Job:
    """Arrays over states have shape (blocks, ..., states)."""

    model: Model
    goal: Goal
    rows: Row
    weights: Array
    optima: Array  # Each state's best decision.
    solved: Any  # The blocks whose optima were searched for in earnest, or None for all.
    search: Search
    extras: Array | None  # Further candidates in rows, where the states' optima are not enough.
    unit: Array  # The scale of each coordinate of a decision, as a column.
    jumps: Array  # Whether the utility is discontinuous, so that its gradient misleads.
    size: Any
    seed: Any
    states: Tree  # With shape (blocks, states, ...).
    rate_price: Any  # The price of one bit of entropy, or None.
    capacity: int = static()  # `size`, padded so that many sizes share compiled code.

    @property
    def blocks(self) -> int:
        return self.weights.shape[0]

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    def block(self, index: Any) -> tuple[Row, Array]:
        return pick((self.rows, self.weights), index)

    def worth(self, z: Array, row: Row) -> Array:
        return self.goal.worth(self.model, self.model.trace.decision.unravel(z), row)

    def project(self, decisions: Array) -> Array:
        return jax.vmap(self.model.project, 1, 1)(decisions)


def working_shape(model: Model, source: States, wanted: int) -> tuple[int, int]:
    """Blocks, and states in each, to hold `wanted` states or all there are."""
    batch = min(tiling().batch, model.block, 512 if model.trace.black_box else wanted)
    spare = source.count > FEW_STATES and sum(source.layout.sizes) <= FEW_DIMENSIONS  # Room to repeat the tails.
    count = min(
        wanted, source.count + spare * source.count // 8, max(batch, MAX_BYTES // (4 * sum(source.layout.sizes)))
    )
    blocks = -(-count // batch)
    width = -(-count // blocks)
    devices = source.mesh.size if source.mesh else 1
    return blocks, padded(-(-width // devices)) * devices


def in_blocks(source: States, tree: Tree, shape: tuple[int, ...]) -> Tree:
    """Cut rows into blocks, each split over the devices that hold the source."""
    tree = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), tree)
    if source.mesh and is_concrete(tree):
        return jax.device_put(tree, NamedSharding(source.mesh, PartitionSpec(None, "states")))
    return tree


def _enough_states(model: Model, members: Tree | None, capacity: int, objective: str) -> int:
    """Fewer where each state's U(g) is dear."""
    if model.trace.black_box:
        return 4096
    if members is not None:
        return min(2**18, max(2**15, 2**27 // length(members)))
    for_each = 8192 if model.trace.optimum else 4096 if objective == "mean" else 2048
    return min(MAX_STATES, max(32, capacity) * for_each)


def prepare(
    model: Model,
    source: States,
    members: Tree | None,
    size: int,
    objective: str,
    seed: Any,
    *,
    states: int | None = None,
    link: Array | None = None,
    cost: Program | None = None,
    priced: bool = False,
    encode: Callable[[Tree], Array] | None = None,
) -> tuple[Job, Draw]:
    """Draw the working set, of `states` states or a number that suits the problem, and solve its states.

    A `priced` encoder must know U(g) itself, so where that is dear the best of the anchors stands in for it.
    With `encode`, the states of its small cells are drawn more often.
    """
    capacity = size if link is not None else capacity_for(size)
    all_wanted = states is not None and states >= source.count
    states = states or _enough_states(model, members, capacity, objective)
    shape = working_shape(model, source, states)
    if encode is None:
        draw = source.draw(shape[0] * shape[1], seed, None if all_wanted else shape[1])
    else:
        blocks, width = working_shape(model, source, max(states, MAX_STATES))
        pool = source.draw(blocks * width, seed, width)
        cells = 1 + np.asarray(encode(pool.states))  # States that no decision serves, at -1, make a cell too.
        rows, weights = evened(cells, np.asarray(pool.weights), shape[0] * shape[1])
        draw = gather(pool, rows)._replace(weights=weights)
    blocks, weights = in_blocks(source, held(draw[:2]), shape)

    search = plan_search(model, members, blocks, seed, *((24, max(128, 2 * capacity)) if shape[0] > 2 else ()))
    # For the mean, U(g) only guides the choice of candidates, and those come from the first blocks.
    thorough = shape[0] if objective != "mean" and not search.valued else max(2, size // 16)
    if priced and objective != "mean":
        search, thorough = replace(search, valued=False), 0
    optima = solve_blocks(model, search, blocks, thorough, shape[0])
    extras = search.anchors if members is not None else None
    if members is None and cost:
        extras = random_decisions(model, seed, 128)[0]
    goal = Goal(objective, np.ones((), optima.best.dtype), link, cost, np.zeros((), optima.best.dtype))
    goal, row, weights, unit, jumps, census = _calibrate(model, goal, blocks, weights, optima, extras)
    _check(*map(readable, census))
    rows = row._replace(features=optima.features)
    solved = thorough if objective == "mean" and search.kind == "numerical" and not search.valued else None
    job = Job(
        model, goal, rows, weights, optima.decisions, solved, search, extras, unit, jumps, size, seed, blocks,
        rate_price=None, capacity=capacity,
    )  # fmt: skip
    return job, draw


@jax.jit
def _calibrate(
    model: Model, goal: Goal, blocks: Tree, weights: Array, optima: Optima, extras: Array | None
) -> tuple[Goal, Row, Array, Array, Array, tuple[Array, ...]]:
    """Measure the problem's scales, by giving each state of the first block another state's optimum."""
    features, own, best = jax.tree.map(lambda leaf: leaf[0], optima)
    other = jnp.roll(own, 1, -1)
    if extras is not None:
        other = jnp.where(np.arange(len(best)) % 2, other, extras.T[:, np.arange(len(best)) % len(extras)])
    distance = by_group(model, jnp.sqrt(abs(other - own)).mean(1)) ** 2  # The root tames heavy tails.
    magnitude = by_group(model, abs(own).mean(1))
    unit = jnp.where(
        distance > 4 * jnp.finfo(own.dtype).eps * magnitude, distance, jnp.where(magnitude > 0, magnitude, 1)
    )
    if model.trace.smooth and len(set(model.trace.groups)) > 1:
        # A coordinate's inverse curvature is about its distance over its slope.
        score, slope = per_state(jax.value_and_grad(model.flat_score), other, features)
        pull = by_group(model, abs(jnp.where(jnp.isfinite(slope), slope, 0)).mean(1)) * unit
        unit *= jnp.clip(jnp.where(pull > 0, pull.mean() / pull, 1), 1e-2, 1e4) ** 0.5
    else:
        score = per_state(model.flat_score, other, features)

    if model.trace.log:
        typical = jnp.nan_to_num(best.max(), neginf=0)
    else:
        gap = jnp.where(jnp.isfinite(best - score), abs(best - score), 0).mean()
        level = jnp.where(jnp.isfinite(best), abs(best), 0).mean()
        typical = jnp.where(gap > 1e-6 * level, gap, jnp.where(level > 0, level, 1))
    goal = Goal(goal.objective, typical, goal.link, goal.cost, goal.price)
    states = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1, -1), blocks)
    undefined = jnp.isnan(optima.best) | (optima.best == jnp.inf)
    if not model.trace.log:
        undefined |= optima.best == -jnp.inf
    row = goal.row(model, states, (), optima.best)
    census: tuple[Array, ...] = ((undefined & (weights > 0)).sum(),)
    if goal.objective == "relative":
        weights = jnp.where(is_null(model, optima.best), 0, weights)
        leverage = weights * (1 if model.trace.log else typical / row.unit)
        # A search for a U(g) of 0 ends near it, and not on it.
        live = weights if model.trace.log else weights * ((optima.best > 0) | (optima.best < -1e-4 * typical))
        census += (live.sum(), leverage.max() / leverage.sum(), (weights > 0).sum())
    suspect = model.trace.differentiable and not model.trace.smooth
    jumps = _has_jumps(model, features, own, other) if suspect else jnp.array(not model.trace.smooth)
    return goal, row, weights, unit[:, None], jumps, census


def _has_jumps(model: Model, features: Tree, a: Array, b: Array) -> Array:
    """Halve segments between decisions towards the larger change in score. A jump never shrinks."""

    def score(z: Array) -> Array:
        return ascent.tame(per_state(lambda z, f: model.flat_score(model.project(z), f), z, features), 1e30)

    def halve(_: int, ends: tuple[Array, ...]) -> tuple[Array, ...]:
        a, at_a, b, at_b = ends
        middle = (a + b) / 2
        value = score(middle)
        left = abs(value - at_a) > abs(value - at_b)
        return where(left, (a, at_a, middle, value), (middle, value, b, at_b))

    first_a, first_b = lax.map(score, jnp.stack([a, b]))
    _, at_a, _, at_b = lax.fori_loop(0, 20, halve, (a, first_a, b, first_b))
    floor = 2e-3 * abs(first_a - first_b) + 1e-5 * jnp.maximum(abs(at_a), abs(first_a))
    return (abs(at_a - at_b) > floor).mean() > 0.01


def _check(undefined: Any, live: Any = 1, leverage: Any = 0, count: Any = 0) -> None:
    if not is_concrete(undefined):
        return
    if undefined:
        raise ValueError(f"for {undefined} of the states the utility is NaN or infinite at every decision tried")
    if live == 0:
        raise ValueError('U(g) is 0 for every state, so a relative loss has no meaning: use objective="mean"')
    if count >= 100 and leverage > 0.3:
        warnings.warn(
            f"U(g) comes so near 0 that one state carries {leverage:.0%} of the weight 1/|U(g)|. "
            'Unless the utility shrinks with it, objective="mean" will serve better.',
            stacklevel=5,
        )
