"""Cells to numbers, as meters, pandas and spreadsheets spell them."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

MISSING = (
    *("", "-", "?", "NA", "N/A", "NaN", "<NA>", "null", "None"),
    *("#N/A", "#DIV/0!", "#NAME?", "#NUM!", "#VALUE!"),
)
"""Cells that hold no value, in any letter case. A spreadsheet makes `#NAME?` of `-Infinity`."""

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_SPELLINGS = {"^true$": "1", "^false$": "0", "\u2212": "-", "\u221e": "inf"}
_OTHER_MARK = {".": ",", ",": "."}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most of these cells must be using. `1,234` and `1.234` could be using either."""
    votes = dict.fromkeys(_OTHER_MARK, 0)
    for cell in {cell.strip() for cell in cells if "." in cell or "," in cell}:
        fitting = [mark for mark in votes if re.fullmatch(_written_with(mark), cell)]
        if len(fitting) == 1:
            votes[fitting[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def as_numbers(cells: pa.Array, mark: str | None) -> tuple[pa.Array, pa.Array]:
    """Text as float64, and which cells are neither a number nor missing. Those are null too."""
    distinct = cells.fill_null("").dictionary_encode()
    text = pc.utf8_lower(pc.utf8_trim_whitespace(distinct.dictionary))
    missing = pc.is_in(text, pa.array([cell.lower() for cell in MISSING]))
    for pattern, replacement in _SPELLINGS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    if mark is not None:
        plain = pc.replace_substring(pc.replace_substring(text, _OTHER_MARK[mark], ""), mark, ".")
        fits = pc.match_substring_regex(text, f"^{_written_with(mark)}$")
        text = pc.if_else(fits, plain, pc.if_else(pc.match_substring(text, _OTHER_MARK[mark]), "", text))
    valid = pc.match_substring_regex(text, _NUMBER)
    numbers = pc.if_else(valid, text, None).cast(pa.float64())
    return numbers.take(distinct.indices), pc.invert(pc.or_(valid, missing)).take(distinct.indices)


def not_a_number(place: str, column: str, cell: str) -> str:
    """The message for a cell that `as_numbers` refused."""
    start = f"{place}: column {column!r} holds {cell[:40]!r}"
    if re.fullmatch(r"\s*[+-]?\d[\d.,\s']*", cell):
        return (
            f"{start}, whose decimal mark is unclear. Save numbers with a point and no thousands separator."
        )
    return f"{start}, which is not a number. Correct the cell or empty it."


def _written_with(mark: str) -> str:
    decimal, thousands = re.escape(mark), re.escape(_OTHER_MARK[mark])
    return rf"[+-]?([1-9]\d?\d?({thousands}\d\d\d)+|\d*)({decimal}\d+)?([eE][+-]?\d+)?"
