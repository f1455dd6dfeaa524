"""`redoubt audit`: attack a detector that was trained elsewhere."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import datamodules.flows.sources
from attacks.evaluation import AttackPlan, Trial, evaluate
from datamodules.batches import FlowBatch
from datamodules.errors import InputError
from datamodules.features.schema import Feature, column_key
from datamodules.flows.module import FlowData
from experiments.console import remark, show_results
from experiments.files import read_json, write_json
from experiments.foreign import Asked, Foreign, from_onnx, from_python
from experiments.report import write_report
from experiments.runs import Run
from lightning_modules.method import FORMAT

BY_QUERIES = ("idsgan", "noise", "traffic")
"""The attacks that need no gradient."""


def audit(
    model: Any,
    *,
    data: FlowData,
    run: Path,
    features: list[str] | None = None,
    labels: list[str] | None = None,
    attacks: AttackPlan = AttackPlan(names=list(BY_QUERIES)),  # noqa: B008
    seed: int = 0,
) -> dict[str, Any]:
    """Attack a detector that was trained elsewhere, by queries alone, on the data's test split.

    Args:
        model: An ONNX file. From Python, also a fitted estimator, or a function of a table of raw features.
        data: The labelled flows.
        run: The folder for the results and the report.
        features: The columns that the model reads, in order, where it does not name them itself.
        labels: What the model's labels 0, 1, ... stand for. By default 0 is benign and the others attacks.
        attacks: The attacks, from idsgan, noise and traffic.
        seed: Seeds the attacks.

    Returns:
        What `results.json` holds.
    """
    if needy := [name for name in attacks.names if name not in BY_QUERIES]:
        raise InputError(
            f"An audit has no gradient for {', '.join(needy)}. Choose from {', '.join(BY_QUERIES)}."
        )
    file = Path(model).expanduser() if isinstance(model, str | Path) else None
    detector, target = from_python(model) if file is None else from_onnx(file), Run(Path(run))
    config = {
        "model": detector.name,
        "sha256": file and hashlib.sha256(file.read_bytes()).hexdigest(),
        "data": data.arguments(),
        "features": features,
        "labels": labels,
        "attacks": asdict(attacks),
        "seed": seed,
    }
    with target.locked():
        target.check(config)
        if target.finished and file is None:
            raise InputError(f"{run} holds a finished audit, perhaps of another model. Use a new run folder.")
        if target.finished:
            remark(f"{run} has finished already, and is left as it is.")
        else:
            results = _results(detector, data, features, labels, attacks, seed)
            target.begin(config)
            write_json(target.results, results)
            report = write_report([target.folder], target.folder)
            target.finish("audit")
            remark(*results["notes"], f"Wrote {target.results} and {report}.")
    stored: dict[str, Any] = read_json(target.results)
    show_results(stored)
    return stored


def _results(
    detector: Foreign,
    data: FlowData,
    features: Sequence[str] | None,
    labels: Sequence[str] | None,
    plan: AttackPlan,
    seed: int,
) -> dict[str, Any]:
    offered = _offered(data)
    titles = features or detector.columns or _by_width(detector, offered)
    if detector.width not in (None, len(titles)):
        raise InputError(
            f"{detector.name} reads {detector.width} columns, and --features names {len(titles)}."
        )
    known = {column_key(name): f for title, f in offered for name in (f.name, *f.columns, title)}
    wanted = [(title, known.get(column_key(title), Feature(title))) for title in titles]
    data.keeps_leaks |= any(feature.leaks for _, feature in wanted)
    data = _read_whole(data)
    usable = {column_key(feature.name): feature.name for feature in data.space.features}
    if detector.width is None and not (features or detector.columns):
        wanted = [(title, feature) for title, feature in wanted if column_key(feature.name) in usable]
    if missing := [title for title, feature in wanted if column_key(feature.name) not in usable]:
        raise InputError(
            f"{detector.name} reads columns that are no features of this data: {', '.join(missing)}."
        )
    columns = [(title, usable[column_key(feature.name)]) for title, feature in wanted]
    model = Asked(detector, data.space, columns, data.labelling, data.classes, labels)

    notes = [*data.notes, "If the model trained on any of these test rows, the figures flatter it."]
    if detector.width and not (features or detector.columns):
        notes.append(
            "The model names no columns, so it got the table's in their order. --features names others."
        )
    test, surrogate = data.parts["test"], data.parts["val"]
    if model.classes != data.classes:
        notes.append("The model does not name the data's classes, so it is scored as benign against attack.")
        test, surrogate = (FlowBatch(part.features, part.labels.clamp_max(1)) for part in (test, surrogate))
    with torch.no_grad():
        found = evaluate(model, Trial(data.space, model.classes, test, surrogate, data.unseen, seed), plan)
    if found["clean"]["fpr"] > 0.5:
        notes.append("The model flags most benign rows. Check --features and --labels.")
    return {
        "format": FORMAT,
        "model": detector.name,
        "data": type(data).__name__,
        "seed": seed,
        "fit_seconds": None,
        **data.describe(),
        "classes": model.classes,
        "features": [title for title, _ in columns],
        **found,
        "notes": notes,
    }


def _read_whole(data: FlowData) -> FlowData:
    """The data, set up to keep features that never vary in its training rows: the model may read them."""
    data.setup("fit")
    state, whole = data.state_dict(), copy(data)
    scaler = state["space"]["scaler"]
    scaler["deviation"] = scaler["deviation"].where(scaler["deviation"] > 0, 1.0)
    whole.parts, whole.unseen, whole.notes = {}, {}, []
    whole.load_state_dict(state)
    whole.setup("test")
    return whole


def _offered(data: FlowData) -> list[tuple[str, Feature]]:
    """The data's feature columns in order, each under its name there. CICIDS-2017 has one of them twice."""
    if (
        data.path is None
        and data.schema is not None
        and isinstance(data, datamodules.flows.sources.SimulatedCloud)
    ):
        titles = [feature.title for feature in data.schema.features]
        titles.insert(titles.index("Avg Bwd Segment Size") + 1, "Fwd Header Length.1")
        described = data.schema.by_column()
    else:
        notes, file = list(data.notes), data.open_files()[0]
        data.notes, titles = notes, list(file.table.columns)
        described = {column_key(name): Feature(name) for name in file.others if data.schema is None}
        described |= file.schema.by_column()
    offered: dict[str, Feature] = {}
    for title in titles:
        if feature := described.get(column_key(title)) or described.get(column_key(title.removesuffix(".1"))):
            offered[f"{title}.1" if title in offered else title] = feature
    return list(offered.items())


def _by_width(detector: Foreign, offered: Sequence[tuple[str, Feature]]) -> list[str]:
    """The table's columns, with or without a repeated one and those that leak: as many as the model reads."""
    once = [(title, f) for index, (title, f) in enumerate(offered) if f not in dict(offered[:index]).values()]
    fitting = {
        tuple(title for title, feature in columns if leaks or not feature.leaks)
        for columns in (offered, once)
        for leaks in (True, False)
    }
    if detector.width is None:
        return [title for title, _ in offered]
    fitting = {titles for titles in fitting if len(titles) == detector.width}
    if len(fitting) != 1:
        raise InputError(
            f"{detector.name} reads {detector.width} unnamed columns, and the data has {len(offered)}. "
            "List them in order with --features."
        )
    return list(*fitting)
