"""Loading a table the size of CICIDS-2017, beside pandas, and the memory of `predict` on larger ones.

python -m benchmarks.loading write FOLDER [--rows 2830743]
python -m benchmarks.loading load FOLDER [--only redoubt]
python -m benchmarks.loading predict FOLDER --run RUN [--times 10]

The rows are simulated flows in CICIDS-2017's 79 columns. Each measurement is a process of its own. Its
seconds leave out the imports, and its peak memory does not.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FILES = 8
COPIES = 0.11  # about the share of CICIDS-2017's rows that repeat another
LABELS = {"Brute Force": "FTP-Patator", "SQL Injection": "Web Attack - Sql Injection", "Benign": "BENIGN"}


def write(folder: Path, rows: int) -> None:
    """Draw rows from simulated flows, and make them distinct by their two TCP windows."""
    from datamodules.packets.meter import as_published, measure
    from datamodules.packets.simulator import simulate

    traffic = simulate(50_000, 0)
    pool = as_published(measure(traffic.packets).assign(destination_port=traffic.ports))
    windows = ["Init_Win_bytes_forward", "Init_Win_bytes_backward"]
    pool = pool.drop(columns=windows).assign(Label=pd.Series(traffic.labels).replace(LABELS))
    lines = np.array(pool.to_csv(index=False, header=False, float_format="%.10g").splitlines(), object)
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(np.array_split(np.arange(rows), FILES)):
        drawn = random.integers(0, (2**16, 2**16, len(lines)), (len(part), 3))
        copied = np.flatnonzero(random.random(len(part)) < COPIES)
        drawn[copied] = drawn[random.choice(np.setdiff1d(np.arange(len(part)), copied), len(copied))]
        with (folder / f"day{number}.csv").open("w") as file:
            file.write(",".join([*windows, *pool.columns]) + "\n")
            file.writelines(
                f"{forward},{backward},{lines[line]}\n" for forward, backward, line in drawn.tolist()
            )


class Stopwatch:
    """Seconds and peak memory at each step."""

    def __init__(self) -> None:
        self._wall, self._processor = time.perf_counter(), time.process_time()

    def show(self, step: str) -> None:
        wall, processor = time.perf_counter() - self._wall, time.process_time() - self._processor
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{step:<56} {wall:6.1f} s  {processor:6.1f} core-s  {peak / 1e9:5.2f} GB", flush=True)


def with_pandas(folder: Path) -> None:
    from sklearn.model_selection import train_test_split
    from sklearn.preprocessing import StandardScaler

    watch = Stopwatch()
    table = pd.concat(map(pd.read_csv, sorted(folder.glob("*.csv"))), ignore_index=True)
    watch.show("pandas: read")
    table = table.rename(columns=str.strip).replace([np.inf, -np.inf], np.nan).dropna().drop_duplicates()
    watch.show(f"pandas: and clean ({len(table):,} rows)")
    labels = pd.factorize(table.pop("Label"))[0]
    train, test = train_test_split(table, test_size=0.3, stratify=labels, random_state=0)
    scaler = StandardScaler()
    scaler.fit_transform(train).astype(np.float32), scaler.transform(test).astype(np.float32)
    watch.show("pandas: and split and scale")


def with_redoubt(folder: Path) -> None:
    from datamodules.flows.sources import CICIDS2017

    watch = Stopwatch()
    data = CICIDS2017(str(folder))
    data.setup("fit")
    watch.show(f"redoubt: read, clean, split and scale ({sum(data.describe()['rows'].values()):,} rows)")


def predict(folder: Path, run: Path, times: int) -> None:
    """Predict for the files, linked `times` times over."""
    from experiments.commands import run_command

    with tempfile.TemporaryDirectory() as links:
        for copy in range(times):
            for file in folder.glob("*.csv"):
                (Path(links) / f"{copy}-{file.name}").symlink_to(file.resolve())
        watch = Stopwatch()
        run_command(["predict", "--run", str(run), "--data.path", links, "--output", os.devnull])
        watch.show(f"predict, {times} times the rows")


def _apart(function: Callable[..., None], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("write", "load", "predict"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2_830_743)
    parser.add_argument("--only", choices=("redoubt", "pandas"))
    parser.add_argument("--run", type=Path)
    parser.add_argument("--times", type=int, default=10)
    options = parser.parse_args()
    if options.what == "write":
        write(options.folder, options.rows)
    elif options.what == "predict":
        predict(options.folder, options.run, options.times)
    else:
        for name, loader in (("redoubt", with_redoubt), ("pandas", with_pandas)):
            if options.only in (None, name):
                _apart(loader, options.folder)


if __name__ == "__main__":
    main()
