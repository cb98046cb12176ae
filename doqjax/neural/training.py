"""Trains a network, and keeps the parameters that did best on held-out rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from doqjax.checks import check_count, check_positive
from doqjax.engine import noise
from doqjax.neural.modules import Network, apply
from doqjax.progress import progress_bar
from doqjax.trees import Tree, take, where

Data = tuple[Any, Any]
"""Inputs and targets, in rows."""


class Task(NamedTuple):
    """Functions of a network's outputs and the targets."""

    loss: Callable[[Array, Array], Array]  # What gradient descent lowers.
    residuals: Callable[[Array, Array], Array]  # What least squares lowers.
    error: Callable[[Array, Array], Array]  # What counts in the end.


def _soft_labels(regrets: Array) -> Array:
    return jax.nn.softmax(-regrets)


CHOOSING = Task(
    loss=lambda logits, regrets: optax.softmax_cross_entropy(logits, _soft_labels(regrets)).mean(),
    residuals=lambda outputs, regrets: outputs - jax.nn.one_hot(regrets.argmin(1), regrets.shape[1]),
    error=lambda logits, regrets: jnp.take_along_axis(regrets, logits.argmax(1)[:, None], 1).mean(),
)
"""Targets are each decision's regret, in units of a regret that hardly matters."""


FITTING = Task(
    loss=lambda outputs, values: ((outputs - values) ** 2).mean(),
    residuals=lambda outputs, values: outputs - values,
    error=lambda outputs, values: ((outputs - values) ** 2).mean(),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam:
    """The default trainer: Adam on batches, with a rate that rises and then fades."""

    max_steps: int = 4000
    batch: int = 512
    learning_rate: float = 0.01

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps)
        check_count("batch", self.batch)
        check_positive("learning_rate", self.learning_rate)

    @property
    def stages(self) -> int:
        return min(20, self.max_steps)

    def init(self, params: Tree) -> Tree:
        return _ADAM.init(ravel_pytree(params)[0])

    def stage(self, module: Network, task: Task, params: Tree, state: Tree, data: Data, index: int, seed: Any) -> Any:
        first, stop = (self.max_steps * i // self.stages for i in (index, index + 1))
        return _descend(
            module, task, self.batch, params, state, data, first, stop, self.max_steps, self.learning_rate, seed
        )


_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _descend(
    module: Network, task: Task, batch: int, params: Tree, state: Tree, data: Data,
    first: Any, stop: Any, steps: Any, rate: Any, seed: Any,
) -> Any:  # fmt: skip
    flat, unravel = ravel_pytree(params)

    def step(index: Array, carry: Any) -> Any:
        flat, state = carry
        inputs, targets = take(data, noise.bits(noise.mix(seed, index), (batch,)) % len(data[0]))
        gradient = jax.grad(lambda flat: task.loss(apply(module, unravel(flat), inputs), targets))(flat)
        direction, state = _ADAM.update(gradient, state)
        progress = (index + 0.5) / steps
        return flat - rate * jnp.minimum(20 * progress, 1 - progress) * direction, state

    flat, state = lax.fori_loop(first, stop, step, (flat, state))
    return unravel(flat), state


@dataclasses.dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt:
    """The paper's trainer. Each step solves the damped normal equations by conjugate gradients.

    That needs only products with the Jacobian, which itself would take gigabytes.
    """

    max_steps: int = 60
    inner_steps: int = 30

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps)
        check_count("inner_steps", self.inner_steps)

    @property
    def stages(self) -> int:
        return self.max_steps

    def init(self, params: Tree) -> Tree:
        return np.asarray(1e-2, ravel_pytree(params)[0].dtype)

    def stage(self, module: Network, task: Task, params: Tree, state: Tree, data: Data, index: int, seed: Any) -> Any:
        return _damped_step(module, task, self.inner_steps, params, state, data)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _damped_step(module: Network, task: Task, inner_steps: int, params: Tree, damping: Array, data: Data) -> Any:
    flat, unravel = ravel_pytree(params)

    def residuals(flat: Array) -> Array:
        return task.residuals(apply(module, unravel(flat), data[0]), data[1]) / len(data[0]) ** 0.5

    now, forward = jax.linearize(residuals, flat)
    backward = jax.linear_transpose(forward, flat)
    step = jax.scipy.sparse.linalg.cg(
        lambda v: backward(forward(v))[0] + damping * v, backward(now)[0], maxiter=inner_steps
    )[0]
    better = (residuals(flat - step) ** 2).sum() < (now**2).sum()
    return where(better, (unravel(flat - step), damping / 3), (params, damping * 10))


Trainer = Adam | LevenbergMarquardt


def initialize(module: Network, inputs: int, outputs: int, seed: Any, params: Tree | None = None) -> Tree:
    """The first parameters, checked: those that the module brought, or else new ones."""
    demand = f"the module must map shape (n, {inputs}) to (n, {outputs})"
    try:
        params = _initialize(module, inputs, seed) if params is None else params
        shape = jax.eval_shape(lambda: apply(module, params, jnp.zeros((2, inputs)))).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"{demand}; for n = 2 it failed: {error}") from error
    if shape != (2, outputs):
        raise ValueError(f"{demand}; for n = 2 it gave {shape}")
    return params


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize(module: nn.Module, inputs: int, seed: Any) -> Any:
    return module.init(jax.random.key(seed, impl="rbg"), jnp.zeros((2, inputs)))


def train(trainer: Trainer, module: Network, task: Task, params: Tree, data: Data, seed: Any) -> Tree:
    """Train on all but 15% of the rows, the paper's share, and stop early if those stop gaining."""
    order = np.random.default_rng(int(seed)).permutation(len(data[0]))
    held = min(int(0.15 * len(order)), 2**15)
    held_out, data = jax.device_put((take(data, order[: held or None]), take(data, order[held:])))
    state, best, least, since = trainer.init(params), params, np.inf, 0
    with progress_bar("training", trainer.stages) as bar:
        for index in range(trainer.stages):
            params, state = trainer.stage(module, task, params, state, data, index, seed)
            error = float(_error(module, task, params, held_out))
            # Few held-out rows give a noisy error, so a later network wins unless it is clearly worse.
            if error <= least * (1 + 2 / max(held, 1) ** 0.5):
                best, least, since = params, min(least, error), index
            bar.update()
            if index - since >= 8:
                break
    if least == np.inf:
        raise ValueError("training failed: the network's error on held-out rows is not finite")
    return best


@functools.partial(jax.jit, static_argnums=(0, 1))
def _error(module: Network, task: Task, params: Tree, data: Data) -> Array:
    outputs = apply(module, params, data[0])
    return jnp.where(jnp.isfinite(outputs).all(), task.error(outputs, data[1]), jnp.nan)
