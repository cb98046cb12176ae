import pandas
import pytest

from doqjax import read_states

pytestmark = pytest.mark.filterwarnings("error")
HOURS = pandas.date_range("2025-01-30", periods=96, freq="h")
DAYS = [[day + hour / 100 for hour in range(24)] for day in (30, 31, 1, 2)]


def lines(times, form="%Y-%m-%d %H:%M"):
    """Each reading tells its own day and hour."""
    return [f"{t.strftime(form) if isinstance(form, str) else form(t)},{t.day + t.hour / 100}" for t in times]


def read(tmp_path, head, rows, fold=24, **options):
    (tmp_path / "meter.csv").write_text("\n".join([head, *rows]))
    return read_states(tmp_path / "meter.csv", fold=fold, **options).tolist()


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("head", "form"),
    [
        ("when", "%Y-%m-%dT%H:%M:%S.000Z"),
        ("when", "%d/%m/%Y %H:%M"),
        ("when", "%m/%d/%y %I:%M:%S %p"),
        ("when", "%y/%m/%d %H:%M"),
        ("when", "%d.%m.%Y %H:%M - %d.%m.%Y %H:59"),
        ("when", "%a %d %b %Y %H:%M"),
        ("when", "%d-%b-%y %H:%M"),
        ("when", '"%B %d, %Y, %I %p"'),
        ("when", lambda t: f"{t:%Y-%m-%d %H:%M}".removesuffix(" 00:00")),
        ("when", lambda t: t + pandas.Timedelta(hours=1)),
        ("when", lambda t: t + pandas.Timedelta(seconds=t.hour * 7 % 5 - 2)),
        ("when", "%Y%m%d %H:%M"),
        ("when", "%Y-%m-%d %H"),
        ("when", "%d.%m.%Y %H.%M"),
        ("date,clock,half", "%m/%d/%Y,%I:%M,%p"),
        ("t", lambda t: 3600 * (24 * t.day_of_year + t.hour)),
        ("clock,date", "%H:%M,%Y/%m/%d"),
        ("date,start", "%m/%d/%Y,%I:%M %p"),
        ("date,start,end", lambda t: f"{t:%d.%m.%Y,%H:%M},{t + pandas.Timedelta(hours=1):%H:%M}"),
        ("date,end", lambda t: f"{t:%Y-%m-%d},{t.hour + 1}:00"),
        ("exported,when", "2025-06-01,%Y-%m-%d %H:%M"),
        ("date,hour", "%Y-%m-%d,%H"),
        ("date,hour", "%Y-%m-%d 00:00:00,%H"),
        ("date,time", "%Y%m%d,%H%M"),
        ("Date,Hour Ending", lambda t: f"{t:%m/%d/%Y},{t.hour + 1}"),
        ("date,period", lambda t: f"{t:%Y-%m-%d},{t.hour + 1}"),
        ("Year,Month,Day,Hour,Minute", "%Y,%m,%d,%H,%M"),
        ("day,hour", lambda t: f"{t.day_of_year},{t.hour}"),
        ("timestamp", "%Y%m%d%H%M"),
        ("timestamp", lambda t: int(t.timestamp())),
        ("when", lambda t: int(t.timestamp()) * 1000),
        ("date", lambda t: f"{t.timestamp() / 86400 + 25569:.5f}"),
        ("site,Zeit", lambda t: f"north,{t.timestamp() / 86400 + 25569:.5f}"),
        ("when", "%Y%m%dT%H%M%SZ"),
        ("when", "%Y%m%dT%H%M"),
        ("clock", "%H:%M"),
        ("hour", "%H"),
    ],
)
def test_times_in_any_spelling_and_either_order(tmp_path, head, form, direction):
    rows = lines(HOURS, form)[::direction]
    assert read(tmp_path, head + ",kwh", rows) == DAYS
    del rows[40 if direction == 1 else -41]
    with pytest.warns(UserWarning, match="left out 1 of 4 periods.*1 with missing"):
        assert read(tmp_path, head + ",kwh", rows, variable="kwh") == DAYS[:1] + DAYS[2:]


