"""`compare`: a design beside the baselines, on states that none of them saw."""

import functools
import html
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from doqjax import baselines, limits, teams
from doqjax.analysis.pooling import MEANS, frame
from doqjax.analysis.report import Report
from doqjax.analysis.sizes import bits_of
from doqjax.analysis.splits import Point, Sample, Study
from doqjax.checks import check_count
from doqjax.designer import SpareDecisions, design
from doqjax.engine.model import model_of
from doqjax.engine.states import States
from doqjax.methods import Alternating
from doqjax.problem import Problem
from doqjax.progress import progress_bar
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree, length

LISTED_BITS = 10
"""Up to this, a code in parts is set beside tables with as many bits."""

Recipes = dict[str, Callable[[], Quantizer]]


class Comparison(dict[str, Point]):
    """A `(quantizer, report)` pair for each method. It prints as a table.

    Attributes:
        notes: Where the rows do not compete on equal terms. They are printed under the table.
    """

    def __init__(self, points: Any = (), notes: Iterable[str] = ()) -> None:
        super().__init__(points)
        self.notes = list(notes)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each method."""
        table = frame({name: point.report for name, point in self.items()}, "method")
        return table.assign(bits=[bits_of(point.quantizer) for point in self.values()])

    def _table(self) -> Any:
        numbers = self.to_frame()
        table = numbers[["bits"] if numbers["bits"].nunique() > 1 else []].map("{:.4g}".format)
        for name in [name for name in MEANS if name in numbers]:
            scale, sign = (100, "%") if name == "relative_loss" else (1, "")
            least = ["" if name == "mean_utility" or report.settled else "at least " for _, report in self.values()]
            rows = zip(least, scale * numbers[name], scale * numbers[f"{name}_error"], strict=True)
            table[name.replace("_", " ")] = [
                f"{word}{mean:.5g}{sign} ± {error:.2g}{sign}" for word, mean, error in rows
            ]
            if name == [each for each in MEANS if each in numbers][-1] and f"{name}_spread" in numbers:
                table["spread over folds"] = [f"{value:.2g}{sign}" for value in scale * numbers[f"{name}_spread"]]
        for limit in [limit for _, report in list(self.values())[:1] for limit in report.limits]:
            name = "entropy" if limit.error is None else limit.name
            table[f"{name} ≤ {limit.limit:g}"] = numbers[name].map("{:.4g}".format)
        return table

    def __repr__(self) -> str:
        return "\n".join([self._table().to_string(index_names=False), *self.notes])

    def _repr_html_(self) -> str:
        return str(self._table().to_html(index_names=False)) + "".join(f"<p>{html.escape(n)}</p>" for n in self.notes)


def compare(
    problem: Problem,
    states: Tree,
    size: Any = None,
    *,
    bits: Any = None,
    test: Tree | None = None,
    test_options: dict[str, Any] | None = None,
    folds: int | None = None,
    others: dict[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """The design and its baselines, judged on `test`, on folds, or else on a random quarter held out.

    A table meets Algorithm 1, both k-means baselines and a random codebook. A code of over 10 bits meets one that
    sends the optimum with the least squared error, if the problem has an `optimum`. With `observations` the baselines
    see only those, and `senders` meet senders designed one by one. All rows are scored over the same `link`.

    Args:
        problem: The utility and its space.
        states: An array or pytree with samples on axis 0, or a sampler `(key, n) -> states`.
        size: As in `design`. With `senders`, a whole number is the size at every sender.
        bits: In place of `size`, as in `design`.
        test: States to judge on, or a sampler.
        test_options: The "senders", "observations", "optima" and "weights" of `test`, row by row.
        folds: In place of `test`, judge on this many consecutive blocks, as `sweep` does.
        others: Further quantizers or codebooks, by name, such as those of `standards`.
        **options: Any other argument of `design`.

    Returns:
        A dict from each method's name to its `(quantizer, report)`, with `.to_frame()`.

    Example:
        >>> table = doq.compare(problem, states, 2, others={"one band": [[5, 0], [0, 5]]})
        >>> bool(table["doqjax"].report.mean_regret < table["one band"].report.mean_regret)
        True
    """
    study = Study(problem, states, options, test, test_options, folds, hold_out=True)
    size = study.for_each_sender(size)
    given = {name: q if isinstance(q, Quantizer) else Quantizer(problem, q) for name, q in (others or {}).items()}
    names = ["doqjax", *_rivals(study, study.train, size, bits)]
    if taken := [name for name in given if name in names]:
        raise ValueError(f"the name {taken[0]!r} in others is taken by a built-in row")
    costs: dict[str, Any] = {}

    def build(sample: Sample) -> dict[str, Quantizer]:
        found = {"doqjax": study.design(sample, size, bits=bits)}
        listed = limits._listed(study.options.get("constraint"))
        costs.update({mine.name: limit.cost for mine, limit in zip(found["doqjax"].limits, listed, strict=False)})
        bar.update()
        with warnings.catch_warnings(action="ignore", category=SpareDecisions):
            for name, recipe in _rivals(study, sample, size, bits).items():
                found[name] = recipe()
                bar.update()
        return found | given

    def score(quantizer: Quantizer, sample: Sample) -> Report:
        views = {} if hasattr(quantizer, "senders") else {"senders": None}
        is_rival = not quantizer.limits or any(quantizer is other for other in given.values())
        return study.evaluate(quantizer, sample, problem=problem, metrics=costs if is_rival else None, **views)

    with progress_bar("comparing", len(names) * (1 + len(study.blocks))) as bar:
        points = study.points(build, score)
    return Comparison(points, _notes(study, points))


def _rivals(study: Study, sample: Sample, size: Any, bits: Any) -> Recipes:
    """How to make each baseline."""
    recipes: Recipes = {}
    if any(np.any(link) for link in jax.tree.leaves(study.options.get("link"))):
        recipes["doqjax, for a perfect link"] = functools.partial(study.design, sample, size, bits=bits, link=None)
    if study.senders:
        options = study.options | sample.options | {"bits": bits}
        return recipes | {
            "one by one": functools.partial(teams.one_by_one, study.problem, sample.states, size, **options)
        }
    if isinstance(listed := _table_size(study.problem, size, bits), int | np.integer):
        return recipes | _tables(study, sample, int(listed))
    if "observations" in sample.options or study.problem.definition.optimum is None:
        return recipes
    if model_of(study.problem, States(study.problem, sample.states).given).optimum_is != "decision":
        return recipes
    return recipes | {"nearest to the optimum": functools.partial(_nearest, study, sample, size, bits)}


def _table_size(problem: Problem, size: Any, bits: Any) -> Any:
    """The size of a table with these bits, if they are few."""
    if bits is None or check_count("bits", bits) > LISTED_BITS:
        return size
    return 2**bits if problem.members is None else min(2**bits, length(problem.members))


def _nearest(study: Study, sample: Sample, size: Any, bits: Any) -> Quantizer:
    """As many bits, spent on the squared error of each state's best decision."""

    def closeness(x: Tree, best: Tree) -> Any:
        errors = [a - b for a, b in zip(jax.tree.leaves(x), jax.tree.leaves(best), strict=True)]
        return -sum((error * error.conj()).real.sum() for error in errors)

    problem, definition = study.problem, study.problem.definition
    assert definition.optimum
    best = problem.bind(definition.optimum)
    plain = Problem(
        closeness,
        problem.fixed_space or problem.space_for,
        features=best,
        optimum=best,
        optimum_is="decision",
        state_shape=definition.state_shape,
    )
    return design(
        plain, sample.states, size, bits=bits, key=study.options.get("key"), weights=sample.options.get("weights")
    )


