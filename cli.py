"""The `redoubt` command: arguments to calls, and errors to messages."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from datamodules.errors import InputError

# A command's module is imported only when it runs, so that `--help` does not wait for torch.
TRAINER_COMMANDS = {
    "fit": "Train a model into a run folder.",
    "validate": "Score a trained model on its validation rows.",
    "test": "Score a trained model on its test rows or on other data, clean and under attack.",
    "predict": "Write a trained model's verdict for every row of a file.",
}
COMMANDS = {
    "demo": ("experiments.demo:demo", "Train, attack and compare detectors on simulated traffic."),
    "inspect": ("experiments.inspection:inspect", "Show what a file or folder holds."),
    "flows": ("experiments.flows:flows", "Turn a capture into a table of flows."),
    "audit": ("experiments.audit:audit", "Attack a detector that was trained elsewhere."),
    "export": ("serving.export:export", "Write a trained detector as one ONNX file."),
    "augment": (
        "experiments.augment:augment",
        "Find out whether synthetic rows help to detect rare tactics.",
    ),
    "game": ("experiments.game:game", "Solve the game between a socket detector and its attacker."),
    "watch": ("serving.watch:watch", "Score each packet of a capture or a live stream."),
    "gateway": ("serving.gateway:gateway", "Run a TCP proxy that enforces a socket detector's decisions."),
    "sweep": ("experiments.sweep:sweep", "Fit and test a grid of settings over several seeds."),
    "report": ("experiments.report:report", "Write one page that compares runs."),
    "workspace": ("experiments.workspace:workspace", "Save a dashboard of the cost game in a W&B project."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        "redoubt", description="Network intrusion detectors that hold up under evasion."
    )
    parser.add_argument("--version", action="version", version=f"redoubt {version('redoubt-ids')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (TRAINER_COMMANDS | {name: entry[1] for name, entry in COMMANDS.items()}).items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        if command in TRAINER_COMMANDS:
            _loaded("experiments.commands").run_command(arguments)
        else:
            module, function = COMMANDS[command][0].split(":")
            called = getattr(_loaded(module), function)
            _loaded("experiments.arguments").call(called, command, arguments[1:])
    except (InputError, OSError) as error:
        print(f"redoubt: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("redoubt: interrupted. The same command carries on.", file=sys.stderr)
        return 130
    return 0


def _loaded(module: str) -> ModuleType:
    """Import without the garbage collector, which would walk torch's and Lightning's objects many times."""
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[module]


if __name__ == "__main__":
    sys.exit(main())
