"""Fit and test one trial, in whichever process it lands."""

import json
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from lightning import Callback

from datamodules.base import DataSource
from datamodules.errors import InputError
from experiments.commands import Command, without_advice
from experiments.console import remark
from experiments.files import write_json
from experiments.runs import Run
from experiments.settings import ParsedCommand, check_test_flags
from experiments.sweep.plan import Trial, Variant
from experiments.tracking import Tracker

_PATIENCE = 60  # seconds


class Outcome(NamedTuple):
    """A trial that has ended, and why it failed if it did."""

    trial: Trial
    failure: str | None


class Prepared(NamedTuple):
    """What a variant's trials need.

    Attributes:
        data: Its data, read and split. Pickled, so that each trial gets a copy; never stored.
        accelerator: Its `--trainer.accelerator`.
    """

    data: bytes
    accelerator: str


class Reader:
    """Checks each variant's flags, and reads each data set once."""

    def __init__(self) -> None:
        self._data: dict[str, bytes] = {}

    def prepare(self, variant: Variant) -> Prepared:
        check_test_flags(variant.flags("test"))
        command = ParsedCommand(["fit", *variant.flags("fit")])
        if (key := json.dumps(command.settings["data"], sort_keys=True)) not in self._data:
            command.datamodule.setup("fit")
            remark(*command.datamodule.notes)
            self._data[key] = pickle.dumps(command.datamodule)
        return Prepared(self._data[key], str(command.options.trainer.accelerator))


@dataclass(frozen=True)
class Job:
    """A trial, and how to run it.

    Attributes:
        trial: The trial.
        accelerator: Its `--trainer.accelerator`.
        threads: Its CPU threads.
        project: The W&B project to log to, if any.
    """

    trial: Trial
    accelerator: str
    threads: int
    project: str | None

    def __call__(self, data: bytes, callbacks: Sequence[Callback] = ()) -> Outcome:
        """Fit and test, carrying on from whatever the folder holds. A failure is returned, not raised."""
        try:
            with without_advice():
                self._run(pickle.loads(data), callbacks)
        except Exception as error:
            return Outcome(self.trial, reason(error))
        return Outcome(self.trial, None)

    def _run(self, data: DataSource, callbacks: Sequence[Callback]) -> None:
        trial, folder = self.trial, self.trial.run.folder
        if not Run(trial.sweep).config.exists():
            raise InputError(f"This machine does not see {trial.sweep}. Put --run on a shared file system.")
        wait_for(trial.run)
        shared = [f"--run={folder}", f"--threads={self.threads}", f"--trainer.accelerator={self.accelerator}"]
        with Tracker(self.project, folder, trial.sweep.name, trial.variant.name) as tracker:
            flags = [*trial.variant.flags("fit"), *shared, f"--seed_everything={trial.seed}"]
            fit = Command(["fit", *flags], quiet=True, data=data, tracker=tracker)
            if fit.trainer.world_size > 1:
                raise InputError("A trial runs on one device. Use fit for a run on several.")
            fit.trainer.callbacks += callbacks  # type: ignore[attr-defined]
            fit.execute()
            test = Command(
                ["test", *trial.variant.flags("test"), *shared], quiet=True, data=data, tracker=tracker
            )
            test.execute()
        write_json(trial.marker, {"tested": test.tested.folder.relative_to(folder).as_posix()})


def reason(error: Exception) -> str:
    """An error as one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


def wait_for(run: Run) -> None:
    """The workers of a killed sweep outlive it by a moment, and hold their trials' locks until they go."""
    for _ in range(_PATIENCE):
        with suppress(InputError), run.locked():
            return
        time.sleep(1)
