"""From the flags of `fit`, `validate`, `test` and `predict` to their settings, model and data."""

import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from attacks.evaluation import AttackPlan
from datamodules import all_sources
from datamodules.base import DataSource
from datamodules.errors import InputError
from experiments.arguments import OneLineErrors, peek, with_shipped_configs
from experiments.checkpoints import read_checkpoint, restore
from experiments.runs import Run
from lightning_modules import all_methods
from lightning_modules.flow_detector import FlowDetector
from lightning_modules.method import Method

_TRAINER_DEFAULTS = {
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "inference_mode": False,
    "use_distributed_sampler": False,
}


class _Parser(OneLineErrors, LightningArgumentParser):
    pass


class ParsedCommand(LightningCLI):
    """A command's model and data. It makes no trainer, so it needs no device, and it runs nothing.

    Args:
        arguments: The command's name and its flags.

    Attributes:
        options: Every flag's value.
        settings: What `config.yaml` holds.
        checkpoint: The trained model's checkpoint. Empty for `fit`.
    """

    model: Method
    datamodule: DataSource

    def __init__(self, arguments: Sequence[str]) -> None:
        self.name, *flags = with_shipped_configs(arguments)
        self.checkpoint: dict[str, Any] = {}
        if self.name != "fit" and not any(_asks_for_help(flag) for flag in flags):
            self.checkpoint = read_checkpoint(_checkpoint_path(self.name, flags))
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
        add = parser.add_argument
        add("--run", type=Path | None, help="The run folder, which fit writes and the others read.")
        add("--threads", type=int | None, help="CPU threads. Their number changes how sums are rounded.")
        if self.name in ("fit", "test"):
            add("--wandb", type=str | None, help="Log to this W&B project; offline without an account.")
        if self.name == "test":
            _add_test_options(parser)
        if self.name == "predict":
            add("--output", type=Path, required=True, help="The CSV file to write.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # Each method has its own default data, which must be in place before any `--data.*` flag.
        name, *flags = args
        named = _short_name(peek(flags, "--model") or "")
        for before, word in reversed(list(pairwise(flags))):
            if before in ("--config", "-c") and not named:
                named = _short_name(Path(word).read_bytes(), "model")
        for flag, known in (("--model", all_methods()), ("--data", all_sources())):
            given = peek(flags, flag) or ""
            if given.isidentifier() and given not in known and not Path(given).exists():
                raise InputError(f"There is no {flag} {given}. Choose from {', '.join(sorted(known))}.")
        method = all_methods().get(named, FlowDetector)
        if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys():  # `wandb agent` cannot name folders
            flags = ["--run", "runs/{WANDB_SWEEP_ID}/{WANDB_RUN_ID}".format_map(os.environ), *flags]
        self.config = parser.parse_args([name, "--data", method.default_data, *flags])

    def _parse_ckpt_path(self) -> None:
        """Lightning would import any class that the checkpoint names; `read_checkpoint` checks it."""

    def instantiate_classes(self) -> None:
        self.options = self.config[self.name]
        self.run = None if self.options.run is None else Run(self.options.run)
        if self.options.threads is not None and self.options.threads < 1:
            raise InputError("--threads must be at least 1.")
        if self.options.model is None:
            raise InputError(f"Name a --model: {', '.join(sorted(all_methods()))}.")
        dumped = yaml.safe_load(self._parser(self.name).dump(self.options, skip_unset=False))
        self.settings: dict[str, Any] = {
            key: dumped[key] for key in ("seed_everything", "threads", "model", "data", "trainer")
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

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None

    def _run_subcommand(self, subcommand: str) -> None:
        """Lightning would run the command as soon as it is parsed."""


def check_test_flags(flags: Sequence[str]) -> None:
    """Refuse a mistake in the flags that only `test` has, before there is a model to test."""
    parser = OneLineErrors()
    _add_test_options(parser)
    parser.instantiate(parser.parse_args(list(flags)))


def _add_test_options(parser: ArgumentParser) -> None:
    parser.add_class_arguments(AttackPlan, "attacks")
    parser.add_argument("--report", type=bool, default=True, help="Write report.html beside the results.")


def _asks_for_help(flag: str) -> bool:
    return flag in ("-h", "--help") or (flag.startswith("--") and flag.partition("=")[0].endswith(".help"))


def _checkpoint_path(command: str, flags: Sequence[str]) -> str:
    path, folder = peek(flags, "--ckpt_path"), peek(flags, "--run")
    if path is None and folder is None:
        raise InputError(f"{command} needs a trained model: give --run DIR or --ckpt_path FILE.")
    if path is not None and path not in ("best", "last"):
        return path
    run = Run(Path(folder or "."))
    if (kind := run.record()["kind"]) != "fit":
        raise InputError(f"{command} needs the folder of one fit, and {run.folder} was written by {kind}.")
    return str(run.last if path == "last" else run.best)


def _short_name(text: str | bytes, key: str | None = None) -> str:
    """The class named by a flag's value or by a config's key. The parser reports whatever is wrong."""
    try:
        named = yaml.safe_load(text) if key is None else yaml.safe_load(text)[key]
        return str(named["class_path"] if isinstance(named, dict) else named or "").rpartition(".")[2]
    except (yaml.YAMLError, KeyError, TypeError):
        return ""
