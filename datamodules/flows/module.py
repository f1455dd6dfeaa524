"""Labelled flows, from a table to leak-free splits of model rows."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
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
from datamodules.features.space import FeatureSpace, with_observed_floors
from datamodules.flows import splits
from datamodules.flows.classes import Classes
from datamodules.flows.files import FlowFile, FlowRows, open_flow_files, read_all, shared_features

_MOST_CATEGORIES = 256
_EVALUATION_BATCH = 4096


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
        space: The features, their scaling and their rules.
        classes: The class names, `Benign` first.
        parts: The `train`, `val`, `test` and `surrogate` rows.
        unseen: The model rows of each label that is none of the classes.
    """

    schema: ClassVar[Schema | None] = None
    """The family that the files must be of. With none, columns that no schema knows are features too."""
    groups: ClassVar[dict[str, str]] = {}
    """The pattern of the labels in each attack class. With none, every label is a class."""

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
        schema, features, rows = self.read(None if fitting else self.space.features)
        assert rows.labels is not None
        if fitting:
            features = self._usable(features, rows.features)
        clock = schema.clock if fitting else self.space.clock
        keep = np.ones(len(rows.features), bool)
        # A column that a trained model can compute from the others may be absent.
        given = [f for f in features if fitting or rows.features[f.name].notna().any() or not f.derived]
        self._drop(keep, splits.unusable(rows.features, given, clock), "with infinite or missing values")
        self._drop(keep, (rows.labels == "").to_numpy(), "without a label")
        if fitting:
            self.classes = self.labelling.found_in(rows.labels[keep])
        labels, names = self.labelling.numbered(rows.labels, self.classes)
        pairs = splits.with_labels(splits.fingerprints(rows.features, features), labels)
        prints = splits.fingerprints(rows.features, features, coarse=True)
        if not self.published:
            self._drop(keep, splits.copies(np.where(keep, pairs, 0)), "that are copies of another")

        digest = int(pairs[keep].sum() >> np.uint64(1))
        self.other_data = not fitting and digest != self._digest
        if self.other_data and stage == "fit":
            raise InputError(
                f"The rows in {self.path} are not those that this run began with. Use a new --run."
            )
        if self.other_data:
            self._drop(keep, np.isin(prints, self._seen), "that the model trained or was chosen on")
        # Sorting by hash makes the result the same in whatever order the files hold the rows.
        order = np.flatnonzero(keep)[pairs[keep].argsort(kind="stable")]
        classed, unclassed = (
            order[labels[order] < len(self.classes)],
            order[labels[order] >= len(self.classes)],
        )
        part = self._split(prints[classed], labels[classed])
        if fitting:
            self._digest = digest
            self._seen = np.unique(prints[classed[(part == splits.TRAIN) | (part == splits.VAL)]])
            self.space = FeatureSpace.fit(
                schema.name, features, rows.features.iloc[classed[part == splits.TRAIN]], clock
            )
        for index, name in enumerate(("train", "val", "test", "surrogate")):
            chosen = classed[part == index]
            self.parts[name] = FlowBatch(
                self.space.encode(rows.features.iloc[chosen]), torch.from_numpy(labels[chosen])
            )
        if not self.published:
            self._drop_lookalikes()
        for label in np.unique(labels[unclassed]):
            chosen = unclassed[labels[unclassed] == label]
            self.unseen[names[label]] = self.space.encode(rows.features.iloc[chosen])
        if self.unseen:
            counts = ", ".join(f"{name} {len(found):,}" for name, found in self.unseen.items())
            self.notes.append(f"Labels outside the classes, used only to see if they are flagged: {counts}.")

    def read(self, features: Sequence[Feature] | None) -> tuple[Schema, Sequence[Feature], FlowRows]:
        """The labelled rows, with the given features or else with all that the files offer."""
        files = self.open_files()
        for file in files:
            if file.label is None:
                wanted = f"column {self.label!r}" if self.label else "label column"
                raise InputError(f"{file.name} has no {wanted}. Name the right one with --data.label.")
        if features is None:
            features = self._offered(files)
        rows = read_all(files, features)
        if empty := sum(file.empty_rows for file in files):
            self.notes.append(f"Dropped {empty:,} empty rows.")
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

    def _offered(self, files: Sequence[FlowFile]) -> list[Feature]:
        shared = shared_features(files, others=self.schema is None)
        features = [feature for feature in shared if self.published or not feature.leaks]
        used = {id(file): {file.column_of(feature) for feature in features} | {file.label} for file in files}
        unused = {
            name for file in files for i, name in enumerate(file.table.columns) if i not in used[id(file)]
        }
        if unused := unused - {feature.title for feature in features} - {""}:
            self.notes.append(
                "Columns left out, as they identify a flow, give its label away, repeat another, or are not "
                f"features in every file: {', '.join(sorted(unused))}."
            )
        return features

    def _usable(self, features: Sequence[Feature], rows: pd.DataFrame) -> list[Feature]:
        """The features to fit on, with what the user said of them."""
        movable = {column_key(name): name for name in self.movable}
        usable = []
        for feature in with_observed_floors(features, rows):
            if feature.categorical and rows[feature.name].nunique() > _MOST_CATEGORIES:
                self.notes.append(
                    f"Left out {feature.title!r}: text with over {_MOST_CATEGORIES} different values."
                )
            elif not feature.categorical and rows[feature.name].isna().all():
                self.notes.append(f"Left out {feature.title!r}: it is empty.")
            elif not feature.categorical and column_key(feature.title) in movable:
                del movable[column_key(feature.title)]
                usable.append(replace(feature, moves="either"))
            else:
                usable.append(feature)
        if movable:
            raise InputError(f"--data.movable names no numeric feature: {', '.join(movable.values())}.")
        return usable

    def _drop(self, keep: NDArray[np.bool_], unwanted: NDArray[np.bool_], reason: str) -> None:
        if count := int((keep & unwanted).sum()):
            self.notes.append(f"Dropped {count:,} rows {reason}.")
            keep &= ~unwanted
        if not keep.any():
            raise InputError(f"No row of {self.path} is left. {' '.join(self.notes)}")

    def _drop_lookalikes(self) -> None:
        """Drop the rare held-out row that only becomes another split's once it is scaled and rounded."""
        earlier, dropped = splits.encoded_hashes(self.parts["train"].features.numpy()), 0
        for name in ("val", "test"):
            hashes = splits.encoded_hashes(self.parts[name].features.numpy())
            repeated = pd.Series(hashes).isin(earlier).to_numpy()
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
            if not {splits.TRAIN, splits.VAL, splits.TEST} <= set(np.unique(part[labels == label])):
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
            for rows in file.read(self.space.features, identifiers=True):
                identifiers = rows.identifiers.reindex(index=rows.features.index, columns=names)
                yield FlowRows(rows.features, None, identifiers)
            if file.empty_rows:
                self.notes.append(f"Passed over {file.empty_rows:,} empty rows in {file.name}.")
