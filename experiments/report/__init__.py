"""`redoubt report`: one page for a run, a sweep, or any runs compared."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from datamodules.errors import InputError
from experiments.console import remark
from experiments.runs import Run

_STUDIES = {"augment": "experiments.augment", "game": "experiments.game"}


def report(*runs: Path, output: Path | None = None) -> None:
    """Write one page that compares runs, with its figures as PDF and its tables as CSV and LaTeX.

    Args:
        runs: Tested runs, or folders of them, such as a sweep's.
        output: The folder for `report.html`. By default the run's own, or the working folder for several.
    """
    for folder in runs:
        if Run(folder).finished and (kind := Run(folder).record()["kind"]) in _STUDIES:
            if len(runs) > 1 or output is not None:
                raise InputError(f"{folder} was written by {kind}, and has a page of its own: name it alone.")
            remark(f"Wrote {import_module(_STUDIES[kind]).write_report(folder)}.")
            return
    if output is None:
        output = runs[0] if len(runs) == 1 else Path()
    remark(f"Wrote {write_report([found for folder in runs for found in _tested_in(folder)], output)}.")


def write_report(tested: Sequence[Path], folder: Path, notes: Sequence[str] = ()) -> Path:
    """Write the page for these folders, each with a `results.json`, and return its path."""
    from experiments.report.comparison import comparison  # matplotlib takes a second to load
    from experiments.report.groups import grouped

    return comparison(grouped(tested), notes).write(folder)


def _tested_in(folder: Path) -> list[Path]:
    from experiments.sweep.plan import Plan

    run = Run(folder)
    if run.results.exists():
        return [folder]
    if (plan := Plan.stored_in(run)) is not None:
        found = [tested for trial in plan.trials(folder) if (tested := trial.tested)]
    else:
        depths = ("*", "*/*")  # a folder of runs, or a run that has only tests with other settings
        by_depth = (sorted(folder.glob(f"{depth}/results.json")) for depth in depths)
        found = [path.parent for path in next(filter(None, by_depth), [])]
    return found or [folder]
