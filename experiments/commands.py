"""`fit`, `validate`, `test` and `predict`: `LightningCLI`'s commands, around a run folder."""

import hashlib
import json
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.cli import LightningCLI

from attacks.evaluation import AttackPlan
from datamodules.base import DataSource
from datamodules.errors import InputError
from experiments.arguments import call, peek
from experiments.checkpoints import Recorder, WholeCheckpoints, read_checkpoint
from experiments.console import remark, show_results, show_table
from experiments.files import CsvWriter, csv_writer, refuse_overwriting, write_json
from experiments.report import write_report
from experiments.runs import Run, hardware
from experiments.settings import ParsedCommand
from experiments.tracking import Tracker
from lightning_modules.flow_detector import FlowDetector
from lightning_modules.method import FORMAT

# A stopped run may carry on elsewhere.
_FREE_ON_RESUME = frozenset(
    {"threads", "trainer.accelerator", "trainer.enable_progress_bar", "model.init_args.cuda_graphs"}
)
# The kinds of run that hold many models, and have a `predict` of their own.
_PREDICTORS = {"sweep": "experiments.sweep", "augment": "experiments.augment"}


class Command(ParsedCommand):
    """One command, which `execute` runs.

    Args:
        arguments: The command's name and its flags.
        quiet: Print no results and no notes on the data.
        data: The data that the flags name, if it has been read already.
        tracker: A W&B run to log to, which the caller finishes.

    Attributes:
        tested: The folder that `test` wrote its results to.
    """

    recorder: Recorder
    tested: Run

    def __init__(
        self,
        arguments: Sequence[str],
        quiet: bool = False,
        data: DataSource | None = None,
        tracker: Tracker | None = None,
    ) -> None:
        self.quiet = quiet
        super().__init__(arguments)
        if data is not None:
            self.datamodule = data
            self.settings["data"]["init_args"] = data.arguments()["init_args"]
        project = self.options.get("wandb") if self.trainer.is_global_zero else None
        if project and self.run is None:
            raise InputError("--wandb needs a folder to write: give --run DIR.")
        self._own_tracker = Tracker(project, self.options.run)
        self.tracker = tracker or self._own_tracker

    def execute(self) -> None:
        if self.name != "fit" and self.trainer.world_size > 1:
            raise InputError(f"{self.name} runs on one device: leave out --trainer.devices.")
        threads = torch.get_num_threads()
        torch.set_num_threads(self.options.threads or threads)
        try:
            with self._own_tracker:
                LightningCLI._run_subcommand(self, self.name)
        except SystemExit as stop:
            # Lightning turns Ctrl-C into a silent exit, and SIGTERM into one that reads as success.
            if isinstance(stop.__context__, KeyboardInterrupt) or self.trainer.received_sigterm:
                raise KeyboardInterrupt from None
            raise
        finally:
            torch.set_num_threads(threads)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init[self.name].trainer
        if given.accelerator == "auto" and not torch.cuda.is_available():
            kwargs["accelerator"] = "cpu"  # not Apple's GPUs, which lack the float64 of the feature rules
        if given.enable_progress_bar is None:
            kwargs["enable_progress_bar"] = sys.stdout.isatty() and self.name == "fit" and not self.quiet
        if given.max_epochs is None:
            kwargs["max_epochs"] = self.settings["trainer"]["max_epochs"] = self.model.default_epochs
        callbacks, plugins = _listed(given.callbacks), [*_listed(given.plugins), WholeCheckpoints()]
        if self.name == "fit" and self.run is not None:
            self.recorder = Recorder(self.run)
            callbacks.append(self.recorder)
        else:
            kwargs["enable_checkpointing"] = False
        return LightningCLI.instantiate_trainer(self, **kwargs | {"callbacks": callbacks, "plugins": plugins})

    def fit(self, ckpt_path: str | None, **_: Any) -> None:
        run, leader = self.run, self.trainer.is_global_zero
        if run is None:
            raise InputError("fit needs a folder to write: give --run DIR.")
        with run.locked() if leader else nullcontext():
            run.check(self.settings, _FREE_ON_RESUME)
            if run.finished:
                self._remark(f"{run.folder} has finished already, and is left as it is.")
                return
            if resumed := run.last if run.last.exists() else ckpt_path:
                checkpoint = read_checkpoint(resumed)
                if "optimizer_states" not in checkpoint:
                    raise InputError(f"{resumed} holds no optimiser state to carry on from. Use last.ckpt.")
                self.datamodule.load_state_dict(checkpoint["fitted"])
                self._remark(f"Carrying on from {resumed}.")
            self._read_data("fit")
            if leader:
                run.begin(self.settings)
            self.trainer.loggers = [*self.trainer.loggers, *self.tracker.start(self.settings)]
            self.trainer.fit(self.model, self.datamodule, ckpt_path=resumed, weights_only=True)
            if not leader:
                return
            if not run.last.exists():
                raise InputError("No epoch ran, so there is no model. Raise --trainer.max_epochs.")
            epochs = pd.read_csv(run.metrics)  # the recorder is another process's under `ddp_spawn`
            self.tracker.log_curves(epochs)
            seconds, device = float(epochs["seconds"].sum()), self.trainer.strategy.root_device
            facts = self.datamodule.describe() | {"notes": self.datamodule.notes}
            run.finish("fit", fit_seconds=seconds, hardware=hardware(device), **facts)
            self._remark(f"Trained in {seconds:.0f} s. Next: redoubt test --run {run.folder}")

    def validate(self, **_: Any) -> None:
        self._read_data("validate")
        (metrics,) = self.trainer.validate(self.model, self.datamodule, verbose=False)
        show_table(
            "Validation", ("metric", "value"), [(name, f"{value:.4f}") for name, value in metrics.items()]
        )

    def test(self, ckpt_path: str | None, **_: Any) -> None:
        plan, data = self.config_init[self.name].attacks, self.datamodule
        if isinstance(self.model, FlowDetector):
            self.model.attack_plan = plan
        with nullcontext() if self.run is None else self.run.locked():
            self._read_data("test")
            self.trainer.test(self.model, data, verbose=False)
            record = self.run.record() if self.run is not None and self.run.finished else {}
            results = {
                "format": FORMAT,
                "model": type(self.model).__name__,
                "data": type(data).__name__ if not data.other_data or data.path is None else str(data.path),
                "seed": self.model.seed,
                "fit_seconds": record.get("fit_seconds"),
                **data.describe(),
                **self.model.results,
                "notes": data.notes,
            }
            if self.run is not None:
                changes = self._changes(plan, ckpt_path)
                name = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:10]
                self.tested = Run(self.run.folder / "tests" / name) if changes else self.run
                write_json(self.tested.results, results | ({"changes": changes} if changes else {}))
                self._remark(f"Wrote {self.tested.results}.")
                if self.options.report:
                    self._remark(f"Wrote {write_report([self.tested.folder], self.tested.folder)}.")
                self.tracker.start(self.settings)
                self.tracker.log_results(results)
        if not self.quiet:
            show_results(results)

    def predict(self, **_: Any) -> None:
        output = self.options.output
        kept = [] if self.run is None else self.run.own_files()
        given = self.options.ckpt_path
        refuse_overwriting(output, [self.datamodule.path, given and Path(given), *kept])
        with csv_writer(output) as writer:
            collector = _Collector(writer)
            self.trainer.callbacks.append(collector)  # type: ignore[attr-defined]
            self.trainer.predict(self.model, self.datamodule, return_predictions=False)
            if not collector.rows:
                raise InputError(f"{self.datamodule.path} holds no rows.")
        counts = "".join(f", {name} {count:,}" for name, count in collector.predictions.most_common())
        self._remark(*self.datamodule.notes, f"Wrote {output}: {collector.rows:,} rows{counts}.")

    def _changes(self, plan: AttackPlan, ckpt_path: str | None) -> dict[str, Any]:
        """What sets this test apart from the run's own."""
        changes: dict[str, Any] = {}
        if self.datamodule.other_data or self.settings["data"] != self.checkpoint["data"]:
            changes["data"] = self.settings["data"]
        if plan != AttackPlan():
            changes["attacks"] = asdict(plan)
        if ckpt_path not in (None, "best"):
            changes["checkpoint"] = str(ckpt_path)
        return changes

    def _read_data(self, stage: str) -> None:
        self.datamodule.setup(stage)
        self._remark(*self.datamodule.notes)

    def _remark(self, *lines: str) -> None:
        if not self.quiet and self.trainer.is_global_zero:
            remark(*lines)


