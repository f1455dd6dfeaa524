"""Attacks that look for the nearest row, in L2 distance, that fools the model."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from attacks.base import MARGIN, Aim, Attack, Chase, Look, Model, cached, progress, slope_of
from attacks.threat import Norm, Reach

_TINY = 1e-12
_PAST = 2e-3  # of the distance so far: how far beyond the boundary a C&W step aims
_FIRST_RATE, _LAST_RATE = 0.6, 0.03
_START = 2.0  # times the constant at which a linear model is just fooled
_GROWTH = 4.0  # of C&W's constant, until a round succeeds
_MOST_GROWTH = 4.0**6
_SETTLED = 0.99  # a round that leaves more than this share of the best distance is the last


@dataclass(frozen=True)
class DeepFool(Attack):
    """Step to the nearest linearised boundary until it is crossed (Moosavi-Dezfooli et al., 2016).

    Attributes:
        steps: The most steps.
        overshoot: The share by which each step goes too far.
        candidates: How many of the likeliest other classes' boundaries are compared.
        halvings: Bisections of the line back to the real row, once a boundary is crossed.
    """

    norm: ClassVar[Norm] = "l2"

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 9
    halvings: int = 4

    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        chase, points = Chase(self, model, reach, labels, aim), reach.origin
        for _ in range(self.steps):
            look, further = self._beyond_nearest_boundary(chase, points)
            going = (look.lead <= MARGIN) & (further != points).any(1) & ~chase.hopeless(look)
            (points,) = chase.keep(going, further)
            if not chase:
                break
            chase.propose(points)
            # One pass finds the rows that have crossed, which would otherwise cost one for each boundary.
            short = progress(_logits(model, chase.reach.obey(points)), chase.labels, aim) <= MARGIN
            (points,) = chase.keep(short, points)
            if not chase:
                break
        found = self._shortened(model, reach, labels, aim, chase.found) if self.halvings else chase.found
        return reach.retreat(found)

    def _beyond_nearest_boundary(self, chase: Chase, points: Tensor) -> tuple[Look, Tensor]:
        reach, size = chase.reach, cached(points)
        parts = zip(reach.obey(points).split(size), chase.labels.split(size), strict=True)
        leads, slopes = (
            torch.cat(found, 1)
            for found in zip(*(self._boundaries(chase, *part) for part in parts), strict=True)
        )
        tangent = reach.tangent(points)
        ways, changes = map(torch.stack, zip(*map(tangent.nearest, slopes), strict=True))
        gains, gaps = vecdot(slopes, changes).clamp_min(_TINY), 2 * MARGIN - leads
        chosen = (gaps / gains.sqrt()).argmin(0), torch.arange(len(points), device=points.device)
        further = tangent.points + (1 + self.overshoot) * ways[chosen] * (gaps / gains)[chosen][:, None]
        return Look(leads[chosen], slopes[chosen]), further.clamp(reach.low, reach.high)

    def _boundaries(self, chase: Chase, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each boundary that would do, each row's lead across it and that lead's gradient."""
        with torch.enable_grad():
            logits = chase.model(rows := rows.detach().requires_grad_()).float()
            if chase.aim == "benign":
                leads = progress(logits, labels, "benign")[None]
            else:
                others = logits.scatter(1, labels[:, None], -torch.inf)
                rivals = others.topk(min(self.candidates, logits.shape[1] - 1)).values
                leads = (rivals - logits.gather(1, labels[:, None])).T
            return leads.detach(), torch.stack([slope_of(one, rows, again=True) for one in leads])

    def _shortened(self, model: Model, reach: Reach, labels: Tensor, aim: Aim, points: Tensor) -> Tensor:
        def fools(reach: Reach, labels: Tensor, points: Tensor) -> Tensor:
            return progress(_logits(model, reach.obey(points)), labels, aim) > MARGIN

        crossed = fools(reach, labels, points).nonzero()[:, 0]
        part = reach.take(crossed)
        near, far = part.origin, points[crossed]
        for _ in range(self.halvings if len(crossed) else 0):
            middle = near.lerp(far, 0.5)
            past = fools(part, labels[crossed], middle)[:, None]
            near, far = near.where(past, middle), middle.where(past, far)
        return points.index_copy(0, crossed, far)


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """Minimise distance plus `c` times a margin loss, with `c` by binary search (Carlini and Wagner, 2017).

    The optimiser takes proximal steps, which land on the linearised boundary where Adam's swing across it. A
    row's search ends when a round no longer brings it nearer or, with `shortcuts`, once it is within budget.

    Attributes:
        steps: The most optimiser steps over the whole search.
        round_steps: The steps for each value of `c`.
    """

    norm: ClassVar[Norm] = "l2"

    steps: int = 1000
    round_steps: int = 20

    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        chase, points = Chase(self, model, reach, labels, aim), reach.origin
        look = chase.look(points, progress)
        way, change = reach.tangent(points).nearest(look.slope)
        first = _START * (2 * MARGIN - look.lead) / vecdot(look.slope, change).clamp_min(_TINY)
        points, first = chase.keep((look.lead <= MARGIN) & way.any(1), points, first)
        good_enough = reach.threat.budget if self.shortcuts and reach.threat.budget < torch.inf else 0
        constant, too_low = first, torch.zeros_like(first)
        enough = best = torch.full_like(first, torch.inf)
        for _ in range(self.steps // self.round_steps):
            before, fooled = best, torch.zeros_like(best, dtype=torch.bool)
            for rate in (
                torch.logspace(0, 1, self.round_steps, _LAST_RATE / _FIRST_RATE).mul(_FIRST_RATE).tolist()
            ):
                if not chase:
                    return reach.retreat(chase.found)
                rows = chase.reach.obey(points)
                look, distance = chase.look(rows, progress), chase.reach.distance(rows)
                success = look.lead > MARGIN
                nearer = success & (distance < best)
                chase.propose(points, nearer | best.isinf())
                best, fooled = distance.where(nearer, best), fooled | success
                done = chase.hopeless(look) | (best <= good_enough)
                points = _proximal_step(chase.reach, points, rows, look, constant, rate)
                points, first, constant, too_low, enough, best, before, fooled = chase.keep(
                    ~done, points, first, constant, too_low, enough, best, before, fooled
                )
            too_low, enough = too_low.where(fooled, constant), constant.where(fooled, enough)
            constant = torch.where(enough.isinf(), _GROWTH * constant, (too_low + enough) / 2)
            settled = (fooled & (best > _SETTLED * before)) | (too_low > 0.8 * enough)
            points, first, constant, too_low, enough, best = chase.keep(
                ~settled & (constant <= _MOST_GROWTH * first), points, first, constant, too_low, enough, best
            )
        return reach.retreat(chase.found)


def _proximal_step(
    reach: Reach, points: Tensor, rows: Tensor, look: Look, constant: Tensor, rate: float
) -> Tensor:
    """Move back toward the real row, then as far up the slope as the boundary lies or `constant` allows."""
    tangent = reach.tangent(points)
    (way, ahead), (back, behind) = tangent.nearest(look.slope), tangent.nearest(reach.origin - rows)
    gain = vecdot(look.slope, ahead).clamp_min(_TINY)
    gap = (
        2 * MARGIN
        + _PAST * gain.sqrt() * reach.distance(rows)
        - look.lead
        - rate * vecdot(look.slope, behind)
    )
    push: Tensor = (gap / gain).clamp_min(0).minimum(rate * constant)
    return (tangent.points + rate * back + push[:, None] * way).clamp(reach.low, reach.high)


@torch.no_grad()
def _logits(model: Model, rows: Tensor) -> Tensor:
    return torch.cat([model(part) for part in rows.split(cached(rows))])
