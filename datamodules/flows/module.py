"""Labelled flows, from a table to leak-free splits of model rows."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from datamodules.base import DataSource
from datamodules.batches import Batches, FlowBatch, take
from datamodules.errors import InputError
from datamodules.features.schema import Feature, Schema, column_key
from datamodules.features.space import FeatureSpace, Places
from datamodules.flows import columns, splits
from datamodules.flows.classes import BENIGN, Classes
from datamodules.flows.files import FlowFile, FlowRows, joined, open_flow_files
from datamodules.flows.meters import as_trained, in_one_unit
from datamodules.tables.cells import NotANumberError

_EVALUATION_BATCH = 4096


@dataclass
class _Labelled:
    """A table's rows, with what the split needs to know of each.

    Attributes:
        labels: Each row's number in `names`: the classes, then the labels that are none of them.
        prints: The coarse hash of each row's features.
        order: The places of the rows that are kept, sorted by hash, so that the files' order has no effect.
    """

    features: pd.DataFrame
    labels: NDArray[np.int64]
    names: list[str]
    prints: splits.Fingerprints
    order: Places


class FlowData(DataSource):
    """The preprocessing and 70/10/20 split of GT-CSAT's section 5.1, without its leaks.

    Args:
        path: A CSV, compressed CSV or Parquet file, or a folder of them.
        batch_size: Rows in a training step.
        label: The label column, where it has no usual name.
        benign: The benign label, where it is not a usual one.
        movable: Columns that no schema knows and that an attacker can change.
        every_label: Train on labels that fit none of the paper's five classes too, each as its own class.
        published: Split as the paper does, which leaks: keep copies of rows, the destination port and the
            TTL columns. A fifth of the rows is kept from training for the black-box attacker's surrogate.
        split_seed: Chooses the split. It is apart from the run's seed, so that runs share their test rows.

    Attributes:
        keeps_leaks: Whether `setup` keeps the features that give labels away.
        space: The features, their scaling and their rules.
        classes: The class names, `Benign` first.
        parts: The `train`, `val`, `test` and `surrogate` rows.
        unseen: The model rows of each label that is none of the classes.
    """

    schema: ClassVar[Schema | None] = None
    """The family that the files must be of. With none, columns that no schema knows are features too."""
    groups: ClassVar[dict[str, str]] = {}
    """The pattern of the labels in each attack class. With none, every label is a class."""

    categories: Sequence[str] = ()
    """Columns of a user's own that are categories, whatever they hold."""

    space: FeatureSpace
    classes: list[str]

    def __init__(
        self,
        path: str | None = None,
        batch_size: int = 256,
        label: str | None = None,
        benign: str | None = None,
        movable: list[str] | None = None,
        every_label: bool = False,
        published: bool = False,
        split_seed: int = 0,
    ) -> None:
        super().__init__(path, batch_size)
        self.label, self.movable, self.published, self.split_seed = (
            label,
            movable or [],
            published,
            split_seed,
        )
        self.keeps_leaks = published
        self.labelling = Classes(self.groups, benign, every_label)
        self.parts: dict[str, FlowBatch] = {}
        self.unseen: dict[str, torch.Tensor] = {}
        self._digest: int | None = None
        self._seen = np.empty(0, np.uint64)

    @abstractmethod
    def where_to_find(self) -> str:
        """Where the data is published, and which files are needed."""

    def setup(self, stage: str) -> None:
        if stage == "predict" or self.parts:
            return
        fitting = self._digest is None
        schema, features, table = self.read(None if fitting else self.space.features)
        if fitting:
            features = self._chosen(schema, features, table)
        rows, digest = self._cleaned(table, features, schema.clock if fitting else self.space.clock)
        self.other_data = not fitting and digest != self._digest
        if self.other_data and stage == "fit":
            raise InputError(
                f"The rows in {self.path} are not those that this run began with. Use a new --run."
            )
        if self.other_data:
            seen = splits.among(rows.prints[rows.order], self._seen)
            rows.order = self._without(rows.order, seen, "that the model trained or was chosen on")
        classed = rows.order[rows.labels[rows.order] < len(self.classes)]
        part = self._split(rows.prints[classed], rows.labels[classed])
        if fitting:
            self._digest = digest
            self._seen = splits.distinct(rows.prints[classed[(part == splits.TRAIN) | (part == splits.VAL)]])
            training = classed[part == splits.TRAIN]
            self.space = FeatureSpace.fit(schema.name, features, rows.features, schema.clock, training)
        self._encode(rows, classed, part)

    def _cleaned(
        self, table: FlowRows, features: Sequence[Feature], clock: str | None
    ) -> tuple[_Labelled, int]:
        """The usable, labelled and distinct rows, and a digest of them."""
        assert table.labels is not None
        order = np.arange(len(table.features))
        order = self._without(
            order, splits.unusable(table.features, features, clock), "with infinite or missing values"
        )
        order = self._without(order, (table.labels == "").to_numpy()[order], "without a label")
        if self._digest is None:
            self.classes = self.labelling.found_in(table.labels.iloc[order])
        labels, names = self.labelling.numbered(table.labels, self.classes)
        pairs = splits.with_labels(splits.fingerprints(table.features, features), labels)
        order = order[pairs[order].argsort()]  # rows that tie are copies, so any order of them will do
        if not self.published:
            ordered = pairs[order]
            copies = np.concatenate([[False], ordered[1:] == ordered[:-1]])
            order = self._without(order, copies, "that are copies of another")
        prints = splits.fingerprints(table.features, features, coarse=True)
        return _Labelled(table.features, labels, names, prints, order), int(
            pairs[order].sum() >> np.uint64(1)
        )

    def _encode(self, rows: _Labelled, classed: Places, part: NDArray[np.int8]) -> None:
        for index, name in enumerate(("train", "val", "test", "surrogate")):
            chosen = classed[part == index]
            self.parts[name] = FlowBatch(
                self.space.encode(rows.features, chosen), torch.from_numpy(rows.labels[chosen])
            )
        if not self.published:
            self._drop_lookalikes()
        unclassed = rows.order[rows.labels[rows.order] >= len(self.classes)]
        for label in np.unique(rows.labels[unclassed]):
            chosen = unclassed[rows.labels[unclassed] == label]
            self.unseen[rows.names[label]] = self.space.encode(rows.features, chosen)
        if self.unseen:
            counts = ", ".join(f"{name} {len(found):,}" for name, found in self.unseen.items())
            self.notes.append(f"Labels outside the classes, used only to see if they are flagged: {counts}.")

    def read(self, features: Sequence[Feature] | None) -> tuple[Schema, Sequence[Feature], FlowRows]:
        """The labelled rows, with the fitted space's features or else with all that the files offer."""
        files = self.open_files()
        for file in files:
            if file.label is None:
                wanted = f"column {self.label!r}" if self.label else "label column"
                raise InputError(f"{file.name} has no {wanted}. Name the right one with --data.label.")
        if features is None:
            features = columns.offered(
                files, self.schema is None, self.categories, self.keeps_leaks, self.notes
            )
            batches = in_one_unit(files, features)
        else:
            batches = (rows for file in files for rows in as_trained(file, self.space, self.notes))
        try:
            rows = joined(batches, features, files[0].name)
        except NotANumberError as error:
            if self._digest is not None or error.column not in files[0].others:
                raise
            raise InputError(f"{error} If the column holds codes, list it in --data.categories.") from error
        self.notes += [note for file in files for note in file.table.notes()]
        return files[0].schema, features, rows

    def open_files(self) -> list[FlowFile]:
        """The tables at `path`."""
        files, notes = open_flow_files(self.existing_path(), self.label)
        self.notes += notes
        if self.schema is not None and files[0].schema is not self.schema:
            raise InputError(
                f"{files[0].name} does not have {self.schema.name}'s columns. "
                f"For a table of your own, use --data Flows. {self.where_to_find()}"
            )
        return files

    def existing_path(self) -> Path:
        if self.path is None or not self.path.exists():
            fault = "--data.path is needed" if self.path is None else f"{self.path} does not exist"
            raise InputError(f"{fault}. {self.where_to_find()}")
        return self.path

    def _chosen(self, schema: Schema, features: Sequence[Feature], table: FlowRows) -> list[Feature]:
        """The features to fit on."""
        assert table.labels is not None
        chosen = columns.usable(features, table.features, self.movable, self.notes)
        vouched = {*schema.by_column(), *map(column_key, (*self.movable, *self.categories))}
        own = [f.name for f in chosen if column_key(f.title) not in vouched]
        if own and not self.keeps_leaks:
            benign = self.labelling.numbered(table.labels, [BENIGN])[0] == 0
            hostile = ~benign & (table.labels != "").to_numpy()
            for name in columns.second_labels(own, table.features, benign, hostile):
                self.notes.append(
                    f"Left out {name!r}: it has one value in every benign row and in no attack, as a label "
                    "does. If it is a feature, list it in --data.categories."
                )
                chosen = [feature for feature in chosen if feature.name != name]
        if all(feature.categorical for feature in chosen):
            raise InputError(f"No numeric feature of {self.path} is left. {' '.join(self.notes)}")
        return chosen

    def _without(self, order: Places, unwanted: NDArray[np.bool_], reason: str) -> Places:
        if count := int(unwanted.sum()):
            self.notes.append(f"Dropped {count:,} rows {reason}.")
        if count == len(order):
            raise InputError(f"No row of {self.path} is left. {' '.join(self.notes)}")
        return order[~unwanted]

    def _drop_lookalikes(self) -> None:
        """Drop the rare held-out row that only becomes another split's once it is scaled and rounded."""
        earlier, dropped = splits.encoded_hashes(self.parts["train"].features.numpy()), 0
        for name in ("val", "test"):
            hashes = splits.encoded_hashes(self.parts[name].features.numpy())
            repeated = splits.among(hashes, earlier)
            if repeated.any():
                self.parts[name] = take(self.parts[name], torch.from_numpy(~repeated))
            earlier, dropped = np.concatenate([earlier, hashes]), dropped + int(repeated.sum())
        if dropped:
            self.notes.append(
                f"Dropped {dropped:,} held-out rows that scaling makes equal to another split's."
            )

    def _split(self, prints: splits.Fingerprints, labels: NDArray[np.int64]) -> NDArray[np.int8]:
        if conflicts := np.bincount(labels[splits.conflicting(prints, labels)]).tolist():
            counts = ", ".join(f"{name} {n:,}" for name, n in zip(self.classes, conflicts, strict=False) if n)
            self.notes.append(f"Rows whose features also occur in another class: {counts}.")
        if self.other_data:
            if not len(labels):
                raise InputError(
                    f"No new row of {self.path} is in the model's classes: {', '.join(self.classes)}."
                )
            return np.full(len(labels), splits.TEST, np.int8)
        if self.published:
            part = splits.stratified_parts(
                np.arange(len(labels), dtype=np.uint64), labels, (0.5, 0.1, 0.2, 0.2), self.split_seed
            )
        else:
            part = splits.stratified_parts(prints, labels, (0.7, 0.1, 0.2), self.split_seed)
        for label, name in enumerate(self.classes):
            if not {splits.TRAIN, splits.VAL, splits.TEST} <= set(
                np.bincount(part[labels == label]).nonzero()[0]
            ):
                raise InputError(
                    f"Class {name!r} has {(labels == label).sum()} distinct rows, too few for training, "
                    "validation and test to have one each. Add rows of it, or remove it."
                )
        return part

    def describe(self) -> dict[str, Any]:
        rows = {
            name: len(part.labels)
            for name, part in self.parts.items()
            if name != "surrogate" or self.published
        }
        return {"classes": self.classes, "rows": rows, "leaking": self.published}

    def state_dict(self) -> dict[str, Any]:
        seen = torch.from_numpy(self._seen.view(np.int64))
        return {"space": self.space.state(), "classes": self.classes, "digest": self._digest, "seen": seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["classes"][0] != BENIGN or not all(isinstance(name, str) for name in state["classes"]):
            raise ValueError(f"the classes must be names, {BENIGN} first")
        if state["digest"] != self._digest:
            self.parts, self.unseen, self.notes = {}, {}, []
        self.space, self.classes = FeatureSpace.from_state(state["space"]), state["classes"]
        self._digest, self._seen = state["digest"], state["seen"].numpy().view(np.uint64)
        # Lightning restores a checkpoint after `setup`, which may have fitted a scaler on other rows.
        if self.trainer is not None and self.trainer.state.fn is not None:
            self.setup(self.trainer.state.fn)

    def train_dataloader(self) -> Iterable[FlowBatch]:
        return self.shuffled(self.parts["train"])

    def val_dataloader(self) -> Iterable[FlowBatch]:
        return Batches(self.parts["test" if self.other_data else "val"], _EVALUATION_BATCH, self.trainer)

    def test_dataloader(self) -> Iterable[FlowBatch]:
        # One batch: attacks share their surrogates and subsets across the whole split.
        return Batches(self.parts["test"], len(self.parts["test"].labels), self.trainer)

    def predict_dataloader(self) -> Iterator[FlowRows]:
        files, notes = open_flow_files(self.existing_path(), self.label)
        self.notes += notes
        names = list(dict.fromkeys(name for file in files for name in file.identifiers))
        for file in files:
            for rows in as_trained(file, self.space, self.notes, identifiers=True):
                identifiers = rows.identifiers.reindex(index=rows.features.index, columns=names)
                yield FlowRows(rows.features, None, identifiers)
            self.notes += file.table.notes()
