"""Each state's best decision and U(g): given, by the closed form, over a finite set, or by a quick search."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from doqjax.engine import noise
from doqjax.engine.hardware import Count, compiled, count, hardware, repeat
from doqjax.engine.model import Flat, Model
from doqjax.engine.scoring import (
    PerState,
    Rows,
    choose,
    per_row,
    per_state,
    per_state_fenced,
    pick,
    put,
    spread,
    states_last,
)
from doqjax.engine.slopes import finite
from doqjax.solvers import ascent
from doqjax.solvers.ascent import Columns
from doqjax.trees import Numbers, Scalar, Tree, array_library, length, pytree, replace, static

ANCHORS, STEPS = 1024, 100
"""Starting points, and steps from the best of them, where U(g) is to be reported."""
BLACK_BOX_ANCHORS, BLACK_BOX_STEPS = 32, 20
"""The same where each score is a call of Python code."""


class Optima(NamedTuple):
    prepared: Tree
    decisions: Columns  # Flat, one column for each state.
    best: PerState  # Their scores.
    start: PerState | None = None  # The scores that a numerical search started from.


@pytree
class Search:
    """How optima are found."""

    kind: str = static()  # "given", "closed", "finite" or "numerical".
    anchors: Rows | None = None  # The members of a finite set, or starting points.
    unit: Flat | None = None  # The scale of each coordinate.
    steps: Count = 0
    seed: Scalar = 0
    searched: int | None = static(default=None)  # Only so many states of a block are searched and keep a decision.

    def is_exact(self, model: Model) -> bool:
        return self.kind != "numerical" or model.optimum_is == "value"


class Effort(NamedTuple):
    """Which blocks to solve. Those after the first `thorough` only take the best of the anchors."""

    blocks: Count
    thorough: Scalar
    anchors: Scalar = np.int32(ANCHORS)  # The most starting points to try.


def in_units(model: Model, unit: Flat, features: Tree) -> tuple[Callable[..., Any], ...]:
    """The score, the score with its gradient, and the projection, for one column in `unit`s for each state."""

    def score(z: Flat, features: Tree) -> Array:
        return model.score(z * unit, features)

    return (
        lambda z: per_state(score, z, features),
        lambda z: per_state(jax.value_and_grad(score), z, features),
        functools.partial(per_state_fenced, lambda z: model.project(z * unit) / unit),
    )


def solve(
    model: Model, search: Search, block: Tree, given: Columns | None, thorough: Scalar = True, anchors: Scalar = ANCHORS
) -> Optima:
    """The optima of a block of states. A numerical search starts from the `given` decisions that are not NaN."""
    prepared, mapped = model.prepared(block), per_row if model.factors else per_state_fenced
    features = mapped(model.features, block) if model.factors else prepared
    if search.anchors is None:
        decisions = mapped(model.closed_form, block) if given is None else given
        return Optima(prepared, decisions, mapped(model.score, decisions, features))
    if search.unit is None:
        cells, best, _ = choose(model.pairs, search.anchors, prepared)
        return Optima(prepared, spread(search.anchors, cells), jnp.where(cells < 0, jnp.nan, best))

    used = jnp.minimum(anchors, len(search.anchors))
    start = choose(
        model.pairs, search.anchors, prepared, jnp.where(jnp.arange(len(search.anchors)) < used, 0, jnp.nan), used=used
    )
    cells, best, features = jax.tree.map(lambda leaf: leaf[..., : search.searched], (start.cells, start.best, features))
    score, with_gradient, project = in_units(model, search.unit, features)
    z = spread(search.anchors, cells)
    z = (z if given is None else jnp.where(jnp.isnan(given), z, given)) / search.unit[:, None]
    if model.traits.differentiable:
        z, found = ascent.ascend(with_gradient, project, z, search.steps, thorough)
        best = jnp.where(found > -jnp.inf, found, best)
    elif given is not None:
        best = score(z)
    if not model.traits.smooth:
        z, best = ascent.wander_alone(score, project, (z, best), search.steps, search.seed, thorough)
    if model.optimum_is == "value":
        return Optima(prepared, z * search.unit[:, None], per_state(model.closed_form, block))
    best = jnp.where(start.cells < 0, jnp.nan, start.best.at[: len(best)].set(best))
    return Optima(prepared, z * search.unit[:, None], best, start.best)


@compiled
def solve_blocks(
    model: Model, search: Search, blocks: Tree, given: Array | None, effort: Effort, *, kept: int | None = None
) -> Optima:
    """The optima of several blocks. The leaves of `blocks` and `given` have shape (blocks, states, ...).

    With `kept`, only so many of the first blocks keep their decisions.
    """

    @jax.jit
    def one(index: Array) -> Optima:
        block, starts = states_last(pick((blocks, given), index))
        return solve(model, search, block, starts, index < effort.thorough, effort.anchors)

    def step(done: Array, optima: Optima) -> Optima:
        # Backwards, since a block past the end of an array lands on its last one.
        index = jnp.asarray(effort.blocks - 1 - done, int)
        return put(optima, one(index), index)

    shapes = one.eval_shape(jnp.zeros((), int))
    empty = jax.tree.map(lambda s: jnp.zeros((length(blocks), *s.shape), s.dtype), shapes)
    return repeat(effort.blocks, step, empty._replace(decisions=empty.decisions[:kept]))


def first_blocks(blocks: int, of: int) -> Effort:
    """Solve so many blocks. An accelerator takes all of them, which spares it a program."""
    return Effort(count(of if hardware().accelerator else blocks), np.int32(blocks))


def exact_search(model: Model, members: Tree | None, given: bool) -> Search | None:
    """The way to the optima, if there is one that needs no starting points."""
    if members is not None and not given:
        return Search("finite", model.decision.ravel(members, array_library(members)))
    return Search("given" if given else "closed") if given or model.optimum_is == "decision" else None


def numerical_search(
    model: Model,
    blocks: Tree,
    seed: Scalar,
    *,
    starts: Numbers = None,
    steps: int = STEPS,
    anchors: int = ANCHORS,
    searched: int | None = None,
) -> Search:
    """A search that starts from the optima of the first block's states, which in turn start from random decisions."""
    if model.traits.black_box:
        steps, anchors = BLACK_BOX_STEPS, BLACK_BOX_ANCHORS
    random, unit = random_decisions(model, blocks, seed, amount=anchors)
    search = Search("numerical", random, unit, count(steps), seed, searched)
    longer = search if hardware().accelerator else replace(search, steps=count(2 * steps))
    found = solve_blocks(model, longer, blocks, starts, first_blocks(1, length(blocks))).decisions
    # Every fourth anchor stays random, for states that are unlike any in the first block.
    xp, rows = array_library(found, random), np.arange(anchors)
    mixed = xp.where((rows % 4 == 3)[:, None], xp.asarray(random), xp.asarray(found)[0].T[rows % found.shape[-1]])
    return replace(search, anchors=mixed)