def test_unix_times_in_no_order(tmp_path):
    rows = lines(HOURS[[at * 37 % 96 for at in range(96)]], lambda t: int(t.timestamp()))
    assert read(tmp_path, "ts,kwh", rows) == DAYS


def test_day_numbers_under_any_name_are_no_states(tmp_path):
    rows = lines(HOURS.delete(5), lambda t: f"north,{t.timestamp() / 86400 + 25569:.5f}")
    with pytest.raises(ValueError, match="column Zeit may identify or time"):
        read(tmp_path, "site,Zeit,kwh", rows, fold=None)


def test_one_message_counts_what_is_left_out(tmp_path):
    rows = lines(pandas.date_range("2025-03-01 05:00", "2025-03-07 11:00", freq="h"))
    rows[30] = rows[30].partition(",")[0] + ",n/a"
    with pytest.warns(UserWarning) as caught:
        days = read(tmp_path, "when,kwh", rows[:70] + rows[69:])
    assert [day[0] for day in days] == [3, 5, 6] and len(caught) == 1
    assert str(caught[0].message).endswith(
        "left out 4 of 7 periods of 24 readings, one every 60 min: 2 cut short by the start or end of the data, "
        "1 with missing or empty readings, 1 with repeated or extra times, as at a clock change"
    )


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M%z", "%Y-%m-%d,%H"])
@pytest.mark.parametrize(("start", "kept"), [("2025-03-29", [29, 31]), ("2025-10-25", [25, 27])])
def test_a_day_with_a_clock_change_is_left_out(tmp_path, form, start, kept):
    times = pandas.date_range(start, f"{start[:8]}{kept[1]} 23:00", freq="h", tz="Europe/Paris")
    with pytest.warns(UserWarning, match="left out 1 of 3"):
        days = read(tmp_path, "date,hour,kwh" if "," in form else "when,kwh", lines(times, form))
    assert days == [[day + hour / 100 for hour in range(24)] for day in kept]


def test_a_day_of_25_numbered_hours_is_left_out(tmp_path):
    rows = [f"2025-11-0{day},{h + 1},{day + h / 100}" for day in (1, 2, 3) for h in range(24 + (day == 2))]
    with pytest.warns(UserWarning, match="left out 1 of 3.*clock change"):
        assert [day[0] for day in read(tmp_path, "date,hour,kwh", rows)] == [1, 3]


def test_the_step_is_that_of_the_filled_readings(tmp_path):
    halves = [f"{t:%Y-%m-%d %H}:30," for t in HOURS]
    assert read(tmp_path, "when,kwh", sorted(lines(HOURS) + halves)) == DAYS


def test_periods_other_than_a_day(tmp_path):
    assert read(tmp_path, "when,kwh", lines(HOURS), fold=48) == [DAYS[0] + DAYS[1], DAYS[2] + DAYS[3]]
    with pytest.warns(UserWarning, match="1 cut short"):
        assert read(tmp_path, "when,kwh", lines(HOURS[3:]), fold=12)[0] == DAYS[0][12:]
    weeks = pandas.date_range("2025-03-05", periods=14)
    assert read(tmp_path, "when,kwh", lines(weeks[::-1]), fold=7) == [list(range(5, 12)), list(range(12, 19))]
    months = [f"01/{month:02}/{year},{month}.5" for year in (2024, 2025) for month in range(1, 13)]
    assert read(tmp_path, "when,kwh", months, fold=12) == [[month + 0.5 for month in range(1, 13)]] * 2
    seconds = [f"{at / 10},{at}" for at in range(3, 12) if at != 7]
    with pytest.warns(UserWarning, match="left out 1 of 3"):
        assert read(tmp_path, "time,v", seconds, fold=3) == [[3, 4, 5], [9, 10, 11]]


