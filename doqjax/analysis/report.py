"""What `evaluate` returns."""

import html
from typing import Any

import numpy as np

from doqjax.trees import is_concrete, pytree, static

QUANTILES = np.append(np.arange(1, 100) / 100, 0.999)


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
        regret_quantiles: The regrets that 1%, 2%, ..., 99% and 99.9% of a sample of the states stay within.
        shares: Shape (M,): how often each index is sent.
        entropy: Of the index, in bits.
        metrics: The means of the further functions that were asked for.
        constraint: The mean cost, for a quantizer designed under a `limit` on it.
        null_states: How many of the `loss_samples` states have U(g) = 0.
        loss_samples: The states that the losses come from. Fewer than `samples` where U(g) is searched for.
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
    metrics: dict[str, Any]
    constraint: Any
    constraint_error: Any
    limit: Any
    null_states: Any
    samples: int = static()
    loss_samples: int = static()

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
            return np.asarray(value).tolist() if value is not None and np.isfinite(value).all() else None

        fields = {name: value for name, value in vars(self).items() if name != "regret_quantiles"}
        return plain(fields | {"tail_regret": self.tail_regret})

    def _rows(self) -> list[tuple[str, str]]:
        shares = np.asarray(self.shares)
        listed = " ".join(f"{share:.3f}" for share in shares)
        rows = [
            (
                "states",
                f"{self.samples:,}" + f", losses from {self.loss_samples:,}" * (self.loss_samples < self.samples),
            ),
            ("mean utility", f"{self.mean_utility:.6g} ± {self.mean_utility_error:.2g}"),
            ("optimal utility", f"{self.optimal_utility:.6g}"),
            ("mean regret", f"{self.mean_regret:.4g} ± {self.mean_regret_error:.2g}"),
            ("tail regret (99%)", f"{self.tail_regret:.4g}"),
        ]
        if not np.isnan(self.relative_loss):
            rows += [
                ("relative loss", f"{100 * self.relative_loss:.4g}% ± {100 * self.relative_loss_error:.2g}%"),
                ("1 - E[u]/E[U]", f"{100 * self.utility_loss:.4g}%"),
            ]
            if self.null_states:
                rows += [("states with U = 0", f"{int(self.null_states):,}, left out of the relative loss")]
        if self.constraint is not None:
            rows += [("constraint", f"{self.constraint:.6g} ± {self.constraint_error:.2g}, limit {self.limit:g}")]
        rows += [(name, f"{value:.6g}") for name, value in self.metrics.items()]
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
    return pandas.DataFrame(rows, pandas.Index(reports, name=index), columns).dropna(axis=1, how="all")
