"""The attacks against ART, Foolbox and torchattacks, with the rules off: `python -m benchmarks.attacks RUN`.

Every library gets the same frozen model and the same rightly classed attack rows, in one batch, and aims at
any wrong class. Only the search is timed; success and distance are measured here, alike for all.
"""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import foolbox
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from jsonargparse import auto_cli
from torch import Tensor, nn

from attacks.base import Attack, searchable
from attacks.gradient import BIM, PGD
from attacks.judge import ask
from attacks.nearest import CarliniWagner, DeepFool
from attacks.threat import Threat
from datamodules import all_sources
from datamodules.batches import FlowBatch, take
from datamodules.flows.module import FlowData
from experiments.checkpoints import read_checkpoint, restore
from experiments.console import show_table
from experiments.runs import Run, hardware
from lightning_modules.flow_detector import FlowDetector

Searches = dict[str, Callable[[], Tensor]]

_NEAR = 2.0  # deviations around a row, for the C&W attacks that need tight bounds
_ENOUGH = 1.5  # seconds; a shorter search is repeated, and its best time counts


class Shifted(nn.Module):
    """A model of `low + span * inputs`, for libraries that want inputs from 0 to 1."""

    def __init__(self, model: nn.Module, low: Tensor, span: float) -> None:
        super().__init__()
        self.model, self.low, self.span = model, low, span
        self.eval()

    def rows(self, inputs: Tensor) -> Tensor:
        return self.low + self.span * inputs

    def inputs(self, rows: Tensor) -> Tensor:
        return (rows - self.low) / self.span

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(self.rows(inputs))  # type: ignore[no-any-return]


class Contest:
    """Each library's search, ready to run."""

    def __init__(self, model: nn.Module, rows: FlowBatch) -> None:
        self.model, (self.features, self.labels) = model, rows
        low, high = self.features.min() - 10, self.features.max() + 10
        self.wide = Shifted(model, low, float(high - low))
        self.near = Shifted(model, self.features - _NEAR, 2 * _NEAR)
        self.classes = model(self.features[:1]).shape[1]

    def ours(self, attack: Attack, budget: float) -> Callable[[], Tensor]:
        def search() -> Tensor:
            reach, random = Threat(budget, norm=attack.norm).around(self.features), torch.Generator()
            with torch.no_grad():
                return attack.search(searchable(self.model), reach, self.labels, "wrong", random)

        return search

    def torchattacks(self, kind: Any, model: Shifted, **options: Any) -> Callable[[], Tensor]:
        return lambda: model.rows(kind(model, **options)(model.inputs(self.features), self.labels))

    def foolbox(self, attack: Any, model: Shifted, budget: float | None = None) -> Callable[[], Tensor]:
        wrapped, options = (
            foolbox.PyTorchModel(model, (0, 1), "cpu"),
            {} if budget is None else {"epsilon": budget},
        )
        return lambda: model.rows(attack.run(wrapped, model.inputs(self.features), self.labels, **options))

    def art(self, kind: Any, bounded: bool = False, **options: Any) -> Callable[[], Tensor]:
        bounds = (self.features.min().item() - _NEAR, self.features.max().item() + _NEAR) if bounded else None
        wrapped = PyTorchClassifier(
            self.model, nn.CrossEntropyLoss(), self.features.shape[1:], self.classes, clip_values=bounds
        )
        attack = kind(wrapped, batch_size=len(self.labels), verbose=False, **options)
        return lambda: torch.from_numpy(attack.generate(self.features.numpy(), self.labels.numpy()))

    def signed(self, attack: PGD, budget: float) -> Searches:
        steps, share, random, scaled = (
            attack.steps,
            attack.step_size,
            attack.random_start,
            budget / self.wide.span,
        )
        projected = foolbox.attacks.LinfPGD(rel_stepsize=share, steps=steps, random_start=random)
        return {
            "redoubt": self.ours(attack, budget),
            "redoubt, no shortcuts": self.ours(PGD(steps, share, random, shortcuts=False), budget),
            "torchattacks": self.torchattacks(
                torchattacks.PGD,
                self.wide,
                eps=scaled,
                alpha=share * scaled,
                steps=steps,
                random_start=random,
            ),
            "Foolbox": self.foolbox(projected, self.wide, scaled),
            "ART": self.art(
                evasion.ProjectedGradientDescent,
                eps=budget,
                eps_step=share * budget,
                max_iter=steps,
                num_random_init=int(random),
            ),
        }

    def deepfool(self) -> Searches:
        return {
            "redoubt": self.ours(DeepFool(), math.inf),
            "torchattacks": self.torchattacks(torchattacks.DeepFool, self.wide, steps=50),
            "Foolbox": self.foolbox(foolbox.attacks.L2DeepFoolAttack(steps=50), self.wide),
            "ART": self.art(evasion.DeepFool, max_iter=50, epsilon=0.02),
        }

    def carlini_wagner(self) -> Searches:
        searching = foolbox.attacks.L2CarliniWagnerAttack(10, 100, stepsize=0.005, initial_const=0.01)
        return {
            "redoubt": self.ours(CarliniWagner(), math.inf),
            # It has one constant, and no binary search.
            "torchattacks": self.torchattacks(torchattacks.CW, self.near, c=0.1, steps=1000, lr=0.005),
            "Foolbox": self.foolbox(searching, self.near),
            # Each of its steps is a line search of up to ten passes.
            "ART": self.art(
                evasion.CarliniL2Method, True, binary_search_steps=10, max_iter=10, initial_const=0.1
            ),
        }

    def show(self, name: str, searches: Searches) -> None:
        lines: list[tuple[object, ...]] = []
        ours = None
        for library, search in searches.items():
            times: list[float] = []
            while sum(times) < _ENOUGH and len(times) < 3:
                torch.manual_seed(0)
                started, found = time.perf_counter(), search().detach()
                times.append(time.perf_counter() - started)
            fooled = ask(self.model, found).predictions != self.labels
            distance = (found - self.features).norm(dim=1).where(fooled, math.inf).median()
            ours = ours or min(times)
            figures = f"{min(times):.3f}", f"{min(times) / ours:.1f}x", int(fooled.sum()), f"{distance:.3f}"
            lines.append((library, *figures))
        header = ("library", "seconds", "over ours", "fooled", "median L2")
        show_table(f"{name}, on {len(self.labels)} rows", header, lines)


