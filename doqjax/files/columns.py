"""The columns of a parsed table, each judged from all its cells."""

import functools
import re
from collections import Counter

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
        # Names such as "meter 2" and "sensor voltage" are those of measurements.
        plain = self.words <= _METER | {"no", "nr", "number", "name", "code"} and not re.search(r"\d", name or "")
        self.names_meters = "id" in self.words or (plain and bool(self.words & _METER))

    @functools.cached_property
    def kind(self) -> str:
        """One of "empty", "number", "time" and "text". One number makes a column of numbers, unless it is of times."""
        if self.cells.dtype.kind in "iuf":
            return "empty" if np.isnan(self.numbers[:1]).all() and np.isnan(self.numbers).all() else "number"
        spread = [kind_of(cell) for cell in np.asarray(self.cells)[:: len(self.cells) // 100 + 1]]
        if "number" in spread or 2 * spread.count("time") > len(spread):
            return "time" if spread.count("time") > spread.count("number") else "number"
        kinds = Counter(map(kind_of, self.cells.dropna().unique().tolist()))
        filled = kinds.total() - kinds["empty"]
        if kinds["number"] or 2 * kinds["broken"] > filled:
            return "number"
        return "time" if 2 * kinds["time"] > filled else "text" if filled else "empty"

    @functools.cached_property
    def texts(self) -> pandas.Series:
        """The cells that hold words."""
        cells = self.cells.iloc[:0]
        if self.cells.dtype.kind not in "iuf":
            starts = np.asarray(self.cells).astype("U1")  # This is much quicker than looking at every cell.
            cells = self.cells[(starts < "0") | (starts > "9")].dropna()
        texts = cells.astype(str).str.strip()
        return texts if self.kind == "text" else texts[texts.isin([t for t in texts.unique() if kind_of(t) == "text"])]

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
        fractions = (abs(np.modf(part)[0]) for part in (self.numbers[:100], self.numbers))  # The top settles most.
        return not any((part > 0).any() for part in fractions) and not np.isnan(self.numbers).all()

    def check(self, may_be_empty: bool) -> None:
        wrong = np.flatnonzero(np.isnan(self.numbers))
        for at, cell in zip(wrong, np.asarray(self.cells)[wrong], strict=True):
            if not may_be_empty or kind_of(cell) != "empty":
                self.refuse(self.cells.index[at], "a number")

    def refuse(self, line: int, expected: str) -> None:
        cell = self.cells[line]
        found = "is empty or NaN" if kind_of(cell) == "empty" else f"holds {str(cell)!r}, which is not {expected}"
        if expected == "a number" and not np.isnan(to_number(cell, self._decimal[0], certain=True)):
            found = (
                f"holds {cell!r}, but the decimal mark is {self._decimal[0]!r}; if it has a thousands separator, "
                f"pass decimal={self._decimal[0]!r} (--decimal)"
            )
        elif expected == "a number" and np.isnan(self.numbers).all():
            found += "; to leave the column out, name the others with variable= (--variable)"
        raise ValueError(f"line {line}, column {self.title}, {found}")


def columns_of(table: Table, frame: pandas.DataFrame, decimal: str) -> list[Column]:
    """The columns that have a name or any content."""
    names: dict[int, str] = dict(enumerate(table.headers[0])) if table.headers else {}
    columns = [Column(frame[at], names.get(at), decimal, table.decimal_given) for at in frame]
    return [column for column in columns if column.name or column.kind != "empty"]


def decimal_of(table: Table, used: list[int] | None) -> str:
    """The decimal mark, from all the cells. `used` are the positions of the columns that must not be in doubt."""
    if table.decimal:
        return table.decimal
    unparsed = table.frame.select_dtypes(exclude="number")
    texts = {at: [str(cell).strip() for cell in cells.dropna().unique()] for at, cells in unparsed.items()}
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
