"""A sweep of GT-CSAT's seeds against plain Lightning fits in a row: `python -m benchmarks.sweeps`."""

import json
import tempfile
import time
from pathlib import Path

import torch
from jsonargparse import auto_cli
from lightning import Trainer

from benchmarks.plain import PlainGTCSAT
from datamodules.flows.sources import SimulatedCloud
from experiments.commands import without_advice
from experiments.console import show_table
from experiments.runs import hardware
from experiments.sweep import sweep


def main(seeds: int = 5, epochs: int = 10, flows: int = 100_000, width: int = 256) -> None:
    """Time both from reading the data. Only the sweep starts workers, validates, saves and reports."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    started = time.perf_counter()
    data = SimulatedCloud(flows=flows)
    data.setup("fit")
    with without_advice():
        for _ in range(seeds):
            Trainer(accelerator=device.type, devices=1, max_epochs=epochs, barebones=True).fit(
                PlainGTCSAT(data, width)
            )
    plain = time.perf_counter() - started

    base = {
        "model": "GTCSAT",
        "model.width": width,
        "model.pretraining_share": 0,
        "data.flows": flows,
        "trainer.max_epochs": epochs,
        "attacks": {"names": [], "yardstick": False},
        "report": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.yaml")
        file.write_text(json.dumps({"base": base, "seeds": list(range(seeds))}))
        started = time.perf_counter()
        sweep(str(file), run=Path(folder, "sweep"))
        ours = time.perf_counter() - started
    show_table(
        f"Seconds for {seeds} seeds of {epochs} epochs: {flows:,} flows, width {width}, {hardware(device)}",
        ("plain Lightning, in a row", "redoubt sweep", "ratio"),
        [(f"{plain:.1f}", f"{ours:.1f}", f"{plain / ours:.2f}x")],
    )


if __name__ == "__main__":
    auto_cli(main)
