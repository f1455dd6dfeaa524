"""Flow tables as named features, whichever meter wrote them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.features.cicflowmeter import CICFLOWMETER
from datamodules.features.schema import Feature, Schema, column_key
from datamodules.features.unsw import UNSW_NB15
from datamodules.tables import CsvTable, Table, open_tables

UNKNOWN = Schema("other")
SCHEMAS = {schema.name: schema for schema in (CICFLOWMETER, UNSW_NB15, UNKNOWN)}

_LABELS = ("attack_cat", "Attack Type", "Label", "class", "Attack")  # the first that is there wins
_IDENTIFIER = re.compile(
    r"|unnamed:\d+|index|(flow|u)?id|protocol|timestamp|ts|[sl]time|d?sport"
    r"|(ipv4|l4)?(src|dst|source|destination)(ip|addr|port|mac)"
)
_RECOGNISED = 3  # columns that a table must share with a schema to be of its family


@dataclass
class FlowRows:
    """Rows of a flow table. Features are float32 or text, under their schema's names."""

    features: pd.DataFrame
    labels: "pd.Series[str] | None" = None
    identifiers: pd.DataFrame = field(default_factory=pd.DataFrame)


class FlowFile:
    """One table, with its columns sorted into features, label, identifiers and others.

    Args:
        table: The table.
        label: The label column, where it has no usual name.

    Attributes:
        schema: The family whose names the table uses.
        known: The column of each feature that the schema describes.
        others: The column of each name that means nothing to us.
        empty_rows: How many rows without any value `read` has passed over.
    """

    def __init__(self, table: Table, label: str | None = None) -> None:
        self.table, self.name, self.empty_rows = table, table.name, 0
        _name_headerless(table)
        keys = [column_key(column) for column in table.columns]
        shared = {name: len(schema.by_column().keys() & set(keys)) for name, schema in SCHEMAS.items()}
        closest = max(shared, key=shared.__getitem__)
        self.schema = SCHEMAS[closest] if shared[closest] >= _RECOGNISED else UNKNOWN
        candidates = map(column_key, [label] if label else _LABELS)
        self.label = next((keys.index(key) for key in candidates if key in keys), None)

        described = self.schema.by_column()
        ignored = {*map(column_key, (*self.schema.ignored, *_LABELS))}
        self.known: dict[str, int] = {}
        self.others: dict[str, int] = {}
        self.identifiers: dict[str, int] = {}
        for index, (column, key) in enumerate(zip(table.columns, keys, strict=True)):
            if index == self.label or key in ignored:
                continue
            if key in described:
                self.known.setdefault(described[key].name, index)
            # Without a schema, the protocol is a feature like any other.
            if _IDENTIFIER.fullmatch(key) and (key != "protocol" or self.schema is not UNKNOWN):
                self.identifiers[column or "index"] = index
            elif key not in described:
                self.others[column] = index

    def column_of(self, feature: Feature) -> int | None:
        """Where the table holds a feature."""
        others = {column_key(name): index for name, index in self.others.items()}
        return self.known.get(feature.name, others.get(column_key(feature.name)))

    def read(self, features: Sequence[Feature], identifiers: bool = False) -> Iterator[FlowRows]:
        """The rows in batches. An absent feature that follows from present ones is NaN."""
        places = {f.name: place for f in features if (place := self.column_of(f)) is not None}
        self._require(features, places)
        numbers = [places[f.name] for f in features if f.name in places and not f.categorical]
        named = self.identifiers if identifiers else {}
        wanted = {*places.values(), *named.values(), *([] if self.label is None else [self.label])}
        for batch in self.table.batches(numbers, sorted(wanted - set(numbers))):
            filled = np.logical_or.reduce(
                [batch[i].is_valid().to_numpy(zero_copy_only=False) for i in numbers]
            )
            if not filled.all():
                self.empty_rows += int((~filled).sum())
                batch = {index: column.filter(filled) for index, column in batch.items()}
            values = {}
            for feature in features:
                if feature.name not in places:
                    values[feature.name] = np.full(filled.sum(), np.nan, np.float32)
                elif feature.categorical:
                    values[feature.name] = batch[places[feature.name]].to_pandas()
                else:
                    column = batch[places[feature.name]]
                    column = column if feature.blank is None else column.fill_null(feature.blank)
                    values[feature.name] = column.cast("float32", safe=False).to_numpy(zero_copy_only=False)
            labels = None
            if self.label is not None:
                written = batch[self.label].to_pandas()
                labels = written.map({label: self.schema.spelled(label) for label in written.unique()})
            names = pd.DataFrame({name: batch[index].to_pandas() for name, index in named.items()})
            yield FlowRows(pd.DataFrame(values), labels, names)

    def _require(self, features: Sequence[Feature], places: dict[str, int]) -> None:
        missing = [f.title for f in features if f.name not in places and not f.derived]
        if missing:
            more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
            raise InputError(
                f"{self.name} lacks features that the model needs: {', '.join(missing[:5])}{more}. "
                "Export them with the model's own meter, or fit a model on this table's columns."
            )


def open_flow_files(path: Path, label: str | None = None) -> tuple[list[FlowFile], list[str]]:
    """The flow tables at a path, and a note for each table there that is something else."""
    files = [FlowFile(table, label) for table in open_tables(path)]
    families = {file.schema.name for file in files} - {UNKNOWN.name}
    if len(families) > 1:
        raise InputError(
            f"{path} mixes {' and '.join(sorted(families))} tables. Name a folder with one kind."
        )
    if not families:
        return files, []
    # Data sets ship with lists of their columns and events beside the flows.
    notes = [f"Left out {file.name}: it is not a flow table." for file in files if file.schema is UNKNOWN]
    return [file for file in files if file.schema is not UNKNOWN], notes


def shared_features(files: Sequence[FlowFile], others: bool) -> list[Feature]:
    """The features that every file has: its schema's in order, then, if asked for, all `others` by name."""
    first = files[0]
    features = list(first.schema.features)
    if others:
        features += [
            Feature(
                name, unit="" if first.table.holds_numbers(column) else "category", whole=True, lowest=-np.inf
            )
            for name, column in sorted(first.others.items(), key=lambda other: column_key(other[0]))
        ]
    return [feature for feature in features if all(file.column_of(feature) is not None for file in files)]


def read_all(files: Sequence[FlowFile], features: Sequence[Feature]) -> FlowRows:
    """Every row of the files. They have labels if every file does."""
    if all(feature.categorical for feature in features):
        raise InputError(f"{files[0].name} has no numeric feature column. Is it a flow table with a header?")
    parts = [part for file in files for part in file.read(features) if len(part.features)]
    if not parts:
        raise InputError(f"{files[0].name} has a header but no rows.")
    labels = [part.labels for part in parts if part.labels is not None]
    return FlowRows(
        pd.concat([part.features for part in parts], ignore_index=True),
        pd.concat(labels, ignore_index=True) if len(labels) == len(parts) else None,
    )


def _name_headerless(table: Table) -> None:
    for schema in SCHEMAS.values():
        starts_with_address = re.fullmatch(r"\d+(\.\d+){3}", table.columns[0] if table.columns else "")
        if (
            isinstance(table, CsvTable)
            and starts_with_address
            and len(table.columns) == len(schema.headerless)
        ):
            table.name_columns(schema.headerless)