@compiled
def random_decisions(model: Model, blocks: Tree, seed: Scalar, *, amount: int) -> tuple[Rows, Flat]:
    """Flat decisions, and the typical distance between them along each coordinate."""
    keys = jax.random.wrap_key_data(noise.bits(seed, (amount, 2)), impl="threefry2x32")
    decisions = jax.vmap(model.sample)(keys)
    gaps = abs(decisions[1:] - decisions[:-1])
    apart = gaps > 1e-5 * abs(decisions[1:])
    # A geometric mean, since an unbounded space draws from many orders of magnitude.
    logs = by_group(model, jnp.log(jnp.where(apart, gaps, 1)).sum(0)) / by_group(model, apart.sum(0) + 1e-9)
    # In such a space, the states' own numbers are the only hint of where a narrow peak lies.
    states = model.state.ravel(pick(blocks, 0))
    hints = states[np.arange(amount) % len(states)][:, np.arange(model.dimension) % states.shape[1]]
    mixed = jnp.where((np.arange(amount) % 3 == 2)[:, None], jax.vmap(model.project)(hints), decisions)
    return mixed, power_of_two(jnp.exp(logs))


def power_of_two(scale: Array) -> Array:
    """A unit near `scale` by which numbers divide without rounding."""
    limits = jnp.finfo(scale.dtype)
    whole = np.dtype(f"int{limits.bits}")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(scale * 2**0.5, whole) & -(1 << limits.nmant), scale.dtype)


def by_group(model: Model, values: Flat) -> Flat:
    """Average a value for each coordinate over the coordinates that must share a step size."""
    groups = np.array(model.traits.groups)
    if len(set(groups)) == len(groups):
        return values
    together = groups == groups[:, None]
    return jnp.where(together, values, 0).sum(1) / together.sum(1)


def optimal_scores(model: Model, search: Search, block: Tree, found: Columns | None) -> PerState:
    """The scores of U(g) in a form that can be differentiated, given the decisions that `solve` found.

    By the envelope theorem an optimum need only follow the space's boundary.
    """

    def one(g: Tree, z: Any) -> Array:
        if model.optimum_is == "value":
            return model.closed_form(g)
        features = model.features(g)

        def score(z: Flat) -> Array:
            return model.score(z, features)

        if search.kind == "closed":
            return score(model.closed_form(g))
        z = lax.stop_gradient(z)
        if not model.traits.differentiable:
            return score(model.project(z))
        # From just outside, the projection moves with the constraints that bind.
        unit = abs(z).max() + 1e-30 if search.unit is None else search.unit
        slope = finite(jax.grad(score)(z) * unit)
        moved = model.project(lax.stop_gradient(z + 1e-2 * unit * slope / ascent.steepness(slope)))
        follow, across = moved - lax.stop_gradient(moved), lax.stop_gradient(moved)
        # At a kink the two sides count in the proportion that cancels their slopes.
        ahead, back = (lax.stop_gradient((jax.grad(score)(at) * (across - z)).sum()) for at in (z, across))
        share = jnp.where((ahead > 0) & (back < 0), ahead / (ahead - back), 0)
        near, far = (score(at + follow) for at in (z, jnp.where(share > 0, across, z)))
        return near + share * (far - near - lax.stop_gradient(far - near))

    return jax.vmap(one, -1)(block, found)
