"""`redoubt inspect`: what a file holds, before anything is trained on it."""

import json as json_text
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.flows import splits
from datamodules.flows.files import open_flow_files, read_all, shared_features
from datamodules.packets.formats import is_capture
from experiments.console import show_table


def inspect(path: Path, *, label: str | None = None, json: bool = False) -> None:
    """Show the format, rows, labels, copies and unusable rows of a table, or the packets of a capture.

    Args:
        path: The file or folder; `-` for a capture on standard input.
        label: The label column, where it has no usual name.
        json: Print JSON.
    """
    facts = describe_capture(path) if path == Path("-") or is_capture(path) else describe_flows(path, label)
    if json:
        print(json_text.dumps(facts, indent=2))
        return
    labels, notes = facts.pop("labels", {}), facts.pop("notes", [])
    facts.pop("skipped", None)  # the notes tell of these
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {value:,}" if isinstance(value, int) else f"{name}: {value}")
    if labels:
        show_table("", ("label", "rows"), [(name, f"{count:,}") for name, count in labels.items()])
    for note in notes:
        print(note)


def describe_capture(path: Path) -> dict[str, Any]:
    """Counts for a capture. Payload bytes are those sent in TCP and UDP packets, kept or not."""
    from datamodules.packets.capture import Capture  # numba takes a second to load

    capture = Capture(path)
    for _ in capture:
        pass
    counts = ("format", "packets", "socket_packets", "payload_bytes", "skipped", "cut_off", "notes")
    return {name: getattr(capture, name) for name in counts}


def describe_flows(path: Path, label: str | None) -> dict[str, Any]:
    """Counts for flow tables. Copies and conflicts are among usable rows, on the features of `fit`."""
    files, notes = open_flow_files(path, label)
    schema = files[0].schema
    features = [
        feature for feature in shared_features(files, others=not schema.features) if not feature.leaks
    ]
    rows = read_all(files, features)
    usable = ~splits.unusable(rows.features, features, schema.clock)
    labels = np.zeros(len(usable), np.int64) if rows.labels is None else pd.factorize(rows.labels)[0]
    prints = splits.fingerprints(rows.features, features)[usable]
    return {
        "format": schema.name,
        "files": len(files),
        "rows": len(usable),
        "features": len(features),
        "unusable_rows": int((~usable).sum()),
        "empty_rows": sum(file.empty_rows for file in files),
        "copies": int(splits.copies(splits.with_labels(prints, labels[usable])).sum()),
        "rows_with_conflicting_labels": int(splits.conflicting(prints, labels[usable]).sum()),
        "labels": {} if rows.labels is None else rows.labels.value_counts().to_dict(),
        "notes": notes + [note for file in files for note in file.table.notes()],
    }
