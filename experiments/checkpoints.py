"""Write a fit's checkpoints and metrics, and load checkpoints without running any code of theirs."""

import math
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules import all_sources
from datamodules.errors import InputError
from experiments.files import replacing, write_csv
from experiments.runs import Run, check_format
from lightning_modules import all_methods
from lightning_modules.method import SCORE, Method


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own writer goes through the temporary folder, from where a move need not be atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


class Recorder(Checkpoint):
    """After each epoch, writes `metrics.csv`, `best.ckpt` if it is the best so far, and `last.ckpt`.

    The metrics travel in the checkpoint, so a resumed run has each epoch once.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.epochs: list[dict[str, float]] = []
        self._started = 0.0

    @property
    def seconds(self) -> float:
        return sum(epoch["seconds"] for epoch in self.epochs)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.callback_metrics.clear()
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        best = max((epoch.get(SCORE, -math.inf) for epoch in self.epochs), default=-math.inf)
        seconds = time.perf_counter() - self._started
        self.epochs.append(
            {"epoch": trainer.current_epoch, "step": trainer.global_step, "seconds": seconds} | logged
        )
        if trainer.is_global_zero:
            write_csv(self.run.metrics, pd.DataFrame(self.epochs))
        # `last.ckpt` goes last: a run killed before it repeats the epoch, and so writes the others again.
        if logged.get(SCORE, -math.inf) >= best:
            trainer.save_checkpoint(self.run.best, weights_only=True)
        trainer.save_checkpoint(self.run.last)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs = state_dict["epochs"]


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A checkpoint's tensors and plain values, from a file or a URL."""
    try:
        checkpoint = TorchCheckpointIO().load_checkpoint(
            path, map_location=lambda storage, _: storage, weights_only=True
        )
    except FileNotFoundError:
        raise InputError(f"There is no checkpoint {path}.") from None
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(
            f"{path} is damaged, or is not a redoubt checkpoint ({type(error).__name__})."
        ) from error
    check_format(checkpoint.get("format") if isinstance(checkpoint, dict) else None, Path(path))
    if checkpoint["method"] not in all_methods():
        raise InputError(f"{path} names the model {checkpoint['method']!r}, which is not one of redoubt's.")
    if (data := checkpoint["data"]["class_path"]) not in all_sources():
        raise InputError(f"{path} names the data {data!r}, which is not one of redoubt's.")
    return checkpoint


def restore(checkpoint: dict[str, Any]) -> Method:
    """The trained model in a checkpoint, on the CPU and ready to predict."""
    model = all_methods()[checkpoint["method"]](**checkpoint["hyper_parameters"])
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def load_model(path: str | Path) -> Method:
    """The best model of a run folder, or the one in a checkpoint."""
    return restore(read_checkpoint(Run(Path(path)).best if Path(path).is_dir() else path))
