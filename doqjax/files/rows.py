"""Leaves out the rows of a table that are no measurements: empty rows, totals, repeated headers and notes."""

from collections.abc import Iterator

import numpy as np
import pandas

from doqjax.files.cells import SUMMARY, TOTAL, kind_of, words
from doqjax.files.columns import Column, columns_of
from doqjax.files.layout import Table

_ROUNDING = 2e-3  # A spreadsheet adds before it rounds.


def measured_rows(table: Table, decimal: str) -> list[Column]:
    """The columns, with the other rows taken out."""
    frame = table.frame
    if all(cells.hasnans or cells.dtype.kind not in "iuf" for _, cells in frame.items()):
        frame = frame[~_blank(frame)]
    columns = columns_of(table, frame, decimal)
    if spare := _labelled(columns, table.headers):
        frame = frame.drop(list(spare))
        columns = columns_of(table, frame, decimal)
    if frame.empty:
        raise ValueError("it has a header and no rows")
    return columns_of(table, frame.iloc[:-1], decimal) if _closes_with_sum(columns) else columns


def _blank(frame: pandas.DataFrame) -> np.ndarray:
    blank = frame.select_dtypes("number").isna().all(axis=1).to_numpy(copy=True)
    for _, cells in frame.select_dtypes(exclude="number").items():
        blank[blank] = [pandas.isna(cell) or not str(cell).strip() for cell in cells[blank].tolist()]
    return blank


def _labelled(columns: list[Column], headers: list[list[str]]) -> set[int]:
    """The lines that say in words that they hold no state."""
    spare: set[int] = set()
    labels = next((column for column in columns if column.kind == "text"), None)
    for column in columns:
        if column.cells.dtype.kind in "iuf":
            continue
        texts, at = column.texts, column.cells.name
        if column.kind != "text":
            repeats_header = texts.isin([row[at] for row in headers if at < len(row)])
            spare.update(texts.index[texts.str.fullmatch(SUMMARY) | repeats_header])
        elif column is columns[0] and not (totals := texts.str.fullmatch(TOTAL)).all():
            spare.update(_totals(texts[totals], columns))
    # Among other text, a word such as Max or average may be a name or a grade. It must close the table to count.
    lines = columns[0].cells.index if columns else []
    for line in lines[:0:-1]:
        if line not in spare and not _is_note(line, columns) and not (labels and _is_summary(line, labels, columns)):
            break
        spare.add(line)
    return spare


def _totals(labels: pandas.Series, columns: list[Column]) -> Iterator[int]:
    """A label with more words may be a name, so its row must add up the rows since the last such label."""
    numbers = [pandas.Series(c.numbers.real, c.cells.index) for c in columns if c.kind == "number"]
    for (line, label), start in zip(labels.items(), [0, *labels.index], strict=False):
        sums = (np.isclose(cells[line], cells.loc[start + 1 : line - 1].sum(), _ROUNDING, 0) for cells in numbers)
        if words(label) <= {"grand", "sub", "subtotal", "total", "totals", "sum"} or any(sums):
            yield line


def _is_note(line: int, columns: list[Column]) -> bool:
    """Whether the line holds just one text, and is no row with a label and empty readings."""
    first, *others = columns
    if line not in first.texts.index or any(kind_of(column.cells[line]) != "empty" for column in others):
        return False
    return line - 1 not in first.cells.index or (bool(others) and first.kind != "text")


def _is_summary(line: int, labels: Column, columns: list[Column]) -> bool:
    label = labels.texts.get(line, "")
    if label.lower() == "max":
        above = [c.numbers.real[c.cells.index < line] for c in columns if c.kind == "number"]
        row = [c.numbers.real[c.cells.index == line] for c in columns if c.kind == "number"]
        return all(value in values for value, values in zip(row, above, strict=True))
    return bool(SUMMARY.fullmatch(label)) and (labels.texts == label).sum() == 1


def _closes_with_sum(columns: list[Column]) -> bool:
    """Whether the last row is a total in another language, or without a label."""
    line, count = columns[0].cells.index[-1], len(columns[0].cells)
    times = [column for column in columns if column.kind == "time"]
    if any(kind_of(column.cells[line]) == "time" for column in times):
        return False
    numbers = [c.numbers for c in columns if c.kind == "number" and not np.isnan(c.numbers[-1])]
    # Where the row's label is of another kind than those above, less proof is needed.
    stands_out = bool(times) or kind_of(columns[0].cells[line]) != columns[0].kind
    rounding = _ROUNDING if stands_out or len(numbers) > 1 else 1e-9
    is_sum = (
        count >= (3 if stands_out else 5)
        and all(np.isclose(values[-1], np.nansum(values[:-1]), rounding, 0) for values in numbers)
        and any(values[-1] and np.count_nonzero(values) > 2 for values in numbers)
    )
    if is_sum and not stands_out and not (columns[0].kind == "text" and len(numbers) > 1):
        raise ValueError(f"line {line} is the sum of the rows above it: remove it, or label it Total")
    if not is_sum and times and kind_of(times[0].cells.iloc[0]) == "time" and times[0].cells.count() >= count - 1:
        times[0].refuse(line, "a time")
    return is_sum
