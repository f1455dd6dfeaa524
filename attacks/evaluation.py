"""Test a detector, clean and under every attack."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from attacks.base import Attack, Model
from attacks.gradient import FGSM, PGD
from attacks.judge import Verdict, ask, harm, judge, worse
from attacks.scores import scores, scores_under_attack
from attacks.threat import Threat
from datamodules.batches import FlowBatch
from datamodules.errors import InputError
from datamodules.features.space import FeatureSpace

_ATTACKS: dict[str, Attack] = {"fgsm": FGSM(), "pgd": PGD()}
_CHUNK = 1024  # rows; keeps a search's activations in the cache


@dataclass
class AttackPlan:
    """The attacks of a test. They are no part of a model, so any checkpoint can face any of them.

    Args:
        names: The attacks to run.
        budget: The L-infinity budget, in standard deviations of each feature.
    """

    names: list[str] = field(default_factory=lambda: list(_ATTACKS))
    budget: float = 0.05

    def __post_init__(self) -> None:
        if unknown := set(self.names) - set(_ATTACKS):
            raise InputError(
                f"No attack is called {', '.join(sorted(unknown))}. Choose from {', '.join(_ATTACKS)}."
            )
        if not 0 <= self.budget < float("inf"):
            raise InputError("--attacks.budget must be a number of 0 or more.")


@dataclass(frozen=True)
class Trial:
    """What a detector is tested on.

    Attributes:
        space: The features and their rules.
        classes: The class names, benign first.
        test: The test rows.
        surrogate: Rows that are neither training nor test rows, for an attacker to learn from. Maybe none.
        unseen: The rows of each label that is none of the classes.
        seed: Seeds the attacks.
    """

    space: FeatureSpace
    classes: Sequence[str]
    test: FlowBatch
    surrogate: FlowBatch
    unseen: dict[str, Tensor]
    seed: int


def evaluate(model: Model, trial: Trial, plan: AttackPlan) -> dict[str, Any]:
    """The entries of `results.json`. Benign rows are not attacked (Eq. 1), and keep their clean class."""
    features, labels = trial.test
    clean = ask(model, features).predictions
    results: dict[str, Any] = {"clean": scores(clean, labels, trial.classes), "attacks": {}}
    results["unseen"] = {
        name: {
            "rows": len(rows),
            "flagged": int(ask(model, rows.to(features.device)).predictions.count_nonzero()),
        }
        for name, rows in trial.unseen.items()
    }
    if not trial.space.can_rise.any():
        return results | {"not_attacked": "No feature is known to be movable. List them with --data.movable."}
    if not plan.names or not labels.any():
        return results | {
            "not_attacked": "There are no attack rows." if plan.names else "No attack was asked for."
        }

    worst, hostile = clean, labels > 0
    for name in plan.names:
        generator = torch.Generator(features.device).manual_seed(trial.seed)
        threat = Threat(plan.budget, trial.space)
        attacked = clean.clone()
        parts = zip(features[hostile].split(_CHUNK), labels[hostile].split(_CHUNK), strict=True)
        attacked[hostile] = torch.cat(
            [run(_ATTACKS[name], model, threat, FlowBatch(*part), generator).predictions for part in parts]
        )
        results["attacks"][name] = scores_under_attack(attacked, labels, trial.classes) | {
            "budget": plan.budget
        }
        worst = attacked.where(harm(attacked, labels) > harm(worst, labels), worst)
    each = results["attacks"].values()
    robust = fmean(one["robust_accuracy"] for one in each)
    gap = results["clean"]["accuracy"] - robust
    results["average"] = {"robust_accuracy": robust, "gap": gap, "fnr": fmean(one["asr"] for one in each)}
    results["worst_case"] = scores_under_attack(worst, labels, trial.classes)
    return results


def run(attack: Attack, model: Model, threat: Threat, rows: FlowBatch, generator: torch.Generator) -> Verdict:
    """Aim an attack at benign and at any wrong class, and keep each row's worse verdict."""
    reach = threat.around(rows.features)
    evading, confusing = (
        judge(model, reach, rows.labels, attack.search(model, reach, rows.labels, aim, generator))
        for aim in ("benign", "wrong")
    )
    return worse(evading, confusing, rows.labels)
