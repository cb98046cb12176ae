"""Each state's best decision and U(g): by the closed form, over a finite set, or by search."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine.blocks import choose, per_state, per_state_fenced, pick, put, spread, states_last
from doqjax.engine.model import Model
from doqjax.solvers import ascent, noise
from doqjax.trees import Tree, array_library, is_concrete, length, pytree, replace, static


class Optima(NamedTuple):
    features: Tree
    decisions: Array  # Flat, one column for each state.
    best: Array  # Their scores.


@pytree
class Search:
    """Where the search for a state's optimum starts, and how hard it tries."""

    anchors: Array | None  # Flat decisions in rows: the members of a finite set, or starting points.
    unit: Array | None
    steps: Any
    seed: Any
    kind: str = static()  # "closed", "finite" or "numerical".
    valued: bool = static(default=False)  # The closed form gives U(g), and the search only the decision.


def solve(model: Model, search: Search, block: Tree) -> Optima:
    """The optima of a block of states."""
    features = per_state_fenced(model.features, block)
    if search.kind == "closed":
        decisions = per_state_fenced(lambda g: model.trace.decision.ravel(model.closed_form(g)), block)
        return Optima(features, decisions, per_state_fenced(model.flat_score, decisions, features))

    start = choose(model.flat_score, search.anchors, features, tile=model.tile)
    decisions, best = spread(search.anchors, start.cells), start.best
    if search.kind == "numerical":
        assert search.unit is not None
        project = functools.partial(per_state_fenced, model.project)
        if model.trace.differentiable:
            both = functools.partial(per_state, jax.value_and_grad(model.flat_score))
            decisions, best = ascent.ascend(lambda z: both(z, features), project, decisions, search.unit, search.steps)
        if not model.trace.smooth:
            value = functools.partial(per_state, model.flat_score)
            decisions, best = ascent.wander(
                lambda z: value(z, features), project, decisions, search.unit, search.steps, search.seed
            )
        best = jnp.maximum(best, start.best)
    if search.valued:
        best = per_state(model.closed_form, block)
    return Optima(features, decisions, jnp.where(start.cells < 0, jnp.nan, best))


def optimal_scores(model: Model, search: Search, block: Tree, found: Array | None) -> Array:
    """The scores of U(g) in a form that can be differentiated, given the decisions that `solve` found.

    By the envelope theorem a searched optimum need only follow the space's boundary.
    """

    def one(g: Tree, z: Any) -> Array:
        if search.valued:
            return model.closed_form(g)
        features = model.features(g)
        if search.kind == "closed":
            return model.score(model.closed_form(g), features)
        z = lax.stop_gradient(z)
        if search.kind == "numerical" and search.unit is not None and model.trace.differentiable:
            # From just outside, the projection moves with the constraints that bind.
            unit = search.unit[:, 0]
            slope = ascent.tame(jax.grad(model.flat_score)(z, features) * unit, 1e30)
            outside = lax.stop_gradient(z + 1e-2 * unit * slope / ascent.steepness(slope))
            moved = model.project(outside)
            follow, across = moved - lax.stop_gradient(moved), lax.stop_gradient(moved)
            # At a kink the two sides count in the proportion that cancels their slopes.
            ahead, back = (
                lax.stop_gradient(jax.grad(model.flat_score)(at, features) @ (across - z)) for at in (z, across)
            )
            share = jnp.where((ahead > 0) & (back < 0), ahead / (ahead - back), 0)
            near, far = (model.flat_score(at + follow, features) for at in (z, jnp.where(share > 0, across, z)))
            return near + share * (far - near - lax.stop_gradient(far - near))
        if search.kind == "finite":
            z = model.project(z)
        return model.flat_score(z, features)

    return jax.vmap(one, -1)(block, found)


@jax.jit
def solve_blocks(model: Model, search: Search, blocks: Tree, thorough: Any, count: Any) -> Optima:
    """The optima of the first `count` blocks; those after the first `thorough` get their best anchor only.

    Each leaf of `blocks` has shape (blocks, states, ...).
    """

    @jax.jit
    def one(index: Array) -> Optima:
        block = states_last(pick(blocks, index))
        return solve(model, replace(search, steps=jnp.where(index < thorough, search.steps, 0)), block)

    def fill(index: Array, optima: Optima) -> Optima:
        return put(optima, one(index), index)

    total = length(blocks)
    empty = jax.tree.map(lambda s: jnp.zeros((total, *s.shape), s.dtype), one.eval_shape(jnp.asarray(count)))
    return lax.fori_loop(0, count, fill, empty)


