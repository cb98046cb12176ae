"""What `evaluate` returns."""

import html
from typing import Any

import numpy as np

from doqjax.trees import is_concrete, pytree, static

QUANTILES = np.append(np.arange(1, 100) / 100, 0.999)


@pytree
class Spending:
    """What a quantizer spends of something that its design limited.

    Attributes:
        value: The mean cost, or the entropy in bits.
        error: Its standard error; None for the entropy.
        limit: What was allowed.
        price: How much of the objective one more unit of the limit would win. One for each index, if `by_index`.
        by_index: For a limit on each index, the mean cost of the states that send it; otherwise None.
    """

    value: Any
    error: Any
    limit: Any
    price: Any
    by_index: Any
    name: str = static()


@pytree
class Report:
    """How a quantizer does on some states. Losses are fractions, and an `_error` is a standard error.

    Attributes:
        mean_utility: E[u], over all `samples` states.
        optimal_utility: E[U], what unlimited feedback would earn.
        mean_regret: E[U − u].
        squared_regret: E[(U − u)²] (eq. 7).
        relative_loss: E[(U − u) / |U|] (eq. 32), over the states where U is not 0; NaN if there are none.
        utility_loss: 1 − E[u] / E[U], with the sign that makes it positive.
        regret_quantiles: The regrets that 1%, 2%, ..., 99% and 99.9% of a sample of the states stay within. Over
            a noisy link these and the squared regret are of the decisions that arrive.
        shares: Shape (M,): how often each index is sent. With several parts or senders, a row for each.
        entropy: Of the index, in bits: the sum of `entropies`, which has an entry for each part or sender.
        central_regret: For several senders, the mean regret of one sender who sees everything; otherwise None.
        metrics: The means of the further functions that were asked for.
        limits: A `Spending` for each limit of the design. `constraint` and `limit` repeat the first on a cost.
        null_states: How many of the `loss_samples` states have U(g) = 0.
        loss_samples: The states that the losses come from. Fewer than `samples` where U(g) is searched for.
        exact: Whether U(g) came from `optimum`, `optima` or a finite set, and not from a search.
        settled: False if more search was still raising U(g). The losses are then lower bounds.
    """

    mean_utility: Any
    mean_utility_error: Any
    optimal_utility: Any
    mean_regret: Any
    mean_regret_error: Any
    squared_regret: Any
    relative_loss: Any
    relative_loss_error: Any
    utility_loss: Any
    regret_quantiles: Any
    shares: Any
    entropy: Any
    entropies: Any
    metrics: dict[str, Any]
    limits: tuple[Spending, ...]
    null_states: Any
    settled: Any
    samples: int = static()
    loss_samples: int = static()
    exact: bool = static()
    central_regret: Any = None

    @property
    def _first_cost(self) -> Spending:
        return next(
            (each for each in self.limits if each.error is not None), Spending(None, None, None, None, None, "")
        )

    constraint = property(lambda self: self._first_cost.value)
    constraint_error = property(lambda self: self._first_cost.error)
    limit = property(lambda self: self._first_cost.limit)

    @property
    def tail_regret(self) -> Any:
        """The regret that 1% of the states exceed."""
        return self.regret_quantiles[..., -2]

    def loss(self, objective: str) -> Any:
        """What a design for this objective makes small."""
        return {"mean": self.mean_regret, "relative": self.relative_loss, "squared": self.squared_regret}[objective]

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers and lists for JSON, with None for a value that is not finite."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: plain(entry) for name, entry in value.items()}
            if isinstance(value, tuple | str):
                return value if isinstance(value, str) else [plain(vars(entry)) for entry in value]
            return (
                None
                if value is None
                else np.where(np.isfinite(value), np.asarray(value).astype(object), np.array(None)).tolist()
            )

        fields = {name: value for name, value in vars(self).items() if name != "regret_quantiles"}
        return plain(
            fields | {name: getattr(self, name) for name in ("tail_regret", "constraint", "constraint_error", "limit")}
        )

    def _rows(self) -> list[tuple[str, str]]:
        shares = np.asarray(self.shares)
        least = "" if self.settled else "at least "
        found = "exact" if self.exact else "searched" if self.settled else "the search has not settled"
        rows = [
            (
                "states",
                f"{self.samples:,}" + f", losses from {self.loss_samples:,}" * (self.loss_samples < self.samples),
            ),
            ("mean utility", f"{self.mean_utility:.6g} ± {self.mean_utility_error:.2g}"),
            ("optimal utility", f"{least}{self.optimal_utility:.6g} ({found})"),
            ("mean regret", f"{least}{self.mean_regret:.4g} ± {self.mean_regret_error:.2g}"),
            ("tail regret (99%)", f"{least}{self.tail_regret:.4g}"),
        ]
        if not np.isnan(self.relative_loss):
            rows += [
                ("relative loss", f"{least}{100 * self.relative_loss:.4g}% ± {100 * self.relative_loss_error:.2g}%"),
                ("1 - E[u]/E[U]", f"{least}{100 * self.utility_loss:.4g}%"),
            ]
            if self.null_states:
                rows += [("states with U = 0", f"{int(self.null_states):,}, left out of the relative loss")]
        for each in self.limits:
            error = "" if each.error is None else f" ± {each.error:.2g}"
            worst = "" if each.by_index is None else f", {np.nanmax(each.by_index):.6g} at the worst index"
            rows += [
                (each.name, f"{each.value:.6g}{error}{worst}, limit {each.limit:g}, price {np.sum(each.price):.3g}")
            ]
        if self.central_regret is not None:
            rows += [
                ("lost by the team", f"{self.mean_regret - self.central_regret:.4g} against one sender who sees all")
            ]
        rows += [(name, f"{value:.6g}") for name, value in self.metrics.items()]
        if shares.ndim > 1:
            return [
                *rows,
                (
                    "entropy",
                    " + ".join(f"{bits:.3g}" for bits in self.entropies[:16])
                    + " + ..." * (len(shares) > 16)
                    + f" = {self.entropy:.4g} bits",
                ),
            ]
        listed = " ".join(f"{share:.3f}" for share in shares)
        return [
            *rows,
            ("entropy", f"{self.entropy:.4g} bits, {np.count_nonzero(shares)} of {len(shares)} decisions in use"),
            ("cell shares", listed if len(shares) <= 16 else f"{shares.min():.3g} to {shares.max():.3g}"),
        ]

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.mean_utility):
            return f"Report(mean_utility={self.mean_utility}, relative_loss={self.relative_loss}, ...)"
        return "\n".join(f"{name:<18} {value}" for name, value in self._rows())

    def _repr_html_(self) -> str | None:
        if np.ndim(self.mean_utility):
            return None
        cells = [map(html.escape, map(str, row)) for row in self._rows()]
        return "<table>" + "".join("<tr><th>{}</th><td>{}</td></tr>".format(*row) for row in cells) + "</table>"


def frame(reports: dict[Any, Report], index: str) -> Any:
    """A pandas frame with the main figures of each report in a row."""
    import pandas  # Slow to import, and only tables need it.

    columns = ["mean_utility", "mean_regret", "relative_loss"]
    columns = [name + suffix for name in columns for suffix in ("", "_error")] + ["entropy"]
    rows = [[float(getattr(report, name)) for name in columns] for report in reports.values()]
    table = pandas.DataFrame(rows, pandas.Index(reports, name=index), columns).dropna(axis=1, how="all")
    settled = [bool(report.settled) for report in reports.values()]
    return table if all(settled) else table.assign(settled=settled)
