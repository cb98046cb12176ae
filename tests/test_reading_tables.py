import datetime
import gzip
import zipfile

import numpy as np
import openpyxl
import pytest

from doqjax import read_states

pytestmark = pytest.mark.filterwarnings("error")
TABLE = [[1.5, -2.0], [0.25, 4.5], [3.0, 7.0]]


def read(tmp_path, text, **options):
    (tmp_path / "states.csv").write_text(text, encoding="utf-8")
    return read_states(tmp_path / "states.csv", **options)


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "day,a,b\n1,1.5,-2\n2,0.25,4.5\n3,3,7\nTotal,4.75,9.5\nMean,1.58,3.17\n",
        "day,a,b\n1,1.5,-2\n2,0.25,4.5\nSubtotal,1.75,2.5\n3,3,7\n",
        "day,a,b\n1,1.5,-2\n2,0.25,4.5\n3,3,7\nSumme,4.75,9.5\n",
        "date,a,b\n2025-01-01,1.5,-2\n2025-01-02,0.25,4.5\n2025-01-03,3,7\n,4.75,9.5\n",
        "date,a,b\n2025-01-01,1.5,-2\n2025-01-02,0.25,4.5\n2025-01-03,3,7\nMin,0.25,-2\nMax,3,7\n",
        "date,a,b\n2025-01-01,1.5,-2\n2025-01-02,0.25,4.5\n2025-01-03,3,7\nSource: the utility\n",
        "who,a,b\nAnn,1.5,-2\nBo,0.25,4.5\nCy,3,7\nMean,1.58,3.17\nTotal,4.75,9.5\n",
        "who,a,b\nAnn,1.5,-2\nTotal Energies,0.25,4.5\nCy,3,7\n",
        "who,a,b\nAnn,1.5,-2\nBo,0.25,4.5\nNorth total,1.75,2.5\nCy,3,7\nSouth total,3,7\nGrand total,4.75,9.5\n",
        "who,grade,a,b\nAnn,good,1.5,-2\nBo,average,0.25,4.5\nMax,average,3,7\n",
        "who,a,b\nAnn,1.5,-2\n#Bo,9,9\nCy #2,0.25,4.5\n# a note, with, many, commas, in it\nDi,3,7\n",
        "a,b\n1.5,-2\n#9,9\n0.25,4.5\n% 8,8\n3,7\n",
        "a,b\n1.5,-2\na,b\n0.25,4.5\n3,7\n",
        "a,b,Total\n1.5,-2,-0.5\n0.25,4.5,4.75\n3,7,10\n",
        "a,b,Comment\n1.5,-2,\n0.25,4.5,\n3,7,\n",
        "a,b,note\n1.5,-2\n0.25,4.5,windy\n3,7\n",
        "total,sum\n1.5,-2\n0.25,4.5\n3,7\n",
        "# id,a,b\n17,1.5,-2\n4,0.25,4.5\n9,3,7\n",
        "#,a,b\n17,1.5,-2\n4,0.25,4.5\n9,3,7\n",
        "id,a,b\n,kW,kW\n17,1.5,-2\n4,0.25,4.5\n9,3,7\n",
        "Meter,5550001\nExported,2025-01-05\n\nID,a,b\n17,1.5,-2\n4,0.25,4.5\n9,3,7\n",
        "Meter,5550001\nRows,3\n\nsite,a,b\nx,1.5,-2\ny,0.25,4.5\nz,3,7\n",
        '"a" "b"\n"1" 1.5 -2\n"2" 0.25 4.5\n"3" 3 7\n',
        "site a b\nnorth 1.5 -2\nsouth 0.25 4.5\neast 3 7\n",
        "a,b,when\n1.5,-2,3 Feb 2025\n0.25,4.5,4 Feb 2025\n3,7,5 Feb 2025\n",
        "a,b,Date\n1.5,-2,45691\n0.25,4.5,45692\n3,7,45693\n",
        ",,\n,a,b\n,1.5,-2\n,0.25,4.5\n,3,7\n",
    ],
)
def test_only_measurements_become_states(tmp_path, text):
    assert read(tmp_path, text).tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("km,time,Day\n12.5,0.5,1.25\n3.5,0.1,0.5\n7,0.2,2\n", {}, [[12.5, 0.5, 1.25], [3.5, 0.1, 0.5], [7, 0.2, 2]]),
        ("a,b\n1.5-2.5i,1\n0.5-3.25i,2.5\n", {}, [[1.5 - 2.5j, 1], [0.5 - 3.25j, 2.5]]),
        ('a,b\n"1,234.5",2\n"1,000,000.25",3\n', {}, [[1234.5, 2], [1000000.25, 3]]),
        ("a;b\n1.234,5;2\n1\u00a0000,25;3\n", {}, [[1234.5, 2], [1000.25, 3]]),
        ('load\n"1,234"\n987\n"2,500,000"\n', {"decimal": "."}, [[1234], [987], [2500000]]),
        ("a;b\n1.234;2\n987;3\n", {"decimal": ","}, [[1234, 2], [987, 3]]),
        ("a;b\n1,234;2\n5,678;3\n", {}, [[1.234, 2], [5.678, 3]]),
        ("1.234\n5.678\n", {}, [[1.234], [5.678]]),
        ("0.000000000000000000123456\n00000000000000000012.5\n", {}, [[1.23456e-19], [12.5]]),
        ("site;kind;ok\nnorth;export;yes\nday;clock;KWh\n03.02.2025;00:00;1,5\n", {"variable": "kwh"}, [[1.5]]),
        ("1,5.5\n2,6.5\n3,1\n4,2\n5,9\n", {"variable": ["2", "1"]}, [[5.5, 1], [6.5, 2], [1, 3], [2, 4], [9, 5]]),
        ("land,2023,2024\nDE,1.5,2\nFR,3,4.5\n", {"header": True}, [[1.5, 2], [3, 4.5]]),
        ("km,time_ns\n1.5,9.5e8\n3.5,70000000.5\n7,2e9\n", {}, [[1.5, 9.5e8], [3.5, 70000000.5], [7, 2e9]]),
        ("time\n3.5\n1.5\n9\n2\n", {"fold": 2}, [[3.5, 1.5], [9, 2]]),
        ("Meter,5550001\nExported,2025-06-01\n\nsite,a\nx,1.5\ny,2\n", {}, [[1.5], [2]]),
        ("2,3\n1,5\n", {"decimal": ","}, [[2.3], [1.5]]),
        ("2,3\n1,5\n", {"decimal": "."}, [[2, 3], [1, 5]]),
        ("4,53\n5,60\n10,9\n", {}, [[4, 53], [5, 60], [10, 9]]),
        ("2,300e+00\n1,500e-01\n", {}, [[2.3], [0.15]]),
        ("who,a\nAnn,1.5\nBo,9\nMax,2\n", {}, [[1.5], [9], [2]]),
    ],
)
def test_numbers_come_back(tmp_path, text, options, expected):
    assert read(tmp_path, text, **options).tolist() == expected


