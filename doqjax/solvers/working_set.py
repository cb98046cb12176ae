"""The states that a design works on, with their optima, their weights and the problem's scales."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from doqjax.engine.hardware import compiled, hardware
from doqjax.engine.model import Flat, Model
from doqjax.engine.scoring import Pairs, PerState, Rows, padded, per_state, per_state_fenced, pick, states_last
from doqjax.objective import Objective, Row, is_null
from doqjax.solvers.jumps import has_jumps
from doqjax.solvers.optima import Effort, Optima, Search, by_group, power_of_two
from doqjax.trees import Scalar, Tree, pytree, replace, static


@pytree
class WorkingSet:
    """Arrays over states have shape (blocks, ..., states). Solvers see decisions as multiples of `unit`."""

    model: Model
    objective: Objective
    rows: Row
    weights: Float[Array, "blocks states"]
    optima: Float[Array, "blocks dim states"]  # The best decisions of at least the first states, in their own units.
    solved: Scalar  # The blocks whose optima were searched for in earnest.
    search: Search
    extras: Rows | None  # Further candidates in their own units, where the states' optima are not enough.
    unit: Flat
    jumps: Array  # Whether the utility is discontinuous, so that its gradient misleads.
    size: Scalar
    seed: Scalar
    slots: int = static()

    @property
    def blocks(self) -> int:
        return self.weights.shape[0]

    @property
    def width(self) -> int:
        return self.weights.shape[1]

    @property
    def pairs(self) -> Pairs:
        return self.objective.pairs(self.model, self.unit)

    @property
    def in_use(self) -> Array:
        """A mask of the slots that the design fills."""
        return jnp.arange(self.slots) < self.size

    def at(self, prices: Array) -> "WorkingSet":
        """The same with these prices for the objective's limits."""
        limits = tuple(replace(limit, price=price) for limit, price in zip(self.objective.limits, prices, strict=True))
        return replace(self, objective=replace(self.objective, limits=limits))

    def block(self, index: Scalar) -> tuple[Row, PerState]:
        return pick((self.rows, self.weights), index)

    def project(self, decisions: Rows) -> Rows:
        return jax.vmap(self.model.project)(decisions * self.unit) / self.unit


def block_shape(states: int, most: int) -> tuple[int, int]:
    """Blocks, and states in each, to hold so many states in blocks of about `most` or fewer."""
    blocks = -(-states // min(most, hardware().batch))
    return blocks, padded(-(-states // blocks))


def in_blocks(tree: Tree, shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), tree)


class Census(NamedTuple):
    """What the front door checks of the working set's optima."""

    undefined: Array  # How many are NaN or infinite.
    live: Array  # The weight of those that are not 0.
    leverage: Array  # The largest share that one state has in the weight 1 / |U(g)|.


@compiled
def calibrate(
    model: Model,
    objective: Objective,
    blocks: Tree,
    weights: Array,
    optima: Optima,
    effort: Effort,
    extras: Rows | None,
) -> tuple[dict[str, Any], Census]:
    """The fields of a working set that follow from its optima. Scales come from giving a state another's optimum."""
    own, searched = optima.decisions[0], optima.decisions.shape[-1]
    features = (
        per_state_fenced(model.features, states_last(pick(blocks, 0))) if model.factors else pick(optima.prepared, 0)
    )
    features, best, share = jax.tree.map(lambda leaf: leaf[..., :searched], (features, optima.best[0], weights[0]))
    other, share = jnp.roll(own, 1, -1), share / share.sum()
    if extras is not None:
        other = jnp.where(np.arange(len(best)) % 2, other, extras.T[:, np.arange(len(best)) % len(extras)])

    def mean(values: Array) -> Array:
        return jnp.where(jnp.isfinite(values), values, 0) @ share

    distance = by_group(model, mean(jnp.sqrt(abs(other - own)))) ** 2  # The root tames heavy tails.
    magnitude = by_group(model, mean(abs(own)))
    unit = jnp.where(
        distance > 4 * jnp.finfo(own.dtype).eps * magnitude, distance, jnp.where(magnitude > 0, magnitude, 1)
    )
    if model.traits.smooth and len(set(model.traits.groups)) > 1:
        # A coordinate's inverse curvature is about its distance over its slope.
        score, slope = per_state(jax.value_and_grad(model.score), other, features)
        pull = by_group(model, mean(abs(slope))) * unit
        unit *= jnp.clip(jnp.where(pull > 0, pull.mean() / pull, 1), 1e-2, 1e4) ** 0.5
    else:
        score = per_state(model.score, other, features)

    if model.traits.log:
        typical = jnp.nan_to_num(best.max(), neginf=0)
    else:
        gap, level = mean(abs(best - score)), mean(abs(best))
        typical = jnp.where(gap > 1e-6 * level, gap, jnp.where(level > 0, level, 1))
    objective, bests = replace(objective, unit=typical), optima.best
    if optima.start is not None:
        # The states that were not searched fall short by about what the search gained on the first.
        is_searched = (jnp.arange(len(weights)) < effort.thorough)[:, None] & (np.arange(weights.shape[1]) < searched)
        bests += jnp.where(is_searched, 0, mean(best - optima.start[0, :searched]))
    rows = objective.row(model, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1, -1), blocks), (), bests)

    undefined = ~(optima.best < jnp.inf) | ((optima.best == -jnp.inf) & (not model.traits.log))
    census = Census(undefined.sum(), jnp.ones(()), jnp.zeros(()))
    if objective.kind == "relative" and not model.traits.log:
        null = is_null(model, optima.best)
        leverage = jnp.where(null, 0, weights / rows.unit)
        # A search for a U(g) of 0 ends near it, and not on it.
        live = ~null & ((optima.best > 0) | (optima.best < -1e-4 * typical))
        census = census._replace(live=live.sum(), leverage=leverage.max() / leverage.sum())
    elif objective.kind == "relative":
        census = census._replace(live=(~is_null(model, optima.best)).sum())

    suspect = model.traits.differentiable and not model.traits.smooth
    jumps = (
        has_jumps(lambda z: per_state(lambda z, g: model.score(model.project(z), g), z, features), own, other)
        if suspect
        else not model.traits.smooth
    )
    fields = {"objective": objective, "rows": rows, "unit": power_of_two(unit), "jumps": jnp.asarray(jumps)}
    return fields, census
