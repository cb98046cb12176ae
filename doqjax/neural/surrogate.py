"""`fit_utility`: a utility that is known only from logs."""

from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.engine.layout import Layout
from doqjax.engine.noise import seed_of
from doqjax.engine.states import States
from doqjax.neural.modules import Scaling, apply, default_module, flatten
from doqjax.neural.training import FITTING, Adam, Trainer, initialize, train
from doqjax.problem import Problem
from doqjax.spaces import fit_decisions
from doqjax.trees import Tree, length, working_dtype


def fit_utility(
    decisions: Tree,
    states: Tree,
    utilities: Any,
    space: Any,
    *,
    key: Array | None = None,
    trainer: Trainer | None = None,
) -> Problem:
    """A problem whose utility is a network, fitted to logs of (decision, state, observed utility).

    The three arrays match row by row. The fit is only good where the logs have decisions, so they should
    cover `space`.

    Args:
        decisions: The decision that was taken in each row, on axis 0.
        states: The state of each row.
        utilities: Shape (n,): what each row earned.
        space: The decisions that are allowed.
        key: A JAX key. None means a fixed one.
        trainer: One of the trainers in `doqjax.networks`.

    Example:
        >>> powers = jax.random.uniform(key, (2000, 2), maxval=2.5)
        >>> earned = jnp.log1p(powers * states).sum(1)
        >>> fitted = doq.fit_utility(powers, states, earned, problem.space, trainer=doq.networks.Adam(max_steps=300))
    """
    columns = {"decisions": decisions, "states": states, "utilities": utilities}
    logs = {name: States(None, column, name=name) for name, column in columns.items()}
    if len({log.count for log in logs.values()}) > 1:
        raise ValueError("the logs differ in length: " + ", ".join(f"{log.count} {name}" for name, log in logs.items()))
    decisions, states, utilities = (jax.device_get(log.part(slice(0, log.count))) for log in logs.values())
    if np.size(utilities) != length(states) or np.iscomplexobj(utilities):
        raise ValueError(f"expected one real utility in each row of the logs, got shape {np.shape(utilities)}")
    sketch = Problem(lambda x, g: 0.0, space)
    layout = Layout.of(jax.eval_shape(lambda: sketch.space.sample(jax.random.key(0))))

    x, g = layout.ravel(fit_decisions(sketch.space, decisions), np), flatten(states)
    values = np.asarray(utilities, float).reshape(-1, 1)
    # A decision gets no logarithms: they would magnify the fit's errors at the boundary, where optima lie.
    scale_x, scale_g, centre, spread = (Scaling.fit(x, logs=False), Scaling.fit(g), values.mean(), values.std() or 1.0)
    inputs, seed = np.hstack([scale_x(x), scale_g(g)]), seed_of(key)
    module = default_module(inputs.shape[1], 1)
    targets = ((values - centre) / spread).astype(working_dtype())
    trainer = trainer or Adam(max_steps=8000)
    params = train(trainer, module, FITTING, initialize(module, inputs.shape[1], 1, seed), (inputs, targets), seed)

    def features(g: Tree, scale_g: Scaling) -> Array:
        return scale_g(flatten(jax.tree.map(lambda leaf: leaf[None], g))[0])

    def fitted(x: Tree, features: Array, network: Tree, scale_x: Scaling, centre: Array, spread: Array) -> Array:
        return centre + spread * apply(module, network, jax.numpy.concatenate([scale_x(layout.ravel(x)), features]))[0]

    numbers = {"network": params, "scale_x": scale_x, "scale_g": scale_g, "centre": centre, "spread": spread}
    shape = states.shape[1:] if hasattr(states, "shape") else None
    return Problem(fitted, space, params=numbers, features=features, state_shape=shape)
