"""The networks, the scaling of their inputs, and the encoder that they make."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.encoders import Codebook
from doqjax.engine.blocks import per_state, states_first, tiling
from doqjax.engine.model import Layout, Model
from doqjax.spaces import power
from doqjax.trees import Tree, array_library, pytree, static, working_dtype


class Gated(nn.Module):
    """The default network. Its layers multiply two maps, because utilities depend on products of inputs."""

    outputs: int
    width: int = 32
    depth: int = 3

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        dense = functools.partial(nn.Dense, self.width)
        hidden = dense()(inputs) + dense()(inputs) * dense(kernel_init=_SMALL)(inputs)
        for _ in range(self.depth - 1):
            hidden += nn.relu(dense()(hidden)) * dense(kernel_init=_SMALL)(hidden)
        return nn.Dense(self.outputs, kernel_init=_SMALL)(hidden)


_SMALL = nn.initializers.variance_scaling(0.25, "fan_in", "uniform")


class Logistic(nn.Module):
    """The paper's network (eq. 14): three hidden layers of 20 logistic units."""

    outputs: int
    width: int = 20
    depth: int = 3

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        for _ in range(self.depth):
            inputs = nn.sigmoid(
                nn.Dense(self.width, kernel_init=nn.initializers.normal(2 / inputs.shape[-1] ** 0.5))(inputs)
            )
        return nn.Dense(self.outputs)(inputs)


def default_module(inputs: int, outputs: int) -> Gated:
    return Gated(outputs, 32 if inputs <= 24 and outputs <= 16 else 64 if max(inputs, outputs) <= 256 else 128)


def flatten(states: Tree) -> Any:
    """One real row for each state on axis 0. A small complex array H adds HᴴH, which ignores its phase."""
    xp = array_library(states)
    leaves = [xp.asarray(leaf) for leaf in jax.tree.leaves(states)]
    for leaf in list(leaves):
        if leaf.dtype.kind == "c" and leaf.shape[1:][-1:] <= (8,):
            h = leaf.reshape(leaf.shape[0], -1, leaf.shape[-1] if leaf.ndim > 1 else 1)
            rows, columns = np.triu_indices(h.shape[-1], 1)
            leaves += [power(h).sum(1), (h[..., rows].conj() * h[..., columns]).sum(1)]
    return Layout.of(leaves, 1).ravel(leaves, xp)


@pytree
class Scaling:
    """Makes inputs of about size 1 whatever their units. A column that is never negative gains its logarithm."""

    logged: Any  # Those columns' indices.
    floor: Any  # What stands in for 0 in them.
    centre: Any
    spread: Any

    @staticmethod
    def fit(rows: np.ndarray, logs: bool = True) -> "Scaling":
        rows = np.asarray(rows[:: 1 + len(rows) // 2**14], float)
        rows = np.where(np.isfinite(rows), rows, 0)
        logged = np.flatnonzero((rows.min(0) >= 0) & (rows.max(0) > rows.min(0)) & logs)
        floor = np.array([np.quantile(column[column > 0], 0.001) / 8 for column in rows.T[logged]])
        columns = np.hstack([rows, np.log(np.maximum(rows[:, logged], floor))])
        low, centre, high = np.quantile(columns, [0.1, 0.5, 0.9], axis=0)
        spread = np.where(high > low, (high - low) / 2.5, abs(columns - centre).max(0))
        numbers = (floor, centre, np.where(spread > 0, spread, np.inf))
        return Scaling(logged.astype(np.int32), *(array.astype(working_dtype()) for array in numbers))

    def __call__(self, rows: Any) -> Any:
        xp = array_library(self, rows)
        rows = xp.where(xp.isfinite(rows), rows, 0)
        columns = xp.concatenate([rows, xp.log(xp.maximum(rows[..., self.logged], self.floor))], -1)
        return xp.clip((columns - self.centre) / self.spread, -12, 12)


@pytree
class Learned:
    """An encoder: the largest output of a network."""

    params: Tree
    scaling: Scaling
    module: nn.Module | None = static()  # None after loading without the user's own module.
    needs_model: bool = static()  # Whether the network reads the problem's features in place of the state.

    @property
    def block(self) -> int:
        return tiling().values // 512

    def cells(self, model: Model, codebook: Codebook, block: Tree) -> Array:
        if self.module is None:
            raise ValueError("this quantizer was loaded without its network: use load(path, module=...)")
        rows = flatten(states_first(per_state(model.features, block) if self.needs_model else block))
        return apply(self.module, self.params, self.scaling(rows)).argmax(-1)


def apply(module: nn.Module, params: Tree, inputs: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(module.apply(params, inputs))
