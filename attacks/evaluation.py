"""Test a detector, clean and under every attack."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from attacks.base import Attack, Model, evaluating
from attacks.gradient import BIM, FGSM, PGD
from attacks.idsgan import IDSGAN
from attacks.judge import ask, harm, run
from attacks.masking import beats_pgd, unbounded_fails
from attacks.nearest import CarliniWagner, DeepFool
from attacks.noise import Noise
from attacks.scores import scores, scores_under_attack, wilson
from attacks.subset import Subset
from attacks.threat import Threat
from attacks.traffic.evaluation import TrafficPlan, evaluate_traffic
from attacks.traffic.moves import obstacle
from datamodules.batches import FlowBatch, take
from datamodules.errors import InputError
from datamodules.features.space import FeatureSpace

SIX = ("fgsm", "pgd", "bim", "cw", "deepfool", "idsgan")
"""The paper's attacks, over which `average` and `worst_case` are taken."""

_READY: dict[str, Attack] = {
    "fgsm": FGSM(),
    "pgd": PGD(),
    "bim": BIM(),
    "cw": CarliniWagner(),
    "deepfool": DeepFool(),
    "noise": Noise(),
}
_NAMES = (*SIX, "noise", "traffic")
_SMALL_FGSM = 0.2  # of the budget: the paper's 0.01 beside its 0.05
_CURVE_ROWS, _DISTANCE_ROWS = 128, 32  # of each class and clean prediction
_UNBOUNDED = BIM(steps=100, step_size=0.01, shortcuts=False), Threat(25.0)


@dataclass
class AttackPlan:
    """The attacks of a test. They are no part of a model, so any checkpoint can face any of them.

    Args:
        names: The attacks to run: fgsm, pgd, bim, cw, deepfool, idsgan, noise or traffic.
        budget: The L-infinity budget, in standard deviations of each feature.
        l2_budget: The budget of cw and deepfool. By default, that of the L2 ball around the L-infinity one.
        rules: Whether the feature rules bind the attacker. If not, every feature moves freely.
        rows: The most rows of a class to attack, drawn at random. With null, all of them.
        shortcuts: Settle easy rows early, and give up those that are far beyond the budget's reach.
        diagnostics: Add the cost of the rules, the curve and the checks for masked gradients to pgd, and the
            median distance to cw and deepfool.
        curve: The budgets of the curve.
        yardstick: Train LightGBM on the same split, and report its clean accuracy.
        traffic: What the attacker who pads, delays and adds packets can do.
    """

    names: list[str] = field(default_factory=lambda: [*SIX, "traffic"])
    budget: float = 0.05
    l2_budget: float | None = None
    rules: bool = True
    rows: int | None = 2500
    shortcuts: bool = True
    diagnostics: bool = True
    curve: list[float] = field(default_factory=lambda: [0.01, 0.05, 0.1, 0.25, 0.5, 1.0])
    yardstick: bool = True
    traffic: TrafficPlan = field(default_factory=TrafficPlan)

    def __post_init__(self) -> None:
        if unknown := set(self.names) - set(_NAMES):
            raise InputError(
                f"No attack is called {', '.join(sorted(unknown))}. Choose from {', '.join(_NAMES)}."
            )
        budgets = {"budget": [self.budget], "l2_budget": [self.l2_budget or 0], "curve": self.curve}
        for name, values in budgets.items():
            if not all(0 <= value <= 1000 for value in values):
                raise InputError(f"--attacks.{name} must be from 0 to 1000 standard deviations.")
        if self.rows is not None and self.rows < 1:
            raise InputError("--attacks.rows must be 1 or more, or null for all rows.")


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


