"""Decides which columns of a table are states."""

from collections.abc import Sequence

import numpy as np
import pandas

from doqjax.files.cells import LABEL, SUMMARY
from doqjax.files.columns import Column, decimal_of
from doqjax.files.folding import Folded, fold_by_times
from doqjax.files.layout import Table
from doqjax.files.rows import measured_rows
from doqjax.files.times import TIME_WORDS, find_times, is_date, ticks_like_dates

_IDENTIFIER = {"no", "nr", "num", "number", "index", "idx", "row", "sample", "code", "postcode", "zip", "key"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks", "status", "flag", "flags", "quality"}


def states_of(
    table: Table, variable: str | Sequence[str] | None, fold: int | None, date_order: str | None
) -> tuple[np.ndarray, Folded | None]:
    """The numbers, with a row for each line, and which rows make whole periods if there are times to fold by."""
    wanted = None if variable is None else _positions(table, [variable] if isinstance(variable, str) else variable)
    columns = measured_rows(table, decimal_of(table, wanted))
    numeric = [column for column in columns if column.kind == "number"]
    chosen = numeric if wanted is None else [c for at in wanted for c in columns if c.cells.name == at]
    if wanted is not None and not 0 < len(chosen) == len(wanted):
        raise ValueError(f"variable={variable!r} names no column, or one that holds nothing")
    settled = wanted is not None or len(numeric) == 1
    times = find_times([c for c in columns if not (settled and c in chosen)], settled) if fold else {}
    if wanted is None:
        chosen = _measurements(columns, list(times.values()))
    for column in chosen:
        column.check(may_be_empty=bool(times))
    numbers = _side_by_side([column.numbers for column in chosen])
    if fold and not times and len(columns) == 1:
        _check_unbroken(columns[0], fold)
    if not (fold and times):
        return numbers, None
    others = [column for column in columns if column not in chosen and column not in times.values()]
    return numbers, fold_by_times(times, others, ~np.isnan(numbers).any(axis=1), fold, date_order)


def _check_unbroken(column: Column, fold: int) -> None:
    """In a single column, an empty reading looks like an empty row. Skipping it would shift every later period."""
    lines = column.cells.index.to_numpy()
    gaps = np.diff(lines)
    for at in np.flatnonzero(gaps > gaps.min(initial=lines[-1])):
        if (at + 1) % fold:
            raise ValueError(f"line {lines[at] + 1} has no reading, inside a group of {fold}: fill it in or remove it")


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


def _measurements(columns: list[Column], times: list[Column]) -> list[Column]:
    """The columns of numbers that are no labels, times or totals. Any that might be is an error."""
    doubts = {column: "is empty" for column in columns if column.kind == "empty" and not column.words & _NOTES}
    numeric = [column for column in columns if column.kind == "number"]
    if not numeric:
        raise ValueError(f"column {next(iter(doubts)).title} is empty" if doubts else "it holds no table of numbers")
    chosen = [c for c in numeric if not (c in times or is_date(c) or (c is columns[0] and _is_label(c)))]
    chosen = chosen or numeric[-1:]
    for column in (chosen[-1], chosen[0]) if len(chosen) > 2 else ():
        top, rest = column.numbers[:100], sum(other.numbers[:100] for other in chosen if other is not column)
        adds_up = any(np.allclose(top, rest / count, 2e-3, 0, equal_nan=True) for count in (1, len(chosen) - 1))
        if adds_up and len(chosen) > 2 and SUMMARY.fullmatch(column.name or ""):
            chosen.remove(column)
        elif len(chosen) > 2 and len(np.unique(rest)) > 4 and np.allclose(top, rest, 1e-6, 0):
            doubts[column] = "may be the total of the others"
    if len(chosen) > 1:
        times = times + [column for column in columns if column.kind == "time"]
        doubts |= {c: "may identify or time the rows" for c in chosen if _may_identify(c, columns, times)}
    for column, doubt in doubts.items():
        sure = [other.title for other in chosen if other not in doubts] or [chosen[-1].title]
        raise ValueError(
            f"column {column.title} {doubt}; name the columns of a state with variable= (--variable), "
            f"such as {','.join(sure[:4])}{',...' * (len(sure) > 4)}"
        )
    return chosen


def _is_label(column: Column) -> bool:
    """Whether a leading column of numbers only names or counts the rows."""
    steps = np.diff(column.numbers.real)
    if column.name == "":
        return column.is_whole or bool((steps > 0).all() or (steps < 0).all())
    return bool(LABEL.fullmatch(column.name or "") or (len(steps) >= 4 and (steps == 1).all()))


def _may_identify(column: Column, columns: list[Column], times: list[Column]) -> bool:
    leads, named_as_time = column is columns[0], bool(column.words & TIME_WORDS)
    if ticks_like_dates(column):
        return True
    if not (leads or named_as_time or column.is_whole):
        return False
    values = column.numbers.real[np.isfinite(column.numbers)]
    steps = np.diff(values)
    ordered = len(steps) > 1 and steps.any() and ((steps >= 0).all() or (steps <= 0).all())
    even = ordered and len(steps) >= 9 and np.allclose(steps, steps[0], 1e-3, 0)
    long = (values >= 10_000).all()
    if (ordered and (named_as_time or values.min() >= 1e7)) or (leads and (even or column.name == "")):
        return True
    if not column.is_whole:
        return False
    named = named_as_time or column.names_meters or column.words & _IDENTIFIER or LABEL.fullmatch(column.name or "")
    recurs = 2 * column.cells.nunique() <= len(values)
    if named or (even and abs(steps[0]) == 1) or (long and recurs and column.cells.nunique() <= 100):
        return True
    before_times = times and all(column.cells.name < time.cells.name < columns[-1].cells.name for time in times)
    return bool(before_times or (times and recurs and _tells_apart(column, times)))


def _tells_apart(column: Column, times: list[Column]) -> bool:
    """Whether rows that share their time differ in this column, as those of several meters do."""
    stamps = pandas.DataFrame({time.cells.name: time.cells for time in times})
    return stamps.duplicated().mean() > 0.25 and stamps.join(column.cells).duplicated().mean() < 0.02
