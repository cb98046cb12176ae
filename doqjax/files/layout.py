"""Finds where the table in a text file or workbook starts, and has pandas parse all of it."""

import csv
import gzip
import io
import itertools
import mmap
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from doqjax.files import safety
from doqjax.files.cells import EMPTY, LABEL, SUMMARY, decimal_mark, kind_of, to_number
from doqjax.files.safety import PathLike, check_size, check_zip

Bytes = bytes | mmap.mmap

_SAMPLED_LINES = 100
_NO_SEPARATOR, _NO_MARK = "\x1f", "\x1e"  # No file has these, so they stand for no separator and no decimal mark.
_VALUES = ("number", "time", "broken")
# A spreadsheet's errors start with # too, and so does a header whose first name is #.
_COMMENT = re.compile(rb'^(?:\xef\xbb\xbf)?[ \t]*(?:"?#(?![A-Z/0]+[!?]|N/A|#*"?[,;\t|])|%(?![,;\t|])).*', re.MULTILINE)
_QUOTED = re.compile(rb'(?:^|(?<=[,;\t|]))"[^"]*"(?=[,;\t|\n])')
_UNIT = re.compile(r"[\[(].*[\])]|[-=:%]*|units?|[µumkMG]?(Wh?|VA?|A|s|Hz|m|g|J|varh?)|dBm?|°.|h|min", re.IGNORECASE)


class Table(NamedTuple):
    frame: pandas.DataFrame  # The rows under the header, indexed by their lines. Columns go by position.
    headers: list[list[str]]  # The rows that could name the columns, with the likeliest first.
    separator: str
    decimal: str | None  # If None, numbers with a point or a comma are still text.
    decimal_given: bool


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _NoTable(ValueError):
    pass


def read_table(path: PathLike, header: bool | None, decimal: str | None, sheet: str | None) -> Table:
    suffix = Path(path).suffix.lower()
    if suffix == ".xlsx":
        return _read_workbook(path, header, decimal, sheet)
    is_plain = suffix != ".gz" and Path(path).is_file() and Path(path).stat().st_size > 0
    data = _mapped(path) if is_plain else _unpack(path) if suffix == ".gz" else Path(path).read_bytes()
    if data.find(b"\r") >= 0:
        data = bytes(data).replace(b"\r\n", b"\n")
        is_plain, data = is_plain and b"\r" not in data, data.replace(b"\r", b"\n")
    try:
        return _parse(data, header, decimal, path=path if is_plain else None)
    except (_NoTable, csv.Error) as error:
        reason = "it is not text in UTF-8; save it as that" if data.find(b"\0") >= 0 else str(error)
        raise ValueError(reason) from error


def _mapped(path: PathLike) -> Bytes:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _unpack(path: PathLike) -> bytes:
    with gzip.open(path) as file:
        check_size(path, file.seek(safety.MAX_BYTES + 1))  # Seeking unpacks without keeping anything.
        file.seek(0)
        return file.read()


def _read_workbook(path: PathLike, header: bool | None, decimal: str | None, sheet: str | None) -> Table:
    check_zip(path)
    try:
        # openpyxl warns about styles and other parts that hold no numbers.
        with warnings.catch_warnings(action="ignore"), pandas.ExcelFile(path, engine="openpyxl") as book:
            names = [name for name in book.sheet_names if sheet is None or name.casefold() == sheet.casefold()]
            if not names:
                raise ValueError(f"it has no sheet {sheet!r}; its sheets are {book.sheet_names}")
            for name in names:  # pandas fills in the whole rectangle up to the last cell.
                check_size(path, 8 * (book.book[name].max_row or 1) * (book.book[name].max_column or 1))
            frames = book.parse(names, header=None, dtype=object, na_filter=False)
    except (KeyError, SyntaxError) as error:
        raise ValueError(f"it is not a whole workbook ({error})") from error
    counts = {name: (frame.map(kind_of) == "number").to_numpy().sum() for name, frame in frames.items()}
    filled = [name for name in names if counts[name] > 1] or names[:1]
    if len(filled) > 1:
        raise ValueError(f"its sheets {filled} all hold numbers; choose one with sheet= (--sheet)")
    # A number is spelled with the mark of those stored as text. pandas gives NaN for a cell with an error.
    cells = frames[filled[0]].to_numpy(object, na_value="#N/A")
    rows = ([str(c).replace(".", decimal or ".") if isinstance(c, float) else c for c in row] for row in cells)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return _parse(text.getvalue().encode(), header, decimal, ",")


