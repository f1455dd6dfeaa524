"""The metrics of GT-CSAT's section 5.3. Every rate is a fraction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import (
    multiclass_confusion_matrix,
    multiclass_f1_score,
    multiclass_recall,
)


def scores(predictions: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Macro accuracy and F1 over the classes that have rows, the two error rates, and each class's figures.

    A rate with no rows to measure it on is None.
    """
    predictions, labels, count = predictions.cpu(), labels.cpu(), len(classes)
    confusion = multiclass_confusion_matrix(predictions, labels, count)
    recall = multiclass_recall(predictions, labels, count, average=None)
    f1 = multiclass_f1_score(predictions, labels, count, average=None)
    rows = confusion.sum(1)
    present = rows > 0
    return {
        "accuracy": recall[present].mean().item(),
        "f1": f1[present].mean().item(),
        "fnr": _share(confusion[1:, 0].sum(), rows[1:].sum()),
        "fpr": _share(confusion[0, 1:].sum(), rows[0]),
        "per_class": {
            name: {
                "rows": int(rows[k]),
                "accuracy": recall[k].item(),
                "f1": f1[k].item(),
                "as_benign": int(confusion[k, 0]),
            }
            for k, name in enumerate(classes)
            if present[k]
        },
        "confusion": confusion.tolist(),
    }


def scores_under_attack(predictions: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """`scores` under the names that they have for attacked rows."""
    found = scores(predictions, labels, classes)
    del found["fpr"]
    passed = [
        one["as_benign"] / one["rows"] for name, one in found["per_class"].items() if name != classes[0]
    ]
    macro = torch.tensor(passed).mean().item() if passed else None
    return {"robust_accuracy": found.pop("accuracy"), "asr": found.pop("fnr"), "asr_macro": macro} | found


def _share(part: Tensor, whole: Tensor) -> float | None:
    return int(part) / int(whole) if whole else None
