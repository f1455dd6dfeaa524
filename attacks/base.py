"""What every attack shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from attacks.threat import Reach

Model = Callable[[Tensor], Tensor]
"""Model rows to logits, with class 0 benign. Its answer for a row must not depend on the other rows."""

Aim = Literal["benign", "wrong"]
"""Pass as benign, which is an evasion, or be given any wrong class."""


class Attack(ABC):
    """A search for changed rows. It never reports its own success: the judge does."""

    @abstractmethod
    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        """The best row that it finds for each of `reach.origin`."""


def progress(logits: Tensor, labels: Tensor, aim: Aim) -> Tensor:
    """By how much the aimed-at class leads the best other. It is positive where the aim is met."""
    own = (labels if aim == "wrong" else torch.zeros_like(labels))[:, None]
    lead = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(1)
    return -lead if aim == "wrong" else lead
