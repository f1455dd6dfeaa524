"""`redoubt demo`: the main job on simulated traffic."""

from pathlib import Path

from experiments.commands import run_command
from experiments.console import data_title, remark, show_table
from experiments.files import read_json
from experiments.report import write_report
from experiments.runs import Run

# Several percent of simulated benign flows look just like attacks, so TrafficCSAT's usual budget of 0.5%
# would make it miss whole classes. It gets GT-CSAT's target instead.
_MODELS = {"Standard": (), "GTCSAT": (), "TrafficCSAT": ("--model.false_alarm_target", "0.05")}
_SMALL = ("--data.flows", "12000", "--model.width", "96", "--model.blocks", "2", "--trainer.max_epochs", "10")


def demo(*, run: Path = Path("runs/demo")) -> None:
    """Train detectors on simulated traffic, attack them and print the comparison.

    Args:
        run: The folder that gets a run folder for each model, and the report.
    """
    runs = [Run(run / model) for model in _MODELS]
    for model, own in zip(_MODELS, runs, strict=True):
        if not own.results.exists():
            remark(f"Training and attacking {model} in {own.folder}")
            run_command(
                ["fit", "--run", str(own.folder), "--model", model, *_MODELS[model], *_SMALL], quiet=True
            )
            run_command(["test", "--run", str(own.folder), "--report", "false"], quiet=True)
    tested = [read_json(own.results) for own in runs]
    traffic = [results["attacks"]["traffic"] for results in tested]
    rows = {
        "macro accuracy, clean": [results["clean"]["accuracy"] for results in tested],
        "  under the worst of six attacks on features": [
            one["worst_case"]["robust_accuracy"] for one in tested
        ],
        "attacks that pass as benign, unchanged": [results["clean"]["fnr"] for results in tested],
        "  padded and delayed, on one blind try": [one["blind"]["asr"] for one in traffic],
        "  padded and delayed, after a search": [one["asr"] for one in traffic],
        "false alarms": [results["clean"]["fpr"] for results in tested],
        "  on padded and delayed benign flows": [one["benign_fpr"] for one in traffic],
    }
    show_table(data_title(tested[0]), ("", *_MODELS), [(name, *found) for name, found in rows.items()])
    print("The simulated classes overlap, so both defended models aim at 5% false alarms here.")
    remark(f"Wrote {write_report([own.folder for own in runs], run)}.")
