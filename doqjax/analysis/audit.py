"""Checks that float32 did not change a report, by scoring some of its states again in float64."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, jaxprs_in_params

from doqjax.checks import USE_FLOAT64
from doqjax.engine import jaxprs
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.optimum import MATTERS
from doqjax.trees import Tree

AUDITED = 256
"""States that are scored again."""

_WIDER = {np.dtype("float32"): np.dtype("float64"), np.dtype("complex64"): np.dtype("complex128")}


def _widened(value: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return array.astype(_WIDER[array.dtype]) if array.dtype in _WIDER else value


def _in_float64(equation: JaxprEqn, *operands: Any) -> Any:
    if inner := jaxprs.called(equation):
        return jaxprs.interpret(inner.jaxpr, [*map(_widened, inner.consts), *operands], _in_float64, _widened)
    if any(jaxprs_in_params(equation.params)) or "bitcast" in equation.primitive.name:  # These are tied to their types.
        pairs = zip(operands, equation.invars, strict=True)
        return jax.tree.map(_widened, jaxprs.bind(equation, *(jnp.asarray(x, atom.aval.dtype) for x, atom in pairs)))
    params = {
        name: _WIDER.get(value, value) if isinstance(value, np.dtype) else value
        for name, value in equation.params.items()
    }
    return jax.tree.map(_widened, equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params)))


def _run(program: Program, *args: Tree) -> list[Any]:
    jaxpr, given = program.graph.jaxpr, [*program.constants, *jax.tree.leaves(args)]
    pairs = zip(given, [*jaxpr.constvars, *jaxpr.invars], strict=True)
    inputs = [jnp.asarray(x, _WIDER.get(var.aval.dtype, var.aval.dtype)).reshape(var.aval.shape) for x, var in pairs]
    return jaxprs.interpret(jaxpr, inputs, _in_float64, _widened)


@compiled
def _scores(model: Model, decisions: Tree, states: Tree) -> Array:
    programs, numbers = model.programs, model.numbers
    return jax.vmap(lambda x, g: _run(programs["score"], numbers, x, _run(programs["features"], numbers, g))[0])(
        decisions, states
    )


def audit(model: Model, decisions: Tree, states: Tree, scores: np.ndarray, regret: float) -> None:
    """Refuse `scores` that differ from the true ones by enough to move the mean utility or this mean regret."""
    if scores.dtype != np.float32 or model.traits.black_box:
        return
    # Constants are widened here, since XLA would read a tiny one as 0.
    inputs = jax.tree.map(
        lambda leaf: _widened(np.asarray(leaf)) if isinstance(leaf.dtype, np.dtype) else leaf,
        (model, decisions, states),
    )
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        true = np.asarray(_scores(*inputs))
    rounded = scores.astype(float)
    if model.traits.log:
        true, rounded = np.exp(true), np.exp(rounded)
    elif np.mean((rounded == 0) & (true != 0) & (abs(true) < 1e-30)) > MATTERS:
        raise ValueError(
            "the utility underflows to 0 in float32: return its logarithm and pass log=True, or " + USE_FLOAT64
        )
    if (np.isfinite(true) != np.isfinite(rounded)).any():
        raise ValueError("the utility overflows in float32: return its logarithm and pass log=True, or " + USE_FLOAT64)
    true, errors = true[np.isfinite(true)], (rounded - true)[np.isfinite(true)]
    if not len(true):
        return
    # Errors that average out do no harm, and neither do those that are nothing beside the utility's spread.
    bias, floor = abs(errors.mean()) - 3 * errors.std() / len(errors) ** 0.5, 1e-5 * (true.std() or abs(true).mean())
    if bias > MATTERS * abs(regret) + floor or np.median(abs(errors)) > abs(regret) / 3 + floor:
        raise ValueError(
            f"float32 rounds the states or the utility by about {abs(errors).mean():.2g}, which would change a "
            f"mean regret of {regret:.2g}: {USE_FLOAT64}"
        )
