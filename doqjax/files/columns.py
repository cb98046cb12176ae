"""The columns of a parsed table, each judged from all its cells."""

import functools
import re
from typing import Any

import numpy as np
import pandas

from doqjax.files.cells import decimal_mark, kind_of, to_number, words
from doqjax.files.layout import Table

_METER = {"id", "meter", "customer", "client", "account", "household", "house", "home", "building", "site", "station"}
_METER |= {"device", "sensor", "user", "serial", "lclid", "meterid", "mpan", "nmi", "ean", "cups", "pod", "prm"}


class Column:
    def __init__(self, cells: pandas.Series, name: str | None, decimal: str, decimal_given: bool) -> None:
        self.cells, self.name, self._decimal = cells, name, (decimal, decimal_given)
        self.title = name or str(cells.name + 1)
        self.words = words(name or "")
        self.names_meters = bool(self.words & _METER)

    @functools.cached_property
    def kind(self) -> str:
        """One of "empty", "number", "time" and "text". One number makes a column of numbers, unless it is of times."""
        if self.cells.dtype.kind in "iuf":
            return "empty" if np.isnan(self.numbers[:1]).all() and np.isnan(self.numbers).all() else "number"
        cells = np.asarray(self.cells)
        spread = [kind_of(cell) for cell in cells[:: len(cells) // 100 + 1]]
        if 2 * spread.count("time") > len(spread):
            return "time"
        kinds = [kind_of(cell) for cell in self.cells.dropna().unique()]
        if "number" in kinds or 2 * kinds.count("broken") > len(kinds):
            return "number"
        return "time" if 2 * kinds.count("time") > len(kinds) else "text" if set(kinds) - {"empty"} else "empty"

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The values, with NaN for each cell that is not a number."""
        if self.cells.dtype.kind in "iuf":
            return self.cells.to_numpy(float)
        codes, cells = pandas.factorize(self.cells)
        return np.array([to_number(cell, *self._decimal) for cell in cells.tolist()] + [np.nan])[codes]

    @functools.cached_property
    def is_whole(self) -> bool:
        if self.kind != "number" or np.iscomplexobj(self.numbers):
            return False
        # The first few settle most columns.
        fractions = (abs(np.modf(part)[0]) for part in (self.numbers[:100], self.numbers))
        return not any((part > 0).any() for part in fractions) and not np.isnan(self.numbers).all()

    def check(self, may_be_empty: bool) -> None:
        wrong = self.cells[np.isnan(self.numbers)]
        if may_be_empty:
            wrong = wrong.dropna()[lambda cells: cells.map(kind_of) != "empty"]
        if len(wrong):
            self.refuse(wrong.index[0], "a number")

    def refuse(self, line: int, expected: str) -> None:
        cell = self.cells[line]
        found = "is empty or NaN" if kind_of(cell) == "empty" else f"holds {str(cell)!r}, which is not {expected}"
        if kind_of(cell) == expected.split()[-1] == "number":
            found = (
                f"holds {cell!r}, but the decimal mark is {self._decimal[0]!r}; if it has a thousands separator, "
                f"pass decimal={self._decimal[0]!r} (--decimal)"
            )
        raise ValueError(f"line {line}, column {self.title}, {found}")


def columns_of(table: Table, frame: pandas.DataFrame, decimal: str) -> list[Column]:
    """The columns that have a name or any content."""
    names: dict[int, str] = dict(enumerate(table.headers[0])) if table.headers else {}
    columns = [Column(frame[at], names.get(at), decimal, table.decimal_given) for at in frame]
    return [column for column in columns if column.name or column.kind != "empty"]


def decimal_of(table: Table, used: Any) -> str:
    """The decimal mark, from all the cells. `used` are the positions of the columns that must not be in doubt."""
    if table.decimal:
        return table.decimal
    texts = {
        at: [str(c).strip() for c in cells.dropna().unique()]
        for at, cells in table.frame.select_dtypes(exclude="number").items()
    }
    if proved := decimal_mark(cell for cells in texts.values() for cell in cells):
        return proved
    # Every number with a mark now looks like 1,234 or 1.234. The separator's custom decides, unless the same
    # column has plain hundreds.
    usual = "," if table.separator == ";" else "."
    for at, cells in texts.items():
        marked = [cell for cell in cells if re.search("[.,]", cell) and kind_of(cell) == "number"]
        hundreds = table.separator != "," and any(re.fullmatch(r"-?\d{3}", cell) for cell in cells)
        if (used is None or at in used) and (doubtful := [cell for cell in marked if hundreds or usual not in cell]):
            mark = "comma" if "," in doubtful[0] else "point"
            raise ValueError(
                f"{doubtful[0]!r} may have a decimal {mark} or a thousands separator: "
                'pass the decimal mark as decimal="." or "," (--decimal)'
            )
    return usual