def main(
    run: Path,
    names: Sequence[str] = ("pgd", "bim", "deepfool", "cw"),
    rows: int = 512,
    l2_rows: int = 128,
    budgets: Sequence[float] = (0.05, 0.25),
) -> None:
    """Attack a run's best model on its own test rows.

    Args:
        run: A finished fit.
        names: The attacks.
        rows: Rows for PGD and BIM.
        l2_rows: Rows for DeepFool and C&W.
        budgets: The budgets of PGD and BIM.
    """
    warnings.simplefilter("ignore")
    checkpoint = read_checkpoint(Run(run).best)
    model, data = (
        restore(checkpoint),
        all_sources()[checkpoint["data"]["class_path"]](**checkpoint["data"]["init_args"]),
    )
    assert isinstance(model, FlowDetector)
    assert isinstance(data, FlowData)
    data.load_state_dict(model.fitted)
    data.setup("test")
    detector, test = model.detector.requires_grad_(False), data.parts["test"]
    caught = take(test, (test.labels > 0) & (ask(detector, test.features).predictions == test.labels))
    order = torch.randperm(len(caught.labels), generator=torch.Generator().manual_seed(0))
    many, few = (Contest(detector, take(caught, order[:count])) for count in (rows, l2_rows))
    print(f"Width {model.width}, {hardware(torch.device('cpu'))}")
    for name, attack in (("pgd", PGD()), ("bim", BIM())):
        for budget in budgets if name in names else ():
            many.show(f"{name} at {budget:g}", many.signed(attack, budget))
    for name, searches in (("deepfool", few.deepfool), ("cw", few.carlini_wagner)):
        if name in names:
            few.show(name, searches())


if __name__ == "__main__":
    auto_cli(main)
