"""Tables in files, folders and archives, read in batches of bounded size."""

import bz2
import csv
import gzip
import lzma
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from datamodules.errors import InputError

BLOCK_BYTES = 1 << 22
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TABLE_NAME = re.compile(r"\.(csv|tsv)(\.(gz|bz2|xz))?$|\.(parquet|zip)$", re.IGNORECASE)
_DAMAGE = (pa.ArrowException, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class Table(ABC):
    """One table. Columns are addressed by their place in `columns`, since names can repeat."""

    name: str
    columns: list[str]

    @abstractmethod
    def holds_numbers(self, column: int) -> bool:
        """Whether the column's first values are all numbers."""

    @abstractmethod
    def batches(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        """The chosen columns, as float64 (null where empty) and as text."""

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause = re.sub(r"CSV column #(\d+)", lambda m: f"column {self.columns[int(m[1])]!r}", str(error))
            raise InputError(f"{self.name} cannot be read: {cause[:300]}") from error


class CsvTable(Table):
    """Delimited text."""

    def __init__(self, name: str, opener: Callable[[], IO[bytes]]) -> None:
        self.name, self._open, self._header_lines = name, opener, 1
        with self._naming_damage(), opener() as stream:
            lines = stream.read(1 << 18).decode("utf-8-sig", errors="replace").splitlines()
        if not lines:
            raise InputError(f"{name} is empty.")
        self._delimiter = max(",;\t", key=lines[0].count)
        header, *self._sample = csv.reader(lines[:-1] or lines, delimiter=self._delimiter)
        self.columns = [cell.strip() for cell in header]

    def name_columns(self, names: Sequence[str]) -> None:
        """Give names to a file that has no header, so that its first line is a row."""
        self.columns, self._header_lines = list(names), 0

    def holds_numbers(self, column: int) -> bool:
        cells = {row[column].strip() for row in self._sample if len(row) == len(self.columns)}
        try:
            for cell in cells - {"", self.columns[column]}:
                float(cell)
        except ValueError:
            return False
        return True

    def batches(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        types = {str(i): pa.float64() for i in numbers} | {str(i): pa.binary() for i in texts}
        names = [str(i) for i in range(len(self.columns))]
        with self._naming_damage(), self._open() as stream:
            for batch in pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=names, skip_rows=self._header_lines, block_size=BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=["", " ", "NA", "null"]
                ),
            ):
                yield {i: batch[str(i)] for i in numbers} | {i: _decoded(batch[str(i)]) for i in texts}


class ParquetTable(Table):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        with self._naming_damage():
            self._schema = pyarrow.parquet.read_schema(path)
        self.columns = [name.strip() for name in self._schema.names]

    def holds_numbers(self, column: int) -> bool:
        kind = self._schema.types[column]
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))

    def batches(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[dict[int, pa.Array]]:
        with self._naming_damage(), pyarrow.parquet.ParquetFile(self._path) as file:
            for batch in file.iter_batches():
                yield {i: batch.column(i).cast(pa.float64(), safe=False) for i in numbers} | {
                    i: batch.column(i).cast(pa.string()).fill_null("") for i in texts
                }


def open_tables(path: Path) -> list[Table]:
    """The tables in a file, or in every CSV, ZIP and Parquet file below a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = [path] if not path.is_dir() else sorted(path.rglob("*"))
    if path.is_dir():
        files = [file for file in files if file.is_file() and _is_table(file.relative_to(path))]
    tables = [table for file in files for table in _tables_in(file)]
    if not tables:
        raise InputError(f"{path} holds no CSV or Parquet file.")
    return tables


def open_bytes(file: Path) -> IO[bytes]:
    """A file's bytes, decompressed as its name says."""
    stream: IO[bytes] = _OPENERS.get(file.suffix.lower(), open)(file, "rb")
    return stream


def _is_table(path: Path) -> bool:
    # Hidden and underscored names are the leavings of Spark, macOS and notebooks.
    return bool(_TABLE_NAME.search(path.name)) and not any(part[0] in "._" for part in path.parts)


def _tables_in(file: Path) -> list[Table]:
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return [ParquetTable(file)]
    if suffix != ".zip":
        return [CsvTable(str(file), partial(open_bytes, file))]
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise InputError(f"{file} cannot be read: {error}") from error
    members = sorted(name for name in archive.namelist() if _is_table(Path(name)))
    return [CsvTable(f"{file}:{member}", partial(archive.open, member)) for member in members]


def _decoded(column: pa.Array) -> pa.Array:
    distinct = column.dictionary_encode()
    words = [word.decode("utf-8-sig", errors="replace").strip() for word in distinct.dictionary.to_pylist()]
    return pa.array(words, pa.string()).take(distinct.indices)
