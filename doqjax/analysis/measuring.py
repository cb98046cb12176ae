"""Measures a quantizer on states: one pass over all of them, and a sample where U(g) has to be searched for."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from doqjax.analysis.averages import Average, quantiles, weight_by_cell
from doqjax.analysis.report import QUANTILES
from doqjax.codes import Code
from doqjax.engine import noise
from doqjax.engine.devices import gather, map_states
from doqjax.engine.hardware import compiled
from doqjax.engine.model import Model
from doqjax.engine.program import Program
from doqjax.engine.scoring import per_state_fenced, states_first, states_last
from doqjax.engine.states import States
from doqjax.links import Link
from doqjax.objective import is_null
from doqjax.optimum import utility_of
from doqjax.progress import progress_bar
from doqjax.quantizer import Quantizer
from doqjax.solvers import drawing
from doqjax.solvers.optima import Search, numerical_search, optimal_scores, solve
from doqjax.solvers.refining import refine
from doqjax.solvers.working_set import block_shape, in_blocks
from doqjax.trees import Numbers, Tree, array_library, held, is_concrete, length, readable, working_dtype

SEARCHED, FEWEST_SEARCHED = 2**14, 2**10
"""States whose U(g) is searched for. Long decisions and black boxes get the fewest."""
PILOTS = 32
"""Optima of ordinary states. A state for which one of them beats the quantizer by far is searched more often."""
QUANTILE_STATES = 2**16


class Scoring(NamedTuple):
    model: Model
    code: Code
    link: Link
    metrics: dict[Any, Program | Array]  # Functions of (x, g), or a number for each index received.
    search: Search | None  # Given where U(g) is cheap enough for every state.


class Luck(NamedTuple):
    """What a noisy link does to each state's score."""

    size: Array  # The score whose utility is the unit of `variance`.
    variance: Array  # Of the utility.
    drawn: Array  # The score of one random outcome.


def _score_block(mapper: Callable[..., Tree], scoring: Scoring, block: Tree) -> dict[str, Any]:
    model, code, link, metrics, search = scoring
    states, cells, given = block
    features = mapper(model.features, states)

    def measure(received: Array) -> dict[str, Any]:
        x = code.spread(received)
        measured = {
            name: mapper(f, x, states) if isinstance(f, Program) else f[received] for name, f in metrics.items()
        }
        return {"score": mapper(model.plain_score, x, features), "metrics": measured}

    results = link.outcomes(measure, cells, functools.partial(_over_outcomes, model, cells))
    if search is None:
        return results
    if search.kind == "given":
        return results | {"best": mapper(model.plain_score, given, features)}
    if search.kind != "finite" and (model.optimum_is == "value" or mapper is _differentiably):
        return results | {"best": optimal_scores(model, search, states, None)}
    optima = solve(held(model), held(search), held(states), None)
    return results | {
        "best": optimal_scores(model, search, states, optima.decisions) if mapper is _differentiably else optima.best
    }


def _over_outcomes(model: Model, cells: Array, results: dict[str, Any], chances: Array) -> dict[str, Any]:
    """Each state's means over what its index may arrive as, and how its score varies about the mean."""
    scores, possible = results["score"], chances > 0
    means = jax.tree.map(lambda values: jnp.where(possible, chances * values, 0).sum(0), results)
    mean = jax.nn.logsumexp(scores, 0, chances) if model.traits.log else means["score"]
    # Relative to the mean, so that the squares of very small or large utilities stay within range.
    size = jnp.where(jnp.isfinite(mean) & (mean != 0), mean, 0 if model.traits.log else 1)
    ratios = jnp.exp(scores - size) - jnp.exp(mean - size) if model.traits.log else (scores - mean) / size
    variance = (chances * jnp.where(possible, ratios, 0) ** 2).sum(0)
    luck = noise.uniform(noise.mix(noise.seed_from(cells), len(scores)), mean.shape)
    reached = jnp.cumsum(chances, 0)
    drawn = jnp.take_along_axis(scores, (reached < luck * reached[-1]).sum(0)[None], 0, mode="clip")[0]
    return means | {"score": mean, "luck": Luck(size, variance, held(drawn))}


def _differentiably(function: Callable[..., Tree], *blocks: Tree) -> Tree:
    return jax.vmap(function, -1, -1)(*blocks)


_QUICKLY, _DIFFERENTIABLY = (functools.partial(_score_block, mapper) for mapper in (per_state_fenced, _differentiably))


