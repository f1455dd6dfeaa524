"""Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from datamodules.tables.base import Batch, Table
from datamodules.tables.cells import as_numbers, not_a_number
from datamodules.tables.streams import check_expansion, naming_damage


class ParquetTable(Table):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with naming_damage(str(path)), pyarrow.parquet.ParquetFile(path) as file:
            self._schema, layout = file.schema_arrow, file.metadata
        super().__init__(str(path), self._schema.names)
        declared = sum(layout.row_group(group).total_byte_size for group in range(layout.num_row_groups))
        check_expansion(self.name, max(declared, layout.num_rows * layout.num_columns), path.stat().st_size)

    def batches(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Batch]:
        done = 0
        # Without these options, memory grows with the file.
        options = {"pre_buffer": False, "buffer_size": 1 << 16}
        with naming_damage(self.name), pyarrow.parquet.ParquetFile(self._path, **options) as file:
            for batch in file.iter_batches(16_384):
                yield {i: self._numbers(batch.column(i), i, done) for i in numbers} | {
                    i: pc.utf8_trim_whitespace(batch.column(i).cast(pa.string())).fill_null("") for i in texts
                }
                done += len(batch)

    def numbers_over_words(self, columns: Sequence[int]) -> dict[int, int]:
        written = [column for column in columns if not _is_numeric(self._schema.types[column])]
        return dict.fromkeys(columns, 1) | super().numbers_over_words(written)

    def _numbers(self, cells: pa.Array, column: int, done: int) -> pa.Array:
        if _is_numeric(cells.type):
            return cells.cast(pa.float64(), safe=False)
        numbers, words = as_numbers(cells.cast(pa.string()), None)
        if words.true_count:
            row = words.index(True).as_py()
            raise not_a_number(f"{self.name}, row {done + row + 1:,}", self.columns[column], str(cells[row]))
        return numbers


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
