"""What commands print: results on standard output, remarks on standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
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
    if "detectors" in results:
        found = [(name, one["auc"], one["tpr"], one["fpr"]) for name, one in results["detectors"].items()]
        header = ("detector", "AUC", "attack packets caught", "false alarms")
        show_table(f"{title}: {results['rows']['test']:,} test packets", header, found)
        return
    if "clean" not in results:
        figures = [
            (name, value)
            for name, value in results.items()
            if isinstance(value, float) and name != "fit_seconds"
        ]
        show_table(title, ("figure", "value"), [(name, f"{value:.4g}") for name, value in figures])
        return
    _show_attacks(f"{title}: {results['rows']['test']:,} test rows", results)
    print(*findings(results), "", sep="\n")
    _show_classes(results)
    if curve := results.get("curve"):
        lines = {name: curve[name] for name in ("rules", "unconstrained") if name in curve}
        rows = [(name, *(point["robust_accuracy"] for point in line)) for name, line in lines.items()]
        budgets = [f"{point['budget']:g}" for point in curve.get("unconstrained", [])]
        if rows:
            show_table(
                f"Macro accuracy under PGD, on {curve['rows']:,} attack rows", ("budget", *budgets), rows
            )
    if results["unseen"]:
        unseen = [
            (name, f"{one['rows']:,}", one["flagged"] / one["rows"])
            for name, one in results["unseen"].items()
        ]
        show_table("Labels that the model never trained on", ("label", "rows", "flagged"), unseen)


def _show_attacks(title: str, results: dict[str, Any]) -> None:
    clean = results["clean"]
    unattacked = {"clean": clean} | {
        f"{name.replace('_', ', ')}, clean": found for name, found in results.get("yardstick", {}).items()
    }
    first, *yardsticks = (
        (name, found["accuracy"], _span(found), None, found["f1"], found["fnr"], found["fpr"])
        for name, found in unattacked.items()
    )
    attacked: dict[str, Any] = {}
    for name, found in results["attacks"].items():
        attacked |= {f"{name} at {found['small']['budget']:g}": found["small"]} if "small" in found else {}
        attacked[name] = found
    summaries = {"average": "average", "worst_case": "worst case", "unconstrained": "pgd without the rules"}
    attacked |= {words: results[key] for key, words in summaries.items() if key in results}
    rows = [
        (
            name,
            found["robust_accuracy"],
            _span(found),
            clean["accuracy"] - found["robust_accuracy"],
            found.get("f1"),
            found.get("asr", found.get("fnr")),
            found.get("benign_fpr"),
        )
        for name, found in attacked.items()
    ]
    header = ("attack", "macro accuracy", "95% interval", "gap", "macro F1", "pass as benign", "false alarms")
    show_table(title, header, [first, *rows, *yardsticks])


def _show_classes(results: dict[str, Any]) -> None:
    columns = {"clean": results["clean"]} | (
        {"worst case": results["worst_case"]} if "worst_case" in results else {}
    )
    rows = []
    for name, clean in results["clean"]["per_class"].items():
        own = [found["per_class"][name] for found in columns.values()]
        rows.append(
            (name, f"{clean['rows']:,}", *(cell for one in own for cell in (one["accuracy"], _span(one))))
        )
    header = [title for name in columns for title in (name, "95% interval")]
    show_table("Accuracy by class", ("class", "rows", *header), rows)


def findings(results: dict[str, Any]) -> Iterator[str]:
    """What a reader must know beside the figures."""
    if "not_attacked" in results:
        yield f"Not attacked. {results['not_attacked']}"
    if not results.get("rules", True):
        yield "The feature rules are off, so attacked rows may be impossible flows."
    for name, reason in results.get("skipped", {}).items():
        yield f"{name} did not run. {reason}"
    if subset := results.get("subset"):
        yield (
            f"The ball was searched for a stratified subset: {subset['attacked']:,} of {subset['of']:,} "
            "attack rows. --attacks.rows null takes all."
        )
    for name, found in results["attacks"].items():
        if found.get("distance_rows"):
            median = "not found" if found["median_distance"] is None else f"{found['median_distance']:.3g}"
            yield (
                f"{name} counts within an L2 distance of {found['budget']:.3g}. "
                f"Its median distance with no budget, on {found['distance_rows']:,} rows: {median}."
            )
    if traffic := results["attacks"].get("traffic"):
        yield f"One blind change of traffic passes {traffic['blind']['asr']:.2%} of attacks as benign."
        yield from (f"{name}: {cheapest['words']}" for name, cheapest in traffic["cheapest"].items())
    if checks := results.get("masking"):
        signs = [check for check in checks if check["suspicious"]]
        yield from (f"Gradients may be masked, as {check['name']}. {check['finding']}" for check in signs)
        yield (
            "The gradient attacks may overstate robustness."
            if signs
            else f"No sign of masked gradients in {len(checks)} checks."
        )


def _span(found: dict[str, Any]) -> str | None:
    return "{:.1%} to {:.1%}".format(*found["interval"]) if "interval" in found else None
