"""Folds a time series into periods by its times."""

from typing import NamedTuple

import numpy as np
import pandas

from doqjax.files.columns import Column
from doqjax.files.times import DAY, Times, dates, time_of_day


class Folded(NamedTuple):
    rows: np.ndarray  # The rows of the whole periods, in order.
    message: str  # What was left out, if anything.
    density: float  # The share of the steps from first to last that have a reading.


def fold_by_times(times: Times, others: list[Column], filled: np.ndarray, fold: int, date_order: str | None) -> Folded:
    """`others` are the columns that are neither times nor states, and `filled` marks the rows with readings."""
    if not filled.any():
        raise ValueError("every row has an empty reading")
    meters = _meters(others, times)
    clock = time_of_day(times)
    name = next((times[role].words for role in ("hour", "clock", "date") if role in times), set())
    named_end = bool(name & {"end", "ending"}) and "start" not in name
    ends = clock is not None and (named_end or (clock.max() == DAY and clock.min() > 0))
    readings = []
    for days in dates(times, date_order) or [_count_days(np.asarray(clock), meters)]:
        seconds = days if clock is None else days + clock
        if _repeats(meters[filled], seconds[filled]) > 0.25:
            _name_the_cause(others, meters, seconds)
            if clock is not None or (seconds % DAY).any():
                raise ValueError("most of its times are repeated, and no column tells the rows apart")
            seconds = _spread_over_days(seconds, meters)
        readings.append(_fold(seconds, meters, filled, fold, ends))
    likely = [reading for reading in readings if reading.density > 0.5] or readings
    if any(not np.array_equal(reading.rows, likely[0].rows) for reading in likely):
        raise ValueError('its dates can be read in two ways: pass date_order="dmy", "mdy" or "ymd" (--date-order)')
    best = max(likely, key=lambda reading: reading.density)
    if not len(best.rows):
        raise ValueError(f"no period is whole with fold={fold}: {best.message}")
    return best


def _meters(columns: list[Column], times: Times) -> np.ndarray:
    """Numbers each row's meter. A meter may be named on its first row only."""
    stamps = [column.cells.to_numpy() for column in times.values()]
    meters = np.zeros(len(stamps[0]), int)
    for column in columns:
        if column.names_meters:
            spelled = column.cells.ffill().astype(str).str.normalize("NFKC").str.casefold().str.strip(" .")
            codes, names = pandas.factorize(spelled, use_na_sentinel=False)
            changes = np.count_nonzero(np.diff(codes))
            # Meters come in blocks, take turns, or share their times. A tariff's number does none of these.
            apart = changes < len(names) or changes > 0.75 * len(codes) or _repeats(codes, *stamps) < _repeats(*stamps)
            if apart and 2 * len(names) <= len(codes):
                meters = pandas.factorize(meters * len(names) + codes)[0]
    return meters


def _repeats(*keys: np.ndarray) -> float:
    return float(pandas.DataFrame(dict(enumerate(keys))).duplicated().mean())


def _name_the_cause(others: list[Column], meters: np.ndarray, seconds: np.ndarray) -> None:
    for column in sorted(others, key=lambda column: column.cells.nunique()):
        values = column.cells.to_numpy()
        if _repeats(values) >= 0.5 and 2 * _repeats(meters, seconds, values) < _repeats(meters, seconds):
            raise ValueError(
                f"its times repeat for the values of column {column.title}. Keep the rows of one value, or call "
                "that column meter, hour or period if that is what it holds"
            )


def _count_days(clock: np.ndarray, meters: np.ndarray) -> np.ndarray:
    """Without dates, a new day starts wherever the clock turns back."""
    turns = np.sign(pandas.Series(clock).groupby(meters).diff().fillna(0))
    direction = np.sign(turns.sum())
    if not direction or (turns == direction).sum() < 2 * (turns == -direction).sum():
        raise ValueError("it has clock times without dates, and they do not tell the order of the rows")
    return DAY * direction * (turns == -direction).groupby(meters).cumsum().to_numpy()


