"""Tables in files, folders and archives, read in batches of bounded size."""

import re
import zipfile
from functools import partial
from pathlib import Path

from datamodules.errors import InputError
from datamodules.tables.base import Table
from datamodules.tables.delimited import BLOCK_BYTES, CsvTable
from datamodules.tables.parquet import ParquetTable
from datamodules.tables.streams import check_expansion, naming_damage, open_bytes

__all__ = ["BLOCK_BYTES", "CsvTable", "ParquetTable", "Table", "naming_damage", "open_bytes", "open_tables"]

_TABLE_NAME = re.compile(r"\.(csv|tsv)(\.(gz|bz2|xz))?$|\.(parquet|zip)$", re.IGNORECASE)


def open_tables(path: Path) -> list[Table]:
    """The tables in a file, or in every CSV, ZIP and Parquet file below a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        files = [
            file for file in sorted(path.rglob("*")) if file.is_file() and _is_table(file.relative_to(path))
        ]
    elif path.is_file():
        files = [path]
    else:
        raise InputError(
            f"{path} is a pipe or a device, and a table is read more than once. Save it to a file."
        )
    tables = [table for file in files for table in _tables_in(file)]
    if not tables:
        raise InputError(f"{path} holds no CSV or Parquet file.")
    return tables


def _is_table(path: Path) -> bool:
    # These names are the leavings of Spark, macOS, notebooks and open spreadsheets.
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return bool(_TABLE_NAME.search(path.name)) and not hidden


def _tables_in(file: Path) -> list[Table]:
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{file} is a workbook. Save its sheet as CSV.")
    if suffix in (".parquet", ".pq"):
        return [ParquetTable(file)]
    if suffix != ".zip":
        return [CsvTable(str(file), partial(open_bytes, file))]
    with naming_damage(str(file)):
        archive = zipfile.ZipFile(file)
    members = sorted(
        (member for member in archive.infolist() if _is_table(Path(member.filename))),
        key=lambda m: m.filename,
    )
    # zipfile reads no more of a member than the archive declares.
    check_expansion(str(file), sum(member.file_size for member in members), file.stat().st_size)
    for member in members:
        if member.flag_bits & 1 or not member.filename.lower().endswith((".csv", ".tsv")):
            raise InputError(
                f"{file} holds {member.filename}, which is encrypted or not plain CSV. Unpack it."
            )
    return [CsvTable(f"{file}:{member.filename}", partial(archive.open, member)) for member in members]
