"""What a user says of the optima is checked against what a search finds."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.refusal import fault
from doqjax.engine.states import States
from doqjax.problem import Problem
from doqjax.solvers.drawing import by_weight
from doqjax.solvers.optima import numerical_search
from doqjax.solvers.refining import refine
from doqjax.solvers.working_set import in_blocks
from doqjax.spaces import fit_decisions
from doqjax.trees import (
    Numbers,
    Scalar,
    Tree,
    array_library,
    as_arrays,
    describe,
    held,
    is_concrete,
    length,
    readable,
    replace,
    take,
    working_dtype,
)

CHECKED = 240
"""States on which a search is held against a user's `optimum`."""
MATTERS = 0.01
"""The share of the regret that an error must move to count."""


def given_optima(problem: Problem, model: Model, source: States, optima: Tree | None) -> States | None:
    """A user's `optima=`, as one decision for each state."""
    if optima is None:
        return None
    given = source.beside(States(None, fit_decisions(problem.space, as_arrays(optima, readable)), name="optima"))
    if [leaf.size for leaf in given.given.leaves] != [leaf.size for leaf in model.decision.leaves]:
        raise ValueError(
            f"each row of optima must be a decision of shape {describe(model.decision.tree)}, "
            f"got {describe(given.given.tree)}"
        )
    given.layout = model.decision
    given.check()
    return given


class Searched(NamedTuple):
    decisions: Numbers
    best: Numbers
    regrets: Numbers  # Of other states' optima, which shows the scale of the problem.
    settled: Scalar


def searched(model: Model, states: Tree) -> Searched:
    """What a search finds for these states without the problem's `optimum`."""
    blind, blocks = replace(model, optimum_is=None), in_blocks(states, (1, length(states)))
    starts = np.full((1, length(states), model.dimension), np.nan, working_dtype())
    search = numerical_search(blind, blocks, np.int32(0), starts=starts)
    own = take(search.anchors, np.arange(length(states))[::-1] % length(search.anchors))
    scores = readable(scores_of(blind, states, own)[0])
    found, best, settled = refine(blind, search, blocks, np.ones(starts.shape[:2], own.dtype), own[None], scores[None])
    return Searched(found[0], best[0], best[0] - scores, settled)


@compiled
def scores_of(model: Model, states: Tree, decisions: Numbers) -> tuple[Array, Array, Array]:
    """Each state's score for its decision, the score after projecting that, and the decision. None is `optimum`."""

    def one(g: Tree, z: Any) -> tuple[Array, Array, Array]:
        z = model.closed_form(g) if z is None else z
        features = model.features(g)
        return *(model.plain_score(model.decision.unravel(each), features) for each in (z, model.project(z))), z  # type: ignore[return-value]

    return jax.vmap(one)(states, decisions)


def with_reading(model: Model, source: States) -> Model:
    """Settle whether the one number from the problem's `optimum` is a decision or a value.

    Under `jit` the states can prove nothing, so there the optima are searched for.
    """
    if model.optimum_is != "either":
        return model
    plain, data, weights = held((model, source.data, source.weights))
    states = held(source.rows(by_weight(length(data), weights, CHECKED, np.int32(0))))
    as_decision = scores_of(replace(plain, optimum_is="decision"), states, None)
    if not is_concrete(as_decision):
        return replace(model, optimum_is=None)
    scores, projected, numbers = map(np.asarray, as_decision)
    if np.isnan(numbers).any():
        raise ValueError("the problem's optimum is NaN for some of the states")
    _, best, regrets, _ = searched(plain, states)
    margin = MATTERS / 10 * np.where(np.isfinite(regrets), regrets, 0).mean() + 1e-6 * abs(best).mean()
    with np.errstate(invalid="ignore"):
        is_decision = np.maximum(best - projected, 0).mean() <= margin and abs(scores - projected).mean() <= margin
        is_value = abs(numbers[:, 0] - best).mean() <= margin
    if not (is_decision or is_value):
        raise ValueError(
            "the problem's optimum returns one number, and on these states it is neither the best decision nor "
            'the best utility that a search finds. If it is right, say which with optimum_is="decision" or "value"'
        )
    return replace(model, optimum_is="decision" if is_decision else "value")


def utility_of(model: Model, score: Numbers) -> Numbers:
    """`Model.utility` between compiled programs, where NumPy computes it in float64."""
    xp = array_library(score)
    return xp.exp(xp.asarray(score, float)) if model.traits.log else xp.asarray(score, float)


def unreachable(model: Model, states: Tree, given: Numbers, regret: Scalar, name: str) -> Scalar:
    """A `fault` if the optima promise more than the space allows, by enough to move a mean regret of this size."""
    utility = functools.partial(utility_of, model)
    if given is not None or model.optimum_is == "decision":
        promised, kept = map(utility, scores_of(model, states, given)[:2])
        gained = (promised - kept).mean()
        return fault(
            gained > MATTERS * abs(regret) + 1e-5 * abs(promised).mean(),
            lambda: f"{name} gives decisions outside the space, which earn {gained:.3g} more than their projections",
        )
    states = take(states, np.arange(CHECKED) % length(states))
    _, best, _, settled = searched(model, states)
    promised = utility(jax.vmap(model.closed_form)(states))
    excess = promised - utility(best)
    # A search may miss a peak in many of the states, but seldom in nearly all.
    is_general = (excess > 1e-4 * abs(promised)).sum() > 0.9 * (promised != 0).sum()
    return fault(
        settled & is_general & (excess.mean() > MATTERS * abs(regret)),
        lambda: (
            f"{name} averages {promised.mean():.6g}, and no decision that a search finds earns that: they average "
            f"{utility(best).mean():.6g}. Check its units, or let it return the best decision"
        ),
    )