def _spread_over_days(days: np.ndarray, meters: np.ndarray) -> np.ndarray:
    """Rows that share a date are taken as equal steps of that day, but only if the dates run forwards."""
    series = pandas.Series(days)
    if (series.groupby(meters).diff() < 0).any():
        raise ValueError("its dates do not run forwards, and no clock time tells the order of the rows within a day")
    groups = series.groupby([meters, days])
    count = groups.size().mode().max()
    return days + np.minimum(groups.cumcount().to_numpy(), count - 1) * DAY / count


def _step(seconds: np.ndarray, meters: np.ndarray) -> float:
    order = np.lexsort((seconds, meters))
    gaps = np.diff(seconds[order])[np.diff(meters[order]) == 0]
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return 1.0
    usual = np.quantile(gaps, 0.5, method="lower")
    step = gaps[abs(gaps - usual) <= 0.2 * usual].mean()
    # A logger's times jitter about a round step.
    rounded = [round(step / unit) * unit for unit in (3600, 60, 1)]
    return float(next((near for near in rounded if abs(near - step) < 0.002 * step), step))


def _slots(seconds: np.ndarray, filled: np.ndarray, step: float, fold: int, ends: bool) -> np.ndarray:
    """The steps from the start of a period to each row. With `ends`, a time marks the end of its step."""
    first, period = seconds[filled].min(), step * fold
    if step >= 28 * DAY:
        months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(float)
        if abs(step / (30.44 * DAY) - (count := round(step / (30.44 * DAY)))) < 0.1 and step != 28 * DAY:
            return ((months - months[filled].min()) // count).astype(np.int64)
    if step >= DAY or period < 3600 or (period % DAY and DAY % period):
        return np.round((seconds - first) / step).astype(np.int64)
    slack = min(step / 10, 30)  # A reading may come a little early or late.
    slots = ((seconds - slack if ends else seconds + slack) // step).astype(np.int64)
    per_day = round(DAY / step)
    # Times from one step after midnight up to a midnight mark the ends of their steps.
    slots -= not ends and per_day > 2 and slots.min() % per_day == 1 and slots.max() % per_day == 0
    return slots + (slots[filled].min() // -per_day) * per_day


def _fold(seconds: np.ndarray, meters: np.ndarray, filled: np.ndarray, fold: int, ends: bool) -> Folded:
    step = _step(seconds[filled], meters[filled])
    slots = _slots(seconds, filled, step, fold, ends)
    rows = pandas.DataFrame({"meter": meters, "period": slots // fold, "slot": slots})
    spans = rows.groupby("meter")["slot"].agg(start="min", end="max")
    readings = rows[filled].sort_values(["meter", "slot"])
    groups = readings.groupby(["meter", "period"])["slot"]
    periods = groups.agg(["size", "nunique", "min", "max"]).join(spans)
    repeated = periods["size"] > periods["nunique"]
    whole = ~repeated & (periods["size"] == fold)
    at_edge = (periods["min"] == periods["start"]) | (periods["max"] == periods["end"])
    partial = ~repeated & ~whole & at_edge & (periods["max"] - periods["min"] + 1 == periods["size"])
    total = (spans["end"] // fold - spans["start"] // fold + 1).sum()
    reasons = {
        "cut short by the start or end of the data": partial.sum(),
        "with missing or empty readings": total - whole.sum() - partial.sum() - repeated.sum(),
        "with repeated or extra times, as at a clock change": repeated.sum(),
    }
    listed = ", ".join(f"{count} {reason}" for reason, count in reasons.items() if count)
    every = f"{step / 60:g} min" if step >= 60 else f"{step:g} s"
    message = f"left out {total - whole.sum()} of {total} periods of {fold} readings, one every {every}: {listed}"
    density = periods["nunique"].sum() / (spans["end"] - spans["start"] + 1).sum()
    return Folded(readings.index[whole.to_numpy()[groups.ngroup()]].to_numpy(), message if listed else "", density)
