"""Known numbers in random ordinary layouts come back the same, or the error names the argument to pass."""

import csv
import gzip
import io
import re
import warnings

import h5py
import hdf5storage
import numpy as np
import openpyxl
import pandas
import pytest
import scipy.io

from doqjax import read_states

DATES = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%d %b %Y", "%b %d, %Y"]
CLOCKS = ["%H:%M", "%H:%M:%S", "%I:%M %p"]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def read_with_answers(path, answers, **options):
    """Reads as a user would who passes an argument only once an error has asked for it."""
    try:
        return read_states(path, **options)
    except ValueError as error:
        asked = {name for name in re.findall(r"(\w+)=", str(error)) if name in answers and name not in options}
        assert asked, error
        return read_with_answers(path, answers, **options, **{name: answers[name] for name in asked})


def write_table(random, folder, names, rows):
    """Returns the path and the decimal mark."""
    titles = pick(random, [], [["Loads of site 3"], []], [["Meter", 5550001], ["Exported", "2025-06-01"], []])
    top = [*titles, [pick(random, str.lower, str.upper, str.title)(name) for name in names]] if names else []
    suffix = pick(random, ".csv", ".csv", ".csv", ".txt", ".csv.gz", ".xlsx" if len(rows) < 200 else ".tsv")
    path, separator = folder / f"table{suffix}", pick(random, ",", ";", "\t", "|")
    if suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in top + rows:
            book.active.append(row)
        book.save(path)
        return path, "."
    decimal, form = pick(random, ".", ".", ","), pick(random, "{!r}", "{:.3f}", "{:.9e}", "{:.22f}")
    rows = [[form.format(c).replace(".", decimal) if isinstance(c, float) else c for c in row] for row in rows]
    rows.insert(random.integers(1, len(rows)), pick(random, [], ["# checked"], [""] * len(rows[0])))
    text, quoting = io.StringIO(), pick(random, csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(text, delimiter=separator, lineterminator=pick(random, "\n", "\r\n"), quoting=quoting).writerows(
        top + rows
    )
    data = text.getvalue().encode(pick(random, "utf-8", "utf-8-sig"))
    path.write_bytes(gzip.compress(data) if suffix == ".csv.gz" else data)
    return path, decimal


@pytest.mark.parametrize("seed", [*range(200), 3505, 3890, 6962])
def test_tables(tmp_path, seed):
    random = np.random.default_rng(seed)
    count, width = pick(random, 6, 20, 300), random.integers(1, 6)
    truth = pick(random, random.normal, random.exponential)(size=(count, width)) * pick(random, 1, 30, 5000)
    truth = truth.round(pick(random, 1, 2, 3))
    measured = [f"{pick(random, 'gain', 'load')} {at}" for at in range(width)]
    days = pandas.date_range("2025-01-20", periods=count).strftime(pick(random, *DATES)).tolist()
    labels = {"id": list(range(1, count + 1)), "site": [f"room {at}" for at in range(count)], "date": days}
    labels = {name: cells for name, cells in labels.items() if random.random() < 0.4}
    rows = [[cells[at] for cells in labels.values()] + row for at, row in enumerate(truth.tolist())]
    if labels and random.random() < 0.3:
        rows.append([pick(random, "Total", "SUM"), *[""] * (len(labels) - 1), *truth.sum(0).round(3).tolist()])
    names = [*labels, *measured] if random.random() < 0.8 else None
    path, decimal = write_table(random, tmp_path, names, rows)
    columns = measured if names else [str(len(labels) + at + 1) for at in range(width)]
    states = read_with_answers(path, {"decimal": decimal, "variable": columns, "header": bool(names)})
    np.testing.assert_allclose(states, truth, rtol=1e-14)


@pytest.mark.parametrize("seed", [*range(150), 1485])
def test_time_series(tmp_path, seed):
    random = np.random.default_rng(seed)
    fold, count, meters = pick(random, 24, 48, 96), random.integers(5, 9), pick(random, 1, 1, 2)
    start = pandas.Timestamp("2025-01-01") + pandas.Timedelta(days=random.integers(365))
    times = pandas.date_range(start, periods=count * fold, freq=f"{1440 // fold}min")
    truth = random.exponential(size=(meters, count * fold)).round(3)
    present, filled = (random.random(truth.shape) > pick(random, 0, 0.2 / fold) for _ in range(2))
    present[:, : pick(random, 0, 0, 5)] = present[:, len(times) - pick(random, 0, 0, 7) :] = False
    date, clock = pick(random, *DATES), pick(random, *CLOCKS)
    stamps = pick(
        random,
        {"when": times.strftime(f"{date} {clock}")},
        {"date": times.strftime(date), "start": times.strftime(clock)},
        {"start": times.strftime(clock), "date": times.strftime(date)},
        {"date": times.strftime(date), "hour": times.hour, "minute": times.minute},
        {"date": times.strftime(date), "period": np.arange(len(times)) % fold + 1},
        {"timestamp": times.as_unit(pick(random, "s", "ms")).asi8},
    )
    cells = list(zip(*(column.tolist() for column in stamps.values()), strict=True))
    places = np.argwhere(present) if random.random() < 0.5 else np.argwhere(present.T)[:, ::-1]
    ids = pick(random, ["A7", "B2"], [5550001, 5550002], *[None] * (meters == 1))
    rows = [[*(ids or [])[m : m + 1], *cells[at], truth[m, at].item() if filled[m, at] else ""] for m, at in places]
    order = pick(random, 1, -1)
    path, decimal = write_table(random, tmp_path, [*["meter"] * bool(ids), *stamps, "kwh"], rows[::order])
    answers = {"decimal": decimal, "variable": "kwh", "date_order": "dmy" if date[1] == "d" else "mdy"}
    first_seen = list(dict.fromkeys(places[::order, 0].tolist()))
    whole = (present & filled)[first_seen].reshape(-1, fold).all(axis=1)
    if not whole.any():
        with pytest.raises(ValueError, match="no period is whole"):
            read_states(path, fold=fold, **answers)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        states = read_with_answers(path, answers, fold=fold)
    np.testing.assert_allclose(states, truth[first_seen].reshape(-1, fold)[whole], rtol=1e-14)
    assert [f"left out {(~whole).sum()} of" in str(one.message) for one in caught] == [True] * (not whole.all())


@pytest.mark.parametrize("seed", range(100))
def test_arrays(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = (pick(random, 40, 200, 1000), *pick(random, (3,), (2, 4), (32, 4)))
    truth = random.normal(size=shape) + pick(random, 0, 1j) * random.normal(size=shape)
    kind, last = pick(random, "v5", "v7.3", "npz", "h5"), random.random() < 0.5
    path = tmp_path / f"m.{'mat' if kind[0] == 'v' else kind}"
    variables = {"H": np.moveaxis(truth, 0, -1) if last else truth, "carrier": 2.4e9}
    variables |= pick(random, {}, {"snr": np.arange(6.0)})
    inside = kind[0] == "v" and random.random() < 0.5
    if kind == "v5":
        scipy.io.savemat(path, {"run": variables} if inside else variables, do_compression=pick(random, True, False))
    elif kind == "v7.3":
        hdf5storage.savemat(str(path), {"run": variables} if inside else variables, store_python_metadata=False)
    elif kind == "npz":
        np.savez(path, **variables)
    else:
        with h5py.File(path, "w") as file:
            file.update(variables)
    # Outside MATLAB the samples come first by custom, so only the problem's shape can say otherwise.
    options = {"state_shape": shape[1:]} if (last and kind[0] != "v") or random.random() < 0.3 else {}
    answers = {"variable": "run.H" if inside else "H", "sample_axis": -1 if last else 0}
    np.testing.assert_array_equal(read_with_answers(path, answers, **options), truth)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("top", [[], ['"Loads, in kW"'], ["Loads", ""], ['"Two', 'lines"']])
def test_a_file_that_pandas_parses_on_several_cores(tmp_path, top, ending):
    numbers, path = np.random.default_rng(0).integers(10**6, size=(250_000, 3)) / 1000, tmp_path / "large.csv"
    lines = [*top, '"day","a","b","c"', *(f"d{at},{a},{b},{c}" for at, (a, b, c) in enumerate(numbers.tolist()))]
    path.write_text(ending.join([*lines, "Total,1,2,3"]), newline="")
    np.testing.assert_allclose(read_states(path), numbers, rtol=1e-15)
    lines[200_000] = "d,1,2 kW,3"
    path.write_text(ending.join(lines), newline="")
    with pytest.raises(ValueError, match="line 200001, column b, holds '2 kW'"):
        read_states(path)
