"""`evaluate`: the utility that a quantizer earns, against that of unlimited feedback."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from doqjax.analysis.audit import AUDITED, audit
from doqjax.analysis.measuring import Measurement, Scoring, decoded
from doqjax.analysis.report import Report, Spending
from doqjax.checks import check_count
from doqjax.codes import Table
from doqjax.encoders import BestUtility
from doqjax.engine.black_box import reporting
from doqjax.engine.devices import gather
from doqjax.engine.hardware import compiled, on_device_of
from doqjax.engine.model import Model, feasible, model_of
from doqjax.engine.refusal import fault, refuse, spoiled
from doqjax.engine.scoring import states_last
from doqjax.engine.states import States
from doqjax.limits import Entropy, MeanCost, PricedLimit
from doqjax.optimum import MATTERS, given_optima, unreachable, with_reading
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer, Shadow
from doqjax.solvers.drawing import by_weight
from doqjax.solvers.jumps import has_jumps
from doqjax.solvers.optima import Search, exact_search
from doqjax.trees import Scalar, Tree, array_library, held, is_concrete, length, readable, replace

CHEAP_SCORES = 2**28
"""Every state meets every member of a finite set if that takes no more scores than this."""

_DESIGNED_FOR = {
    "mean": ("mean_utility", "mean_regret"),
    "relative": ("relative_loss",),
    "squared": ("squared_regret",),
}
_WITHOUT_OPTIMA = {"mean_utility", "mean_utility_error", "metrics", "limits", "shares", "entropy", "entropies"}
_COUNTS = {"null_states", "settled"}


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
    senders: Any = None,
    optima: Tree | None = None,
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
        link: As in `design`. The default is the link that the quantizer was designed for, and 0 a perfect one.
        observations: What the encoder sees in place of the states, row by row.
        senders: What each of several senders sees, row by row.
        optima: Each state's best decision, row by row, from any solver that you have.

    Example:
        >>> report = doq.evaluate(quantizer, test, metrics={"power": lambda power, gain: power.sum()})
        >>> bool(report.relative_loss < 0.01), float(report.metrics["power"])
        (True, 5.0)
    """
    shared = {"weights": weights, "problem": problem, "key": key, "samples": samples, "optima": optima}
    scored = problem or quantizer.problem
    if senders is not None:
        if observations is not None or not isinstance(senders, list | tuple):
            raise ValueError("senders is a list of what each sender sees, and takes the place of observations")
        observations = tuple(senders)
    if callable(states):
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, 2**31 - 1)
        samples = check_count("samples", 10**6 if samples is None else samples)
    elif samples is not None:
        raise ValueError("samples is the number of draws from a sampler; slice an array of states instead")
    if quantizer.observes and observations is None:
        raise ValueError("this quantizer does not see the states: pass observations= or senders=, row by row with them")

    with reporting(scored), on_device_of(states), np.errstate(all="ignore"):
        source = States(scored, states, weights, key=key, samples=samples)
        seen = quantizer.inputs_from(source.data if observations is None else observations)
        if observations is not None:
            source.beside(seen).name = "observations"
        # An encoder that scores these very states has settled their types already.
        layout = seen.layout if observations is None and quantizer.encoder.needs_model else source.given
        model = model_of(problem, source.given) if problem else quantizer.model(layout)
        source.layout = model.state
        assert scored
        model, given = with_reading(model, source), given_optima(scored, model, source, optima)
        search = exact_search(model, held(scored.members), given is not None)
        search = search or (Search("closed") if model.optimum_is else None)

        as_designed = problem is link is None and (observations is None or quantizer.observes)
        shadow = quantizer.shadow if as_designed else None
        scoring = _scoring(quantizer if shadow is None else _held_code(quantizer), model, link, metrics or {})
        if search and (search.anchors is None or length(search.anchors) <= max(CHEAP_SCORES // source.count, 1024)):
            scoring = scoring._replace(search=search)
        is_feasible = (quantizer.traced is not None and problem is None) or _is_feasible(model, quantizer)
        measurement = Measurement(quantizer, scoring, source, seen, given, is_feasible, observations is not None)
        measurement.run(search)

        fields = _fields(measurement, metrics or {}, scored)
        if not is_concrete(fields, model, quantizer, source.data, source.weights):
            is_best = isinstance(quantizer.encoder, BestUtility) and problem is observations is None
            fields = _with_refusals(measurement, fields, is_best and scoring.link.ways == 1, shadow)
    fields |= quantizer.further_figures(lambda other: evaluate(other, states, **shared))
    return Report(**fields, samples=source.count, loss_samples=measurement.loss_samples, exact=search is not None)


def _held_code(quantizer: Quantizer) -> Quantizer:
    return replace(quantizer, code=held(quantizer.code))


def _scoring(quantizer: Quantizer, model: Model, link: Any, metrics: dict[str, Any]) -> Scoring:
    measures: dict[Any, Any] = {(False, name): model.measure(f, f"the metric {name!r}") for name, f in metrics.items()}
    for at, limit in enumerate(quantizer.limits):
        if isinstance(limit, MeanCost):
            measures[True, at] = limit.cost or limit.table
    code = quantizer.code
    # Padded, tables of many sizes share compiled code.
    code = code.padded(max(32, len(code))) if isinstance(code, Table) and is_concrete(code) else code
    return Scoring(model, code, quantizer.link if link is None else quantizer.link_from(link), measures, None)


def _fields(measurement: Measurement, metrics: dict[str, Any], problem: Problem) -> dict[str, Any]:
    """The report's figures, checked."""
    fields, limits = measurement.fields(), enumerate(measurement.quantizer.limits)
    fields["metrics"] = {name: measurement.metrics[False, name].result()[0] for name in metrics}
    fields["limits"] = tuple(_spending(measurement, at, limit, fields["entropy"]) for at, limit in limits)
    losses_fail, others_fail = _faults(measurement, fields, problem)
    # Kept apart, a program under jit that reads no loss need not search for U(g).
    return fields | {
        name: spoiled(fields[name], others_fail if name in _WITHOUT_OPTIMA else losses_fail)
        for name in fields.keys() - _COUNTS
    }


def _spending(measurement: Measurement, at: int, limit: PricedLimit, entropy: Any) -> Spending:
    value, error = (entropy, None) if isinstance(limit, Entropy) else measurement.metrics[True, at].result()
    if not limit.per_index:
        return Spending(value, error, limit.limit, limit.price, None, limit.name)
    xp, sent = array_library(measurement.sent), measurement.sent
    return Spending(
        value,
        error,
        limit.limit,
        limit.price,
        measurement.by_index[True, at] / xp.where(sent > 0, sent, np.nan),
        limit.name,
    )


def _is_feasible(model: Model, quantizer: Quantizer) -> Any:
    code = held(quantizer.code)
    if isinstance(code, Table):
        decisions = jax.tree.map(readable, code.decisions)
    else:  # Too many to list, so some random ones stand for all.
        indices = np.random.default_rng(0).integers(code.sizes, size=(AUDITED, *np.shape(code.sizes)))
        decisions = jax.tree.map(readable, decoded(code, indices))
    flat = model.decision.ravel(decisions, array_library(decisions))
    outside = abs(readable(feasible(held(model), flat)) - flat).max(1) > 2e-3 * abs(flat).max()
    if is_concrete(outside) and outside.any():
        which = f"decision {outside.argmax()}" if isinstance(code, Table) else "a decision"
        warnings.warn(f"{which} lies outside the problem's space, so it can beat U(g)", stacklevel=3)
    return ~outside.any()


def _some(measurement: Measurement, amount: int) -> tuple[Tree, Tree, Tree, Tree]:
    """Some of the states as they were given and as they were scored, their decisions, and their given optima."""
    *piece, weights = held(measurement.first)
    raw, cells, given = gather(tuple(piece), by_weight(length(piece), weights, amount, np.int32(0)))
    return raw, measurement.source.converted(raw), cells, given


@compiled
def _chosen(model: Model, code: Any, states: Tree, cells: Array) -> tuple[Tree, Array]:
    decisions = decoded(code, cells)
    return decisions, jax.vmap(lambda x, g: model.plain_score(x, model.features(g)))(decisions, states)


def _faults(measurement: Measurement, fields: dict[str, Any], problem: Problem) -> tuple[Scalar, Scalar]:
    """Whether rounding, or a user's wrong optimum, has changed the losses, and the other figures. See `fault`."""
    model, code, regret, utility = held(
        (measurement.model, measurement.scoring.code, fields["mean_regret"], fields["mean_utility"])
    )
    raw, states, cells, _ = _some(measurement, AUDITED)
    decisions, scores = _chosen(model, code, states, cells)
    means = {"mean regret": regret} | ({} if is_concrete(regret) else {"mean utility": utility})
    rounded = audit(model, decisions, raw, scores, means)
    search, given = measurement.scoring.search, measurement.given
    if search is None or search.kind == "finite" or (problem.definition.recipe and given is None):
        return rounded[0], rounded[-1]
    name = "the problem's optimum" if given is None else "optima="
    lead = measurement.averages["beaten"].result()[0]
    beaten = fault(
        lead > MATTERS * regret + 1e-6 * abs(utility),
        lambda: (
            f"the quantizer beats {name} by {lead:.3g} on average, beside a mean regret of {regret:.3g}. Correct "
            "it, or leave it out so that U(g) is searched for"
        ),
    )
    _, states, _, optima = _some(measurement, 16 * AUDITED)
    optima = given and model.decision.ravel(optima, array_library(optima))
    return rounded[0] | beaten | unreachable(model, states, optima, regret, name), rounded[-1]


def _with_refusals(
    measurement: Measurement, fields: dict[str, Any], seamless: bool, shadow: Shadow | None
) -> dict[str, Any]:
    """A derivative misses the states that cross between cells or over a jump, unless that is `seamless`.

    The figures that a priced design was made for get the rest of their derivative from its `shadow`.
    """
    quantizer, model, data = measurement.quantizer, measurement.model, measurement.source.data
    seen, moves_encoder = measurement.seen.data, quantizer if quantizer.encoder.needs_model else quantizer.shadow
    encoder_reads = (quantizer.encoder, seen, moves_encoder)
    jumps = _jumps(measurement)
    for name in fields.keys() - _COUNTS:
        if name.endswith("_error") or name == "regret_quantiles":
            everything = (encoder_reads, model, measurement.scoring.link, data, measurement.source.weights)
            fields[name] = refuse(fields[name], everything, f"a report's {name}")
            continue
        if shadow is not None and name in _DESIGNED_FOR[shadow.objective]:
            fields[name] = fields[name] + (shadow.gain if name == "mean_utility" else -shadow.gain)
            fields[name] = refuse(fields[name], seen, f"this report's {name} by what the encoder reads")
        elif name != "optimal_utility" and (not seamless or name in ("shares", "entropy", "metrics", "limits")):
            fields[name] = refuse(
                fields[name], encoder_reads, f"this report's {name}, which changes as states cross between cells"
            )
        fields[name] = refuse(
            fields[name], (model, data, measurement.scoring.code), f"the {name} of a utility that jumps", jumps
        )
        if (
            measurement.scoring.search is None
            and model.traits.kinked
            and model.dimension > 1
            and name not in ("mean_utility", "metrics")
        ):
            fields[name] = refuse(
                fields[name], (model, data), "a U(g) that is searched for among kinks: give the Problem an optimum"
            )
    return fields


def _jumps(measurement: Measurement) -> Any:
    """Whether the utility of a chosen decision jumps as the state moves."""
    model = held(measurement.model)
    features, score = model.programs["features"], model.programs["score"]
    could = features.reach(model.state.tree, source=0).jumps or score.reach(features.graph.output, source=0).jumps
    if not could or any(leaf.dtype.kind not in "fc" for leaf in model.state.leaves):
        return False
    _, states, cells, _ = _some(measurement, 4 * AUDITED)
    return _jumps_between(model, held(measurement.scoring.code), states, cells)


@compiled
def _jumps_between(model: Model, code: Any, states: Tree, cells: Array) -> Array:
    block, decisions = states_last(states), code.spread(states_last(cells))
    score = jax.vmap(lambda x, g: model.plain_score(x, model.features(g)), -1)
    return has_jumps(lambda block: score(decisions, block), block, jax.tree.map(lambda leaf: leaf[..., ::-1], block))
