"""What commands ask of any data module."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule

from datamodules.batches import Record, ShuffledBatches
from datamodules.errors import InputError


class DataSource(LightningDataModule, ABC):
    """Data that can train a model, or be read the way that a trained model's data was.

    `state_dict` holds what was fitted on the training rows, as tensors and plain values. After
    `load_state_dict`, `setup` uses that and fits nothing.

    Args:
        path: A file, or a folder of files.
        batch_size: Rows in a training step.

    Attributes:
        notes: What `setup` left out or noticed, in plain words.
        other_data: Whether the rows differ from those of the loaded state.
    """

    def __init__(self, path: str | None = None, batch_size: int = 256) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # of every subclass too, so arguments must be plain values
        if batch_size < 2:
            raise InputError("--data.batch_size must be at least 2.")
        self.path = None if path is None else Path(path).expanduser()
        self.batch_size = batch_size
        self.notes: list[str] = []
        self.other_data = False

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """This data's entries in `results.json`, after `setup`."""

    def arguments(self) -> dict[str, Any]:
        """The `--data` that makes this again, from any working folder."""
        path = None if self.path is None else str(self.path.resolve())
        return {
            "class_path": type(self).__name__,
            "init_args": dict(sorted((dict(self.hparams) | {"path": path}).items())),
        }

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # `Batches` keep their rows on the device

    def shuffled(self, rows: Record) -> Iterable[Record]:
        """Training batches, in an order drawn from the model's seed."""
        model = None if self.trainer is None else self.trainer.lightning_module
        return ShuffledBatches(
            rows, self.batch_size, getattr(model, "seed", torch.initial_seed()), self.trainer
        )
