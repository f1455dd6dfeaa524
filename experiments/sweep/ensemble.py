"""Predict with the mean of a sweep's seeds."""

from pathlib import Path

import pandas as pd
import torch

from datamodules import all_sources
from datamodules.errors import InputError
from experiments.checkpoints import read_checkpoint, restore
from experiments.console import remark
from experiments.files import csv_writer, refuse_overwriting
from experiments.runs import Run
from experiments.sweep.plan import Plan, Trial
from lightning_modules.flow_detector import FlowDetector


def predict(*, run: Path, output: Path, path: Path | None = None, variant: str | None = None) -> None:
    """Write a verdict for every row of a file, from the mean of the seeds' class probabilities.

    Args:
        run: A sweep's folder.
        output: The CSV file to write.
        path: The flows to judge, also given as `--data.path`. By default, the sweep's own data.
        variant: The row of `summary.csv` whose seeds are averaged, where it has several.
    """
    trials = _trials(Run(run), variant)
    checkpoints = [read_checkpoint(trial.run.best) for trial in trials]
    models = [model for model in map(restore, checkpoints) if isinstance(model, FlowDetector)]
    if not models:
        raise InputError(f"Only flow detectors are averaged. Name one seed: --run {trials[0].run.folder}")
    if any(model.classes != models[0].classes for model in models):
        raise InputError(f"The seeds in {run} were trained on different classes, and cannot be averaged.")
    stored = checkpoints[0]["data"]
    data = all_sources()[stored["class_path"]](**stored["init_args"] | ({"path": str(path)} if path else {}))
    data.load_state_dict(models[0].fitted)
    refuse_overwriting(output, [data.path, *Run(run).own_files()])
    count = 0
    with csv_writer(output) as writer:
        for rows in data.predict_dataloader():
            mean = torch.stack([model.probabilities(rows.features) for model in models]).mean(0)
            writer.write(pd.concat([rows.identifiers, models[0].verdicts(mean)], axis=1))
            count += len(mean)
        if not count:
            raise InputError(f"{data.path} holds no rows.")
    remark(
        *data.notes, f"Wrote {output}: {count:,} rows, from {len(models)} seeds of {trials[0].variant.name}."
    )


def _trials(run: Run, variant: str | None) -> list[Trial]:
    plan = Plan.stored_in(run)
    if plan is None:
        raise InputError(f"{run.folder} is not a sweep's folder.")
    names = [one.name for one in plan.variants()]
    if variant not in names and (variant is not None or len(names) > 1):
        raise InputError(f"Name the seeds to average with --variant: {', '.join(names)}.")
    trials = [trial for trial in plan.trials(run.folder) if variant in (None, trial.variant.name)]
    for trial in trials:
        if not trial.run.finished:
            raise InputError(f"The trial {trial.name} has not finished: repeat the sweep to carry on.")
    return trials
