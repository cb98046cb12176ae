"""Decides which rows and columns of a table are states."""

from collections.abc import Sequence

import numpy as np
import pandas

from doqjax.files.cells import LABEL, SUMMARY, TOTAL, kind_of
from doqjax.files.columns import Column, columns_of, decimal_of
from doqjax.files.folding import Folded, fold_by_times
from doqjax.files.layout import Table
from doqjax.files.times import TIME_WORDS, Times, find_times

_IDENTIFIER = {"no", "nr", "num", "number", "index", "idx", "row", "sample", "code", "postcode", "zip", "key"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks", "status", "flag", "flags", "quality"}
_MOST_CLOSING_ROWS = 10


def states_of(
    table: Table, variable: str | Sequence[str] | None, fold: int | None, date_order: str | None
) -> tuple[np.ndarray, Folded | None]:
    """The numbers, with a row for each line, and which rows make whole periods if there are times to fold by."""
    wanted = None if variable is None else _positions(table, [variable] if isinstance(variable, str) else variable)
    decimal = decimal_of(table, wanted)
    frame = _data_rows(table)
    if frame.empty:
        raise ValueError("it has a header and no rows")
    columns = columns_of(table, frame, decimal)
    if _closes_with_sum(columns):
        columns = columns_of(table, frame.iloc[:-1], decimal)
    times = find_times([column for column in columns if column.cells.name not in (wanted or ())])
    if wanted is None:
        chosen = _measurements(columns, times)
    elif not (chosen := [c for at in wanted for c in columns if c.cells.name == at]) or len(chosen) < len(wanted):
        raise ValueError(f"variable={variable!r} names no column that holds anything")
    for column in chosen:
        column.check(may_be_empty=bool(fold and times))
    numbers = _side_by_side([column.numbers for column in chosen])
    if not (fold and times):
        return numbers, None
    others = [column for column in columns if column not in chosen and column not in times.values()]
    return numbers, fold_by_times(times, others, ~np.isnan(numbers).any(axis=1), fold, date_order)


def _side_by_side(columns: list[np.ndarray]) -> np.ndarray:
    numbers = np.empty((len(columns[0]), len(columns)), np.result_type(*{column.dtype for column in columns}))
    for start in range(0, len(numbers), 4096):  # Blocks that fit the cache transpose several times faster.
        numbers[start : start + 4096] = np.array([column[start : start + 4096] for column in columns]).T
    return numbers


def _positions(table: Table, names: Sequence[str]) -> list[int]:
    """Columns go by their names, in any letter case, or else by their positions from 1."""
    counted = [str(at + 1) for at in table.frame]

    def position(name: str) -> int:
        for spell in (str, str.casefold):
            for row in [*table.headers, counted]:
                found = [at for at, cell in enumerate(row[: len(counted)]) if spell(cell) == spell(name.strip())]
                if len(found) > 1 and name:
                    raise ValueError(
                        f"several columns are called {name!r}; pass variable='{found[0] + 1}' for the first"
                    )
                if found:
                    return found[0]
        raise ValueError(f"it has no column {name!r}; its columns are {[*table.headers, counted][0]}")

    return [position(str(name)) for name in names]


def _data_rows(table: Table) -> pandas.DataFrame:
    """The rows without the empty ones, the totals, repeated headers and closing notes."""
    frame = table.frame
    if all(cells.isna().any() for _, cells in frame.items()):
        frame = frame.dropna(how="all")
    spare: set[int] = set()
    filled = (cells for _, cells in frame.items() if cells.notna().any())
    for place, cells in enumerate(filled):
        if cells.dtype.kind in "iufb":
            continue
        starts = np.asarray(cells).astype("U1")  # This is much quicker than looking at every cell.
        texts = cells[(starts < "0") | (starts > "9")].dropna().astype(str).str.strip()
        kinds = texts.map({text: kind_of(text) for text in texts.unique()})
        texts = texts[kinds == "text"]
        of_values = len(texts) < cells.count() and kind_of(cells.drop(texts.index).dropna().iloc[0]) != "empty"
        # Among other text, a word such as Max or average may be a name or a grade.
        if of_values or (place == 0 and not texts.str.fullmatch(TOTAL).all()):
            spare |= set(texts.index[texts.str.fullmatch(SUMMARY if of_values else TOTAL)])
        if of_values:
            names = [row[cells.name] for row in table.headers if cells.name < len(row)]
            spare |= set(texts.index[texts.isin(names)])
        for line in reversed(frame.index[1:][-_MOST_CLOSING_ROWS:]):
            text = texts.get(line, "")
            apart = line - 1 not in frame.index or line - 1 in spare
            is_note = place == 0 and frame.loc[line].count() == 1 and (apart or (of_values and frame.shape[1] > 1))
            if text and (is_note or (_is_summary(text, frame, line) and (texts == text).sum() == 1)):
                spare.add(line)
            elif line not in spare:
                break
        if not of_values:
            break  # Only the first column of text labels the rows.
    return frame.drop(list(spare)) if spare else frame


def _is_summary(label: str, frame: pandas.DataFrame, line: int) -> bool:
    if label.lower() != "max":
        return bool(SUMMARY.fullmatch(label))
    numbers = frame.select_dtypes("number").loc[:line]
    above = numbers[~frame.loc[:line].astype(str).apply(lambda c: c.str.fullmatch(SUMMARY)).any(axis=1)]
    return bool((numbers.loc[line] == above.max()).any())


def _closes_with_sum(columns: list[Column]) -> bool:
    """Whether the last row is a total in another language, or without a label."""
    numeric = [column for column in columns if column.kind == "number"]
    labels = [column for column in columns if column.kind in ("time", "text")]
    if numeric and numeric[0] is columns[0] and len(numeric) > 1 and np.isnan(numeric[0].numbers[-1]):
        labels.append(numeric.pop(0))
    odd = [c for c in labels if c.kind != "text" or kind_of(c.cells.iloc[-1]) == "empty"]
    if (
        not numeric
        or len(numeric[0].cells) < (3 if odd else 5)
        or any(kind_of(c.cells.iloc[-1]) == "time" for c in odd)
    ):
        return False
    rounding = 2e-3 if odd or len(numeric) > 1 else 1e-9  # A spreadsheet adds before it rounds.
    summed = [c.numbers for c in numeric if not np.isnan(c.numbers[-1])]
    if not all(np.isclose(values[-1], np.nansum(values[:-1]), rounding, 0) for values in summed):
        summed = []
    is_sum = any(np.count_nonzero(values) > 2 and values[-1] != 0 for values in summed)
    if line := numeric[0].cells.index[-1] * (is_sum and not labels):
        raise ValueError(f"line {line} is the sum of the rows above it: remove it, or label it Total")
    for column in odd:
        if not is_sum and column.kind == "time" and column.cells.iloc[:-1].notna().all():
            column.refuse(column.cells.index[-1], "a time")
    return is_sum


def _measurements(columns: list[Column], times: Times) -> list[Column]:
    numeric = [column for column in columns if column.kind == "number"]
    if not numeric:
        empty = [column.title for column in columns if column.kind == "empty"]
        raise ValueError(f"column {empty[0]} is empty" if empty else "it holds no table of numbers")
    chosen = [c for c in numeric if c not in times.values() and not (c is columns[0] and _is_label(c))] or numeric[-1:]
    doubts = {c: "is empty" for c in columns if c.kind == "empty" and not c.words & _NOTES}
    for column in {chosen[0], chosen[-1]} if len(chosen) > 2 else ():
        rest = sum(other.numbers[:100] for other in chosen if other is not column)
        adds_up = any(np.allclose(column.numbers[:100], rest / n, 2e-3, 0, True) for n in (1, len(chosen) - 1))
        if adds_up and SUMMARY.fullmatch(column.name or ""):
            chosen = [other for other in chosen if other is not column]
        elif len(np.unique(rest)) > 4 and np.allclose(column.numbers[:100], rest, 1e-6, 0):
            doubts[column] = "may be the total of the others"
    if len(chosen) > 1:
        doubts |= {c: "may identify or time the rows" for c in chosen if _may_identify(c, columns, times)}
    if doubts:
        column, doubt = next(iter(doubts.items()))
        rest = [other.title for other in chosen if other not in doubts] or [chosen[-1].title]
        raise ValueError(
            f"column {column.title} {doubt}; name the columns of a state with variable= (--variable), "
            f"such as {','.join(rest[:4])}{',...' * (len(rest) > 4)}"
        )
    return chosen


def _is_label(column: Column) -> bool:
    """Whether a leading column of numbers only names or counts the rows."""
    steps = np.diff(column.numbers.real)
    if column.name == "":
        return column.is_whole or bool((steps > 0).all() or (steps < 0).all())
    return bool(LABEL.fullmatch(column.name or "") or (len(steps) >= 4 and (steps == 1).all()))


def _may_identify(column: Column, columns: list[Column], times: Times) -> bool:
    leads, timely = column is columns[0], column.words & TIME_WORDS
    if not (leads or timely or column.is_whole):
        return False
    values = column.numbers.real[~np.isnan(column.numbers)]
    steps = np.diff(values)
    ordered = len(steps) > 1 and ((steps >= 0).all() or (steps <= 0).all()) and steps.any()
    even = ordered and len(steps) >= 9 and np.allclose(steps, steps[0], 1e-3, 0)
    if (timely and ordered) or (leads and (even or column.name == "")):
        return True
    if not column.is_whole:
        return False
    if timely or column.names_meters or column.words & _IDENTIFIER or LABEL.fullmatch(column.name or ""):
        return True
    distinct = len(np.unique(values))
    if (even and abs(steps[0]) == 1) or (
        3 * distinct <= len(values) and values.min(initial=np.inf) >= 10_000 and distinct < 100
    ):
        return True
    if not times:
        return False
    stamps = pandas.DataFrame({role: time.cells for role, time in times.items()})
    before_times = column.cells.name < min(time.cells.name for time in times.values()) < columns[-1].cells.name - 1 + 1
    tells_apart = (
        2 * distinct <= len(values)
        and stamps.duplicated().mean() > 0.25 > 10 * stamps.assign(_=column.cells).duplicated().mean()
    )
    return bool((before_times and max(t.cells.name for t in times.values()) < columns[-1].cells.name) or tells_apart)
