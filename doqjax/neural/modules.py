"""The networks, the scaling of their inputs, and the encoder that they make."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.codes import Code
from doqjax.engine.hardware import hardware
from doqjax.engine.layout import Layout
from doqjax.engine.model import Model
from doqjax.engine.scoring import per_state, states_first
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


Path = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Stateless:
    """An NNX module without its arrays. Like a linen module, it can be hashed and has `apply`."""

    graph: Any = dataclasses.field(hash=False)  # An nnx.GraphDef, which may hold lists.
    kept: tuple[tuple[Path, tuple[int, ...]], ...]  # The path and shape of each array that `apply` is given.
    random: tuple[tuple[Path, jax.ShapeDtypeStruct], ...]  # Random streams, which start from 0 in every call.

    @staticmethod
    def split(module: Any) -> tuple["Stateless", Tree]:
        """Take apart a copy in evaluation mode, where a row's output depends on no other row and on no chance."""
        from flax import nnx

        module = nnx.clone(module)
        module.eval()
        graph, *groups = nnx.split(module, nnx.Param, nnx.Not(nnx.RngState), ...)
        trained, fixed, random = (nnx.traversals.flatten_mapping(nnx.to_pure_dict(group)) for group in groups)
        kept = tuple((path, np.shape(array)) for path, array in (trained | fixed).items())
        streams = tuple((path, jax.ShapeDtypeStruct(array.shape, array.dtype)) for path, array in random.items())
        params = {
            name: {_name(path): jnp.array(array) for path, array in group.items()}
            for name, group in {"params": trained, "fixed": fixed}.items()
        }
        return Stateless(graph, kept, streams), params

    def apply(self, params: Tree, inputs: Array) -> Array:
        from flax import nnx

        given = params.get("params", {}) | jax.lax.stop_gradient(params.get("fixed", {}))
        saved, wanted = jax.tree.map(np.shape, given), {_name(path): shape for path, shape in self.kept}
        if saved != wanted:
            raise ValueError(
                f"this is not the module that was saved: its arrays are {wanted}, and the file has {saved}"
            )
        state = {path: given[_name(path)] for path, _ in self.kept}
        state |= {path: jnp.zeros(like.shape, like.dtype) for path, like in self.random}
        return nnx.merge(self.graph, nnx.traversals.unflatten_mapping(state))(inputs)


def _name(path: Path) -> str:
    return "/".join(map(str, path))


Network = nn.Module | Stateless


def as_network(module: Any, inputs: int) -> tuple[Network, Tree | None]:
    """A user's module as the rest of doqjax takes it, and the parameters that it brought, if any."""
    if isinstance(module, Network):
        return module, None
    from flax import nnx  # It is slow to import, and linen modules do not need it.

    if isinstance(module, nnx.Module):
        return Stateless.split(module)
    if not callable(module) or isinstance(module, type):
        raise ValueError(f"module must be a flax module, or a function from the input size to one; got {module!r}")
    return as_network(module(inputs), inputs)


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
    network: Network | None = static()  # None after loading without the user's own module.
    needs_model: bool = static()  # Whether the network reads the problem's features in place of the state.

    def __init__(self, params: Tree, scaling: Scaling, module: Any, needs_model: bool) -> None:
        network = None if module is None else as_network(module, len(scaling.centre))[0]
        vars(self).update(params=params, scaling=scaling, network=network, needs_model=needs_model)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        network, shape = self.network, None
        if type(network) in (Gated, Logistic):
            shape = {"name": type(network).__name__} | {
                name: getattr(network, name) for name in ("outputs", "width", "depth")
            }
        description = {"kind": "network", "module": shape, "reads_features": self.needs_model}
        return description, {"params": self.params, "scaling": dataclasses.asdict(self.scaling)}

    def shape(self, model: Model, size: int) -> tuple[int, int]:
        return size, hardware().values // 512

    def cells(self, model: Model, code: Code, block: Tree) -> Array:
        if self.network is None:
            raise ValueError("this quantizer was loaded without its network: use load(path, module=...)")
        rows = flatten(states_first(per_state(model.features, block) if self.needs_model else block))
        return apply(self.network, self.params, self.scaling(rows)).argmax(-1)


def apply(module: Network, params: Tree, inputs: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(module.apply(params, inputs))
