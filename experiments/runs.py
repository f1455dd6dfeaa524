"""The run folder."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from datamodules.errors import InputError
from experiments.files import locking, read_json, write_json, write_text
from lightning_modules.method import FORMAT

_OWN = {".ckpt", ".json", ".npz", ".yaml"} | {
    f"{name}.csv" for name in ("metrics", "summary", "differences", "results", "augmented")
}


@dataclass(frozen=True)
class Run:
    """A folder that one command fills. `run.json` is written last, and marks it finished."""

    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def best(self) -> Path:
        return self.folder / "checkpoints" / "best.ckpt"

    @property
    def last(self) -> Path:
        return self.folder / "checkpoints" / "last.ckpt"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.csv"

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    def own_files(self) -> list[Path]:
        """What no `--output` may replace: the models, settings and results here, and in a sweep's trials."""
        return [path for path in self.folder.rglob("*") if path.suffix in _OWN or path.name in _OWN]

    @property
    def finished(self) -> bool:
        return (self.folder / "run.json").exists()

    def record(self) -> dict[str, Any]:
        """What `finish` wrote."""
        if not self.finished:
            started = (
                "has not finished: repeat its command to carry on"
                if self.config.exists()
                else "is not a run folder"
            )
            raise InputError(f"{self.folder} {started}.")
        record = read_json(self.folder / "run.json")
        check_format(record.get("format") if isinstance(record, dict) else None, self.folder)
        if not isinstance(record.get("kind"), str):
            raise InputError(f"{self.folder / 'run.json'} is damaged: it names no kind of run.")
        return dict(record)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from writing here."""
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file. --run needs a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        refusal = f"Another command is writing {self.folder}. Wait for it, or use another --run."
        with locking(self.folder / ".lock", refusal):
            yield

    def check(self, config: dict[str, Any], free: frozenset[str] = frozenset()) -> None:
        """Refuse a folder that holds anything but a run of this config. Keys in `free` may differ."""
        if not self.config.exists():
            if any(not path.name.startswith(".") for path in self.folder.glob("*")):
                raise InputError(f"{self.folder} is not empty, and is not a run folder. Use a new --run.")
            return
        try:
            before = _flat(yaml.safe_load(self.config.read_bytes()))
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{self.config} is damaged: {error}") from error
        if "" in before:
            raise InputError(f"{self.config} is damaged: it holds no settings. Use a new --run.")
        now = _flat(config)
        # A setting that only one knows belongs to another version, or to a class whose name differs too.
        changed = [key for key in now if key in before and key not in free and before[key] != now[key]]
        if before and now and not before.keys() & now.keys():
            raise InputError(f"{self.folder} holds another command's run. Use a new --run.")
        if changed:
            key, flag = changed[0], changed[0].replace(".init_args", "").removesuffix(".class_path")
            raise InputError(
                f"{self.folder} holds a run with --{flag} {before[key]}, not {now[key]}. Use a new --run."
            )

    def begin(self, config: dict[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(config, sort_keys=False))

    def finish(self, kind: str, **facts: Any) -> None:
        """Mark the run finished. `kind` is the command that made it."""
        versions = {name: version(name) for name in ("redoubt-ids", "torch", "lightning")}
        write_json(self.folder / "run.json", {"format": FORMAT, "kind": kind, **facts, "versions": versions})


def check_format(found: object, path: Path) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} was not written by redoubt.")
    if found > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this redoubt reads up to {FORMAT}. Upgrade redoubt."
        )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"


def _flat(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {
        key: leaf for name, inner in value.items() for key, leaf in _flat(inner, f"{prefix}{name}.").items()
    }
