"""One report from those of several folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from doqjax.analysis import report
from doqjax.analysis.averages import quantiles
from doqjax.analysis.report import QUANTILES, Report, Spending
from doqjax.trees import pytree, replace

MEANS = ("mean_utility", "mean_regret", "relative_loss")
"""The figures that come with a standard error."""


@pytree
class FoldReport(Report):
    """A `Report` in which each state was judged by a design that never saw its fold.

    A figure is the mean of the folds', by their weights. An `_error` is the larger of two estimates: one from the
    states, as if they were independent, and one from the folds' spread. `shares` and the entropies belong to the
    design on all the states, and a limit's `by_index` has a row for each fold.

    Attributes:
        folds: Each fold's own report, in the order of the rows.
    """

    folds: tuple[Report, ...] = ()

    __repr__ = Report.__repr__  # A dataclass would write its own.

    def spread(self, name: str = "relative_loss") -> float:
        """The standard deviation, over the folds, of the figure with this name."""
        return _spread(np.array([getattr(fold, name) for fold in self.folds], float))

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers and lists for JSON, with the spreads and each fold's report."""
        spreads = {f"{name}_spread": None if np.isnan(value := self.spread(name)) else value for name in MEANS}
        return Report.to_dict(replace(self, folds=())) | spreads | {"folds": [fold.to_dict() for fold in self.folds]}

    def _rows(self) -> list[tuple[str, str]]:
        name, scale, sign = ("mean_regret", 1, "") if np.isnan(self.relative_loss) else ("relative_loss", 100, "%")
        each = " ".join(f"{scale * getattr(fold, name):.4g}{sign}" for fold in self.folds)
        spread = f"{name.replace('_', ' ')} {each}, spread {scale * self.spread(name):.2g}{sign}"
        return [*Report._rows(self), (f"{len(self.folds)} folds", spread)]


def _spread(values: np.ndarray) -> float:
    values = values[~np.isnan(values)]
    return float(values.std(ddof=1)) if len(values) > 1 else np.nan


def _mean(values: Sequence[Any], errors: Sequence[Any], masses: np.ndarray) -> tuple[Any, Any]:
    """The weighted mean of those folds that have the figure, and its standard error."""
    known = ~np.isnan(np.array(values, float))
    if not known.any():
        return np.float64(np.nan), np.float64(np.nan)
    means, within, shares = (np.array(column, float)[known] for column in (values, errors, masses))
    shares /= shares.sum()
    mean = shares @ means
    between = np.linalg.norm(shares * (means - mean)) * np.sqrt(len(means) / max(1, len(means) - 1))
    return mean, np.maximum(np.linalg.norm(shares * within), between)


def _spending(whole: Spending, folds: Sequence[Spending], masses: np.ndarray) -> Spending:
    value, error = _mean([fold.value for fold in folds], [fold.error or 0 for fold in folds], masses)
    by_index = None if whole.by_index is None else np.stack([fold.by_index for fold in folds])
    return replace(whole, value=value, error=None if whole.error is None else error, by_index=by_index)


def pooled(whole: Report, folds: Sequence[Report], weights: Sequence[float]) -> FoldReport:
    """`whole` is that of the design on all the states, and `weights` are the folds' total weights."""
    masses = np.array(weights, float) / sum(weights)

    def each(name: str) -> list[Any]:
        return [getattr(fold, name) for fold in folds]

    fields = dict(vars(whole))
    live = 1 - np.divide(each("null_states"), each("loss_samples"))  # The relative loss leaves the others out.
    for name in MEANS:
        counted = masses * live if name == "relative_loss" else masses
        fields[name], fields[f"{name}_error"] = _mean(each(name), each(f"{name}_error"), counted)
    for name in ("optimal_utility", "squared_regret", "central_regret"):
        fields[name] = None if fields[name] is None else masses @ each(name)
    steps = np.outer(masses, np.diff([0, *QUANTILES[:-1], 1]))  # The weight that each fold's quantiles stand for.
    scale = np.nan if np.isnan(fields["relative_loss"]) else abs(fields["optimal_utility"])
    fields |= {
        "utility_loss": fields["mean_regret"] / scale,
        "regret_quantiles": quantiles(np.ravel(each("regret_quantiles")), steps.ravel(), QUANTILES - 1e-9),
        "metrics": {name: masses @ [fold.metrics[name] for fold in folds] for name in whole.metrics},
        "limits": tuple(
            _spending(first, rest, masses) for first, *rest in zip(whole.limits, *each("limits"), strict=True)
        ),
        "null_states": sum(each("null_states")),
        "loss_samples": sum(each("loss_samples")),
        "settled": all(each("settled")),
    }
    return FoldReport(**fields, folds=tuple(folds))


def frame(reports: dict[Any, Report], index: str) -> Any:
    """A pandas frame with a row for each report: its main figures, their spreads over folds, and what it spends."""
    table = report.frame(dict(enumerate(reports.values())), index)
    for at, each in enumerate(reports.values()):
        further: dict[str, Any]
        further = {f"{name}_spread": each.spread(name) for name in MEANS} if isinstance(each, FoldReport) else {}
        further |= {"central_regret": each.central_regret}
        for limit in each.limits:
            further[limit.name] = None if limit.error is None else limit.value
            further[f"{limit.name}_worst_index"] = None if limit.by_index is None else np.nanmax(limit.by_index)
        for name, value in (further | each.metrics).items():
            if value is not None and not np.isnan(value):
                table.loc[at, name] = float(value)
    return table.rename(index=dict(enumerate(reports)).get)
