"""A file's bytes, decompressed within a limit."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from datamodules.errors import InputError

MOST_EXPANSION = 500
"""How many times its own size a file may unpack to. Real flow tables reach about 30."""
FREE_BYTES = 1 << 28
"""What any file may unpack to."""

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (
    *(EOFError, NotImplementedError, OSError, UnicodeDecodeError),
    *(pa.ArrowException, csv.Error, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def open_bytes(file: Path) -> IO[bytes]:
    """A file's bytes, decompressed as its name says."""
    packed = file.open("rb")
    opener = _OPENERS.get(file.suffix.lower())
    return packed if opener is None else io.BufferedReader(_Unpacked(str(file), packed, opener(packed)))


def check_expansion(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_BYTES, MOST_EXPANSION * packed):
        raise InputError(
            f"{name} unpacks to over {MOST_EXPANSION} times its size, which no real data does. "
            "If you trust it, give it as a plain file."
        )


@contextmanager
def naming_damage(name: str) -> Iterator[None]:
    """Turn a parser's or decompressor's complaint into one that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{name} cannot be read: {str(error)[:300]}") from error


class _Unpacked(io.RawIOBase):
    def __init__(self, name: str, packed: IO[bytes], stream: io.BufferedIOBase) -> None:
        self.name, self._packed, self._stream = name, packed, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with naming_damage(self.name):
            count = self._stream.readinto(buffer)
        if self._packed.seekable():
            check_expansion(self.name, self._stream.tell(), self._packed.tell())
        return count

    def close(self) -> None:
        self._stream.close()
        self._packed.close()
        super().close()
