"""Attacks that follow the sign of the gradient inside an L-infinity ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import MARGIN, Aim, Attack, Chase, Model, log_odds, slope_of
from attacks.threat import Reach

_JOURNEY = 2.5  # budgets that all steps add up to, so that any start can reach any corner (Madry et al.)


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018). A row stops at its first success.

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
        chase = Chase(self, model, reach, labels, aim)
        points = reach.retreat(reach.anywhere(generator)) if self.random_start else reach.origin
        # A feature that the rules leave little room takes shorter steps.
        stride = self.step_size * torch.maximum(reach.high - reach.origin, reach.origin - reach.low)
        for _ in range(self.steps):
            rows, pull = chase.reach.tangent(points)
            look = chase.look(rows, log_odds)
            chase.propose(points)
            going = (look.lead <= MARGIN) & ~chase.hopeless(look)
            points, rows, stride, slope = chase.keep(going, points, rows, stride, pull(look.slope))
            if not chase:
                break
            points = chase.reach.retreat(points + stride * slope.sign(), (points, rows))
        chase.propose(points)
        return chase.found


@dataclass(frozen=True)
class BIM(PGD):
    """The basic iterative method (Kurakin et al., 2017): PGD from the real row."""

    steps: int = 10
    step_size: float = 0.2
    random_start: bool = False


@dataclass(frozen=True)
class FGSM(PGD):
    """One step of the whole budget (Goodfellow et al., 2015)."""

    steps: int = 1
    step_size: float = 1.0
    random_start: bool = False


def climb(gain: Callable[[Tensor], Tensor], reach: Reach, start: Tensor, steps: int) -> Tensor:
    """PGD for a training step: fixed shapes, and nothing read back.

    Args:
        gain: Rows to what the attacker wants more of, for each.
        reach: An L-infinity threat with no relations.
        start: Where to begin.
        steps: Gradient steps.
    """
    rows = reach.clip(start)
    for _ in range(steps):
        with torch.enable_grad():
            slope = slope_of(gain(rows := rows.requires_grad_()), rows)
        rows = reach.clip(rows.detach().add(slope.sign(), alpha=_JOURNEY * reach.threat.budget / steps))
    return rows
