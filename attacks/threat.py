"""What an attacker in feature space may do to a row."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from datamodules.features.projection import Neighbourhood
from datamodules.features.space import FeatureSpace

_ROUNDING = 1e-5  # of a standard deviation; float32 cannot keep a budget more closely
# Relations are curved, so each try aims further inside the budget, and the last gives the change up.
_RETREATS = (0.98, 0.6, 0.0)


@dataclass(frozen=True)
class Threat:
    """A budget in standard deviations, and the feature rules that bind the attacker.

    Attributes:
        budget: The greatest distance from the real row, with the features that follow from others counted.
        space: The rules. With none, every feature moves freely.
        norm: How distance is measured.
    """

    budget: float
    space: FeatureSpace | None = None
    norm: Literal["linf", "l2"] = "linf"

    def around(self, origin: Tensor) -> "Reach":
        return Reach(self, origin)


class Reach:
    """A threat, applied to some real rows. Nothing here reads a value back from the device."""

    def __init__(self, threat: Threat, origin: Tensor) -> None:
        self.threat, self.origin = threat, origin
        self._rules = None if threat.space is None else Neighbourhood(threat.space, origin, threat.budget)

    def obey(self, rows: Tensor) -> Tensor:
        """Apply the feature rules, differentiably. The result may be over budget."""
        return rows if self._rules is None else self._rules.project(rows)

    def distance(self, rows: Tensor) -> Tensor:
        change = rows - self.origin
        return change.abs().amax(-1) if self.threat.norm == "linf" else change.square().sum(-1).sqrt()

    def affords(self, rows: Tensor) -> Tensor:
        """Whether each row is within the budget."""
        return self.distance(rows) <= self.threat.budget + _ROUNDING

    def clip(self, rows: Tensor) -> Tensor:
        """The nearest rows within the budget, rules aside."""
        change, budget = rows - self.origin, self.threat.budget
        if self.threat.norm == "linf":
            return self.origin + change.clamp(-budget, budget)
        return self.origin + change * (budget / self.distance(rows).clamp_min(1e-12)).clamp_max(1)[:, None]

    def retreat(self, rows: Tensor) -> Tensor:
        """Rows that stay within the budget once they `obey`, as nearly as a few tries get.

        Where a dependent feature overshoots, only the changes that it follows from are scaled back.
        """
        rows, space = self.clip(rows), self.threat.space
        if space is None:
            return rows
        numeric = len(space.names)
        for aim in _RETREATS:
            obeying = self.obey(rows)
            if self.threat.norm == "l2":
                overshoot = self.distance(obeying)[:, None]
            else:
                moved = (obeying - self.origin)[:, :numeric].abs()
                blamed = (moved[:, :, None] * space.relations.sources).amax(1)
                overshoot = torch.nn.functional.pad(blamed, (0, rows.shape[1] - numeric))
            over = overshoot > self.threat.budget + _ROUNDING
            rows = self.origin + (rows - self.origin) * torch.where(
                over, aim * self.threat.budget / overshoot, 1
            )
        return rows
