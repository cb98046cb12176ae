"""Checks that float32 did not change a report, by scoring some of its states again in float64."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, jaxprs_in_params

from doqjax.checks import USE_FLOAT64
from doqjax.engine import jaxprs
from doqjax.engine.hardware import compiled, platform
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.refusal import fault
from doqjax.optimum import MATTERS
from doqjax.trees import Numbers, Scalar, Tree, array_library, is_concrete, readable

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


def audit(model: Model, decisions: Tree, states: Tree, scores: Numbers, means: dict[str, Scalar]) -> list[Scalar]:
    """For each of these means, a `fault` if `scores` differ from the true ones by enough to move it."""
    # Under jit the audit runs where the report does, and a TPU has no float64.
    if scores.dtype != np.float32 or model.traits.black_box or (platform() == "tpu" and not is_concrete(scores)):
        return [False] * len(means)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        # Constants are widened here, since XLA would read a tiny one as 0.
        inputs = jax.tree.map(
            lambda leaf: _widened(readable(leaf)) if isinstance(leaf.dtype, np.dtype) else leaf,
            (model, decisions, states),
        )
        true, rounded = readable(_scores(*inputs)), _widened(readable(scores))
        if model.traits.log:
            true, rounded = map(array_library(true, rounded).exp, (true, rounded))
        is_out = _out_of_range(true, rounded, model.traits.log)
        return [is_out | _too_coarse(true, rounded, name, figure) for name, figure in means.items()]


def _out_of_range(true: Numbers, rounded: Numbers, log: bool) -> Scalar:
    xp, remedy = array_library(true, rounded), "in float32: return its logarithm and pass log=True, or " + USE_FLOAT64
    underflows = not log and ((rounded == 0) & (true != 0) & (abs(true) < 1e-30)).mean() > MATTERS
    overflows = (xp.isfinite(true) != xp.isfinite(rounded)).any()
    return fault(underflows, lambda: f"the utility underflows to 0 {remedy}") | fault(
        overflows, lambda: f"the utility overflows {remedy}"
    )


def _too_coarse(true: Numbers, rounded: Numbers, name: str, figure: Scalar) -> Scalar:
    xp = array_library(true, rounded)
    counts, errors = xp.isfinite(true), rounded - true

    def mean(values: Numbers) -> Scalar:
        return xp.where(counts, values, 0).sum() / xp.maximum(counts.sum(), 1)

    def spread(values: Numbers) -> Scalar:
        return mean((values - mean(values)) ** 2) ** 0.5

    # Errors that average out do no harm, and neither do those that are nothing beside the utility's spread.
    bias = abs(mean(errors)) - 3 * spread(errors) / xp.maximum(counts.sum(), 1) ** 0.5
    floor = 1e-5 * xp.where(spread(true) > 0, spread(true), mean(abs(true)))
    return fault(
        (bias > MATTERS * abs(figure) + floor) | (mean(abs(errors) > abs(figure) / 3 + floor) > 0.5),
        lambda: (
            f"float32 rounds the states or the utility by about {mean(abs(errors)):.2g}, which would change a "
            f"{name} of {figure:.2g}: {USE_FLOAT64}"
        ),
    )
