"""The one judge of every attack's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.base import Aim, Attack, Model, cached, evaluating, searchable
from attacks.threat import Reach, Threat
from datamodules.batches import FlowBatch

_CHUNK = 4096  # rows in one search; bounds the memory of the rules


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
        return Verdict(rows, torch.cat([model(part.float()).argmax(1) for part in rows.split(cached(rows))]))


@torch.no_grad()
def judge(model: Model, reach: Reach, labels: Tensor, proposed: Tensor) -> Verdict:
    """Apply the feature rules, then check the budget, then ask the model. The real row always competes."""
    rows = reach.threat.enforce(reach.origin, proposed.float())
    rows = torch.where(reach.affords(rows)[:, None], rows, reach.origin)
    return worse(ask(model, reach.origin), ask(model, rows), labels)


def run(
    attack: Attack,
    model: Model,
    threat: Threat,
    rows: FlowBatch,
    seed: int = 0,
    aims: Sequence[Aim] = ("benign", "wrong"),
) -> Verdict:
    """Attack some rows with each aim in turn, and keep each row's worst verdict.

    A row for which the attack finds nothing comes back as it was.
    """
    device = rows.features.device
    generator = torch.Generator(device).manual_seed(seed)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        evaluating(model),
    ):
        features, labels = rows.features.float().clone(), rows.labels.clone()
        verdict, searched = ask(model, features.clone()), searchable(model)
        for aim in aims:
            unmet = verdict.predictions != 0 if aim == "benign" else verdict.predictions == labels
            for index in unmet.nonzero()[:, 0].split(_CHUNK) if unmet.any() else ():
                reach, own = threat.around(features[index]), labels[index]
                found = judge(model, reach, own, attack.search(searched, reach, own, aim, generator))
                so_far = Verdict(verdict.rows[index], verdict.predictions[index])
                verdict.rows[index], verdict.predictions[index] = worse(so_far, found, own)
    return verdict
