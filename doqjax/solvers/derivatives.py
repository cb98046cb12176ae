"""How designed decisions move with the problem's numbers, from their optimality condition.

At an optimum z = project(z + rate · gradient(z)). Differentiating that gives a linear system for dz. The
gradient also changes as states cross between cells, and as they cross a kink of the utility. Slightly soft
cells capture the first, and a central difference in place of the utility's derivative the second.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.scoring import Rows, pick, spread, states_last
from doqjax.objective import WORST, Objective
from doqjax.solvers.ascent import steepness
from doqjax.solvers.cells import Draft, assign_all, radius_of, tolls_of, totals
from doqjax.solvers.optima import optimal_scores
from doqjax.solvers.working_set import WorkingSet
from doqjax.trees import Tree

LARGEST = 4096
"""The most real numbers in a codebook that can be differentiated."""
TEMPERATURE = 0.15
"""How soft the cells are, as a share of the loss. Harder ones leave too few states on their edges."""
REACH, KINKED_REACH = 0.04, 0.15
"""Half a central difference, as a share of a decision's radius. It must span many states' kinks."""


class Inputs(NamedTuple):
    """What a derivative may be taken by."""

    model: Model
    states: Tree  # The working set's, with shape (blocks, states, ...).
    weights: Array


@jax.custom_jvp
def attach(work: WorkingSet, decisions: Rows, loss: Array, inputs: Inputs) -> Array:
    """`decisions`, the used rows of a solver's result, as a differentiable function of `inputs`."""
    return decisions


@attach.defjvp
def _attach_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    work, decisions, loss, inputs = primals
    if decisions.size > LARGEST:
        raise ValueError(f"doqjax cannot differentiate a design of {decisions.size} numbers, only {LARGEST}")
    return decisions, _movement(work, decisions, loss, inputs, tangents[3])


