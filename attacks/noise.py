"""Blind changes, which a gradient attack must beat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.base import MARGIN, Aim, Attack, Chase, Model, progress
from attacks.threat import Reach


@dataclass(frozen=True)
class Noise(Attack):
    """Try random corners of the ball until one works. It needs no gradient.

    Attributes:
        tries: The most corners for a row.
    """

    tries: int = 10

    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        chase = Chase(self, model, reach, labels, aim)
        for _ in range(self.tries):
            own = chase.reach
            points = own.retreat(own.low.where(own.anywhere(generator) < (own.low + own.high) / 2, own.high))
            chase.propose(points)
            chase.keep(progress(model(own.obey(points)), chase.labels, aim) <= MARGIN)
            if not chase:
                break
        return chase.found
