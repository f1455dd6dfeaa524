"""Tested runs, gathered into groups that differ only in their seed."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from attacks.evaluation import AttackPlan
from datamodules import all_sources
from datamodules.errors import InputError
from experiments.console import data_title
from experiments.files import read_json
from experiments.report.scores import figures_of, flattened
from experiments.runs import Run, check_format
from lightning_modules import all_methods

# These change where or how a run is watched, and not what it learns.
_INCIDENTAL = ("seed_everything", "threads", "model.cuda_graphs", "trainer.accelerator", "trainer.enable_")


@dataclass
class Tested:
    """A folder with a `results.json`."""

    folder: Path

    @cached_property
    def results(self) -> dict[str, Any]:
        run = Run(self.folder)
        if not run.results.exists():
            run.record()
            raise InputError(f"{self.folder} has no results yet. Run: redoubt test --run {self.folder}")
        results: dict[str, Any] = read_json(run.results)
        check_format(results.get("format") if isinstance(results, dict) else None, run.results)
        return results

    @property
    def fit(self) -> Run:
        """The run that trained the model."""
        return Run(self.folder.resolve().parents[1] if "changes" in self.results else self.folder)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        return pd.read_csv(self.fit.metrics) if self.fit.metrics.exists() else pd.DataFrame()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What shaped the results, apart from the seed, by flag."""
        config: dict[str, Any] = {}
        if self.fit.config.exists():
            try:
                config = yaml.safe_load(self.fit.config.read_bytes())
            except yaml.YAMLError as error:
                raise InputError(f"{self.fit.config} is damaged: {error}") from error
        changes = self.results.get("changes", {})
        flags = flattened(config | {name: changes[name] for name in changes.keys() - {"data"}})
        return {
            flag: value
            for key, value in flags.items()
            if not (flag := key.replace(".init_args", "").removesuffix(".class_path")).startswith(_INCIDENTAL)
        }

    @property
    def rows(self) -> dict[str, Any]:
        """The settings that choose the data and its split."""
        keys = [key for key in self.settings if key.partition(".")[0] == "data" and key != "data.batch_size"]
        return {key: self.settings[key] for key in keys}


@dataclass
class Group:
    """One method with one set of settings, over its seeds.

    Attributes:
        runs: A run for each seed.
        changed: The settings that set it apart from the other groups.
        data: The name of its test rows. Groups with the same name can be compared seed by seed.
    """

    runs: list[Tested]
    changed: dict[str, Any] = field(default_factory=dict)
    data: str = ""

    @property
    def first(self) -> dict[str, Any]:
        """The first seed's results."""
        return self.runs[0].results

    @property
    def model(self) -> str:
        return str(self.first["model"])

    @property
    def label(self) -> str:
        return " ".join([self.model, *_spelled(self.changed)])

    @cached_property
    def figures(self) -> pd.DataFrame:
        """A row for each seed, and a column for each figure."""
        return self.over_seeds(figures_of)

    def over_seeds(self, read: Callable[[dict[str, Any]], dict[Any, Any]]) -> pd.DataFrame:
        """A row for each seed, of what `read` takes from its results."""
        seeds = [run.results.get("seed", 0) for run in self.runs]
        return pd.DataFrame([read(run.results) for run in self.runs], index=seeds, dtype=float)

    def mean(self, figure: str) -> float | None:
        return float(self.figures[figure].mean()) if figure in self.figures else None


def grouped(folders: Sequence[Path]) -> list[Group]:
    """The runs' groups, in the order given. A repeat of a seed is no new evidence, and is left out."""
    found: dict[str, dict[int, Tested]] = {}
    for run in map(Tested, folders):
        key = json.dumps(
            [run.results["model"], run.results["data"], run.settings], sort_keys=True, default=str
        )
        found.setdefault(key, {}).setdefault(run.results.get("seed", 0), run)
    groups = [Group(list(runs.values())) for runs in found.values()]
    for group in groups:
        apart = _apart(group, [other for other in groups if other.first["data"] == group.first["data"]])
        rows = {key: value for key, value in apart.items() if key in group.runs[0].rows}
        group.data = " ".join([data_title(group.first), *_spelled(rows)])
        group.changed = {key: value for key, value in apart.items() if key not in rows}
    return groups


def _apart(group: Group, peers: Sequence[Group]) -> dict[str, Any]:
    """The group's settings that some peer does not share, and that are not its classes' defaults."""
    own = group.runs[0].settings
    defaults = {
        f"{part}.{name}": parameter.default
        for part, classes in (("model", all_methods()), ("data", all_sources()))
        for base in reversed(classes.get(str(own.get(part)), object).__mro__[:-1])
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
    } | flattened({"attacks": json.loads(json.dumps(asdict(AttackPlan())))})
    return {
        key: value
        for key, value in own.items()
        if key != "model"
        and value != defaults.get(key, inspect.Parameter.empty)
        and any(
            peer.runs[0].settings.get(key) != value
            for peer in peers
            if peer.model == group.model or not key.startswith("model.")
        )
    }


def _spelled(settings: dict[str, Any]) -> list[str]:
    return [
        f"{key.removeprefix('model.').removeprefix('trainer.')}={value}" for key, value in settings.items()
    ]