@compiled
def _movement(work: WorkingSet, decisions: Rows, loss: Array, inputs: Inputs, tangent: Inputs) -> Array:
    (size, dim), unit = decisions.shape, work.unit
    z = decisions / unit
    reach = (KINKED_REACH if work.model.traits.kinked else REACH) * jnp.minimum(radius_of(work, z), 1)[:, None, None]
    probes = reach * jnp.stack([jnp.eye(dim), -jnp.eye(dim)])[:, None]
    temperature = jnp.maximum(TEMPERATURE * loss, 1e-12)
    blocks = jnp.arange(min(work.blocks, max(4, 2**26 // (size * dim * dim * work.width))))

    def measure(z: Array, inputs: Inputs, index: Array) -> tuple[Array, Array, Array]:
        """Each state's weight, its shares in the cells, and each decision's slopes at it."""
        model, block = inputs.model, states_last(pick(inputs.states, index))
        best = pick(work.rows.best, index)
        if work.objective.kind != "mean":
            moving = optimal_scores(model, work.search, block, pick(work.optima, index))
            best += jnp.where(jnp.isfinite(best), moving - lax.stop_gradient(moving), 0)
        rows = work.objective.row(model, block, jax.vmap(model.features, -1, -1)(block), best)

        def worths(z: Array) -> Array:
            x = model.decision.unravel(z * unit)
            return jax.vmap(lambda row: work.objective.worth(model, model.plain_score(x, row.prepared), row), -1)(rows)

        everywhere = jnp.vectorize(worths, signature="(d)->(n)")
        weights = jnp.where(pick(work.weights, index) > 0, pick(inputs.weights, index), 0)
        # A probe outside the utility's domain is left out, which makes that difference one-sided.
        valid = ((everywhere(z[:, None] + probes) > WORST) | (weights == 0)).all(-1)
        ahead, behind = everywhere(z[:, None] + probes * valid[..., None])
        slopes = (ahead - behind) / (reach * jnp.maximum(valid.sum(0), 1)[..., None])
        return weights, jax.nn.softmax(everywhere(z) / temperature, axis=0), slopes

    def gradient(z: Array, inputs: Inputs, index: Array, hold_cells: bool = False) -> Array:
        weights, shares, slopes = measure(z, inputs, index)
        shares = lax.stop_gradient(shares) if hold_cells else shares
        return (slopes * (weights * shares)[:, None]).sum(-1)

    def curvature(index: Array) -> tuple[Array, Array]:
        within = jax.jacfwd(lambda shift: gradient(z + shift, inputs, index, True))(jnp.zeros(dim))
        weights, shares, slopes = measure(z, inputs, index)
        # Written with differences from the mean slope's parts, states deep inside a cell add exactly nothing.
        pulls = slopes * shares[:, None]
        own = jnp.einsum("kin,kjn->kij", pulls * (1 - shares)[:, None] * weights, slopes)
        cross = jnp.einsum("kin,ljn->kilj", pulls * weights, pulls)
        same = jnp.eye(size)[:, None, :, None]
        return within, (same * own[:, :, None] - (1 - same) * cross) / temperature

    def total(function: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, blocks[0]))
        return lax.scan(lambda sums, i: (jax.tree.map(jnp.add, sums, function(i)), None), zeros, blocks)[0]

    def slope(inputs: Inputs) -> Array:
        return total(jax.checkpoint(lambda index: gradient(z, inputs, index)))

    within, across = total(curvature)
    hessian = across + jnp.eye(size)[:, None, :, None] * within[:, :, None]
    pull, moved_pull = jax.jvp(slope, (inputs,), (tangent,))
    rate = 0.5 / (jnp.linalg.norm(within, axis=(1, 2)) + jnp.linalg.norm(pull, axis=1) + 1e-20)[:, None]

    def project(model: Model, z: Array) -> Array:
        return jax.vmap(model.project)(z * unit) / unit

    outside = z + rate * pull
    pushed = jax.jvp(project, (inputs.model, outside), (tangent.model, rate * moved_pull))[1]
    facing = jax.jacfwd(lambda shift: project(inputs.model, outside + shift))(jnp.zeros(dim))
    identity = jnp.eye(z.size).reshape(size, dim, size, dim)
    step = jnp.einsum("kih,khlj->kilj", facing, identity + rate[..., None, None] * hessian)
    # The pseudo-inverse leaves alone what the optimum does not fix, such as a beam's common phase.
    inverse = jnp.linalg.pinv((identity - step).reshape(z.size, z.size), rtol=1e-4)
    movement = jnp.matmul(inverse, pushed.ravel()).reshape(z.shape)
    return movement * unit


def along_boundary(model: Model, decisions: Rows, gradient: Rows, unit: Array) -> Array:
    """Its derivative is what the decisions gain by following the space's boundary, where that holds them back."""
    outside = decisions + 1e-2 * gradient / steepness(gradient.T)[:, None]
    return (gradient * jax.vmap(model.project)(outside * unit) / unit).sum()


@compiled
def shadow(work: WorkingSet, draft: Draft, model: Model, objective: Objective) -> Array:
    """0, with the derivative of a priced design's worth that holding its decisions and cells would miss.

    By the envelope theorem that is what the limits' prices charge for a change in the limits or the costs, and
    what the decisions gain by following the space's boundary. `work` has the prices, and the rest may move.
    """
    tolls = tolls_of(work, draft.shares)
    cells, decisions = assign_all(work, draft.decisions, tolls), draft.decisions
    gradient = totals(work, decisions, tolls, work.blocks, cells=cells, slopes=model.traits.differentiable).gradient
    total = jnp.zeros(())
    if model.traits.differentiable:
        total += along_boundary(model, decisions, gradient / work.weights.sum(), work.unit)

    def spent(cost: Any, index: Array) -> Array:
        rows, weights = work.block(index)

        def measure(received: Array) -> Array:
            return jax.vmap(cost, -1)(spread(model.decision.unravel(decisions * work.unit), received), rows.state)

        return (
            objective.link.outcomes(measure, pick(cells, index), lambda costs, chances: (costs * chances).sum(0))
            @ weights
        )

    for priced, moving in zip(work.objective.limits, objective.limits, strict=True):
        costs = lax.map(functools.partial(spent, moving.cost), jnp.arange(work.blocks)).sum() if moving.cost else 0
        total += priced.price * (moving.limit - costs / work.weights.sum())
    return total - lax.stop_gradient(total)
