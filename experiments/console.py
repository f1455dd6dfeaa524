"""What commands print: results on standard output, remarks on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def remark(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Floats are rates, shown in percent."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(
            *(
                Text("-" if cell is None else f"{cell:.2%}" if isinstance(cell, float) else str(cell))
                for cell in row
            )
        )
    print(title)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def data_title(results: dict[str, Any]) -> str:
    """The data's name, with what a reader must know of any figure from it."""
    warnings = {"simulated": "simulated traffic", "leaking": "the paper's split, which leaks"}
    return ", ".join([results["data"], *(text for key, text in warnings.items() if results.get(key))])


def show_results(results: dict[str, Any]) -> None:
    """Print a `results.json`."""
    title = f"{results['model']} on {data_title(results)}"
    if "clean" not in results:
        figures = [
            (name, value)
            for name, value in results.items()
            if isinstance(value, float) and name != "fit_seconds"
        ]
        show_table(title, ("figure", "value"), [(name, f"{value:.4g}") for name, value in figures])
        return
    clean = results["clean"]
    rows = [("clean", clean["accuracy"], None, clean["f1"], clean["fnr"], clean["fpr"])]
    attacked = results["attacks"] | {
        name.replace("_", " "): results[name] for name in ("average", "worst_case") if name in results
    }
    for name, found in attacked.items():
        robust = found["robust_accuracy"]
        rows.append(
            (
                name,
                robust,
                clean["accuracy"] - robust,
                found.get("f1"),
                found.get("asr", found.get("fnr")),
                found.get("benign_fpr"),
            )
        )
    header = ("attack", "macro accuracy", "gap", "macro F1", "pass as benign", "false alarms")
    show_table(f"{title}: {results['rows']['test']:,} test rows", header, rows)
    if "not_attacked" in results:
        print(f"Not attacked. {results['not_attacked']}")
    if results["unseen"]:
        unseen = [
            (name, f"{one['rows']:,}", one["flagged"] / one["rows"])
            for name, one in results["unseen"].items()
        ]
        show_table("Labels that the model never trained on", ("label", "rows", "flagged"), unseen)