@pytest.mark.parametrize("names", [("A7", "B2"), (5550001, 5550002)])
def test_meters_are_kept_apart(tmp_path, names):
    rows = [f"{name},{t},{100 * at + t.hour}" for t in HOURS[:48] for at, name in enumerate(names)]
    first, second = list(range(24)), list(range(100, 124))
    assert read(tmp_path, "Meter ID,when,kwh", rows, variable="kwh") == [first, first, second, second]
    with pytest.raises(ValueError, match="column channel"):
        read(tmp_path, "channel,when,kwh", rows, variable="kwh")
    with pytest.raises(ValueError, match="no period is whole"):
        read(tmp_path, "meter,when,kwh", rows[:24:2] + rows[25:48:2], variable="kwh")


def test_a_meter_keeps_its_name_in_any_letter_case(tmp_path):
    rows = [f"{'North ' if at % 7 else 'NORTH'},{row}" for at, row in enumerate(lines(HOURS))]
    assert read(tmp_path, "site,when,kwh", rows) == DAYS


def test_other_columns_are_no_meters(tmp_path):
    rows = [f"{row},{at // 12 % 2},{at % 2}" for at, row in enumerate(lines(HOURS))]
    assert read(tmp_path, "when,meter 1,tariff id,meter 2", rows, variable="meter 1") == DAYS


def test_a_column_called_end_closes_its_steps(tmp_path):
    with pytest.warns(UserWarning, match="1 cut short"):
        assert read(tmp_path, "End time,kwh", lines(HOURS[:-3], lambda t: t + pandas.Timedelta(hours=1))) == DAYS[:3]


def test_a_date_on_its_first_row_only(tmp_path):
    assert read(tmp_path, "date,clock,kwh", lines(HOURS, lambda t: f"{'' if t.hour else t.date()},{t:%H:%M}")) == DAYS


def test_dates_with_two_readings_ask_which(tmp_path):
    times = [t for day in ("2025-01-02", "2025-02-01") for t in pandas.date_range(day, periods=24, freq="h")]
    rows = lines(times, "%d/%m/%Y %H:%M")
    with pytest.raises(ValueError, match="date_order="):
        read(tmp_path, "when,kwh", rows)
    with pytest.warns(UserWarning, match="left out 29 of 31"):
        assert read(tmp_path, "when,kwh", rows, date_order="dmy") == DAYS[:1:-1]


def test_dates_without_a_clock(tmp_path):
    rows = lines(HOURS, "%Y-%m-%d")
    with pytest.warns(UserWarning, match="left out 1 of 4"):
        assert read(tmp_path, "date,kwh", rows[:30] + rows[31:]) == DAYS[:1] + DAYS[2:]
    with pytest.raises(ValueError, match="order of the rows"):
        read(tmp_path, "date,kwh", rows[::-1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lines(HOURS.repeat(2)), "times are repeated"),
        (lines(HOURS, "%Y-%m-%d %I:%M"), "times are repeated"),
        (lines(HOURS[1:-1].delete([30, 60])), "no period is whole with fold=24"),
        ([*lines(HOURS[:5]), "2025-13-45 05:00,1", *lines(HOURS[6:])], "line 7, column when, holds '2025-13-45"),
        ([*lines(HOURS[:5]), "2025-01-30 05:00,oops", *lines(HOURS[6:])], "line 7, column kwh, holds 'oops'"),
        ([f"{t}," for t in HOURS], "column kwh is empty"),
        ([*lines(HOURS[:5], lambda t: t.value), ",1", *lines(HOURS[6:], lambda t: t.value)], "line 7, column when"),
        (["00:00,1.5", "12:00,2.5"] * 3, "order of the rows"),
    ],
)
def test_times_that_cannot_be_folded_name_the_cause(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "when,kwh", rows)