def test_long_numbers_with_a_decimal_comma(tmp_path):
    states = read(tmp_path, "a;b\n0,000000000000000000123456;1\n0,5;2\n")
    np.testing.assert_allclose(states, [[1.23456e-19, 1], [0.5, 2]], rtol=1e-14)
    with pytest.raises(ValueError, match="line 3, column a, holds '1.234'"):
        read(tmp_path, "a;b\n0,000000000000000000123456;1\n1.234;2\n")


def rows(form, count=12):
    return "".join(form.format(i=i + 1, x=i * i % 7 + 0.5, half=i / 2, two=i % 2) + "\n" for i in range(count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n" + "0.5,,0.25\n" * 9000 + "0.5,1,0.25\n", "line 2, column b, is empty"),
        ("a,b,c\n0.5,,0.25\n1.5,,2\n", "column b is empty.*variable="),
        ("day;clock;kwh\n" + "03.02.2025;00:00;\n" * 9000 + "03.02.2025;00:00;0,5\n", "line 2, column kwh, is empty"),
        ("a\n1.5\nnan\n2\n", "line 3, column a, is empty or NaN"),
        ("1.5,2\nNaN,NaN\n3,4\n", "line 2, column 1, is empty or NaN"),
        ("a,b\n1.5,2\n3", "line 3, column b, is empty"),
        ("street,a\n12 High St,1.5\n3 Low Rd,2\n", "column street.*variable="),
        ("site,a\nnorth,\nsouth,2\neast,3\n", "line 2, column a, is empty"),
        ("site,a\nnorth,1\nsouth,2\neast,\n", "line 4, column a, is empty"),
        ("site,a\nnorth,failed\nsouth,2\neast,3\n", "line 2, column a, holds 'failed'"),
        ("a\n1.5 kW\n2\n3\n", "line 2, column a, holds '1.5 kW'"),
        ("a,b\n1.5,<0.1\n2,<0.1\n", "line 2, column b, holds '<0.1'"),
        ("a,b\n1.5,1.234.567\n2.5,2.345.678\n", "line 2, column b"),
        ('load\n"1,234"\n987\n"2,500"\n', "thousands separator.*decimal="),
        ("load\n1,234\n987\n2,500\n", "thousands separator.*decimal="),
        ("a;b\n1.234;2\n2.500;3\n", "thousands separator.*decimal="),
        ("a\tb\n1.234\t2\n987\t3\n", "thousands separator.*decimal="),
        ("82,8\n25,0\n41,75\n", "one number or two.*decimal="),
        ("142,830\n5,908\n", "one number or two.*decimal="),
        ('a,b\n"1,234",2.5\n987,3\n', "line 2, column a.*decimal='.'"),
        ("date,kwh\n2025-01-01,1,234\n2025-01-02,2,345\n", "2 names for 3 columns"),
        ("a,b\n1.5,2\n3,4,5,6,7\n8,9\n1,2\n", "line 3 has more than"),
        ('a,b\n1.5,2\n3,"4\n8,9\n', "never closed"),
        ("land,2023,2024\nDE,1.5,2\nFR,3,4.5\n", "header=True or False"),
        ("a,b\n1,2\n3,4\n5,6\n2,2\n11,14\n", "line 6 is the sum"),
        ("date,a\n2025-01-01,1\n2025-01-02,4\n2025-01-03,2\nPeak,4\n", "line 5, column date, holds 'Peak'"),
        ("a,meterID\n" + rows("{x},{two}"), "column meterID may identify.*variable="),
        ("a,Anlage\n" + rows("{x},5550001"), "column Anlage may identify"),
        ("date,time,a\n" + rows("2025-01-1{two},{i},{x}"), "column time may"),
        ("a,n\n" + rows("{x},{i}"), "column n may identify"),
        ("a,Time (s)\n" + rows("{x},{half}"), r"column Time \(s\) may identify or time"),
        (rows("{half},{x}"), "column 1 may identify or time.*such as 2"),
        ("Nummer,when,a\n" + rows("{two},2025-01-{i:02},{x}"), "column Nummer may identify"),
        ("a,b,Gesamt\n" + "".join(f"{x * x / 4},1.5,{x * x / 4 + 1.5}\n" for x in range(8)), "Gesamt may be the total"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubt_names_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_an_empty_reading_in_a_single_column_shifts_no_period(tmp_path):
    assert read(tmp_path, "a\n1.5\n2\n\n3\n4\n", fold=2).tolist() == [[1.5, 2], [3, 4]]
    with pytest.raises(ValueError, match="line 3 has no reading"):
        read(tmp_path, 'a\n1.5\n""\n2\n3\n""\n4\n', fold=2)


def test_whole_measurements_the_size_of_day_numbers_are_kept(tmp_path):
    counts = np.random.default_rng(0).integers(32_700, 32_900, (2400, 2))
    text = "left,right\n" + "".join(f"{left},{right}\n" for left, right in counts)
    np.testing.assert_array_equal(read(tmp_path, text, fold=24), counts.reshape(100, 24, 2))


@pytest.mark.parametrize("option", [{"fold": 0}, {"decimal": ";"}, {"date_order": "dym"}, {"state_shape": 2}])
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        read(tmp_path, "a,b\n1.5,2\n", **option)


def test_one_long_number_far_down_keeps_its_digits(tmp_path):
    states = read(tmp_path, "0.5\n" * 7001 + "0.0000000000000012345678\n" + "0.5\n" * 7000)
    assert states[7001, 0] == 1.2345678e-15


def test_one_cell_far_down_settles_the_decimal_mark(tmp_path):
    states = read(tmp_path, "a\tb\n" + "1,250\t2\n" * 5000 + "0,5\t3\n" + "1,250\t2\n" * 5000)
    assert states[[0, 5000]].tolist() == [[1.25, 2], [0.5, 3]]


def test_gzipped_tables(tmp_path, monkeypatch):
    path = tmp_path / "states.TSV.gz"
    path.write_bytes(gzip.compress(b"Gains\r\n\r\na\tb\r\n" + b"1,5\t-2\r\n" * 5000))
    assert read_states(path).tolist() == [[1.5, -2]] * 5000
    monkeypatch.setattr("doqjax.files.safety.MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="more than the limit"):
        read_states(path)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(ValueError, match="cannot read .*ended before"):
        read_states(path)


def test_workbooks(tmp_path):
    body = [[None, datetime.date(2025, 2, 3 + day), *row] for day, row in enumerate(TABLE)]
    table = [["Site 3"], [], [None, "Date", "a", "b"], *body, [None, "Total", 4.75, 9.5]]
    path = workbook(tmp_path / "one.xlsx", notes=[["Measured in", 2025]], loads=table)
    assert read_states(path).tolist() == TABLE
    assert read_states(path, variable="B").tolist() == [[-2], [4.5], [7]]
    path = workbook(tmp_path / "two.xlsx", north=table, south=[[1.234], [1e-19 / 3]])
    assert read_states(path, sheet="South").ravel() == pytest.approx([1.234, 1e-19 / 3], rel=1e-15, abs=0)
    for sheet, message in [(None, "north.*south.*sheet="), ("east", "no sheet 'east'")]:
        with pytest.raises(ValueError, match=message):
            read_states(path, sheet=sheet)


def test_a_workbook_folds_by_its_dates_and_times(tmp_path):
    readings = [[datetime.date(2025, 2, d), datetime.time(h), d + h / 100] for d in (4, 3) for h in (18, 12, 6, 0)]
    days = read_states(workbook(tmp_path / "m.xlsx", loads=[["day", "start", "kwh"], *readings]), fold=4)
    assert days.tolist() == [[3, 3.06, 3.12, 3.18], [4, 4.06, 4.12, 4.18]]


def test_a_workbooks_numbers_keep_their_values_beside_text_with_commas(tmp_path):
    path = workbook(tmp_path / "m.xlsx", loads=[["a", "b"], [1.234, "2,5"], [2.345, "1.003,5"]])
    assert read_states(path, decimal=",").tolist() == [[1.234, 2.5], [2.345, 1003.5]]


def test_a_workbooks_row_of_errors_does_not_vanish(tmp_path):
    path = workbook(tmp_path / "m.xlsx", loads=[["a", "b"], [1.5, 2], ["#DIV/0!", "#N/A"], [2.5, 3]])
    with pytest.raises(ValueError, match="line 3, column a, is empty or NaN"):
        read_states(path)


def test_broken_and_huge_workbooks_are_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "m.xlsx"
    book.active["A1"] = book.active["XFD1000000"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="more than the limit"):
        read_states(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("note.txt", "hello")
    with pytest.raises(ValueError, match="not a whole workbook"):
        read_states(path)
