"""Finds the columns that time a table's rows, and turns them into seconds."""

import re

import numpy as np
import pandas

from doqjax.files.cells import LABEL, kind_of
from doqjax.files.columns import Column

DAY = 86400
Times = dict[str, Column]
"""The columns by their roles: "date", "clock", "half" for AM and PM, "elapsed", or one of the parts below."""

_PARTS = {  # These are each part's names, and its largest value. An hour may be written as 2330.
    "year": ({"year"}, 2200),
    "month": ({"month"}, 12),
    "day": ({"day"}, 100_000),
    "hour": ({"hour", "hr", "h", "time", "stunde", "heure", "hora", "ora"}, 2400),
    "minute": ({"minute", "min"}, 59),
    "slot": ({"period", "interval", "slot"}, 300),
}
_DATE_WORDS = {"date", "datetime", "timestamp", "epoch", "unix"}
TIME_WORDS = _DATE_WORDS.union(*(names for names, _ in _PARTS.values()), {"t", "week", "weekday"}) - {"h", "min"}
_CLOCK = re.compile(
    r"(?<![\d:])(?P<hour>\d\d?)(?:[:h](?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|(?=\s?[ap]\.?m\b))"
    r"\s?(?:(?P<half>[ap])\.?m\b)?",
    re.IGNORECASE,
)
_FROM_CLOCK_ON = re.compile(rf"[\sT,_]+{_CLOCK.pattern}.*", re.IGNORECASE)
_NUMERIC_DATE = r"(?<!\d)(\d{1,4})([-/.])(\d\d?)[-/.](\d{1,4})(?!\d)"
_SPELLINGS = [
    (r"^(\d{8})T(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4"),
    (r"^(\d{8})T(\d\d)(\d\d)", r"\1 \2:\3"),
    (r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3"),
    (r"(\d[ T]\d\d?)\.(\d\d)(\.\d\d)?$", r"\1:\2"),
    (r"([-/.]\d+[ T]\d\d?)$", r"\1:00"),
]
_UNIX_YEARS = (6e8, 4e9)  # These are 1989 and 2096 in Unix time.
_SHEET_YEARS = (25569, 73000)  # These are 1970 and 2099 in a spreadsheet's count of days.


def is_date(column: Column) -> bool:
    """Whether both its name and its numbers say that a column holds dates."""
    return bool(column.words & _DATE_WORDS) and _from_numbers(column.numbers) is not None


def ticks_like_dates(column: Column) -> bool:
    """Whether its numbers could be dates and come at a steady step, whatever its name and its order."""
    if column.names_meters or _from_numbers(column.numbers[:100]) is None or _from_numbers(column.numbers) is None:
        return False
    # Rounded measurements lie on a steady grid too, but do not take each of its values equally often.
    values, counts = np.unique(column.numbers.real, return_counts=True)
    return len(values) >= 10 and all(
        np.isclose(x, np.nanmedian(x), 0.01).mean() > 0.8 for x in (np.diff(values), counts)
    )


def find_times(columns: list[Column], are_spare: bool) -> Times:
    """`are_spare` says that none of these columns is a measurement."""
    texts = [column for column in columns if column.kind == "time"]
    numeric = [column for column in columns if column.kind == "number" and column.numbers.dtype.kind == "f"]
    clocks = [column for column in texts if _CLOCK.match(str(column.cells.dropna().iloc[0]).strip())]
    dates = [column for column in texts if column not in clocks]
    dates = dates or [c for c in numeric if is_date(c) or ((are_spare or c is columns[0]) and _runs_like_dates(c))]
    dates = dates or list(filter(ticks_like_dates, numeric if are_spare else numeric[:1]))
    times = {role: _finest(found) for role, found in [("date", dates), ("clock", clocks)] if found}
    parts = {role: c for role in _PARTS for c in reversed(numeric) if c not in dates and _is_part(c, role)}
    if not dates and {"year", "month", "day"} <= parts.keys():
        times |= {role: parts[role] for role in ("year", "month", "day")}
    elif not dates and "day" in parts and _share_in_order(parts["day"].numbers) == 1:
        times["day"] = parts["day"]
    for column in columns if clocks else ():
        if column.kind == "text" and column.texts.str.fullmatch(r"[ap]\.?m\.?", case=False).all():
            times["half"] = column
    role = "hour" if "hour" in parts else "slot"
    if role in parts and not clocks and _is_time_of_day(parts[role], times):
        times |= {role: parts[role] for role in (role, "minute") if role in parts}
    for column in () if times else columns:
        named, leads = column.words & (_DATE_WORDS | {"time"}), column is columns[0]
        if column in numeric and (named or column.words == {"t"}):
            in_order = _share_in_order(column.numbers) > 0.8
            if (leads and LABEL.fullmatch(column.name or "")) or (in_order and (leads or are_spare)):
                return {"elapsed": column}
        if named and column.kind == "text" and column.texts.str.contains(r"\d").all():
            column.refuse(column.cells.first_valid_index(), "a time in a known spelling")
    return times


def _finest(columns: list[Column]) -> Column:
    """The first of a start and an end, but not a date of export."""
    counts = [column.cells.nunique() for column in columns]
    return next(column for column, count in zip(columns, counts, strict=True) if 2 * count >= max(counts))


def _share_in_order(values: np.ndarray) -> float:
    """The share of the changes that go the usual way."""
    steps = np.diff(values)
    ups, downs = (steps > 0).sum(), (steps < 0).sum()
    return max(ups, downs) / max(ups + downs, 1)


def _runs_like_dates(column: Column) -> bool:
    if column.names_meters or _from_numbers(column.numbers) is None:
        return False
    named = column.name == "" or bool(column.words & TIME_WORDS)
    return (named or np.nanmin(column.numbers) > _SHEET_YEARS[1]) and _share_in_order(column.numbers) > 0.8


def _is_part(column: Column, role: str) -> bool:
    values, (names, largest) = column.numbers, _PARTS[role]
    steps = values * (4 if role == "hour" else 1)
    return bool(column.words & names) and bool(((steps % 1 == 0) & (values >= 0) & (values <= largest)).all())


def _is_time_of_day(part: Column, times: Times) -> bool:
    """A number is one only where rows share their date, or without dates where it runs through a day and repeats."""
    if not times:
        return part.numbers.max() <= 24 <= part.cells.nunique() < len(part.cells)
    days = pandas.DataFrame({role: column.cells for role, column in times.items()})
    return days.duplicated().mean() >= 0.4 and not np.any(time_of_day(times))


def _from_numbers(values: np.ndarray) -> np.ndarray | None:
    """Seconds from dates such as 20250203, Unix times in any unit, or a spreadsheet's count of days."""
    low, high = np.fmin.reduce(values.real), np.fmax.reduce(values.real)
    for digits, form in [(8, "%Y%m%d"), (10, "%Y%m%d%H"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")]:
        if 1950 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2100:
            dates = pandas.to_datetime(pandas.Series(values).map("{:.0f}".format), format=form, errors="coerce")
            if dates.count() == np.isfinite(values).sum():
                return _seconds(dates)
    for unit in (1, 1e3, 1e6, 1e9):
        if _UNIX_YEARS[0] <= low / unit <= high / unit < _UNIX_YEARS[1]:
            return values / unit
    return ((values - _SHEET_YEARS[0]) * DAY).round() if _SHEET_YEARS[0] <= low <= high < _SHEET_YEARS[1] else None


def _seconds(dates: pandas.Series) -> np.ndarray:
    return (dates.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def time_of_day(times: Times) -> np.ndarray | None:
    """Seconds from midnight as the clock shows them, whatever the zone. The end of a day may be 24:00."""
    if part := times.get("hour") or times.get("slot"):
        values = part.numbers
        if "minute" in times:
            return 3600 * values + 60 * times["minute"].numbers
        if "hour" in times and values.max() >= 100:
            return 3600 * (values // 100) + 60 * (values % 100)
        count = min([24, 48, 96, 144, 288], key=lambda count: abs(count - values.max()))
        # The extra hour of a clock change repeats the last, so that its day is not whole.
        return np.minimum(values, count) * DAY / count
    column = times.get("clock") or times.get("date")
    if column is None or column.kind != "time":
        return None
    texts = _texts(column)
    codes, cells = pandas.factorize(texts + " " + _texts(times["half"]) if "half" in times else texts)
    seconds = np.array([_read_clock(cell) for cell in cells.tolist()])[codes]
    if "clock" not in times:
        if np.isnan(seconds).all():
            return None
        seconds = np.nan_to_num(seconds)  # Spreadsheets write a midnight as its date alone.
    if (wrong := ~(seconds <= DAY)).any():
        column.refuse(column.cells.index[wrong.argmax()], "a time of day")
    return seconds


def _texts(column: Column) -> pandas.Series:
    """The cells, with a date such as 20250203 and a clock such as 14.30 or 14 after a date spelled as usual."""
    texts = column.cells.fillna("").astype(str).str.strip()
    for odd, usual in _SPELLINGS:
        if texts.iloc[:100].str.count(odd).any():
            texts = texts.str.replace(odd, usual, regex=True)
    return texts


def _read_clock(cell: str) -> float:
    if not (clock := _CLOCK.search(cell)):
        return np.nan
    hour = int(clock["hour"]) % 12 + 12 * (clock["half"] in "pP") if clock["half"] else int(clock["hour"])
    return 3600 * hour + 60 * int(clock["minute"] or 0) + float((clock["second"] or "0").replace(",", "."))


def dates(times: Times, order: str | None) -> list[np.ndarray]:
    """The dates in seconds, once for each way to read them."""
    if "year" in times:
        return [_seconds(pandas.to_datetime({role: times[role].numbers for role in ("year", "month", "day")}))]
    if "day" in times:
        return [times["day"].numbers * DAY]
    if not (column := times.get("date") or times.get("elapsed")):
        return []
    if column.kind == "number":
        column.check(may_be_empty=False)
        return [np.asarray(_from_numbers(column.numbers)) if "date" in times else column.numbers]
    texts = _texts(column)
    if len(times) > 1:  # Beside a clock, a date may be written on its first row only.
        texts = texts.mask(texts == "").ffill().fillna("")
    codes, cells = pandas.factorize(texts.str.replace(_FROM_CLOCK_ON, "", regex=True))
    readings = [_seconds(reading)[codes] for reading in _read_dates(pandas.Series(cells, dtype=object), order)]
    best = min(readings, key=lambda seconds: np.isnan(seconds).sum())
    if np.isnan(best).any():
        column.refuse(column.cells.index[np.isnan(best).argmax()], "a date in a known spelling and order")
    return [seconds for seconds in readings if not np.isnan(seconds).any()]


def _read_dates(cells: pandas.Series, order: str | None) -> list[pandas.Series]:
    parts = cells.str.extract(_NUMERIC_DATE)
    if parts[0].isna().all():  # The month is a word, or there is no day.
        dated = cells.where(cells.map(kind_of) == "time")
        return [pandas.to_datetime(dated, format="mixed", errors="coerce")]
    first, last = (parts[at].str.len().max() for at in (0, 3))
    if first == 4 or order:
        orders = ["ymd" if first == 4 else str(order)]
    else:
        orders = ["dmy"] if (parts[1] == ".").any() else ["dmy", "mdy"] if last == 4 else ["dmy", "mdy", "ymd"]
    year, joined = "%Y" if 4 in (first, last) else "%y", parts[0] + " " + parts[2] + " " + parts[3]
    forms = [" ".join(year if letter == "y" else f"%{letter}" for letter in order) for order in orders]
    return [pandas.to_datetime(joined, format=form, errors="coerce") for form in forms]
