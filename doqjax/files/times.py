"""Finds the columns that time a table's rows, and turns them into seconds."""

import re
import warnings

import numpy as np
import pandas

from doqjax.files.cells import kind_of
from doqjax.files.columns import Column

DAY = 86400
Times = dict[str, Column]
"""The columns by their roles: "date", "clock", "year", "month", "day", "hour", "minute", "slot" or "elapsed"."""

_PARTS = {
    "year": {"year"},
    "month": {"month"},
    "day": {"day"},
    "hour": {"hour", "hr", "time", "stunde", "heure", "hora", "ora"},
    "minute": {"minute"},
    "slot": {"period", "interval", "slot"},
}
_RANGES = {
    "year": (1900, 2200),
    "month": (1, 12),
    "day": (0, 1e5),
    "hour": (0, 2400),
    "minute": (0, 59),
    "slot": (0, 300),
}
_STAMP = {"date", "datetime", "time", "timestamp", "epoch", "unix", "ts", "utc"}
TIME_WORDS = _STAMP.union(*_PARTS.values(), {"t", "week", "weekday", "seconds"})
_CLOCK = re.compile(
    r"(?<![\d:])(?P<hour>\d\d?)(?:[:h](?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m\b))"
    r"\s?(?:(?P<half>[ap])\.?m\b)?",
    re.IGNORECASE,
)
_NUMERIC_DATE = r"(?<!\d)(\d{1,4})([-/.])(\d\d?)[-/.](\d{1,4})(?!\d)"


def find_times(columns: list[Column]) -> Times:
    texts = [column for column in columns if column.kind == "time"]
    numeric = [column for column in columns if column.kind == "number" and column.numbers.dtype.kind == "f"]
    if len(numeric) == len(columns) == 1 and not numeric[0].words & TIME_WORDS and not _is_stamp(numeric[0], True):
        return {}
    clocks = [column for column in texts if _CLOCK.match(str(column.cells.dropna().iloc[0]).strip())]
    dates = [column for column in texts if column not in clocks]
    dates = dates or [column for column in numeric if _is_stamp(column, column is columns[0])]
    times = {role: _finest(found) for role, found in [("date", dates), ("clock", clocks)] if found}
    parts = {
        role: column
        for role, names in _PARTS.items()
        for column in reversed(numeric)
        if column.words & names and column not in dates and _is_part(column, role)
    }
    if not dates and {"year", "month", "day"} <= parts.keys():
        times |= {role: parts[role] for role in ("year", "month", "day")}
    elif not dates and "day" in parts and parts["day"] is columns[0]:
        times["day"] = parts["day"]
    # A number is a time of day only where rows share their date, and nothing else tells them apart in time.
    role = "hour" if "hour" in parts else "slot"
    if role in parts and not clocks and _needs_clock(times, parts[role]):
        times |= {role: parts[role] for role in (role, "minute") if role in parts}
    if not times and numeric and numeric[0] is columns[0] and (numeric[0].name or "").lower() in _STAMP:
        times["elapsed"] = numeric[0]
    return times


def _finest(columns: list[Column]) -> Column:
    """The first of a start and an end, but not a date of export."""
    counts = [column.cells.nunique() for column in columns] if len(columns) > 1 else [1]
    return next(column for column, count in zip(columns, counts, strict=True) if 2 * count >= max(counts))


def _is_part(column: Column, role: str) -> bool:
    values, (low, high) = column.numbers, _RANGES[role]
    quarters = role == "hour" and (values * 4 % 1 == 0).all()
    return bool((column.is_whole or quarters) and low <= values.min() and values.max() <= high)


def _needs_clock(times: Times, part: Column) -> bool:
    distinct = len(np.unique(part.numbers))
    if not times:
        return distinct >= 24 and part.numbers.max() <= 24 and part.words != {"time"} and len(part.numbers) > distinct
    days = pandas.DataFrame({role: column.cells for role, column in times.items()})
    if "date" in times and days["date"].astype(str).str.contains(r"[1-9]\d?:\d\d:|[ T]0?[1-9]\d?:\d\d").any():
        return False
    return bool(
        distinct > 1
        and days.duplicated().mean() >= 0.4
        and np.median(abs(np.diff(np.unique(part.numbers)))) in (0.25, 0.5, 1, 2, 3, 4, 6, 12, 15, 30, 70, 100)
    )


def _is_stamp(column: Column, leads: bool) -> bool:
    """Whether numbers are dates. Without such a name, they must lead and advance by whole minutes or days."""
    if (
        not (leads or column.words & _STAMP)
        or (seconds := _from_numbers(column.numbers, bool(column.words & _STAMP))) is None
    ):
        return False
    steps = np.diff(np.unique(seconds))
    return bool(column.words & _STAMP) or (
        len(steps) > 3 and bool((steps % 60 == 0).all()) and np.median(steps) == steps.min() <= DAY
    )