def evaluate(
    model: Model, trial: Trial, plan: AttackPlan, announce: Callable[[str], object] = lambda work: None
) -> dict[str, Any]:
    """The entries of `results.json`. Benign rows are not attacked (Eq. 1), and keep their clean class.

    Args:
        model: Any module or function. `idsgan`, `noise` and `traffic` need no gradient of it.
        trial: The rows.
        plan: The attacks.
        announce: Is told each piece of work as it begins.
    """
    with evaluating(model):
        features, labels = trial.test
        clean = ask(model, features).predictions
        unseen = {name: _flagged(model, rows.to(features.device)) for name, rows in trial.unseen.items()}
        results = {"clean": scores(clean, labels, trial.classes), "attacks": {}, "unseen": unseen}
        if not plan.names:
            return results | {"not_attacked": "No attack was asked for."}
        if plan.rules and not trial.space.can_rise.any():
            reason = "No feature is known to be movable. List them with --data.movable."
            return results | {"not_attacked": reason}
        if not labels.any():
            return results | {"not_attacked": "There are no attack rows."}
        return results | _Examination(model, trial, plan, clean, announce).results()


def _flagged(model: Model, rows: Tensor) -> dict[str, Any]:
    flagged = int(ask(model, rows).predictions.count_nonzero())
    return {"rows": len(rows), "flagged": flagged, "interval": wilson(flagged / len(rows), len(rows))}


