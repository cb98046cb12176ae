"""A study's results as text, JSON, CSV, LaTeX and a plot."""

import csv
import dataclasses
import io
import json
import math
import re
from typing import Any

import numpy as np

from doqjax.analysis.pooling import MEANS

Row = dict[str, Any]
"""What was varied under "keys", the columns of a CSV file under "figures", and the whole "report"."""

NAMES = {"snr": "SNR (dB)", "relative_loss": "relative loss (%)", "relative_loss_spread": "spread over folds (%)"}
_MOST_COLUMNS = 8
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "≥": r"$\geq$"}
_LATEX |= {sign: "\\" + sign for sign in "&%$#_{}"} | {"\n": " "}


def _named(name: str) -> str:
    return NAMES.get(name, name.replace("_", " "))


def _written(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _with_error(mean: float, error: float) -> str:
    """Both to the place of the error's second digit, and the mean to at most 6 digits."""
    if not 0 < error < math.inf:
        return f"{mean:.4g}"
    size = math.floor(math.log10(max(abs(mean), error)))
    last = max(math.floor(math.log10(error)) - 1, size - 5)
    if -5 < size < 6:
        return f"{mean:.{max(0, -last)}f} ± {error:.{max(0, -last)}f}"
    return f"{mean:.{size - last}e} ± {error:.1e}"


@dataclasses.dataclass
class Results:
    title: str
    rows: list[Row]
    notes: list[str]
    figure: str  # The one that tables and plots show.
    by: str  # "size" or "bits".

    def _values(self, key: str) -> list[Any]:
        return list(dict.fromkeys(row["keys"][key] for row in self.rows))

    @property
    def _varied(self) -> list[str]:
        return [key for key in self.rows[0]["keys"] if len(self._values(key)) > 1] or [self.by]

    def _number(self, row: Row, figure: str) -> tuple[float, float]:
        scale = 100 if figure.startswith("relative_loss") else 1
        mean, error = (row["figures"].get(name, math.nan) for name in (figure, f"{figure}_error"))
        return scale * mean, scale * error

    def _cell(self, row: Row, figure: str) -> str:
        is_bound = figure in ("mean_regret", "relative_loss") and not row["report"]["settled"]
        mean, error = self._number(row, figure)
        return "" if math.isnan(mean) else "≥ " * is_bound + _with_error(mean, error)

    def _table(self) -> tuple[str, list[list[str]]]:
        """What the cells hold, and the rows under their heading. Few sizes go across; otherwise the figures do."""
        keys, sizes = self._varied, self._values(self.by)
        spent = [name for name in self._figures if re.fullmatch(r"constraint.*|central_regret", name)]
        spent += ["entropy"] * any(limit["error"] is None for row in self.rows for limit in row["report"]["limits"])
        spread = [name for name in self._figures if name == f"{self.figure}_spread"]
        if len(keys) > 1 and 1 < len(sizes) <= _MOST_COLUMNS and not (spent and "method" in keys):
            keys.remove(self.by)
            lines: dict[tuple[str, ...], dict[Any, str]] = {}
            for row in self.rows:
                line = lines.setdefault(tuple(_written(row["keys"][key]) for key in keys), {})
                line[row["keys"][self.by]] = self._cell(row, self.figure)
            body = [[*start, *(line.get(size, "") for size in sizes)] for start, line in lines.items()]
            return _named(self.figure), [[*map(_named, keys), *(f"{self.by} {size}" for size in sizes)], *body]
        figures = [name for name in self._figures if name in MEANS] + spread + spent
        keys += ["total_bits"] * (
            "method" in keys and len({row["figures"]["total_bits"] for row in self.rows}) > len(sizes)
        )
        body = [
            [*(_written((row["figures"] | row["keys"])[key]) for key in keys), *(self._cell(row, f) for f in figures)]
            for row in self.rows
        ]
        return "", [[*map(_named, keys + figures)], *body]

    @property
    def _figures(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row["figures"]))

    def _caption(self, held: str) -> str:
        return self.title + (f": {held}" if held else "")

    def text(self) -> str:
        held, table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        return "\n".join([self._caption(held), *lines, *self.notes])

    def tex(self) -> str:
        """A `tabular` that needs no package. The title and the notes are comments."""
        held, table = self._table()
        head, *body = (" & ".join(map(_latex, line)) + r" \\" for line in table)
        comments = ["% " + " ".join(line.split()) for line in [self._caption(held), *self.notes]]
        start = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
        return "\n".join([*comments, start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])

    def records(self) -> list[dict[str, Any]]:
        return [row["keys"] | row["report"] for row in self.rows]

    def json(self) -> str:
        return json.dumps(self.records(), indent=1) + "\n"

    def csv(self) -> str:
        """A row for each design, with losses as fractions."""
        rows = [row["keys"] | row["figures"] | {"settled": row["report"]["settled"]} for row in self.rows]
        names = list(dict.fromkeys(name for row in rows for name in row))
        text = io.StringIO()
        for line in [names, *([row.get(name, "") for name in names] for row in rows)]:
            csv.writer(text, lineterminator="\n").writerow(map(_for_spreadsheets, line))
        return text.getvalue()

    def draw(self, ax: Any) -> None:
        """The figure against whatever takes the most values, with a curve for each setting of the rest."""
        from doqjax.plot import curves, style  # matplotlib is slow to import.

        label = _named(self.figure)
        label += ", at least" * (
            self.figure != "mean_utility" and not all(row["report"]["settled"] for row in self.rows)
        )
        means, errors = np.array([self._number(row, self.figure) for row in self.rows]).T
        if not (numeric := [key for key in self._varied if key != "method"]):
            curves.bars(ax, [self._setting(row, "method") for row in self.rows], means, errors, label)
            return
        across = max(numeric[::-1], key=lambda key: len(self._values(key)))
        rest = [key for key in self._varied if key != across]
        names = [", ".join(self._setting(row, key) for key in rest) for row in self.rows]
        curves.family(
            ax, [row["keys"][across] for row in self.rows], means, names, is_loss=self.figure != "mean_utility"
        )
        ax.set(xlabel=style.plain("decisions" if across == "size" else _named(across)), ylabel=label)

    def _setting(self, row: Row, key: str) -> str:
        value = row["keys"][key]
        if key == "method":
            return value + " (no limits)" * bool(self.rows[0]["report"]["limits"] and not row["report"]["limits"])
        return f"SNR {value:g} dB" if key == "snr" else f"{key} {_written(value)}"


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(letter, letter) for letter in text)
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def _for_spreadsheets(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return "'" + value if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value
