"""An exported detector on one thread, against eager PyTorch: `python -m benchmarks.export`."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
import pandas as pd
import torch
from jsonargparse import auto_cli

from datamodules.flows.files import open_flow_files, read_all
from experiments.checkpoints import load_model
from experiments.console import show_table
from experiments.runs import hardware
from lightning_modules.flow_detector import FlowDetector

_ROUNDS = 5


def milliseconds(*calls: Callable[[], object], number: int) -> list[float]:
    """Each call's median time, over rounds in which they take turns."""
    rounds = [[timeit.timeit(call, number=number) for call in calls] for _ in range(_ROUNDS)]
    return [1000 * median(seconds) / number for seconds in zip(*rounds, strict=True)]


def main(run: Path, exported: Path, flows: Path, most: int | None = None) -> None:
    """Time a run's detector and its export, and count the rows on which they disagree.

    Args:
        run: The folder of a fit.
        exported: What `redoubt export` wrote for it.
        flows: Flow tables with the detector's features.
        most: Use only this many of their rows.
    """
    torch.set_num_threads(1)
    model = load_model(run)
    assert isinstance(model, FlowDetector)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported, options)
    space = model.space

    def inputs(table: pd.DataFrame) -> dict[str, object]:
        texts = {"categories": table[list(space.categories)].to_numpy(object)} if space.categories else {}
        return {"features": np.ascontiguousarray(table[space.names].to_numpy(np.float32)), **texts}

    table = read_all(open_flow_files(flows)[0], space.features).features.sample(frac=1, random_state=0)
    table = table.iloc[:most]
    expected = model.probabilities(table)
    predictions, probabilities, _ = session.run(None, inputs(table))
    print(
        f"{(model.verdicts(expected)['prediction'] != predictions).sum()} of {len(table):,} verdicts differ; "
        f"probabilities by at most {np.nanmax(np.abs(probabilities - expected.numpy())):.1e}."
    )
    rows = []
    for size, number in (1, 200), (32, 20), (1024, 1):
        batch = table.iloc[:size]
        with torch.inference_mode():
            ours, network, whole = milliseconds(
                partial(session.run, None, inputs(batch)),
                partial(model, space.encode(batch)),
                partial(model.probabilities, batch),
                number=number,
            )
        rows.append((size, f"{ours:.3f}", *(f"{peer:.3f} ({peer / ours:.1f}x)" for peer in (network, whole))))
    header = ("flows", "ONNX, with preprocessing", "PyTorch, network alone", "PyTorch, with preprocessing")
    show_table(f"Milliseconds a call on {hardware(model.device)}", header, rows)


if __name__ == "__main__":
    auto_cli(main)
