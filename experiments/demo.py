"""`redoubt demo`: the main job on simulated traffic."""

from pathlib import Path

from experiments.commands import run_command
from experiments.console import data_title, remark, show_table
from experiments.files import read_json
from experiments.runs import Run

_MODELS = ("Standard", "GTCSAT")
_SMALL = ("--data.flows", "12000", "--model.width", "128", "--trainer.max_epochs", "10")


def demo(*, run: Path = Path("runs/demo")) -> None:
    """Train detectors on simulated traffic, attack them and print the comparison.

    Args:
        run: The folder that gets a run folder for each model.
    """
    tested = []
    for model in _MODELS:
        own = Run(run / model)
        if not own.results.exists():
            remark(f"Training and attacking {model} in {own.folder}")
            run_command(["fit", "--run", str(own.folder), "--model", model, *_SMALL], quiet=True)
            run_command(["test", "--run", str(own.folder)], quiet=True)
        tested.append(read_json(own.results))
    attacks = list(tested[0]["attacks"])
    show_table(
        f"{data_title(tested[0])}: macro accuracy, clean and under each attack",
        ("model", "clean", *attacks, "pass as benign (worst case)", "false alarms"),
        [
            (
                results["model"],
                results["clean"]["accuracy"],
                *(results["attacks"][name]["robust_accuracy"] for name in attacks),
                results["worst_case"]["asr"],
                results["clean"]["fpr"],
            )
            for results in tested
        ],
    )