def _tables(study: Study, sample: Sample, size: int) -> Recipes:
    common = {"key": study.options.get("key"), "weights": sample.options.get("weights")}
    objective, optima = study.options.get("objective", "mean"), sample.options.get("optima")

    def recipe(function: Callable[..., Quantizer], **options: Any) -> Callable[[], Quantizer]:
        return functools.partial(function, study.problem, sample.states, size, **common, **options)

    by_cell = recipe(
        baselines.kmeans, decision="cell", objective=objective, observations=sample.options.get("observations")
    )
    if "observations" in sample.options:
        is_alike = States(None, sample.states).layout == States(None, sample.options["observations"]).layout
        trusting = functools.partial(study.design, sample, size, observations=None)
        return ({"doqjax, for exact observations": trusting} if is_alike else {}) | {
            "k-means, best for the cell": by_cell
        }
    return {
        "Algorithm 1": recipe(design, objective=objective, optima=optima, method=Alternating(working_set=2**16)),
        "k-means, best for the cell": by_cell,
        "k-means, best for the centroid": recipe(baselines.kmeans),
        "random optima": recipe(baselines.random, optima=optima),
    }


def _notes(study: Study, points: dict[str, Point]) -> list[str]:
    notes = []
    if points["doqjax"].report.limits and (free := [name for name, point in points.items() if not point.report.limits]):
        notes.append(f"Not designed to meet the limits: {'; '.join(map(str, free))}.")
    if study.senders and (central := [name for name, (q, _) in points.items() if not hasattr(q, "senders")]):
        notes.append(f"With one sender who sees the whole state: {'; '.join(map(str, central))}.")
    return notes
