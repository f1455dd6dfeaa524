"""Which of a table's columns become features. Each function adds to `notes` what it leaves out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.features.schema import Feature, column_key
from datamodules.features.space import with_observed_floors
from datamodules.flows.files import FlowFile, require_numbers, shared_features, unshared_features

_MOST_CATEGORIES = 256
_FEWEST_WITNESSES = 20  # benign rows, and as many attacks, to show that a column is a label
_GLANCE = 100  # rows that mostly settle a question about a whole column


def offered(
    files: Sequence[FlowFile], own: bool, categories: Sequence[str], leaks: bool, notes: list[str]
) -> list[Feature]:
    """The features that every file has: with `own` those that no schema knows, with `leaks` those too."""
    features = [f for f in shared_features(files, own, categories) if leaks or not f.leaks]
    unshared = unshared_features(files, own)
    notes += [
        f"{name} lacks {', '.join(absent)}, so no file's are used. To train on them, leave that file out."
        for name, absent in unshared.items()
    ]
    require_numbers(files[0], features)
    named = {column_key(name) for absent in unshared.values() for name in absent}
    unused = set()
    for file in files:
        used = {file.label, *map(file.column_of, features)}
        unused |= {name for i, name in enumerate(file.table.columns) if i not in used}
    unused -= {"", *(feature.title for feature in features)}
    if listed := ", ".join(sorted(name for name in unused if column_key(name) not in named)):
        notes.append(
            "Columns left out, as they identify a flow, give its label away, repeat another, or are not "
            f"among the data set's features: {listed}."
        )
    return features


def usable(
    features: Sequence[Feature], rows: pd.DataFrame, movable: Sequence[str], notes: list[str]
) -> list[Feature]:
    """The features to fit on, with what the user said of them."""
    unmatched = {column_key(name): name for name in movable}
    kept = []
    for feature in with_observed_floors(features, rows):
        column = rows[feature.name]
        if feature.categorical and column.nunique() > _MOST_CATEGORIES:
            notes.append(f"Left out {feature.title!r}: text with over {_MOST_CATEGORIES} different values.")
        elif not feature.categorical and column.iloc[:_GLANCE].isna().all() and column.isna().all():
            notes.append(f"Left out {feature.title!r}: it is empty.")
        elif not feature.categorical and unmatched.pop(column_key(feature.title), None) is not None:
            kept.append(replace(feature, moves="either"))
        else:
            kept.append(feature)
    if unmatched:
        raise InputError(f"--data.movable names no numeric feature: {', '.join(unmatched.values())}.")
    return kept


def second_labels(
    columns: Sequence[str], rows: pd.DataFrame, benign: NDArray[np.bool_], hostile: NDArray[np.bool_]
) -> list[str]:
    """The columns that hold one value in every benign row, and in no attack: labels under another name."""
    if min(benign.sum(), hostile.sum()) < _FEWEST_WITNESSES:
        return []
    found, first = [], np.flatnonzero(benign)[:_GLANCE]
    for name in columns:
        if len(values := rows[name].iloc[first].unique()) == 1:
            same = rows[name].isin(values).to_numpy()
            found += [name] * bool(same[benign].all() and not same[hostile].any())
    return found
