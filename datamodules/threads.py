"""Work in pieces on every core, for numpy and pyarrow calls that release the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_MOST_THREADS = 16  # each holds a piece in memory


def in_threads(
    work: Callable[[Piece], Result], pieces: Iterable[Piece], threads: int | None = None
) -> Iterator[Result]:
    """`map`, a few pieces ahead. By default `OMP_NUM_THREADS` sets the number of threads."""
    threads = min(threads or pa.cpu_count(), _MOST_THREADS)
    if threads == 1:
        yield from map(work, pieces)
        return
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            waiting.append(pool.submit(work, piece))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def slices(length: int, size: int) -> list[slice]:
    """Consecutive slices that cover a length."""
    return [slice(start, start + size) for start in range(0, length, size)]
