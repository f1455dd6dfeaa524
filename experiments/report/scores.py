"""The figures in one `results.json`."""

from typing import Any

import pandas as pd

_CLEAN = ("accuracy", "f1", "fnr", "fpr")
_ATTACKED = ("robust_accuracy", "asr", "f1", "benign_fpr", "gap", "fnr")
_NO_FIGURES = ("format", "seed", "fit_seconds", "rows", "changes", "curves")


def flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {
        key: leaf
        for name, inner in value.items()
        for key, leaf in flattened(inner, f"{prefix}{name}.").items()
    }


def figures_of(results: dict[str, Any]) -> dict[str, float]:
    """The numbers to compare between runs, by their dotted keys. No timing is among them."""
    if "attacks" in results:
        found = {"clean": _only(results["clean"], _CLEAN)}
        found |= {name: _only(results.get(name, {}), _ATTACKED) for name in ("average", "worst_case")}
        found["attacks"] = {name: _only(one, _ATTACKED) for name, one in results["attacks"].items()}
    else:
        found = {name: value for name, value in results.items() if name not in _NO_FIGURES}
    return {name: value for name, value in flattened(found).items() if type(value) in (int, float)}


def attack_table(results: dict[str, Any]) -> pd.DataFrame:
    """A flow detector's rates: a row for clean traffic, and one for each attack."""
    clean = results["clean"]
    rows = [("clean", clean["accuracy"], clean["f1"], clean["fnr"], clean["fpr"])]
    rows += [
        (name, one["robust_accuracy"], one["f1"], one["asr"], one.get("benign_fpr"))
        for name, one in results["attacks"].items()
    ]
    return pd.DataFrame(
        rows, columns=["attack", "macro accuracy", "macro F1", "pass as benign", "false alarms"]
    )


def class_table(results: dict[str, Any]) -> pd.DataFrame:
    """A flow detector's F1 for each class, clean and under each attack."""
    rows = [
        (attack, name, one["rows"], one["f1"])
        for attack, found in ({"clean": results["clean"]} | results["attacks"]).items()
        for name, one in found["per_class"].items()
    ]
    return pd.DataFrame(rows, columns=["attack", "class", "rows", "F1"])


def _only(found: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: found[name] for name in names if name in found}
