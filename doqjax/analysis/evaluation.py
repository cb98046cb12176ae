"""`evaluate`: the utility that a quantizer earns, against that of unlimited feedback."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.analysis.judge import CONSTRAINT, Judge
from doqjax.analysis.report import Report
from doqjax.checks import check_count
from doqjax.encoders import BestUtility, Priced
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import on_mesh_of
from doqjax.engine.goal import check_link
from doqjax.engine.model import Model, feasible, model_of
from doqjax.engine.refusal import refuse
from doqjax.engine.states import States
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree, is_concrete


def evaluate(
    quantizer: Quantizer,
    states: Tree,
    *,
    weights: Any = None,
    problem: Problem | None = None,
    metrics: dict[str, Callable[[Tree, Tree], Array]] | None = None,
    key: Array | None = None,
    samples: int | None = None,
    link: Any = None,
    observations: Tree | None = None,
) -> Report:
    """Score u(decode(encode(g)); g), best on states that the design never saw.

    Args:
        quantizer: What to score.
        states: An array or pytree with samples on axis 0, or a sampler `(key, n) -> states`.
        weights: Shape (n,): how much each state counts.
        problem: Score the same encoder under this problem, such as one with other parameters.
        metrics: Further functions of (x, g) to average, by name.
        key: The sampler's key. None means a fixed one, whose draws differ from those of `design`.
        samples: How many states to draw from the sampler; a million by default.
        link: Shape (M, M): the chance that index i arrives as j. None is a perfect link.
        observations: What the encoder sees in place of the states, row by row.
    """
    scored = problem or quantizer.problem
    if callable(states):
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, 2**31 - 1)
        samples = check_count("samples", 10**6 if samples is None else samples)
    elif samples is not None:
        raise ValueError("samples is the number of draws from a sampler; slice an array of states instead")
    if quantizer.observes and observations is None:
        raise ValueError("this quantizer encodes observations: pass observations=, row by row with the states")

    source = States(scored, states, weights, key=key, samples=samples)
    seen = quantizer.inputs_from(source.data if observations is None else observations)
    observed = None if observations is None else source.matching(seen)
    model = model_of(problem, source.layout) if problem else quantizer.model(source.layout)
    assert scored
    if problem or quantizer.info is None:
        _check_feasible(model, quantizer)
    programs = {name: model.measure(f, f"the metric {name!r}") for name, f in (metrics or {}).items()}
    priced = quantizer.encoder if isinstance(quantizer.encoder, Priced) else None
    if priced and priced.goal.cost:
        programs[CONSTRAINT] = priced.goal.cost
    link = None if link is None else check_link(link, len(quantizer))

    with reporting(scored), on_mesh_of(states), np.errstate(all="ignore"):
        judge = Judge(quantizer, scored, model, source, observed, link, programs)
        fields = judge.report()

    # A derivative misses the states that cross between cells, unless they lose nothing by crossing.
    encoder_reads = (quantizer.encoder, seen.data, quantizer if quantizer.encoder.needs_model else ())
    seamless = isinstance(quantizer.encoder, BestUtility) and problem is link is observations is None
    for name in fields.keys() - {"optimal_utility", "limit", "null_states"}:
        if name.endswith("_error") or name == "regret_quantiles":
            fields[name] = refuse(fields[name], (encoder_reads, model, link, source.data), f"a report's {name}")
        elif not seamless or name in ("shares", "entropy", "metrics"):
            reason = f"this report's {name}, which changes as states cross between cells"
            fields[name] = refuse(fields[name], encoder_reads, reason)
    return Report(**fields, samples=source.count, loss_samples=judge.loss_samples)


def _check_feasible(model: Model, quantizer: Quantizer) -> None:
    if is_concrete(model, quantizer.decisions):
        flat = model.trace.decision.ravel(jax.device_get(quantizer.codebook.decisions), np)
        if is_concrete(nearest := feasible(model, flat)):
            outside = abs(np.asarray(nearest) - flat).max(1) > 2e-3 * abs(flat).max()
            if outside.any():
                message = f"decision {outside.argmax()} lies outside the problem's space, so the losses flatter it"
                warnings.warn(message, stacklevel=3)
