"""Attacks that follow the sign of the gradient inside an L-infinity ball."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import Aim, Attack, Model, progress
from attacks.threat import Reach


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018), which keeps the best of its iterates.

    Attributes:
        steps: Gradient steps.
        step_size: Each step, as a share of the budget.
        random_start: Whether to begin anywhere in the ball.
    """

    steps: int = 20
    step_size: float = 0.1
    random_start: bool = True

    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        budget, wanted = reach.threat.budget, reach.origin
        if self.random_start:
            wanted = wanted + torch.empty_like(wanted).uniform_(-budget, budget, generator=generator)
        best, best_progress = reach.origin, torch.full_like(wanted[:, 0], -torch.inf)
        for step in range(self.steps + 1):
            point = reach.retreat(wanted).requires_grad_()
            with torch.enable_grad():
                rows = reach.obey(point)
                logits = model(rows).float()
                loss = _log_odds(logits, labels, aim).sum()
            reached = progress(logits.detach(), labels, aim)
            better = (reached > best_progress) & reach.affords(rows.detach())
            best = torch.where(better[:, None], rows.detach(), best)
            best_progress = torch.where(better, reached, best_progress)
            if step < self.steps:
                (slope,) = torch.autograd.grad(loss, point)
                wanted = reach.clip(wanted + self.step_size * budget * slope.sign())
        return best


@dataclass(frozen=True)
class FGSM(PGD):
    """One step of the whole budget (Goodfellow et al., 2015)."""

    steps: int = 1
    step_size: float = 1.0
    random_start: bool = False


def _log_odds(logits: Tensor, labels: Tensor, aim: Aim) -> Tensor:
    """Has cross-entropy's gradient direction, but does not round to zero on a confident model."""
    own = (labels if aim == "wrong" else torch.zeros_like(labels))[:, None]
    odds = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)
    return -odds if aim == "wrong" else odds
