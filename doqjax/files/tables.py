"""Finds the table of numbers in a text file. pandas parses it."""

import collections
import csv
import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from doqjax.files.safety import PathLike

_REAL = r"(\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?"
_COMPLEX = rf"[-+−]?{_REAL}( ?[-+−] ?{_REAL})?[ij]"
_NUMBER = re.compile(rf"[-+−]?({_REAL}|nan|inf)|{_COMPLEX}|\({_COMPLEX}\)", re.IGNORECASE)
_COMMENT = r"#(?![A-Z/0]+[!?]|N/A|$)"  # A spreadsheet's errors start with # too.
_STARTS = re.compile(r"\(?[-+−$€£]?[.,]?\d")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+|\d:\d\d|^\d{4}-\d\d$|\d\W[^\W\d]{3,}\W+\d")
_LABEL = re.compile(r"#|unnamed: 0|index|idx|id|row|sample|date|day|time|datetime|timestamp", re.IGNORECASE)
_SUMMARY = re.compile(r"\W*(grand total|totals?|sum|mean|average)\W*", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]


class _Table(NamedTuple):
    separator: str
    decimal: str
    first: int  # The first row of numbers.
    names: list[str]  # Empty without a header.
    numeric: list[int]  # The columns that hold numbers; the others are labels.
    width: int


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _split(lines: list[str], separator: str) -> Rows:
    """The rows that hold anything, with their positions."""
    lines = [line.strip() for line in lines] if separator == " " else lines
    rows = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return [(at, cells) for at, row in rows if any(cells := [cell.strip() for cell in row])]