def _parse(
    data: Bytes, header: bool | None, decimal: str | None, separator: str | None = None, path: PathLike | None = None
) -> Table:
    """Lines from all over the file tell how to split it. What each column holds is judged later, from all of it.

    `path` names a file with the same lines as `data`.
    """
    commented = data
    if (data.find(b"#") >= 0 or data.find(b"%") >= 0) and _COMMENT.search(data):
        data = _COMMENT.sub(b"", data)
    lines = _sample(data)
    separator = separator or _separator(lines)
    sample = [row.cells for row in _rows(lines, separator) if any(kind_of(cell) in _VALUES for cell in row.cells)]
    sample = sample[len(sample) // 3 :]  # The top may be titles and settings.
    columns = [Counter(map(kind_of, cells)) for cells in itertools.zip_longest(*sample, fillvalue="")]
    usual = [max((*_VALUES, "text"), key=counts.__getitem__) if counts.keys() - {"empty"} else "" for counts in columns]
    width = max(statistics.multimode(map(len, sample)), default=0)
    kinds = {at: kind for at, kind in enumerate(usual[:width]) if kind in _VALUES}
    if not kinds:
        raise _NoTable("it holds no table of numbers")

    above, body = _top(_rows(_decoded(_raw_lines(data)), separator), kinds, width, header)
    headers = _headers(above, kinds) or _commented_header(commented, body[0].line, separator, width)
    if not headers:
        title = above[-1] if above and above[-1].line == body[0].line - 1 else None
        if separator in ", " and _is_one_column(
            sample + [row.cells for row in body], separator, above, header, decimal
        ):
            return _parse(commented, header, decimal, _NO_SEPARATOR, path)
        if header or (header is None and _is_header([row.cells for row in body], kinds)):
            headers, above, body = [body[0].cells], body[:1], body[1:]
        elif title and header is None:
            headers = _short_header(title, body, separator, width)
    if not body:
        raise ValueError("it has a header and no rows")
    if separator == " ":  # Names with spaces in them do not line up with the columns.
        headers = [names for names in headers if len(names) == width]

    cells = [cell for row in sample for cell in row]
    mark = decimal or decimal_mark(cells) or ("." if separator == "," and "." in "".join(cells) else None)
    width = max(width, len(headers[0]) if headers else 0)
    names, text = range(max(width, len(columns)) + 1), "".join(lines)
    # One column keeps a NaN as text, which tells a row of them from an empty row.
    missing = {at: [""] if at == min(kinds) else [*EMPTY, "NaN", "NA", "N/A", "NULL"] for at in names}
    frame = _frame(
        data, path if data is commented else None, body[0].line, width, names=names,
        sep=r"\s+" if separator == " " else separator,
        decimal=mark or _NO_MARK, skipinitialspace=separator + " " in text, na_values=missing, keep_default_na=False,
        **_precision(data, text, mark),
    )  # fmt: skip
    return Table(frame, headers, separator, mark, decimal is not None)


def _raw_lines(data: Bytes, skip: int = 0) -> Iterator[bytes]:
    """The lines. After the first four, each line that is shorter than `skip` is followed by a gap of about that."""
    start = 0
    for count in itertools.count(1):
        end = data.find(b"\n", start) + 1 or len(data)
        if start >= end:
            return
        yield data[start:end]
        start = (data.find(b"\n", end + skip) + 1 or len(data)) if count > 3 and skip > end - start else end


def _decoded(lines: Iterable[bytes]) -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace") for line in lines)


def _sample(data: Bytes) -> list[str]:
    lines = _raw_lines(data, len(data) // _SAMPLED_LINES if len(data) > 2**12 else 0)
    # A line with an odd number of quotes is part of a cell with a line break.
    return list(_decoded(line if line.count(b'"') % 2 == 0 else line.replace(b'"', b"") for line in lines))


def _rows(lines: Iterable[str], separator: str) -> Iterator[_Row]:
    """The rows that hold anything, each with the line that it starts on."""
    spaced = (" ".join(line.split()) for line in lines) if separator == " " else lines
    reader, line = csv.reader(spaced, delimiter=separator, skipinitialspace=True), 1
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield _Row(line, cells)
        line = reader.line_num + 1


def _separator(lines: list[str]) -> str:
    """The first that splits most rows. A comma may be a decimal mark, and a space part of a date or a number."""
    lines = [line for line in lines if re.search(r"\d", line)]
    lines = lines[len(lines) // 3 :]
    for separator in ";\t| ,":
        rows = [row.cells for row in _rows(lines, separator) if len(row.cells) > 1]
        if separator == " ":
            rows = [row for row in rows if all(kind_of(c) == "number" or "," not in c for c in row)]
            rows = [row for row in rows if all(kind_of(c) in ("number", "time", "empty") for c in row[1:])]
        if 2 * sum(any(kind_of(cell) in _VALUES for cell in row) for row in rows) >= max(len(lines), 1):
            return separator
    return _NO_SEPARATOR


def _kinds(cells: list[str], kinds: dict[int, str]) -> tuple[list[str], int]:
    """What a row holds in the columns of values, and in how many of them that is the usual thing."""
    found = [kind_of(cells[at]) if at < len(cells) else "empty" for at in kinds]
    return found, sum(kind == usual for kind, usual in zip(found, kinds.values(), strict=True))


def _is_names(cells: list[str], kinds: dict[int, str]) -> bool:
    found, usual = _kinds(cells, kinds)
    over_times = ("text", "time") in zip(found, kinds.values(), strict=True) and not SUMMARY.fullmatch(cells[0])
    return found[-1] != "empty" and (not usual or over_times or bool(LABEL.fullmatch(cells[0])))


def _settings(head: list[_Row], kinds: dict[int, str]) -> list[_Row]:
    """The pairs of a name and a value above an empty line and the header. They may look just like data."""
    for at, row in enumerate(head):
        if at and head[at - 1].line + 1 < row.line and _is_names(row.cells, kinds):
            return head[:at]
        if kind_of(row.cells[0]) != "text" or any(row.cells[2:]):
            break
        if _is_names(row.cells, kinds) and all(kind_of(cell) == "text" for cell in row.cells[:2]):
            break
    return []


def _top(rows: Iterator[_Row], kinds: dict[int, str], width: int, header: bool | None) -> tuple[list[_Row], list[_Row]]:
    """The rows above the data, and its first few rows. A damaged row counts as data, so that it is reported."""
    head = list(itertools.islice(rows, _SAMPLED_LINES))
    top = _settings(head, kinds)
    rows = itertools.chain(head[len(top) :], rows)
    for row in rows:
        top.append(row)
        found, usual = _kinds(row.cells, kinds)
        if 2 * usual > len(kinds) and "text" not in found and not _is_names(row.cells, kinds):
            break
    start = len(top) - 1
    if named := [at for at, row in enumerate(top) if _is_names(row.cells, kinds)]:
        start = named[-1] + 1
        while not header and start - 2 in named and top[start - 2].line + 1 == top[start - 1].line:
            found, usual = _kinds(top[start - 1].cells, kinds)
            if not (usual or "broken" in found or len(kinds) == 1 < width) or _is_units(top[start - 1].cells):
                break
            start -= 1
    else:
        while start:
            found, usual = _kinds(top[start - 1].cells, kinds)
            joined = top[start - 1].line + 1 == top[start].line and len(top[start - 1].cells) >= width
            if not usual or ("text" in found and not joined):
                break
            start -= 1
    return top[:start], top[start:] + list(itertools.islice(rows, 3))


def _is_units(cells: list[str]) -> bool:
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) >= len(cells) and not any(map(LABEL.fullmatch, cells))


def _headers(above: list[_Row], kinds: dict[int, str]) -> list[list[str]]:
    """The rows of names, from the nearest up. A row of units gives way to the row just above it."""
    rows = [row for row in reversed(above) if _is_names(row.cells, kinds)]
    if len(rows) > 1 and rows[1].line + 1 == rows[0].line and _is_units(rows[0].cells):
        rows[:2] = rows[1::-1]
    return [row.cells for row in rows]


def _commented_header(data: Bytes, start: int, separator: str, width: int) -> list[list[str]]:
    """The names in a comment just above the data, as `numpy.savetxt` writes them."""
    lines = itertools.islice(_decoded(_raw_lines(data)), max(start - 2, 0), start - 1)
    rows = [row.cells for row in _rows((line[1:] for line in lines if line[0] in "#%"), separator)]
    return [row for row in rows if len(row) == width > 1 and all(kind_of(cell) == "text" for cell in row)]


def _short_header(title: _Row, body: list[_Row], separator: str, width: int) -> list[list[str]]:
    """R writes no name over its row names. In other files, too few names are a sign of commas inside numbers."""
    if len(title.cells) == width - 1 > 1 and [row.cells[0] for row in body] == list("1234"[: len(body)]):
        return [["", *title.cells]]
    if separator == "," and 1 < len(title.cells) < width and "number" not in map(kind_of, title.cells):
        raise ValueError(
            f"line {title.line} has {len(title.cells)} names for {width} columns: put numbers with commas in quotes, "
            "or pass header=False (--no-header) if it is a title"
        )
    return []


def _is_one_column(
    rows: list[list[str]], separator: str, above: list[_Row], header: bool | None, decimal: str | None
) -> bool:
    """Whether rows such as 1,5 are single numbers, and not pairs."""
    if max(map(len, rows)) == 1 or not all(kind_of(separator.join(row)) == "number" for row in rows):
        return False
    if decimal == separator or any(len(row) == 1 or re.match(r"0\d|\d{17}|\d{3,}[eE]", row[1]) for row in rows):
        return True
    named = bool(above) and not above[-1].cells[0].startswith("sep=")
    if named and header is None:
        raise ValueError(
            f"{separator.join(rows[0])!r} may be one number under a header (pass header=True), "
            "or two under a title (header=False)"
        )
    # Decimals are written to one length, or without closing zeros. Anything else proves that the rows are pairs.
    fractions = [row[1] for row in rows]
    possible = len(set(map(len, fractions))) == 1 or not any(re.fullmatch(r"\d+0", cell) for cell in fractions)
    if separator == "," and possible and not named and header is None and decimal is None:
        raise ValueError(
            f"{','.join(rows[0])!r} may be one number or two: "
            'pass decimal="," for one, or decimal="." for two (--decimal)'
        )
    return named and bool(header)


def _is_header(rows: list[list[str]], kinds: dict[int, str]) -> bool:
    """Whether the first row, though of numbers, names the columns."""
    top, corners = rows[0], [row[0] for row in rows[1:4]]
    over_index = corners in (["0", "1", "2"][: len(corners)], ["1", "2", "3"]) or kinds.get(0) != "number"
    counting = any(top == [str(start + i) for i in range(len(top))] for start in (0, 1)[: len(top) - 1])
    fractions = any(re.search(r"\d[.,]\d", cell) for row in rows[1:] for cell in row)
    if (not top[0] and corners and all(corners) and over_index) or (counting and fractions):
        return True
    numbers = [[c.replace(",", ".") for at, c in enumerate(row) if kinds.get(at) == "number"] for row in rows[:3]]
    steps = [np.diff([to_number(cell, ".", False) for cell in row]) for row in numbers]
    even = [len(step) > 2 and step[0] != 0 and np.allclose(step, step[0]) for step in steps]
    years = fractions and len(numbers[0]) > 1 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers[0])
    if years or (even[0] and len(even) > 1 and not any(even[1:])):
        raise ValueError("its first row may be numbers that name the columns: pass header=True or False (--header)")
    return False


def _precision(data: Bytes, sample: str, decimal: str | None) -> dict[str, Any]:
    """Before version 3.1, pandas keeps only 17 digits by default, and counts leading zeros among them."""
    if tuple(map(int, pandas.__version__.split(".")[:2])) >= (3, 1):
        return {}
    zeros = 4 * np.flatnonzero(np.frombuffer(data, "u4", len(data) // 4) == int.from_bytes(b"0000"))
    if not re.search(r"\d{14}", sample) and not any(
        b"0000000" in data[max(at - 3, 0) : at + 7] for at in map(int, zeros)
    ):
        return {}
    # Its exact parser is slow, and takes a point for the decimal mark whatever it is told.
    return {"float_precision": "round_trip" if decimal == "." else "legacy"}


def _frame(data: Bytes, path: PathLike | None, start: int, width: int, **options: Any) -> pandas.DataFrame:
    """The rows from line `start` on. Cells beyond `width` are an error."""
    top = list(itertools.islice(_raw_lines(data), start - 1))
    # pandas uses all the cores only on a named file. It skips rows there, which an open quote makes longer than lines.
    file: Any
    if path and not any(b'"' in _QUOTED.sub(b"", line) for line in top):
        file, options = Path(path).absolute(), options | {"skiprows": len(top)}
    else:
        file = io.BytesIO(data)
        file.seek(sum(map(len, top)))
    # pandas types each stretch of a long column apart, so numbers and text may mix.
    with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
        warnings.simplefilter("error", pandas.errors.ParserWarning)
        try:
            frame = pandas.read_csv(
                file, header=None, index_col=False, skip_blank_lines=False, encoding_errors="replace", **options
            )
        except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
            if "EOF inside string" in str(error):
                raise ValueError("a quote is opened and never closed") from error
            line = int(found[1]) if (found := re.search(r"line (\d+)", str(error))) else 1
            raise ValueError(f"line {start + line - 1} has more than {width} cells") from error
    frame.index += start
    for line, extra in frame.iloc[:, width:].dropna(how="all").iterrows():
        if any(kind_of(cell) != "empty" for cell in extra):
            raise ValueError(f"line {line} has more than {width} cells")
    return frame.iloc[:, :width]
