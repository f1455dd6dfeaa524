"""Files that appear whole or not at all."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes this one's place if the block ends well."""
    if path.exists() and not path.is_file():
        yield path  # a pipe or a device cannot be replaced
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


@contextmanager
def csv_writer(path: Path) -> Iterator["CsvWriter"]:
    """Write a CSV file in pieces."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        yield CsvWriter(file)


class CsvWriter:
    """Appends tables under one header. No text that it writes can become a spreadsheet formula."""

    def __init__(self, file: Any) -> None:
        self._file, self._header = file, True

    def write(self, table: pd.DataFrame) -> None:
        texts = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
        table = table.assign(**{str(name): _inert(column) for name, column in texts.items()})
        header = _inert(table.columns.to_series()).tolist() if self._header else False
        table.to_csv(self._file, header=header, index=False, lineterminator="\n")
        self._header = False


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with csv_writer(path) as writer:
        writer.write(table)


def _inert(column: "pd.Series[Any]") -> "pd.Series[Any]":
    text = column.astype("string")
    risky = text.str.match(r"[=+\-@\t\r]", na=False) & ~text.str.fullmatch(
        r"[+-]?[\d.]*(e[+-]?\d+)?", na=False
    )
    return text.mask(risky, "'" + text) if risky.any() else text


def refuse_overwriting(output: Path, inputs: Iterable[Path | None]) -> None:
    """Stop before an output replaces an input file, or a file in an input folder."""
    for source in inputs:
        if source is None or not source.exists() or not output.is_file():
            continue
        if output.samefile(source) or output.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"--output {output} would replace part of the input {source}. Name another file."
            )
