"""Milliseconds for a warm training step, against plain Lightning: `python -m benchmarks.steps`."""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning import Callback, LightningModule, Trainer

from benchmarks.plain import PlainATPGD, PlainFocalAT, PlainGTCSAT, PlainStandard, PlainTRADES
from datamodules.flows.module import FlowData
from datamodules.flows.sources import SimulatedCloud
from experiments.console import show_table
from experiments.runs import hardware
from lightning_modules import all_methods

PLAIN: dict[str, Callable[[FlowData, int], LightningModule]] = {
    "Standard": PlainStandard,
    "ATPGD": PlainATPGD,
    "TRADES": PlainTRADES,
    "FocalAT": PlainFocalAT,
    "GTCSAT": PlainGTCSAT,
}
_WITHOUT_PRETRAINING: dict[str, dict[str, Any]] = {"GTCSAT": {"pretraining_share": 0}}
_WARM_UP = 40  # steps; enough for every graph to be captured
_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Stopwatch(Callback):
    """Times the steps after the warm-up, with the loading of their batches."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up = warm_up

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if index + 1 in (self.warm_up, trainer.num_training_batches):
            if _DEVICE.type == "cuda":
                torch.cuda.synchronize()
            if index + 1 == self.warm_up:
                self.started = time.perf_counter()
            else:
                self.milliseconds = 1000 * (time.perf_counter() - self.started) / (index + 1 - self.warm_up)


def step_time(model: LightningModule, data: FlowData | None, steps: int) -> float:
    stopwatch = Stopwatch(_WARM_UP if _DEVICE.type == "cuda" else 5)
    Trainer(
        accelerator=_DEVICE.type,
        devices=1,
        max_epochs=1,
        limit_train_batches=stopwatch.warm_up + steps,
        limit_val_batches=0,
        callbacks=[stopwatch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, datamodule=data)
    return stopwatch.milliseconds


def main(
    methods: Sequence[str] = tuple(PLAIN),
    width: int = 256,
    batch_size: int = 256,
    steps: int = 30,
    repeats: int = 3,
) -> None:
    """Time each method and its plain twin in turn, and print the medians."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    data = SimulatedCloud(flows=2 * batch_size * (_WARM_UP + steps), batch_size=batch_size)
    data.setup("fit")
    rows = []
    for name in methods:
        options = {"width": width, **_WITHOUT_PRETRAINING.get(name, {})}
        pairs = [
            (
                step_time(PLAIN[name](data, width), None, steps),
                step_time(all_methods()[name](**options), data, steps),
            )
            for _ in range(repeats)
        ]
        plain, ours = map(median, zip(*pairs, strict=True))
        rows.append((name, f"{plain:.2f}", f"{ours:.2f}", f"{plain / ours:.2f}x"))
    title = f"Milliseconds a step: width {width}, batch {batch_size}, {hardware(_DEVICE)}"
    show_table(title, ("method", "plain Lightning", "redoubt", "ratio"), rows)


if __name__ == "__main__":
    auto_cli(main)
