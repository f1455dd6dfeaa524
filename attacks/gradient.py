"""Attacks that follow the sign of the gradient inside an L-infinity ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import MARGIN, Aim, Attack, Chase, Model, log_odds, slope_of
from attacks.threat import Reach

# A corner's shortfall may be made up by so many times what its own slope promises elsewhere in the ball,
# plus this share of the whole budget's gain.
_UNTAKEN, _CURVATURE = 2.0, 0.5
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
        for step in range(self.steps):
            look = chase.look(chase.reach.obey(points), log_odds)
            chase.propose(points)
            points, slope = chase.keep(look.lead <= MARGIN, points, look.slope)
            if chase and self.shortcuts and step == 0 and self.steps > 1:
                points, slope = chase.keep(_undecided(chase, points, slope), points, slope)
            if not chase:
                break
            points = chase.reach.advance(points, slope, self.step_size)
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


def _undecided(chase: Chase, points: Tensor, slope: Tensor) -> Tensor:
    """Try the corner that the first gradient points at, and name the rows that it leaves open.

    A row is settled if that corner succeeds, or falls far shorter than the rest of the ball could make up.
    """
    reach = chase.reach
    corner = reach.advance(points, slope, 2.0)
    rows = reach.obey(corner)
    look = chase.look(rows, log_odds)
    chase.propose(corner)
    whole = reach.most_gain(look.slope)
    untaken = whole - (look.slope * (rows - reach.origin)).sum(1)
    hope = _UNTAKEN * untaken + _CURVATURE * whole.maximum(reach.most_gain(slope))
    return (look.lead <= MARGIN) & (-look.lead <= hope)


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