def _separator(lines: list[str]) -> str:
    """The first that splits most rows. A comma may be a decimal mark, and a space part of a date or number."""
    body = [line for line in lines if any(map(str.isdigit, line))]
    for separator in ";\t| ,":
        rows = [row for _, row in _split(body[len(body) // 4 :], separator)]
        numbers = [row for row in rows if len(row) > 1 and any(map(_is_number, row))]
        if separator == " ":
            numbers = [row for row in numbers if all(_is_number(c) or _DATE.match(c) and "," not in c for c in row)]
        if 2 * len(numbers) > len(rows):
            return separator
    return ";"


def _find_table(lines: list[str], header: bool | None) -> _Table:
    separator = _separator(lines)
    rows = [(at, row) for at, row in _split(lines, separator) if not re.match(_COMMENT, row[0])]
    data = [row for _, row in rows if any(map(_is_number, row))]
    body = data[len(data) // 3 :]
    width = collections.Counter(map(len, body)).most_common(1)[0][0] if body else 0
    columns = list(itertools.zip_longest(*body, fillvalue=""))[:width]
    # A column is of numbers if any cell starts like one. Cells that turn out not to be are reported later.
    numeric = [i for i, cells in enumerate(columns) if any(_STARTS.match(c) and not _DATE.search(c) for c in cells)]
    if not numeric:
        raise ValueError("its first lines hold no table of numbers; text must be saved as UTF-8")
    counts = [sum(_is_number(row[i]) for i in numeric if i < len(row)) for _, row in rows]
    first = next((index for index, count in enumerate(counts) if 2 * count >= len(numeric)), 0)
    above = [row for _, row in rows[:first] if len(row) > numeric[-1] and row[numeric[-1]]]
    if not above and separator == "," and _one_column(body, rows[:first], header):
        return _find_table([f'"{line.strip()}"\n' for line in lines], header)._replace(separator=";")
    if not above and (header or (header is None and _is_header([row for _, row in rows[first:]], numeric))):
        above, first = [rows[first][1]], first + 1
    if first == len(rows):
        raise ValueError("it has a header and no rows")
    decimal = _decimal([row[i] for _, row in rows[first:] for i in numeric if i < len(row)], separator)
    return _Table(separator, decimal, rows[first][0], above[0] if above else [], numeric, width)


def _one_column(body: list[list[str]], above: Rows, header: bool | None) -> bool:
    """Whether rows such as 1,5 are numbers with a decimal comma, and not pairs of whole numbers."""
    if not all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in body):
        return False
    if any(len(row) == 1 or re.match(r"0\d", row[1]) for row in body):
        return True
    named = bool(above) and not above[-1][1][0].startswith("sep=")
    if named and header is None:
        raise ValueError(
            f"{','.join(body[0])!r} may be one number under a header (pass header=True), "
            "or two under a title (header=False)"
        )
    return named and bool(header)


def _decimal(cells: list[str], separator: str) -> str:
    commas = [cell for cell in cells if "," in cell]
    if commas and separator != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise ValueError(f"{commas[0]!r} may have a decimal comma or a thousands separator: save it without")
    return "," if commas else "."


def _is_header(rows: list[list[str]], numeric: list[int]) -> bool:
    """Whether the first row, though of numbers, names the columns."""
    top, corners = rows[0], [row[0] for row in rows[1:4]]
    over_dates = not re.search(r"\d", top[0]) and corners and all(map(_DATE.search, corners))
    over_index = not top[0] and corners in (["0", "1", "2"][: len(corners)], ["1", "2", "3"])
    counting = any(top == [str(start + i) for i in range(len(top))] for start in (0, 1)[: len(top) - 1])
    fractions = not all(cell.lstrip("-").isdigit() for row in rows[1:] for cell in row)
    if _LABEL.fullmatch(top[0]) or over_dates or over_index or (counting and fractions):
        return True
    steps = [np.diff([_to_number(row[i].replace(",", "."), ".") for i in numeric if i < len(row)]) for row in rows[:3]]
    even = [len(step) > 2 and step[0] != 0 and np.allclose(step, step[0]) for step in steps]
    if even[0] and len(even) > 1 and not any(even[1:]):
        raise ValueError("its first row is evenly spaced, and may be a header: pass header=True or False (--header)")
    return False


def _to_number(cell: Any, decimal: str) -> complex:
    if type(cell) in (int, float):
        return complex(cell)
    text = str(cell).replace(" ", "").replace("−", "-")
    if not _is_number(text) or ("," if decimal == "." else ".") in text:
        return np.nan
    return complex(re.sub(r"[iI](?=\)?$)", "j", text.replace(",", ".")))


def read_table(path: PathLike, wanted: Sequence[str] | None, header: bool | None) -> tuple[np.ndarray, Any]:
    """The numbers, with a row for each line, and the first column of dates if there is one."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        try:
            table = _find_table(file.readlines(2**16), header)
        except csv.Error as error:
            raise ValueError(f"it is not a table: {error}") from error
        # pandas is much quicker on a path, but miscounts skipped lines that end in a bare carriage return.
        source = Path(path).absolute() if file.newlines in ("\n", "\r\n") else file
        file.seek(0)
        # It types each stretch of a long column apart, so numbers and text may mix. `_to_number` takes both.
        with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
            frame = pandas.read_csv(
                source, sep=r"\s+" if table.separator == " " else table.separator, decimal=table.decimal, header=None,
                names=range(table.width + 1), index_col=False, skiprows=table.first, skip_blank_lines=False,
                skipinitialspace=True, encoding_errors="replace",
            )  # fmt: skip
    if frame[table.numeric[-1]].isna().any():
        frame = frame[frame.notna().any(axis=1) & ~frame[0].astype(str).str.match(_COMMENT)]
    names = dict(enumerate(table.names))
    labels = [column for column in range(table.width) if column not in table.numeric and frame[column].notna().any()]
    if labels and _SUMMARY.fullmatch(str(frame[labels[0]].iloc[-1])):
        frame = frame.iloc[:-1]
    if frame[table.width].notna().any():
        raise ValueError(
            f"line {table.first + frame[table.width].notna().idxmax() + 1} has more than {table.width} cells"
        )

    if wanted is None:
        chosen = [column for column in table.numeric if not _is_label(frame[column], names.get(column), table)]
    elif missing := [name for name in wanted if name not in table.names]:
        raise ValueError(f"it has no column {missing[0]!r}; its columns are {table.names or 'unnamed'}")
    else:
        chosen = [table.names.index(name) for name in wanted]
    numbers = np.array([_numbers(frame[column], names.get(column), table) for column in chosen]).T
    dates = [frame[column].astype(str) for column in labels if _DATE.search(str(frame[column].iloc[0]))]
    return numbers, dates[-1] if dates else None


def _is_label(cells: Any, name: str | None, table: _Table) -> bool:
    """Whether a leading column of numbers only names or counts the rows."""
    if cells.name == table.numeric[-1] or cells.name > 1:
        return False
    if name and _LABEL.fullmatch(name):
        return True
    steps = pandas.to_numeric(cells, errors="coerce").diff().iloc[1:]
    unnamed = name == "" and ((steps > 0).all() or (steps % 1 == 0).all())
    return cells.name == 0 and bool(unnamed or (len(cells) >= 5 and (steps == 1).all()))


def _numbers(cells: Any, name: str | None, table: _Table) -> np.ndarray:
    if cells.dtype.kind in "iuf":
        values = cells.to_numpy(float)
    else:
        values = np.array([_to_number(cell, table.decimal) for cell in cells])
        values = values if cells.astype(str).str.contains("[ij]", case=False).any() else values.real
    if (wrong := np.isnan(values)).any():
        cell, line = cells.iloc[wrong.argmax()], table.first + cells.index[wrong.argmax()] + 1
        found = "is empty or NaN" if pandas.isna(cell) else f"holds {cell!r}, which is not a number"
        raise ValueError(f"line {line}, column {name or cells.name + 1}, {found}")
    return values
