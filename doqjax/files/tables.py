"""Finds the table of numbers in a text file. pandas parses it."""

import collections
import csv
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas

from doqjax.files.safety import PathLike

_REAL = r"(\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?"
_NUMBER = re.compile(rf"\(?[-+−]?({_REAL}([ij]| ?[-+−] ?{_REAL}[ij])?|nan|inf)\)?", re.IGNORECASE)
_STARTS = re.compile(r"\(?[-+−$€£]?[.,]?\d")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+|\d:\d\d|^\d{4}-\d\d$|\d\W[^\W\d]{3,}\W+\d")
_LABEL = re.compile(r"|#|unnamed: 0|index|idx|id|row|sample|date|day|time|datetime|timestamp", re.IGNORECASE)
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
            numbers = [
                row for row in numbers if all(_is_number(c) or _DATE.match(c) and "," not in c for c in row)
            ]
        if 2 * len(numbers) > len(rows):
            return separator
    return ";"


def _find_table(lines: list[str], header: bool | None) -> _Table:
    separator = _separator(lines)
    rows = [(at, row) for at, row in _split(lines, separator) if not row[0].startswith("#") or row[0] == "#"]
    data = [row for _, row in rows if any(map(_is_number, row))]
    if not data:
        raise ValueError("its first lines hold no table of numbers; text must be saved as UTF-8")
    body = data[len(data) // 3 :]
    width = collections.Counter(map(len, body)).most_common(1)[0][0]
    columns = list(itertools.zip_longest(*body, fillvalue=""))[:width]
    # A column is of numbers if any cell starts like one. Those that turn out not to be are reported later.
    numeric = [
        i for i, cells in enumerate(columns) if any(_STARTS.match(c) and not _DATE.search(c) for c in cells)
    ]
    if not numeric:
        raise ValueError("its first lines hold no column of numbers")
    dated = [
        i
        for i, cells in enumerate(columns)
        if i not in numeric and all(re.search(r"\d", c) for c in cells[:-1] or cells)
    ]

    def holds_numbers(row: list[str]) -> bool:
        found = sum(_is_number(row[i]) for i in numeric if i < len(row))
        named = header is not False and any(i < len(row) and not re.search(r"\d", row[i]) for i in dated)
        return 2 * found >= len(numeric) and found > 0 and not named

    first = next((index for index, (_, row) in enumerate(rows) if holds_numbers(row)), 0)
    above = [row for _, row in rows[:first] if len(row) >= max(numeric) + 1 and row[max(numeric)]]
    if not above and (header or (header is None and _counts_columns([row for _, row in rows[first:]]))):
        above, first = [rows[first][1]], first + 1
    if first == len(rows):
        raise ValueError("it has a header and no rows")
    commas = [row[i] for _, row in rows[first:] for i in numeric if i < len(row) and "," in row[i]]
    if commas and separator != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise ValueError(f"{commas[0]!r} may have a decimal comma or a thousands separator: save it without")
    if separator == "," and not above and all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in body):
        if header is None and (first > 0 or any(re.match(r"0\d", row[-1]) or len(row) == 1 for row in body)):
            return _find_table([f'"{line.strip()}"\n' for line in lines], header)._replace(separator=";")
    return _Table(
        separator, "," if commas else ".", rows[first][0], above[0] if above else [], numeric, width
    )


def _counts_columns(rows: list[list[str]]) -> bool:
    """Whether the first row, though of numbers, is a header: an unnamed index, or 0, 1, 2, ... over fractions."""
    top, whole = rows[0], all(cell.lstrip("-").isdigit() for row in rows[1:] for cell in row)
    if not top[0] and len(rows) > 1 and rows[1][0].isdigit():
        return True
    if not whole and top in (
        [str(i + start) for i in range(len(top))] for start in (0, 1 if len(top) > 2 else 0)
    ):
        return True
    steps = [np.diff([_to_number(cell, "," if "," in cell else ".") for cell in row]) for row in rows[:3]]
    even = [len(step) > 2 and step[0] != 0 and np.allclose(step, step[0]) for step in steps]
    if even[0] and not any(even[1:]) and len(even) > 1:
        raise ValueError(
            "its first row is evenly spaced, and may be a header: pass header=True or False (--header)"
        )
    return False


def _to_number(cell: Any, decimal: str) -> complex:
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
        file.seek(0)
        frame = pandas.read_csv(
            file, sep=r"\s+" if table.separator == " " else table.separator, decimal=table.decimal, header=None,
            names=range(table.width + 1), index_col=False, skiprows=table.first, skip_blank_lines=False,
            skipinitialspace=True, low_memory=False,
        )  # fmt: skip
    frame = (
        frame[frame.notna().any(axis=1) & ~frame[0].astype(str).str.startswith("#")]
        if _has_gaps(frame, table)
        else frame
    )
    names = dict(enumerate(table.names))
    labels = [
        column for column in range(table.width) if column not in table.numeric and frame[column].notna().any()
    ]
    if labels and _SUMMARY.fullmatch(str(frame[labels[0]].iloc[-1])):
        frame = frame.iloc[:-1]
    if frame[table.width].notna().any():
        raise ValueError(
            f"line {table.first + frame[table.width].notna().idxmax() + 1} has more than {table.width} cells"
        )

    if wanted is None:
        chosen = [
            column for column in table.numeric if not _is_label(frame[column], names.get(column), table)
        ]
    elif missing := [name for name in wanted if name not in table.names]:
        raise ValueError(f"it has no column {missing[0]!r}; its columns are {table.names or 'unnamed'}")
    else:
        chosen = [table.names.index(name) for name in wanted]
    numbers = np.column_stack([_numbers(frame[column], names.get(column), table) for column in chosen])
    dates = [frame[column].astype(str) for column in labels if _DATE.search(str(frame[column].iloc[0]))]
    return numbers, dates[-1] if dates else None


def _has_gaps(frame: Any, table: _Table) -> bool:
    return bool(frame[table.numeric[-1]].isna().any())


def _is_label(cells: Any, name: str | None, table: _Table) -> bool:
    """Whether a leading column of numbers only names or counts the rows."""
    if cells.name == table.numeric[-1] or cells.name > 1:
        return False
    counts = (
        len(cells) >= 5
        and cells.name == 0
        and (pandas.to_numeric(cells, errors="coerce").diff()[1:] == 1).all()
    )
    return bool(counts or (name is not None and _LABEL.fullmatch(name)))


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
