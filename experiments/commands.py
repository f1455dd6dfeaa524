"""`fit`, `validate`, `test` and `predict`: `LightningCLI`'s commands, around a run folder."""

import hashlib
import json
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from attacks.evaluation import AttackPlan
from datamodules import all_sources
from datamodules.base import DataSource
from datamodules.errors import InputError
from experiments.arguments import OneLineErrors, peek, with_shipped_configs
from experiments.checkpoints import Recorder, WholeCheckpoints, read_checkpoint, restore
from experiments.console import remark, show_results, show_table
from experiments.files import CsvWriter, csv_writer, refuse_overwriting, write_json
from experiments.runs import Run, hardware
from lightning_modules import all_methods
from lightning_modules.flow_detector import FlowDetector
from lightning_modules.method import FORMAT, Method

_TRAINER_DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "inference_mode": False,
    "use_distributed_sampler": False,
}
# A stopped run may carry on elsewhere.
_FREE_ON_RESUME = frozenset(
    {"trainer.accelerator", "trainer.enable_progress_bar", "model.init_args.cuda_graphs"}
)


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


class Command(LightningCLI):
    """Parses one command's arguments, and runs it.

    Args:
        arguments: The command's name and its flags.
        quiet: Print no results and no notes on the data.
    """

    model: Method
    datamodule: DataSource

    def __init__(self, arguments: Sequence[str], quiet: bool = False) -> None:
        self.name, *flags = with_shipped_configs(arguments)
        self.quiet = quiet
        self.checkpoint: dict[str, Any] = {}
        path = peek(flags, "--ckpt_path")
        if self.name != "fit" and not {"-h", "--help"} & set(flags):
            if path is None and peek(flags, "--run") is None:
                raise InputError(f"{self.name} needs a trained model: give --run DIR or --ckpt_path FILE.")
            if path in (None, "best", "last"):
                run = Run(Path(peek(flags, "--run") or "."))
                run.record()
                path = str(run.last if path == "last" else run.best)
            self.checkpoint = read_checkpoint(str(path))
            model = {
                "class_path": self.checkpoint["method"],
                "init_args": self.checkpoint["hyper_parameters"],
            }
            stored = ["--model", json.dumps(model), "--data", json.dumps(self.checkpoint["data"])]
            flags = [*stored, "--seed_everything", str(self.checkpoint["seed"]), *flags]
        super().__init__(
            Method,
            DataSource,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": "redoubt"},
            parser_class=_Parser,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=[self.name, *flags],
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building a parser takes a while, so only the one in use is built.
        return {
            self.name: LightningCLI.subcommands()[self.name]
            | {"weights_only", "verbose", "return_predictions"}
        }

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # The parser finds a short name among the classes that have been imported.
        all_methods()
        all_sources()
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(Method, "model", subclass_mode=True)
        parser.add_lightning_class_args(DataSource, "data", subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run", type=Path | None, help="The run folder, which fit writes and the others read."
        )
        if self.name == "test":
            parser.add_class_arguments(AttackPlan, "attacks")
        if self.name == "predict":
            parser.add_argument("--output", type=Path, required=True, help="The CSV file to write.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # Each method has its own default data, which must be in place before any `--data.*` flag.
        name, *flags = args
        named = (peek(flags, "--model") or "").rpartition(".")[2]
        for before, word in pairwise(flags):
            if before in ("--config", "-c") and not named:
                named = _model_in(Path(word))
        method = all_methods().get(named, FlowDetector)
        self.config = parser.parse_args([name, "--data", method.default_data, *flags])

    def _parse_ckpt_path(self) -> None:
        """Lightning would import any class that the checkpoint names; `read_checkpoint` checks it."""

    def instantiate_classes(self) -> None:
        self.options = self.config[self.name]
        self.run = None if self.options.run is None else Run(self.options.run)
        dumped = yaml.safe_load(self._parser(self.name).dump(self.options, skip_unset=False))
        self.settings: dict[str, Any] = {
            key: dumped[key] for key in ("seed_everything", "model", "data", "trainer")
        }
        for key, ours in (("model", all_methods()), ("data", all_sources())):
            if (short := self.settings[key]["class_path"].rpartition(".")[2]) in ours:
                self.settings[key]["class_path"] = short
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise InputError(str(error)) from error
        self.model.check_data(self.datamodule)
        self.settings["data"]["init_args"] = self.datamodule.arguments()["init_args"]
        if self.checkpoint:
            given = self.model.hparams
            changed = [
                name
                for name, value in self.checkpoint["hyper_parameters"].items()
                if given.get(name) != value
            ]
            if changed or type(self.model).__name__ != self.checkpoint["method"]:
                raise InputError("A trained model's settings cannot change: leave out --model and its flags.")
            self.model = restore(self.checkpoint)
            self.datamodule.load_state_dict(self.model.fitted)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init[self.name].trainer
        if given.accelerator == "auto" and not torch.cuda.is_available():
            kwargs["accelerator"] = "cpu"  # not Apple's GPUs, which lack the float64 of the feature rules
        if given.enable_progress_bar is None:
            kwargs["enable_progress_bar"] = sys.stdout.isatty() and self.name == "fit"
        if given.max_epochs is None:
            kwargs["max_epochs"] = self.settings["trainer"]["max_epochs"] = self.model.default_epochs
        callbacks, plugins = _listed(given.callbacks), [*_listed(given.plugins), WholeCheckpoints()]
        if self.name == "fit" and self.run is not None:
            self.recorder = Recorder(self.run)
            callbacks.append(self.recorder)
        else:
            kwargs["enable_checkpointing"] = False
        return super().instantiate_trainer(**kwargs | {"callbacks": callbacks, "plugins": plugins})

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
            self.trainer.fit(self.model, self.datamodule, ckpt_path=resumed, weights_only=True)
            if not run.last.exists():
                raise InputError("No epoch ran, so there is no model. Raise --trainer.max_epochs.")
            if leader:
                facts = self.datamodule.describe() | {"notes": self.datamodule.notes}
                run.finish(
                    "fit",
                    fit_seconds=self.recorder.seconds,
                    hardware=hardware(self.trainer.strategy.root_device),
                    **facts,
                )
                self._remark(
                    f"Trained in {self.recorder.seconds:.0f} s. Next: redoubt test --run {run.folder}"
                )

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
                target = Run(self.run.folder / "tests" / name) if changes else self.run
                write_json(target.results, results | ({"changes": changes} if changes else {}))
                self._remark(f"Wrote {target.results}.")
        if not self.quiet:
            show_results(results)

    def predict(self, **_: Any) -> None:
        output = self.options.output
        kept = [] if self.run is None else [self.run.best.parent, self.run.config, self.run.metrics]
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


def _model_in(config: Path) -> str:
    """The short name of a config file's model. The parser reports whatever is wrong with the file."""
    try:
        model = yaml.safe_load(config.read_bytes())["model"]
        return str(model["class_path"] if isinstance(model, dict) else model).rpartition(".")[2]
    except (yaml.YAMLError, KeyError, TypeError):
        return ""


def run_command(arguments: Sequence[str], quiet: bool = False) -> Command:
    """Run `fit`, `validate`, `test` or `predict`, without Lightning's advice and banners."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        # Lightning's own use of torch and jsonargparse, which a user can do nothing about.
        warnings.filterwarnings("ignore", "(?s).*(LeafSpec|JSONARGPARSE_DEPRECATION|instantiate_classes)")
        return Command([str(word) for word in arguments], quiet)
