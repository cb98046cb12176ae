"""The derivative of the value that a team was designed for, by the envelope theorem."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.engine.hardware import compiled, plainly
from doqjax.engine.model import Model
from doqjax.limits import PricedLimit
from doqjax.solvers.derivatives import along_boundary
from doqjax.teams.book import Tables
from doqjax.teams.scene import Draft, Scene, cells_of
from doqjax.trees import replace


def _priced(tables: Tables, scene: Scene, draft: Draft, with_worth: bool) -> Array:
    """The mean of what the limits refund, and of the worth if that is asked for."""

    def block(index: Array) -> Array:
        sent = cells_of(draft, index)
        values, _, chances = scene.outcomes(tables, sent, index)
        return (scene.priced(draft, values if with_worth else values.at[0].set(0), sent[:, None]) * chances).sum()

    return lax.map(block, jnp.arange(scene.work.blocks)).sum() / scene.work.weights.sum()


@compiled
def shadow(scene: Scene, draft: Draft, model: Model, limits: tuple[PricedLimit, ...], links: Array | None) -> Array:
    """As `solvers.derivatives.shadow`, for a joint table. `scene` and `draft` are held, and the rest may move."""
    work = scene.work
    moving = replace(scene, links=links, work=replace(work, objective=replace(work.objective, limits=limits)))
    with plainly():  # The quick maps would lose the custom derivatives of a cost.
        total = _priced(draft.tables, moving, draft, False)
    total += sum(own[:, 0].sum() * each.limit for each, own in zip(limits, draft.prices, strict=True) if not each.cost)
    if scene.book.is_differentiable(model):
        gradient = jax.grad(_priced)(draft.tables, replace(scene, slopes=True), draft, True)
        total += along_boundary(model, draft.tables[0], gradient[0], work.unit)
    return total - lax.stop_gradient(total)
