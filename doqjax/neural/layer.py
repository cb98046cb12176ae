"""A quantizer as a flax layer, so that a codebook can be trained together with what comes before it."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from doqjax.checks import check_positive
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model, model_of
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer, batch_shape
from doqjax.spaces import stacked
from doqjax.trees import Tree


class QuantizerLayer(nn.Module):
    """Each input, along any leading axes, picks among trainable decisions by their utility.

    Attributes:
        problem: The utility and its space. Decisions are projected onto it in every call.
        start: The first decisions, such as those of a design.
        temperature: How soft the choice is, as a share of the spread of an input's utilities.
        straight_through: Choose one decision, and take gradients as if the choice were soft.
    """

    problem: Problem
    start: Tree
    temperature: float = 0.1
    straight_through: bool = False

    def setup(self) -> None:
        check_positive("temperature", self.temperature)
        start = stacked(self.start)
        self.layout = Layout.of(start, 1)
        flat = self.layout.ravel(start)
        # The parameters are real and of size 1, so that any optax optimiser suits complex decisions in any units.
        self.unit = abs(flat).max() + 1e-30
        self.codebook = self.param("codebook", lambda _: flat / self.unit)

    def decisions(self) -> Tree:
        """The current decisions, stacked on axis 0."""
        return jax.vmap(self.problem.space.project)(self.layout.unravel(self.codebook * self.unit))

    def _scores(self, states: Tree) -> tuple[Model, Array]:
        decisions = self.decisions()
        axes = len(batch_shape(self.problem, decisions, states))
        model = model_of(self.problem, Layout.of(states, axes))

        def scores(g: Tree) -> Array:
            return jax.vmap(model.plain_score, (0, None))(decisions, model.features(g))

        for _ in range(axes):
            scores = jax.vmap(scores)
        return model, scores(states)

    def weights(self, inputs: Tree) -> Array:
        """Shape (..., M): each decision's share in each input."""
        model, scores = self._scores(inputs)
        if model.traits.log:
            scores = jnp.exp(scores - lax.stop_gradient(jnp.nan_to_num(scores.max(-1, keepdims=True))))
        scores = jnp.where(jnp.isnan(scores), jnp.nanmin(lax.stop_gradient(scores)), scores)
        gaps = scores - scores.max(-1, keepdims=True)
        spread = -gaps.min(-1, keepdims=True)
        soft = jax.nn.softmax(gaps / (self.temperature * jnp.where(spread > 0, spread, 1)))
        if not self.straight_through:
            return soft
        return jax.nn.one_hot(scores.argmax(-1), scores.shape[-1]) + (soft - lax.stop_gradient(soft))

    def __call__(self, inputs: Tree) -> Tree:
        """Each input's decision: the chosen one, or when soft a weighted mean."""
        weights = self.weights(inputs)
        return jax.tree.map(lambda leaf: jnp.tensordot(weights, leaf, 1, precision="highest"), self.decisions())

    def utility(self, inputs: Tree, states: Tree) -> Array:
        """For each input, the utility on the true `states` of what `inputs` choose, averaged by `weights`."""
        model, scores = self._scores(states)
        return (self.weights(inputs) * model.utility(scores)).sum(-1)

    @nn.nowrap
    def quantizer(self, variables: Any) -> Quantizer:
        """The trained codebook as an ordinary quantizer."""
        return Quantizer(self.problem, self.apply(variables, method="decisions"))
