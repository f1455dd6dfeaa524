"""The projection onto possible flows (GT-CSAT, Eq. 7), for generated records and for changed ones.

It works in raw units: clip to the observed ranges, round the counts, then enforce the relations. Where a
relation and an observed range disagree, the relation wins. Gradients pass through all of it.
"""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from datamodules.features.space import FeatureSpace


def project(space: FeatureSpace, rows: Tensor) -> Tensor:
    """Possible flows near these model rows."""
    raw = space.rounded(space.unscale(rows).clamp(space.low, space.high))
    numeric = space.scale(space.relations(raw.T).T).float()
    return torch.cat([numeric, *map(_one_hot, space.one_hot_groups(rows.float()))], 1)


def _one_hot(scores: Tensor) -> Tensor:
    chosen = torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1.0)
    return chosen + (scores - scores.detach())


class Neighbourhood:
    """The rows that an attacker can turn real ones into.

    Features move only the way that their schema allows. A rule that a real row breaks already is loosened
    by just that much, so no change gives back the same row.

    Args:
        space: The features and their rules.
        origin: The real model rows.
        radius: How far each feature may be pushed, in standard deviations. Features that follow from
            others can end up further away.
    """

    def __init__(self, space: FeatureSpace, origin: Tensor, radius: float = torch.inf) -> None:
        self.space, self.origin = space, origin
        raw = space.raw(origin)
        self._scaled = space.scale(raw)
        self._slack = space.relations.slack(raw.T)
        low = space.unscale((origin - radius).nan_to_num()).clamp_min(space.low)
        high = space.unscale((origin + radius).nan_to_num()).clamp_max(space.high)
        # A tiny duration can grow a thousandfold within its own radius, far beyond what its rates may move.
        most = (radius * space.leverage).nan_to_num(torch.inf).clamp_max(80).exp()
        low = torch.where(space.leverage.isfinite(), low.maximum(raw / most), low)
        high = torch.where(space.leverage.isfinite(), high.minimum(raw * most), high)
        self._low = torch.where(space.can_fall, space.rounded(low, torch.ceil).minimum(raw), raw)
        self._high = torch.where(space.can_rise, space.rounded(high, torch.floor).maximum(raw), raw)

    def room(self) -> tuple[Tensor, Tensor]:
        """How far down and up each numeric feature can be pushed directly, in standard deviations."""
        space = self.space
        down, up = ((space.scale(limit) - self._scaled) * ~space.derived for limit in (self._low, self._high))
        return down.float(), up.float()

    def take(self, index: Tensor) -> Self:
        """The neighbourhood of some of the rows."""
        part = copy(self)
        part.origin, part._scaled = self.origin[index], self._scaled[index]
        part._low, part._high = self._low[index], self._high[index]
        part._slack = [slack.index_select(-1, index) for slack in self._slack]
        return part

    def project(self, rows: Tensor) -> Tensor:
        """Reachable rows near these."""
        space = self.space
        wanted = space.unscale(rows)
        # A feature that rests on its limit keeps its gradient, or a search could never move it off.
        raw = wanted.detach().clamp(self._low, self._high) + (wanted - wanted.detach()) * space.can_rise
        change = space.scale(space.relations(space.rounded(raw).T, self._slack).T) - self._scaled
        return self.origin + torch.nn.functional.pad(change * space.can_rise, (0, sum(space.groups))).float()