class _Collector(Callback):
    """Writes each batch of predictions as it comes."""

    def __init__(self, writer: CsvWriter) -> None:
        self.writer, self.rows = writer, 0
        self.predictions: Counter[Any] = Counter()

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: pd.DataFrame, *_: Any, **__: Any
    ) -> None:
        self.writer.write(outputs)
        self.rows += len(outputs)
        if "prediction" in outputs:
            self.predictions.update(outputs["prediction"].value_counts().to_dict())


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


@contextmanager
def without_advice() -> Iterator[None]:
    """Silence Lightning's advice and banners."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        # Lightning's own use of torch and jsonargparse, which a user can do nothing about.
        warnings.filterwarnings("ignore", "(?s).*(LeafSpec|JSONARGPARSE_DEPRECATION|instantiate_classes)")
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        # Another `--data` keeps a config's data settings, as it should, in every jsonargparse before 5.
        warnings.filterwarnings("ignore", r"\s*Changing class_path")
        yield


def run_command(arguments: Sequence[str], quiet: bool = False) -> None:
    """Run `fit`, `validate`, `test` or `predict`."""
    name, *flags = map(str, arguments)
    with without_advice():
        run = Run(Path(folder)) if name == "predict" and (folder := peek(flags, "--run")) else None
        if run is not None and run.finished and (kind := run.record()["kind"]) in _PREDICTORS:
            flags = [re.sub(r"^--data\.(?=path(=|$))", "--", flag) for flag in flags]
            call(import_module(_PREDICTORS[kind]).predict, name, flags)
        else:
            Command([name, *flags], quiet).execute()
