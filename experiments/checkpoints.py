"""Write a fit's checkpoints and metrics, and load checkpoints without running any code of theirs."""

import io
import json
import math
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules import all_sources
from datamodules.errors import InputError
from datamodules.tables.streams import check_expansion
from experiments.files import replacing, write_csv
from experiments.runs import Run, check_format
from lightning_modules import all_methods
from lightning_modules.method import SCORE, Method

_ENTRIES = {
    "method": str,
    "seed": int,
    "data": dict,
    "fitted": dict,
    "hyper_parameters": dict,
    "state_dict": dict,
}


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own writer goes through the temporary folder, from where a move need not be atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # An epoch's last update can ruin the weights after its last loss was taken.
        if name := _first_nan(checkpoint["state_dict"]):
            raise InputError(
                f"Training diverged: {name} is not a number. Try a lower learning rate, in a new --run."
            )
        content = io.BytesIO()  # torch's own writer hides a full disk behind a RuntimeError
        torch.save(checkpoint, content)
        with replacing(Path(path)) as partial:
            partial.write_bytes(content.getbuffer())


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
    """A checkpoint's tensors and plain values, from a file or a URL, once they are known to make a model."""
    return _opened(path)[0]


def restore(checkpoint: dict[str, Any]) -> Method:
    """The trained model in a checkpoint, on the CPU and ready to predict."""
    model = all_methods()[checkpoint["method"]](**checkpoint["hyper_parameters"])
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def load_model(path: str | Path) -> Method:
    """The best model of a run folder, or the one in a checkpoint."""
    return _opened(Run(Path(path)).best if Path(path).is_dir() else path)[1]


def _opened(path: str | Path) -> tuple[dict[str, Any], Method]:
    checkpoint = _loaded(path)
    check_format(checkpoint.get("format") if isinstance(checkpoint, dict) else None, Path(path))
    for key, kind in _ENTRIES.items():
        if not isinstance(checkpoint.get(key), kind):
            raise InputError(f"{path} is damaged: its {key!r} is missing or of the wrong kind.")
    data = checkpoint["data"]
    for what, name, ours in (
        ("model", checkpoint["method"], all_methods()),
        ("data", str(data.get("class_path")), all_sources()),
    ):
        if name not in ours:
            raise InputError(f"{path} names the {what} {name[:80]!r}, which is not one of redoubt's.")
    try:
        _require_plain(
            checkpoint["hyper_parameters"], {key: data[key] for key in data.keys() - {"class_path"}}
        )
        if name := _first_nan(checkpoint["state_dict"]):
            raise ValueError(f"{name} is not a number")
        all_sources()[data["class_path"]](**data["init_args"]).load_state_dict(checkpoint["fitted"])
        return checkpoint, restore(checkpoint)
    except Exception as error:  # whatever a constructor makes of wrong values
        raise InputError(
            f"{path} is damaged, or from another version of redoubt ({type(error).__name__}: {error!s:.200})."
        ) from error


def _loaded(path: str | Path) -> Any:
    try:
        if Path(path).is_file():
            # torch stores checksums but does not look at them.
            with zipfile.ZipFile(path) as archive:
                check_expansion(
                    str(path), sum(m.file_size for m in archive.infolist()), Path(path).stat().st_size
                )
                if archive.testzip():
                    raise zipfile.BadZipFile
        return TorchCheckpointIO().load_checkpoint(
            path, map_location=lambda storage, _: storage, weights_only=True
        )
    except FileNotFoundError:
        raise InputError(f"There is no checkpoint {path}.") from None
    except (InputError, PermissionError):
        raise
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(
            f"{path} is damaged, or is not a redoubt checkpoint ({type(error).__name__})."
        ) from error


def _require_plain(*settings: dict[str, Any]) -> None:
    """Stored settings pass through the parser and Lightning, which would import what these keys name."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        for key, _ in pairs:
            if any(word in key for word in ("class_path", "dict_kwargs", "_instantiator")):
                raise ValueError(f"its settings hold {key!r}")

    json.loads(json.dumps(settings), object_pairs_hook=check)


def _first_nan(weights: Mapping[str, Any]) -> str:
    return next(
        (name for name, value in weights.items() if torch.is_tensor(value) and value.isnan().any()), ""
    )