def plan_search(
    model: Model, members: Tree | None, blocks: Tree, seed: Any, steps: int = 100, starts: int = 1024
) -> Search:
    """Decide how to find optima. A numerical search starts from the optima of the first block's states."""
    layout = model.trace.decision
    if members is not None:
        return Search(layout.ravel(members), None, 0, seed, "finite")
    closed = Search(None, None, 0, seed, "closed")
    returns = model.trace.optimum_returns
    if returns == "decision":
        return closed
    if model.trace.black_box:
        steps, starts = 20, 32
    anchors, unit = random_decisions(model, seed, starts)
    search = Search(anchors, unit, 2 * steps, seed, "numerical", returns == "value")
    pilot = solve_blocks(model, search, blocks, 1, 1)
    xp = array_library(pilot)
    if returns == "either" and is_concrete(pilot):
        # One number could be the decision or its utility. Whichever the search confirms is meant.
        searched = xp.asarray(pilot.best)[0]
        readings = [solve_blocks(model, kind, blocks, 0, 1).best for kind in (closed, replace(search, valued=True))]
        errors = [xp.nanmedian(abs(xp.asarray(best)[0] - searched)) for best in readings]
        if errors[0] <= errors[1]:
            return closed
        search = replace(search, valued=True)
    # Some random anchors stay, for states that are unlike any in the first block.
    wanted = len(anchors) - len(anchors) // (2 if len(anchors) > 512 else 8)
    found = xp.asarray(pilot.decisions)[0].T
    found = found[:: max(1, len(found) // wanted)][:wanted]  # Spread out, since a block starts with its rare states.
    found = xp.concatenate([found, xp.asarray(anchors)])[: len(anchors)]
    return replace(search, anchors=found, steps=steps)


def search_hard(model: Model, search: Search, blocks: Tree, known: Array) -> tuple[Array, Array]:
    """Decisions and scores for all the blocks' states, the best of several starts. One is from `known` rows."""
    assert search.anchors is not None
    count, anchors = length(blocks), search.anchors
    xp = array_library(model, search, blocks, known)
    rows = np.arange(len(anchors))
    starts = [xp.asarray(anchors)]
    if search.kind == "numerical":
        # Each start is the best of a different few anchors, so that they reach different local optima.
        starts += [xp.asarray(known)[rows % len(known)]]
        groups = [rows % 32, -1 - rows % (len(rows) // 4), len(rows) // 2 + rows % (len(rows) // 4)]
        starts += [starts[0][group] for group in groups if not model.trace.black_box]

    def run(anchors: Array) -> tuple[Any, Any]:
        optima = solve_blocks(model, replace(search, anchors=anchors), blocks, count, count)
        return optima.decisions, optima.best

    if xp is np and is_concrete(first := run(starts[0])):
        decisions, best = map(np.stack, zip(first, *map(run, starts[1:]), strict=True))
    else:
        xp, (decisions, best) = jnp, lax.map(run, jnp.stack(starts))
    winner = xp.where(xp.isnan(best), -np.inf, best).argmax(0)
    decisions = xp.take_along_axis(decisions, winner[None, :, None], 0)[0]
    return xp.concatenate(list(decisions), -1), xp.take_along_axis(best, winner[None], 0).ravel()


@functools.partial(jax.jit, static_argnums=2)
def random_decisions(model: Model, seed: Any, count: int) -> tuple[Array, Array]:
    """Flat decisions in rows, and the typical distance between them along each coordinate."""
    keys = jax.random.wrap_key_data(noise.bits(seed, (count, 2)), impl="threefry2x32")
    decisions = jax.vmap(model.sample)(keys)
    gaps = abs(decisions[1:] - decisions[:-1])
    apart = gaps > 1e-5 * abs(decisions[1:])
    # A geometric mean, since an unbounded space draws from many orders of magnitude.
    logs = by_group(model, jnp.log(jnp.where(apart, gaps, 1)).sum(0)) / by_group(model, apart.sum(0) + 1e-9)
    return decisions, jnp.exp(logs)[:, None]


def by_group(model: Model, values: Array) -> Array:
    """Average a value for each coordinate over the coordinates that must share a step size."""
    groups = np.array(model.trace.groups)
    if len(set(groups)) == len(groups):
        return values
    if len(set(groups)) == 1:
        return jnp.broadcast_to(values.mean(), values.shape)
    return jax.ops.segment_sum(values, groups, len(groups))[groups] / np.bincount(groups)[groups]