def _from_numbers(values: np.ndarray, named: bool) -> np.ndarray | None:
    """Seconds from dates such as 20250203, Unix times in any unit, or a spreadsheet's count of days."""
    low, high = values.min(), values.max()
    for digits, form in [(8, "%Y%m%d"), (10, "%Y%m%d%H"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")]:
        if 19.5 * 10 ** (digits - 2) <= low and high < 21 * 10 ** (digits - 2):
            dates = pandas.to_datetime(pandas.Series(values.astype(np.int64).astype(str)), format=form, errors="coerce")
            if dates.notna().all():
                return _seconds(dates)
    for unit in (1, 1e3, 1e6, 1e9):
        if 6e8 * unit <= low and high < 4e9 * unit:  # These are the years 1989 to 2096.
            return values / unit
    return ((values - 25569) * DAY).round() if named and 25569 <= low and high < 73000 else None


def _seconds(dates: pandas.Series) -> np.ndarray:
    return (dates.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def time_of_day(times: Times) -> np.ndarray | None:
    """Seconds from midnight as the clock shows them, whatever the zone. The end of a day may be 24:00."""
    if "hour" in times or "slot" in times:
        values = times.get("hour", times.get("slot")).numbers  # type: ignore[union-attr]
        if "minute" in times:
            return 3600 * values + 60 * times["minute"].numbers
        if "hour" in times and values.max() >= 100:
            return 3600 * (values // 100) + 60 * (values % 100)
        counts = [24] if "hour" in times and values.max() <= 25 else [24, 48, 96, 144, 288]
        count = min(counts, key=lambda count: abs(count - values.max()))
        # The extra hour of a clock change repeats the last, so that its day is not whole.
        return np.minimum(values, count) * DAY / count
    column = times.get("clock", times.get("date"))
    if column is None or column.kind != "time":
        return None
    codes, cells = pandas.factorize(column.cells.fillna(""))
    parts = pandas.Series(cells).astype(str).str.extract(_CLOCK)
    if parts["hour"].isna().all():
        return None
    hour, minute, second = (
        parts[name].astype(object).str.replace(",", ".").astype(float)
        if parts[name].notna().any()
        else parts[name].astype(float)
        for name in ("hour", "minute", "second")
    )
    half = parts["half"].fillna("").astype(str).str.lower()
    hour = hour.where(half == "", hour % 12 + 12 * (half == "p"))
    # Spreadsheets write a midnight as its date alone.
    seconds = (
        3600 * (hour if "clock" in times else hour.fillna(0)) + 60 * minute.fillna(0) + second.fillna(0)
    ).to_numpy()[codes]
    if (wrong := ~(seconds <= DAY)).any():
        column.refuse(column.cells.index[wrong.argmax()], "a time of day")
    return seconds


def dates(times: Times, order: str | None) -> list[np.ndarray]:
    """The dates in seconds, once for each way to read them."""
    if "elapsed" in times or ("day" in times and "year" not in times):
        column = times.get("elapsed") or times["day"]
        column.check(may_be_empty=False)
        return [column.numbers * (DAY if "day" in times else 1)]
    if "year" in times:
        return [_seconds(pandas.to_datetime({role: times[role].numbers for role in ("year", "month", "day")}))]
    if "date" not in times:
        return []
    column = times["date"]
    if column.kind == "number":
        return [np.asarray(_from_numbers(column.numbers, True))]
    before_clock = column.cells.fillna("").astype(str).str.replace(rf"(?i)[\sT,_]*{_CLOCK.pattern}.*", "", regex=True)
    codes, cells = pandas.factorize(before_clock)
    readings = [_seconds(reading)[codes] for reading in _read_dates(pandas.Series(cells, dtype=object), order)]
    best = min(readings, key=lambda seconds: np.isnan(seconds).sum())
    if np.isnan(best).any():
        column.refuse(column.cells.index[np.isnan(best).argmax()], "a date like the others")
    return [seconds for seconds in readings if not np.isnan(seconds).any()]


def _read_dates(cells: pandas.Series, order: str | None) -> list[pandas.Series]:
    parts = cells.str.extract(_NUMERIC_DATE)
    if parts[0].isna().all():  # The month is a word, or there is no day.
        with warnings.catch_warnings(action="ignore"):
            dated = cells.where(cells.map(kind_of) == "time")
            return [
                pandas.to_datetime(
                    dated, format="mixed", dayfirst=cells.str.contains("[a-zA-Z]").any(), errors="coerce"
                )
            ]
    first, last = (parts[at].str.len().max() for at in (0, 3))
    orders = ["dmy"] if (parts[1] == ".").any() else ["dmy", "mdy"] + ["ymd"] * int(last < 4)
    letters = {"d": "%d", "m": "%m", "y": "%Y" if max(first, last) == 4 else "%y"}
    joined = parts[0] + " " + parts[2] + " " + parts[3]
    forms = [" ".join(map(letters.__getitem__, o)) for o in (["ymd"] if first == 4 else [order] if order else orders)]
    return [pandas.to_datetime(joined, format=form, errors="coerce") for form in forms]
