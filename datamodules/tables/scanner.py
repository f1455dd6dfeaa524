"""A compiled pass over plain delimited rows.

Flow tables are mostly short numbers, on which the general parsers of pandas and pyarrow spend several times
as long. This one converts only what it can convert exactly, and gives up on a block that is not plain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_FEED, _RETURN, _QUOTE, _MINUS, _ZERO = b'\n\r"-0'
# Up to here the digits and the power of ten are exact doubles, so their quotient is correctly rounded.
_MOST_DIGITS = 15
_POWERS = np.array([float(10**power) for power in range(_MOST_DIGITS + 1)])
_UNWANTED = -1
_ONE = np.uint64(1)  # unsigned places spare each index a check for its sign


class Scanned(NamedTuple):
    """A block's chosen cells.

    Attributes:
        numbers: [column, row], NaN where a cell is empty or is in `others`.
        texts: Each text column, as bytes.
        others: The cells of number columns that are not short decimals, as bytes.
        places: The column and row of each of those in `numbers`.
    """

    numbers: NDArray[np.float64]
    texts: list[pa.Array]
    others: pa.Array
    places: tuple[NDArray[np.int32], NDArray[np.int32]]


def scan(
    data: bytes, delimiter: str, mark: str, width: int, numbers: Sequence[int], texts: Sequence[int]
) -> Scanned | None:
    """Nothing, if a row is not `width` cells long or a quoted cell holds a quotation mark or a line break."""
    content = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8)
    slots = np.full(width, _UNWANTED)
    slots[[*numbers, *texts]] = np.arange(len(numbers) + len(texts))
    returns = np.count_nonzero(content == _RETURN) if _RETURN in data else 0
    most = int(min(max(np.count_nonzero(content == _FEED), returns + 1), len(content) // width))
    values = np.empty((len(numbers), most))
    spans = np.empty((len(texts), most, 2), np.int32)
    others = np.empty((len(numbers) * most, 4), np.int32)
    rows, count = _scan(
        content, ord(delimiter), -1 if mark == delimiter else ord(mark), slots, values, spans, others
    )
    if rows < 0:
        return None
    return Scanned(
        values[:, :rows],
        [_cells(content, column[:rows]) for column in spans],
        _cells(content, np.ascontiguousarray(others[:count, :2])),
        (others[:count, 2], others[:count, 3]),
    )


def _cells(content: NDArray[np.uint8], spans: NDArray[np.int32]) -> pa.Array:
    return pa.Array.from_buffers(
        pa.binary(), len(spans), [None, *map(pa.py_buffer, _gathered(content, spans))]
    )


@numba.njit(cache=True, nogil=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _scan(
    content: NDArray[np.uint8],
    delimiter: int,
    mark: int,
    slots: NDArray[np.int64],
    values: NDArray[np.float64],
    spans: NDArray[np.int32],
    others: NDArray[np.int32],
) -> tuple[int, int]:
    """Fill the three arrays, and count the rows and `others`. The last line feed ends every inner loop."""
    place: Any = np.uint64(0)
    whole: Any
    short: Any
    row = count = 0
    while place < len(content):
        if content[place] == _FEED or content[place] == _RETURN:
            place += _ONE
            continue
        if row == values.shape[1]:
            return -1, 0
        for column in range(len(slots)):
            start, negative = place, content[place] == _MINUS
            if negative:
                place += _ONE
            first, whole, decimals = place, 0, 0
            while np.uint8(content[place] - _ZERO) < 10:
                whole, place = whole * 10 + (np.int64(content[place]) - _ZERO), place + _ONE
            digits = np.int64(place - first)
            if content[place] == mark:
                place += _ONE
                while np.uint8(content[place] - _ZERO) < 10:
                    whole, place = whole * 10 + (np.int64(content[place]) - _ZERO), place + _ONE
                    decimals += 1
            end, short = place, 0 < digits + decimals <= _MOST_DIGITS
            if content[place] != delimiter and content[place] != _FEED and content[place] != _RETURN:
                quoted, short = content[start] == _QUOTE, False
                start, closing = (start + _ONE, _QUOTE) if quoted else (start, delimiter)
                place = start
                while content[place] != closing and content[place] != _FEED and content[place] != _RETURN:
                    place += _ONE
                end = place
                if quoted:
                    if content[place] != _QUOTE:
                        return -1, 0
                    place += _ONE
            slot = slots[column]
            if slot >= len(values):
                spans[slot - len(values), row, 0], spans[slot - len(values), row, 1] = start, end
            elif slot != _UNWANTED and short:
                value = whole / _POWERS[decimals] if decimals else float(whole)
                values[np.uint64(slot), np.uint64(row)] = -value if negative else value
            elif slot != _UNWANTED:
                values[slot, row] = np.nan
                if end > start:
                    others[count, 0], others[count, 1], others[count, 2], others[count, 3] = (
                        start,
                        end,
                        slot,
                        row,
                    )
                    count += 1
            if content[place] == delimiter:
                place += _ONE
            elif column < len(slots) - 1:
                return -1, 0
        if content[place] != _FEED and content[place] != _RETURN:
            return -1, 0
        row += 1
    return row, count


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _gathered(
    content: NDArray[np.uint8], spans: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """The offsets and bytes of an Arrow array of these spans."""
    offsets = np.zeros(len(spans) + 1, np.int32)
    for cell in range(len(spans)):
        offsets[cell + 1] = offsets[cell] + spans[cell, 1] - spans[cell, 0]
    joined = np.empty(offsets[-1], np.uint8)
    for cell in range(len(spans)):
        for step in range(spans[cell, 1] - spans[cell, 0]):
            joined[offsets[cell] + step] = content[spans[cell, 0] + step]
    return offsets, joined
