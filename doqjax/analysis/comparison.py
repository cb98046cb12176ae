"""`compare`: a design beside the baselines, on states that none of them saw."""

import warnings
from typing import Any

from jax import Array

from doqjax import baselines
from doqjax.analysis.evaluation import evaluate
from doqjax.analysis.report import frame
from doqjax.analysis.sizes import Point, hold_out
from doqjax.designer import SpareDecisions, design
from doqjax.methods import Alternating
from doqjax.problem import Problem
from doqjax.quantizer import Quantizer
from doqjax.trees import Tree


class Comparison(dict[str, Point]):
    """A `(quantizer, report)` pair for each method. It prints as a table."""

    def to_frame(self) -> Any:
        """A pandas frame with a row for each method."""
        return frame({name: point.report for name, point in self.items()}, "method")

    def _table(self) -> Any:
        numbers = self.to_frame()
        table = numbers[[]].copy()
        for name, scale, sign in [("mean_utility", 1, ""), ("mean_regret", 1, ""), ("relative_loss", 100, "%")]:
            if name in numbers:
                pairs = scale * numbers[[name, name + "_error"]].to_numpy()
                table[name.replace("_", " ")] = [
                    f"{'' if name == 'mean_utility' or report.settled else 'at least '}{mean:.5g}{sign} ± {error:.2g}{sign}"
                    for (mean, error), (_, report) in zip(pairs, self.values(), strict=True)
                ]
        return table

    def __repr__(self) -> str:
        return str(self._table().to_string(index_names=False))

    def _repr_html_(self) -> str:
        return str(self._table().to_html(index_names=False))


def compare(
    problem: Problem,
    states: Tree,
    size: int,
    *,
    test: Tree | None = None,
    objective: str = "mean",
    key: Array | None = None,
    others: dict[str, Any] | None = None,
) -> Comparison:
    """The default design, Algorithm 1, both k-means baselines and a random codebook, judged on `test`.

    Without `test`, a quarter of the states is held out. `others` names further quantizers or codebooks.
    """
    if test is None:
        states, test = hold_out(problem, states)
    options: dict[str, Any] = {"objective": objective, "key": key}
    quantizers = {"doqjax": design(problem, states, size, **options)}
    with warnings.catch_warnings(action="ignore", category=SpareDecisions):
        quantizers |= {
            "Algorithm 1": design(problem, states, size, method=Alternating(working_set=2**16), **options),
            "k-means, best for the cell": baselines.kmeans(problem, states, size, decision="cell", **options),
            "k-means, best for the centroid": baselines.kmeans(problem, states, size, key=key),
            "random optima": baselines.random(problem, states, size, key=key),
        }
    for name, other in (others or {}).items():
        if name in quantizers:
            raise ValueError(f"the name {name!r} in others is taken by a built-in row")
        quantizers[name] = other if isinstance(other, Quantizer) else Quantizer(problem, other)
    return Comparison(
        (name, Point(quantizer, evaluate(quantizer, test, problem=problem, key=key)))
        for name, quantizer in quantizers.items()
    )