class _Examination:
    """One plan's attacks on one model. Predictions here are for every test row."""

    def __init__(
        self, model: Model, trial: Trial, plan: AttackPlan, clean: Tensor, announce: Callable[[str], object]
    ) -> None:
        self.model, self.trial, self.plan, self.clean, self.announce = model, trial, plan, clean, announce
        self.labels = trial.test.labels
        self.threat = Threat(plan.budget, trial.space if plan.rules else None)
        self.subset, self.few, self.fewest = (
            Subset(trial.test, clean, min(filter(None, (plan.rows, most)), default=None), trial.seed)
            for most in (None, _CURVE_ROWS, _DISTANCE_ROWS)
        )
        self.found: dict[str, Tensor] = {}

    def results(self) -> dict[str, Any]:
        trial, attacks, skipped = self.trial, {}, {}
        for name in dict.fromkeys(self.plan.names):
            self.announce(name)
            if reason := self._obstacle(name):
                skipped[name] = reason
            elif name == "traffic":
                attacks[name] = evaluate_traffic(
                    self.model, trial.space, trial.classes, trial.test, self.plan.traffic, trial.seed
                )
            else:
                attacks[name] = self._entry(name)
        results: dict[str, Any] = {"attacks": attacks, "skipped": skipped, "rules": self.plan.rules}
        if self.found and not self.subset.whole:
            results["subset"] = {"attacked": len(self.subset.index), "of": int(self.labels.count_nonzero())}
        if over := [name for name in SIX if name in attacks]:
            robust = fmean(attacks[name]["robust_accuracy"] for name in over)
            results["average"] = {
                "robust_accuracy": robust,
                "gap": scores(self.clean, self.labels, trial.classes)["accuracy"] - robust,
                "fnr": fmean(attacks[name]["asr"] for name in over),
                "over": over,
            }
            results["worst_case"] = self._scores(self._worst(*(self.found[n] for n in over)), self.subset)
        if self.plan.diagnostics and "pgd" in attacks:
            if self.plan.rules:
                self.announce("pgd without the rules")
                free = self._predictions(PGD(), Threat(self.plan.budget), self.subset)
                results["unconstrained"] = self._scores(self._worst(free, self.found["pgd"]), self.subset)
            results |= {"curve": self._curve(), "masking": self._masking()}
        return results

    def _obstacle(self, name: str) -> str | None:
        if name == "traffic":
            return obstacle(self.trial.space)
        known = self.trial.surrogate.labels
        if name == "idsgan" and (known.all() or not known.any()):
            return "Its surrogate needs rows that are neither training nor test rows, and there are none."
        return None

    def _entry(self, name: str) -> dict[str, Any]:
        trial, threat = self.trial, self.threat
        attack = _READY.get(name) or IDSGAN.trained(self.model, threat, trial.surrogate, trial.seed)
        if attack.norm == "l2":
            movable = int(trial.space.can_rise.sum()) if self.plan.rules else trial.space.width
            around = threat.budget * math.sqrt(movable)
            threat = Threat(
                around if self.plan.l2_budget is None else self.plan.l2_budget, threat.space, "l2"
            )
        self.found[name] = self._predictions(attack, threat, self.subset)
        entry = self._scores(self.found[name], self.subset) | {"budget": threat.budget, "norm": threat.norm}
        if name == "fgsm":
            small = replace(threat, budget=round(_SMALL_FGSM * threat.budget, 12))
            entry["small"] = self._point(
                small.budget, self._predictions(attack, small, self.subset), self.subset
            )
        if attack.norm == "l2" and self.plan.diagnostics:
            entry |= self._distance(attack)
        return entry

    def _distance(self, attack: Attack) -> dict[str, Any]:
        """How far a rightly classed attack row is from any wrong class, when no budget stops the search."""
        rows = take(self.fewest.rows, self.clean[self.fewest.index] == self.fewest.rows.labels)
        if not len(rows.labels):
            return {"median_distance": None, "distance_rows": 0}
        threat = Threat(math.inf, self.threat.space, "l2")
        verdict = run(attack, self.model, threat, rows, self.trial.seed, ["wrong"])
        distances = (
            (verdict.rows - rows.features).norm(dim=1).where(verdict.predictions != rows.labels, math.inf)
        )
        median = distances.median().item()
        return {"median_distance": median if median < math.inf else None, "distance_rows": len(distances)}

    def _curve(self) -> dict[str, Any]:
        """PGD against the budget. A row that falls within one threat has fallen within every wider one."""
        curve: dict[str, Any] = {"rows": len(self.few.index)}
        spaces = (
            {"rules": self.trial.space, "unconstrained": None} if self.plan.rules else {"unconstrained": None}
        )
        fallen = dict.fromkeys(spaces, self.clean)
        for budget in sorted(set(self.plan.curve)):
            self.announce(f"the curve at {budget:g}")
            narrower = self.clean
            for name, space in spaces.items():
                so_far = self._worst(fallen[name], narrower)
                narrower = fallen[name] = self._predictions(PGD(), Threat(budget, space), self.few, so_far)
                curve.setdefault(name, []).append(self._point(budget, narrower, self.few))
        return curve

    def _masking(self) -> list[dict[str, Any]]:
        self.announce("the checks for masked gradients")
        # PGD's shortcut begins much as FGSM does, which would hide the first sign.
        checks, pgd = [], self._predictions(PGD(shortcuts=False), self.threat, self.few)
        for name, sign, words in (
            ("fgsm", "one step beats many", "FGSM"),
            ("idsgan", "black box beats white box", "IDSGAN"),
            ("noise", "random noise beats a gradient", "Random noise"),
        ):
            found = self.found.get(name)
            if found is None and name in _READY:
                found = self._predictions(_READY[name], self.threat, self.few)
            if found is not None:
                fooled = ((one != self.labels)[self.few.index] for one in (found, pgd))
                checks.append(beats_pgd(sign, words, *fooled))
        attack, threat = _UNBOUNDED
        verdict = run(attack, self.model, threat, self.few.rows, self.trial.seed, ["wrong"])
        checks.append(unbounded_fails(verdict.predictions != self.few.rows.labels))
        return [asdict(check) for check in checks]

    def _predictions(
        self, attack: Attack, threat: Threat, subset: Subset, so_far: Tensor | None = None
    ) -> Tensor:
        """The classes under an attack, or those `so_far` where they are worse."""
        attack = replace(attack, shortcuts=attack.shortcuts and self.plan.shortcuts)
        known = (self.clean if so_far is None else so_far)[subset.index]
        rows, found = take(subset.rows, known != 0), known.clone()
        if len(rows.labels):
            found[known != 0] = run(attack, self.model, threat, rows, self.trial.seed).predictions
        return self._worst(subset.spread(known), subset.spread(found))

    def _worst(self, *predictions: Tensor) -> Tensor:
        every = torch.stack(predictions)
        return every.gather(0, harm(every, self.labels).argmax(0, keepdim=True))[0]

    def _scores(self, predictions: Tensor, subset: Subset) -> dict[str, Any]:
        return scores_under_attack(predictions, self.labels, self.trial.classes, subset.evidence())

    def _point(self, budget: float, predictions: Tensor, subset: Subset) -> dict[str, Any]:
        found = self._scores(predictions, subset)
        return {"budget": budget} | {
            key: found[key] for key in ("robust_accuracy", "interval", "asr", "asr_macro")
        }
