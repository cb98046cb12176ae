"""Measures a quantizer on states, piece by piece."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.analysis.averages import Average, quantiles
from doqjax.analysis.report import QUANTILES
from doqjax.engine.blocks import per_state_fenced, spread, states_last
from doqjax.engine.devices import gather, map_states
from doqjax.engine.goal import is_null
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.sampling import shuffle
from doqjax.engine.states import States, in_working_precision
from doqjax.problem import Problem
from doqjax.progress import progress_bar
from doqjax.quantizer import Quantizer
from doqjax.solvers.job import in_blocks, working_shape
from doqjax.solvers.optima import Search, optimal_scores, plan_search, search_hard, solve
from doqjax.trees import Tree, array_library, held, is_concrete, length, readable, take

CONSTRAINT = ""  # The cost's name among the metrics.


class _Scoring(NamedTuple):
    model: Model
    decisions: Tree
    link: Array | None
    metrics: dict[str, Program]
    search: Search | None  # Given where U(g) is cheap enough for every state.


def _score_block(mapper: Callable[..., Tree], scoring: _Scoring, block: Tree) -> dict[Any, Any]:
    model, decisions, link, metrics, search = scoring
    states, cells = block
    features = mapper(model.features, states)

    def measure(cells: Array) -> dict[str, Any]:
        x = spread(decisions, cells)
        measured = {name: mapper(metric, x, states) for name, metric in metrics.items()}
        return {"score": mapper(model.score, x, features), "metrics": measured}

    if link is None:
        results = measure(cells)
    else:
        every = jax.lax.map(lambda k: measure(jnp.full_like(cells, k)), jnp.arange(len(link)))
        chances = link[cells].T
        results = jax.tree.map(lambda values: jnp.where(chances > 0, chances * values, 0).sum(0), every)
        if model.trace.log:
            results["score"] = jax.nn.logsumexp(every["score"], 0, chances)
    if search is None:
        return results
    if search.valued or (mapper is _differentiably and search.kind == "closed"):
        return results | {"best": optimal_scores(model, search, states, None)}
    optima = solve(*held((model, search, states)))
    traced = mapper is _differentiably
    return results | {"best": optimal_scores(model, search, states, optima.decisions) if traced else optima.best}


def _differentiably(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    return jax.vmap(function, -1, -1)(*blocks)


_SCORE_BLOCK = {
    True: functools.partial(_score_block, per_state_fenced),
    False: functools.partial(_score_block, _differentiably),
}


class Judge:
    """One pass over all the states, and one over a sample of them where U(g) has to be searched for."""

    def __init__(
        self,
        quantizer: Quantizer,
        problem: Problem,
        model: Model,
        source: States,
        seen: States | None,
        link: Any,
        metrics: dict[str, Program],
    ) -> None:
        self.quantizer, self.model, self.source, self.seen = quantizer, model, source, seen
        self.averages: dict[Any, Average] = collections.defaultdict(Average)
        self.metrics: dict[str, Average] = collections.defaultdict(Average)
        self.regrets: list[tuple[Any, Any]] = []  # A sample of them, with weights.
        self.null_states, self.loss_samples = 0, 0
        members = problem.members
        self.shape = working_shape(model, source, 2**10 if model.trace.black_box else 2**14)
        self.search = Search(None, None, 0, 0, "closed")
        if model.trace.optimum_returns != "decision" or members is not None:
            self.sample = self._sample()
            self.blocks = in_blocks(source, self.sample[0], self.shape)
            self.search = plan_search(held(model), held(members), held(self.blocks), np.int32(0))
        cheap = self.search.kind == "closed" or self.search.valued
        if members is not None:
            cheap = length(members) <= max(2**28 // source.count, 16 * len(quantizer))
        self.scoring = _Scoring(model, quantizer.codebook.decisions, link, metrics, self.search if cheap else None)

    def _sample(self) -> tuple[Tree, Tree, Any]:
        states, weights, rows = self.source.draw(self.shape[0] * self.shape[1])
        return (states, states if self.seen is None else in_working_precision(gather(self.seen.data, rows)), weights)

    def _score(self, states: Tree, inputs: Tree, first: int) -> tuple[Any, dict[Any, Any]]:
        cells = self.quantizer.cells(inputs, first)
        function = _SCORE_BLOCK[is_concrete(self.scoring, states)]
        results = jax.tree.map(readable, map_states(function, self.model.block, self.scoring, (states, cells)))
        score = results["score"]
        if is_concrete(found := array_library(score).isnan(score).any()) and found:
            row = first + int(array_library(score).isnan(score).argmax())
            raise ValueError(f"the utility of the chosen decision is NaN for row {row} of the states")
        return readable(cells), results

    def _utility(self, score: Any) -> Any:
        xp = array_library(score)
        return xp.exp(xp.asarray(score, float)) if self.model.trace.log else xp.asarray(score, float)

    def _add_losses(self, score: Any, utility: Any, best: Any, weights: Any) -> None:
        xp = array_library(score, best)
        best = xp.fmax(best, score)  # A search may have fallen short of the quantizer.
        null = is_null(self.model, best)
        if self.search.kind == "numerical" and not self.model.trace.log:
            null |= abs(best) < 1e-6 * abs(score)  # A search for a U(g) of 0 ends near it, and not on it.
        regret = self._utility(best) - utility
        if self.model.trace.log:
            relative = -xp.expm1(xp.where(null, 0, score) - xp.where(null, 0, best))
        else:
            relative = regret / xp.where(null, 1, abs(best))
        nulls = (null if weights is None else null & (weights > 0)).sum()
        self.null_states += readable(nulls)
        live = weights if is_concrete(nulls) and nulls == 0 else ~null * (1 if weights is None else weights)
        self.averages["relative"].add(relative, live)
        self.averages["regret"].add(regret, weights)
        self.averages["squared"].add(regret * regret, weights)
        share = max(1, 2**16 * len(score) // self.source.count) if self.scoring.search else len(score)
        rows = shuffle(len(score), min(share, len(score)))
        self.regrets.append(gather(held((regret, np.ones(len(score), bool) if weights is None else weights)), rows))

    def report(self) -> dict[str, Any]:
        source, size, sent = self.source, len(self.quantizer), np.zeros(len(self.quantizer))
        with progress_bar("evaluating", source.count) as bar:
            for rows, states in source.chunks():
                weights = None if source.weights is None else source.weights[rows]
                inputs = states if self.seen is None else self.seen.part(rows)
                cells, results = self._score(states, inputs, rows.start)
                sent = sent + _count(cells, weights, size)
                utility = self._utility(results["score"])
                self.averages["utility"].add(utility, weights)
                for name, values in results["metrics"].items():
                    self.metrics[name].add(values, weights)
                costs = getattr(self.quantizer.encoder, "costs", None)
                if costs is not None:
                    costs = costs if self.scoring.link is None else self.scoring.link @ costs
                    self.metrics[CONSTRAINT].add(readable(take(costs, cells)), weights)
                if self.scoring.search:
                    self._add_losses(results["score"], utility, results["best"], weights)
                bar.update(rows.stop - rows.start)
        self.loss_samples = source.count
        if not self.scoring.search:
            self._search_sample()
        return self._fields(sent / sent.sum())

    def _search_sample(self) -> None:
        states, inputs, weights = self.sample
        own = self.model.trace.decision.ravel(held(self.quantizer.decisions))
        found, best = search_hard(held(self.model), held(self.search), held(self.blocks), own)
        if not is_concrete(self.model, states):
            moving = optimal_scores(self.model, held(self.search), states_last(states), found)
            best += jnp.where(jnp.isfinite(best), moving - held(moving), 0)
        score = self._score(states, inputs, 0)[1]["score"]
        self._add_losses(score, self._utility(score), best, weights)
        self.loss_samples = min(self.source.count, len(best))

    def _fields(self, shares: Any) -> dict[str, Any]:
        means = {name: average.result() for name, average in self.averages.items()}
        xp = array_library(means, shares, self.regrets)
        metrics = {name: average.result() for name, average in self.metrics.items()}
        constraint, constraint_error = metrics.pop(CONSTRAINT, (None, None))
        optimal = means["utility"][0] + means["regret"][0]
        regrets, weights = (xp.concatenate(parts) for parts in zip(*self.regrets, strict=True))
        return {
            "mean_utility": means["utility"][0],
            "mean_utility_error": means["utility"][1],
            "optimal_utility": optimal,
            "mean_regret": means["regret"][0],
            "mean_regret_error": means["regret"][1],
            "squared_regret": means["squared"][0],
            "relative_loss": means["relative"][0],
            "relative_loss_error": means["relative"][1],
            "utility_loss": means["regret"][0] / xp.where(xp.isnan(held(means["relative"][0])), np.nan, abs(optimal)),
            "regret_quantiles": quantiles(regrets, weights, QUANTILES),
            "shares": shares,
            "entropy": (shares * xp.log2(1 / xp.where(shares > 0, shares, 1))).sum(),
            "metrics": {name: value[0] for name, value in metrics.items()},
            "constraint": constraint,
            "constraint_error": constraint_error,
            "limit": getattr(self.quantizer.encoder, "limit", None),
            "null_states": self.null_states,
        }


def _count(cells: Any, weights: Any, size: int) -> Any:
    """The weight in each cell."""
    if array_library(cells, weights) is np:
        return np.bincount(cells, weights, size).astype(float)
    return readable(_count_on_devices(cells, weights, size))


@functools.partial(jax.jit, static_argnums=2)
def _count_on_devices(cells: Array, weights: Array | None, size: int) -> Array:
    # One sum for each cell: adding states one by one would stall at 2**24 in float32.
    return jax.lax.map(lambda k: ((cells == k) * (1.0 if weights is None else weights)).sum(), jnp.arange(size))
