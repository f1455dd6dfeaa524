"""What an attacker in feature space may do to a row."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from datamodules.features.projection import Neighbourhood
from datamodules.features.space import FeatureSpace

Norm = Literal["linf", "l2"]

_ROUNDING = 1e-5  # of a standard deviation; float32 cannot keep a budget more closely
# Relations are curved and counts jump, so each try keeps less of the change that its estimate allows.
_RETREATS = (0.95, 0.5, 0.0)


@dataclass(frozen=True)
class Threat:
    """A budget in standard deviations, and the feature rules that bind the attacker.

    Attributes:
        budget: The greatest distance from the real row, with the features that follow from others counted.
        space: The rules. With none, every feature moves freely.
        norm: How distance is measured.
        relations: Whether counts stay whole and features follow from others. If not, each movable feature
            moves on its own, its own way and within its range: a wider threat, and a much cheaper one.
    """

    budget: float
    space: FeatureSpace | None = None
    norm: Norm = "linf"
    relations: bool = True

    def around(self, origin: Tensor) -> "Reach":
        return Reach(self, origin)


class Tangent(NamedTuple):
    """The rows that points become under the rules, and the map of a gradient there back to the points."""

    rows: Tensor
    pull: Callable[[Tensor], Tensor]


class Reach:
    """A threat, applied to some real rows. A search moves points, and `obey` turns those into rows.

    Attributes:
        origin: The real rows.
        low: The least value to which a search can push each feature directly.
        high: The greatest.
    """

    def __init__(self, threat: Threat, origin: Tensor) -> None:
        self.threat, self.origin = threat, origin
        space, budget = threat.space, threat.budget
        self._rules = Neighbourhood(space, origin, budget) if space and threat.relations else None
        if space is None:
            self.low, self.high = origin - budget, origin + budget
            return
        if self._rules is not None:
            down, up = self._rules.room()
        else:
            numeric = origin[:, : len(space.names)]
            down = (space.scale(space.low).float() - numeric).clamp(-budget, 0) * space.can_fall
            up = (space.scale(space.high).float() - numeric).clamp(0, budget) * space.can_rise
        self.low, self.high = (origin + pad(room, (0, sum(space.groups))) for room in (down, up))

    def take(self, index: Tensor) -> Self:
        """The reach of some of the rows."""
        part = copy(self)
        part.origin, part.low, part.high = self.origin[index], self.low[index], self.high[index]
        part._rules = None if self._rules is None else self._rules.take(index)
        return part

    def obey(self, points: Tensor) -> Tensor:
        """Apply the feature rules, differentiably. The result may be over budget."""
        if self._rules is not None:
            return self._rules.project(points)
        return points if self.threat.space is None else points.clamp(self.low, self.high)

    def tangent(self, points: Tensor) -> Tangent:
        """`obey` at points within `low` and `high`."""
        if self._rules is None:
            return Tangent(points, lambda slope: slope)
        with torch.enable_grad():
            rows = self._rules.project(points := points.detach().requires_grad_())

        def pull(slope: Tensor) -> Tensor:
            (pulled,) = torch.autograd.grad(rows, points, slope, retain_graph=True)
            # A point that a relation holds back has no gradient, and would never return.
            returning = (pulled == 0) & (slope * (rows.detach() - points.detach()) > 0)
            return torch.where(returning, slope, pulled.nan_to_num(0, 0, 0)) * (self.low < self.high)

        return Tangent(rows.detach(), pull)

    def distance(self, rows: Tensor) -> Tensor:
        change = rows - self.origin
        return change.abs().amax(-1) if self.threat.norm == "linf" else change.square().sum(-1).sqrt()

    def affords(self, rows: Tensor) -> Tensor:
        """Whether each row is within the budget."""
        return self.distance(rows) <= self.threat.budget + _ROUNDING

    def most_gain(self, slope: Tensor) -> Tensor:
        """The most that the whole budget could gain on this slope, if no rule bound the movable features."""
        if space := self.threat.space:
            slope = slope[:, : len(space.names)] * space.can_rise
        steepness = slope.abs().sum(1) if self.threat.norm == "linf" else slope.square().sum(1).sqrt()
        return self.threat.budget * steepness

    def usable(self, points: Tensor, slope: Tensor) -> Tensor:
        """A slope without the features that it pushes against their limit."""
        return slope * torch.where(slope > 0, points < self.high, points > self.low)

    def anywhere(self, generator: torch.Generator) -> Tensor:
        """A point for each row, drawn evenly between `low` and `high`."""
        return self.low.lerp(self.high, torch.empty_like(self.low).uniform_(generator=generator))

    def clip(self, points: Tensor) -> Tensor:
        """The nearest points within the budget and the limits, relations aside."""
        points = points.clamp(self.low, self.high)
        if self.threat.norm == "linf":
            return points
        share = (self.threat.budget / self.distance(points).clamp_min(1e-12)).clamp_max(1)
        return self.origin + (points - self.origin) * share[:, None]

    def retreat(self, points: Tensor, safe: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Points near these that stay within the budget once they `obey`.

        Where a feature overshoots, only the changes that push it outward are scaled back.

        Args:
            points: What a search would like.
            safe: Points within the budget and their rows, to retreat toward. By default the real rows.
        """
        points = self.clip(points)
        if self._rules is None:
            return points
        return self._retreat(points, *(safe or (self.origin, self.origin)), _RETREATS)

    def _retreat(self, points: Tensor, safe: Tensor, safe_rows: Tensor, tries: tuple[float, ...]) -> Tensor:
        rows, pull = self.tangent(points)
        over = (~self.affords(rows)).nonzero()[:, 0]
        if not len(over):
            return points
        if not tries:
            return points.index_copy(0, over, safe[over])
        moved, before, budget = rows - self.origin, safe_rows - self.origin, self.threat.budget
        if self.threat.norm == "l2":
            now, then = self.distance(rows), self.distance(safe_rows)
            kept = tries[0] * ((budget - then) / (now - then)).clamp(0, 1)[:, None]
        else:
            outward = moved.sign() * (moved.abs() > budget + _ROUNDING)
            excess = ((moved.abs() - budget) / (moved - before).abs()).clamp(0, 1).where(outward != 0, 0)
            blamed = pull(outward) * (points - safe) > 0
            kept = (tries[0] * (1 - self._at_sources(excess))).where(blamed, 1)
        shorter = safe[over].lerp(points[over], kept[over])
        return points.index_copy(
            0, over, self.take(over)._retreat(shorter, safe[over], safe_rows[over], tries[1:])
        )

    def _at_sources(self, shares: Tensor) -> Tensor:
        """For each feature, the greatest share among those that follow from it."""
        space = self.threat.space
        assert space is not None
        present = shares.any(0).nonzero()[:, 0]
        if not len(present):
            return shares
        greatest = (shares[:, present, None] * space.relations.sources[present]).amax(1)
        return pad(greatest, (0, sum(space.groups)))
