"""What one cell of a table holds, and what a column's name says."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

EMPTY = ("", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat")

_REAL = r"(\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?"
_COMPLEX = rf"[-+−]?{_REAL}( ?[-+−] ?{_REAL})?[ij]"
_GROUPED = r"[-+−]?[1-9]\d{0,2}(?P<mark>[,.'’\s])\d{3}((?P=mark)\d{3})*(?P<fraction>(?!(?P=mark))[.,]\d+)?"
_NUMBER = re.compile(rf"[-+−]?({_REAL}|inf(inity)?)|{_COMPLEX}|\({_COMPLEX}\)|{_GROUPED}", re.IGNORECASE)
_DATE = r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(\d{4}|\d\d)|\d{4}-\d\d$|\d{8}T\d{4,6}"
_WORDY_DATE = r"\d\d?\W{0,2}[^\W\d]{3,}\W{0,2}(\d{4}|\d\d)|[^\W\d]{3,9}\W{1,2}\d\d?\w{0,2}\W{1,2}\d{4}"
_TIME = re.compile(rf"(?:[^\W\d]+\W+)?(?:{_DATE}|{_WORDY_DATE})(?!\d)|.*\d:\d\d|\d\d?(h\d\d| ?[ap]m)$", re.IGNORECASE)
_LIKE_A_NUMBER = re.compile(r"[(<>≤≥~≈]? ?[-+−–]?[$€£]? ?[.,]?\d|#[A-Z/0]+[!?]|#+$")

LABEL = re.compile(r"#|unnamed: 0|index|idx|id|row|sample|date|day|time|datetime|timestamp", re.IGNORECASE)
TOTAL = re.compile(r"(.*\W)?(sub)?totals?(\W.*)?|\W*sum\W*", re.IGNORECASE)
SUMMARY = re.compile(rf"{TOTAL.pattern}|\W*(mean|average|avg|median|std|count|m(in|ax)(imum)?)\W*", re.IGNORECASE)


def kind_of(cell: Any) -> str:
    """One of "empty", "number", "time", "text", and "broken" for a number with something wrong, such as a unit."""
    text = str(cell).strip()
    if text.lower() in EMPTY:
        return "empty"
    if _NUMBER.fullmatch(text):
        return "number"
    return "time" if _TIME.match(text) else "broken" if _LIKE_A_NUMBER.match(text) else "text"


def words(name: str) -> set[str]:
    """The words of a name such as meterID or Time (s), in lower case."""
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most of these numbers prove to be the decimal one. 1,234 proves nothing."""
    marks = []
    for cell in filter(_NUMBER.fullmatch, cells):
        if grouped := re.fullmatch(_GROUPED, cell):
            marks += [grouped["fraction"][0]] if grouped["fraction"] else []
        else:
            marks += re.findall("[.,]", cell)
    return max(".,", key=marks.count) if marks else None


def to_number(cell: Any, decimal: str, certain: bool) -> float | complex:
    """The cell's number, or NaN. The other mark separates thousands if `certain`, or if both are in the cell."""
    if type(cell) in (int, float):
        return float(cell)
    text, other = str(cell).strip().replace("−", "-"), "," if decimal == "." else "."
    if not _NUMBER.fullmatch(text):
        return np.nan
    grouped = re.fullmatch(_GROUPED, text)
    if grouped and grouped["mark"] != decimal and (certain or grouped["fraction"] or grouped["mark"] != other):
        text = text.replace(grouped["mark"], "")
    if other in text or (grouped and text.count(decimal) > 1):
        return np.nan
    text = text.replace(" ", "").replace(",", ".")
    return complex(re.sub(r"[iI](?=\)?$)", "j", text)) if text[-1] in "iIjJ)" else float(text)
