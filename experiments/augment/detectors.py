"""The classifiers that a study leaves, stored as JSON and arrays, and their verdicts on a log."""

import zipfile
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.zeek.encoding import Encoder
from datamodules.zeek.fields import BENIGN, FEATURES, IDENTIFIERS, locate
from datamodules.zeek.logs import open_logs
from experiments.augment.classifiers import KINDS, THRESHOLD, Classifier, distinct
from experiments.console import remark
from experiments.files import csv_writer, read_json, refuse_overwriting, replacing, write_json
from experiments.runs import Run


@dataclass(frozen=True)
class TacticDetectors:
    """A classifier for each tactic, behind one encoder."""

    encoder: Encoder
    classifiers: dict[str, Classifier]

    def save(self, folder: Path) -> None:
        arrays = {
            f"{index}.{name}": array
            for index, classifier in enumerate(self.classifiers.values())
            for name, array in vars(classifier).items()
        }
        with replacing(folder / "classifiers.npz") as partial, partial.open("wb") as file:
            np.savez_compressed(file, **arrays)
        kinds = {tactic: type(classifier).__name__ for tactic, classifier in self.classifiers.items()}
        write_json(folder / "classifiers.json", {"encoder": asdict(self.encoder), "kinds": kinds})

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored, known = (
            read_json(folder / "classifiers.json"),
            {kind.__name__: kind for kind in KINDS.values()},
        )
        try:
            with np.load(folder / "classifiers.npz", allow_pickle=False) as arrays:
                classifiers = {
                    tactic: known[kind](*(arrays[f"{index}.{field.name}"] for field in fields(known[kind])))
                    for index, (tactic, kind) in enumerate(stored["kinds"].items())
                }
            return cls(Encoder(**stored["encoder"]), classifiers)
        except (
            AttributeError,
            EOFError,
            KeyError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise InputError(f"The classifiers in {folder} are damaged ({type(error).__name__}).") from error

    def verdicts(self, rows: pd.DataFrame) -> pd.DataFrame:
        """For each connection: its likeliest tactic or `none`, every tactic named, and their scores."""
        asked, places = distinct(self.encoder.encode(rows))
        scores = np.column_stack([classifier.scores(asked) for classifier in self.classifiers.values()])
        names, named = np.array(list(self.classifiers)), scores > THRESHOLD
        table = {
            "prediction": np.where(named.any(1), names[scores.argmax(1)], BENIGN),
            "attack_probability": scores.max(1),
            "tactics": [",".join(names[row]) for row in named],
        } | {f"score_{name}": column for name, column in zip(names, scores.T, strict=True)}
        return pd.DataFrame(table).iloc[places].set_axis(rows.index)


def predict(*, run: Path, output: Path, path: Path | None = None) -> None:
    """Name the tactics of each connection in a Zeek log, with a study's classifiers.

    Args:
        run: The study's folder.
        output: The CSV file to write.
        path: A conn.log or a table of connections, or a folder of them (`--data.path`).
    """
    Run(run).record()
    if path is None:
        raise InputError("Name the log to read with --data.path.")
    refuse_overwriting(output, [path, *Run(run).own_files()])
    detectors, (logs, notes) = TacticDetectors.load(run), open_logs(path)
    encoder = detectors.encoder
    identifiers = [name for name in IDENTIFIERS if any(name in locate(log.columns) for log in logs)]
    predictions, unset, unknown = Counter[str](), Counter[str](), Counter[str]()
    with csv_writer(output) as writer:
        for rows in (rows for log in logs for rows in log.batches([*identifiers, *FEATURES]) if len(rows)):
            verdicts = detectors.verdicts(rows)
            ports = {name: "Int64" for name in identifiers if name.endswith("_p")}
            own = rows[identifiers].astype(ports).rename(columns=locate(logs[0].columns))
            writer.write(own.join(verdicts))
            predictions.update(verdicts["prediction"].tolist())
            unset.update({name: int(rows[name].isna().sum()) for name in encoder.medians})
            unknown.update(
                {name: int((~rows[name].isin(words)).sum()) for name, words in encoder.categories.items()}
            )
        if not predictions:
            raise InputError(f"{path} holds no rows.")
    for words, counts in (
        ("Unset, and taken as the median", +unset),
        ("Values not seen in training", +unknown),
    ):
        notes += [f"{words}: {_listed(counts)}."] if counts else []
    remark(*notes, f"Wrote {output}: {predictions.total():,} rows; {_listed(predictions)}.")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
