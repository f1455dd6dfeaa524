"""The one judge of every attack's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from attacks.base import Model
from attacks.threat import Reach


class Verdict(NamedTuple):
    """The rows that count, and the model's class for each."""

    rows: Tensor
    predictions: Tensor


def harm(predictions: Tensor, labels: Tensor) -> Tensor:
    """0 for the right class, 1 for a wrong one, 2 for an attack taken for benign."""
    return (predictions != labels) * (1 + (predictions == 0))


def worse(first: Verdict, second: Verdict, labels: Tensor) -> Verdict:
    """For each row, the verdict that does more harm; the first on a tie."""
    chosen = harm(second.predictions, labels) > harm(first.predictions, labels)
    return Verdict(
        torch.where(chosen[:, None], second.rows, first.rows),
        second.predictions.where(chosen, first.predictions),
    )


def ask(model: Model, rows: Tensor) -> Verdict:
    """The model's classes, in float32."""
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        return Verdict(rows, torch.cat([model(part.float()).argmax(1) for part in rows.split(4096)]))


@torch.no_grad()
def judge(model: Model, reach: Reach, labels: Tensor, proposed: Tensor) -> Verdict:
    """Apply the feature rules, then check the budget, then ask the model. The real row always competes."""
    rows = reach.obey(proposed.float())
    rows = torch.where(reach.affords(rows)[:, None], rows, reach.origin)
    return worse(ask(model, reach.origin), ask(model, rows), labels)