class Measurement:
    """The running means of one call of `evaluate`. `seen` is what the encoder reads, and `given` a user's optima."""

    def __init__(
        self,
        quantizer: Quantizer,
        scoring: Scoring,
        source: States,
        seen: States,
        given: States | None,
        feasible: Any,
        observes: bool,
    ) -> None:
        self.quantizer, self.scoring, self.model, self.feasible = quantizer, scoring, scoring.model, feasible
        self.source, self.seen, self.given, self.observes = source, seen, given, observes
        self.averages: dict[Any, Average] = collections.defaultdict(Average)
        self.metrics: dict[Any, Average] = collections.defaultdict(Average)
        self.regrets: list[tuple[Any, Any]] = []  # A sample of them, with weights.
        self.sent: Any = 0.0
        self.by_index = {(True, at): 0.0 for at, limit in enumerate(quantizer.limits) if limit.per_index}
        self.null_states, self.loss_samples, self.settled = 0, source.count, True
        self.first: Tree = None  # Some of the first states, as given, with their indices and given optima.

    def run(self, members: Search | None) -> None:
        """Score every state. Where U(g) is dear, draw a sample meanwhile. `members` are those of a large finite set."""
        source, model, samples, pilot = self.source, self.model, [], None
        dear = model.traits.black_box or model.dimension > 64
        wanted = FEWEST_SEARCHED if dear else int(np.clip(2**22 / model.dimension**2, FEWEST_SEARCHED, SEARCHED))
        shape = block_shape(min(wanted, source.count), 512 if model.traits.black_box else model.block())
        with progress_bar("evaluating", source.count) as bar:
            for rows, raw in source.pieces():
                states, weights = (
                    source.checked(raw, rows.start),
                    None if source.weights is None else source.weights[rows],
                )
                inputs = self._inputs(rows, raw, states)
                cells, given = self.quantizer.cells(self.seen, inputs, rows.start), self.given and self.given.part(rows)
                results = self._score(states, cells, given, rows.start)
                self._add(results, cells, weights)
                if self.first is None and (weights is None or not is_concrete(weights) or weights.any()):
                    self.first = (raw, cells, given, held(weights))
                if self.scoring.search is None:
                    pilot = pilot or self._pilot(members, held((states, weights)), shape)
                    piece = (states, cells, results["score"], results.get("luck"))
                    samples.append(self._sample(pilot[1], piece, weights, wanted))
                bar.update(rows.stop - rows.start)
        if pilot:
            self._search(pilot[0], samples, shape)

    def _inputs(self, rows: slice, raw: Tree, states: Tree) -> Tree:
        """What the encoder reads of a piece. States that it takes as they are scored need no second check."""
        seen = self.seen
        if self.observes:
            return seen.part(rows)
        is_same = seen.problem is self.source.problem and seen.layout == self.source.layout
        return states if is_same else seen.checked(raw, rows.start)

    def _score(self, states: Tree, cells: Array, given: Tree, first: int) -> dict[str, Any]:
        function = _QUICKLY if is_concrete(self.scoring, states, given) else _DIFFERENTIABLY
        results = map_states(
            self.scoring,
            (states, cells, given),
            function=function,
            block=self.model.block(self.scoring.link.ways, dense=True),
        )
        results = jax.tree.map(readable, results)
        source = "optima=" if given is not None else "the problem's optimum"
        for name, what in [
            ("score", "the utility of the chosen decision"),
            ("best", f"the utility that {source} gives"),
        ]:
            if (
                name in results
                and is_concrete(found := (wrong := array_library(results).isnan(results[name])).any())
                and found
            ):
                raise ValueError(f"{what} is NaN for row {first + int(wrong.argmax())} of the states")
        return results

    def _add(self, results: dict[str, Any], cells: Array, weights: Any) -> None:
        self.sent = self.sent + weight_by_cell(readable(cells), weights, self.quantizer.code.sizes)
        self.averages["utility"].add(utility_of(self.model, results["score"]), weights)
        for name, values in results["metrics"].items():
            self.metrics[name].add(values, weights)
            if name in self.by_index:
                weighted = values if weights is None else values * weights
                self.by_index[name] += weight_by_cell(readable(cells), weighted, self.quantizer.code.sizes)
        if "best" in results:
            kept = QUANTILE_STATES / self.source.count
            self._add_losses(results["score"], results.get("luck"), results["best"], weights, kept)

    def _add_losses(self, score: Any, luck: Luck | None, found: Any, weights: Any, kept: float) -> None:
        xp = array_library(score, found, self.feasible)
        # A feasible decision cannot beat U(g), so where one does, U(g) was found too low.
        best = xp.where(self.feasible & (score > found), score, found)
        null = is_null(self.model, best)
        if self.scoring.search is None and not self.model.traits.log:
            null |= abs(best) < 1e-6 * abs(score)  # A search for a U(g) of 0 ends near it, and not on it.
        utility = utility_of(self.model, best)
        regret = utility - utility_of(self.model, score)
        if self.model.traits.log:
            relative = -xp.expm1(xp.where(null, 0, score) - xp.where(null, 0, best))
        else:
            relative = regret / xp.where(null, 1, abs(best))
        nulls = (null if weights is None else null & (weights > 0)).sum()
        self.null_states += readable(nulls)
        live = weights if is_concrete(nulls) and nulls == 0 else ~null * (1 if weights is None else weights)
        self.averages["relative"].add(relative, live)
        self.averages["regret"].add(regret, weights)
        squared = regret * regret
        if luck is not None:
            squared, regret = (
                squared + utility_of(self.model, luck.size) ** 2 * luck.variance,
                utility - utility_of(self.model, luck.drawn),
            )
        self.averages["squared"].add(squared, weights)
        self.averages["beaten"].add(held(utility - utility_of(self.model, found)), weights)
        rows = drawing.shuffle(len(score), int(np.clip(kept * len(score), 1, len(score))))
        self.regrets.append(gather(held((regret, np.ones(len(score), bool) if weights is None else weights)), rows))

    def _pilot(
        self, members: Search | None, piece: tuple[Tree, Any], shape: tuple[int, int]
    ) -> tuple[Search, drawing.Pilot]:
        model, (states, weights) = held(self.model), piece
        ordinary = gather(
            states,
            drawing.by_weight(
                length(states), None if weights is None else weights + 1e-20, shape[0] * shape[1], np.int32(0)
            ),
        )
        nowhere = np.full((*shape, model.dimension), np.nan, working_dtype())
        search = members or numerical_search(model, in_blocks(ordinary, shape), np.int32(0), starts=nowhere)
        decisions = readable(search.anchors)[drawing.shuffle(length(search.anchors), PILOTS)]
        return search, drawing.Pilot(model, None if model.traits.black_box else decisions, ordinary)

    def _sample(self, pilot: drawing.Pilot, piece: Tree, weights: Any, wanted: int) -> tuple[Tree, Any]:
        """Some rows of a piece, and the weights that they stand for."""
        (states, _, scores, _), total = piece, length(piece)
        if self.source.count <= wanted:
            return piece, np.ones(total, working_dtype()) if weights is None else weights
        amount = max(1, wanted * total // self.source.count)
        draw = drawing.screen(pilot, held(states), held(weights), held(scores), np.int32(0), amount=amount)
        rows, shares = readable(draw.rows), readable(draw.weights)
        if not is_concrete(weights):
            own = gather(weights, rows)
            shares = shares * own / jnp.where(held(own) > 0, held(own), 1)
        return gather(piece, rows), shares

    def _search(self, search: Search, samples: list[Tree], shape: tuple[int, int]) -> None:
        xp, model = array_library(samples), self.model
        (states, cells, scores, luck), weights = jax.tree.map(
            lambda *parts: xp.concatenate([readable(part) for part in parts]), *samples
        )
        self.loss_samples = total = len(scores)
        rows = np.arange(shape[0] * shape[1])
        blocks, own = held(gather((states, _own(held(model), held(self.scoring.code), cells)), rows % total))
        if search.kind == "finite":
            found, best = map_states((held(model), search), blocks, function=_among_members, block=model.block())
        else:
            counted = in_blocks(
                held((gather(weights, rows % total) * (rows < total), gather(scores, rows % total))), shape
            )
            found, best, self.settled = refine(
                held(model), search, in_blocks(blocks, shape), counted[0], in_blocks(own, shape), counted[1]
            )
        found, best = readable(found).reshape(len(rows), -1)[:total], readable(best).ravel()[:total]
        if not is_concrete(model, states):
            moving = optimal_scores(model, search, states_last(states), found.T)
            best = best + jnp.where(jnp.isfinite(best), moving - held(moving), 0)
        self._add_losses(scores, luck, best, weights, 1.0)

    def fields(self) -> dict[str, Any]:
        means = {name: average.result() for name, average in self.averages.items()}
        shares = self.sent / self.sent.sum(-1, keepdims=True)
        xp = array_library(means, shares, self.regrets)
        entropies = (shares * xp.log2(1 / xp.where(shares > 0, shares, 1))).sum(-1)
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
            "entropy": entropies.sum(),
            "entropies": entropies.reshape(-1),
            "null_states": self.null_states,
            "settled": self.settled,
        }


def _among_members(shared: tuple[Model, Search], block: Tree) -> tuple[Array, Array]:
    return solve(*shared, block, None)[1:3]


@compiled
def decoded(code: Code, cells: Numbers) -> Tree:
    """The decision for each row of indices."""
    return states_first(code.spread(states_last(cells)))


@compiled
def _own(model: Model, code: Code, cells: Array) -> Array:
    """The feasible decision nearest to each index's."""
    return jax.vmap(model.project)(model.decision.ravel(decoded(code, cells)))
