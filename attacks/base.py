"""What every attack shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from attacks.threat import Norm, Reach

Model = Callable[[Tensor], Tensor]
"""Model rows to logits, with class 0 benign. Its answer for a row must not depend on the other rows."""

Aim = Literal["benign", "wrong"]
"""Pass as benign, which is an evasion, or be given any wrong class."""

MARGIN = 1e-3
"""The lead in logits at which a search stops, so that the judge's own rounding cannot undo it."""

_CACHED = 512  # rows whose activations stay in a CPU's cache
_HOPE = 4.0  # times the most that its steepest gradient so far could gain a row within the budget
_LOOKS = 2  # gradients that a row is given before it can be given up


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """A search for changed rows. It never reports its own success: the judge does.

    Attributes:
        shortcuts: Settle easy rows early, and give up those that are far beyond the budget's reach.
    """

    norm: ClassVar[Norm] = "linf"
    """The distance that it is made for."""

    shortcuts: bool = True

    @abstractmethod
    def search(
        self, model: Model, reach: Reach, labels: Tensor, aim: Aim, generator: torch.Generator
    ) -> Tensor:
        """The row that it proposes for each of `reach.origin`, before the rules are applied."""


def progress(logits: Tensor, labels: Tensor, aim: Aim) -> Tensor:
    """By how much the aimed-at class leads the best other. It is positive where the aim is met."""
    return _contrast(logits, labels, aim, torch.amax)


def log_odds(logits: Tensor, labels: Tensor, aim: Aim) -> Tensor:
    """The log-odds of the aim: cross-entropy's gradient direction, which here never rounds to zero."""
    return _contrast(logits, labels, aim, torch.logsumexp)


def _contrast(logits: Tensor, labels: Tensor, aim: Aim, pool: Callable[[Tensor, int], Tensor]) -> Tensor:
    logits, own = logits.float(), (labels if aim == "wrong" else torch.zeros_like(labels))[:, None]
    ahead = logits.gather(1, own)[:, 0] - pool(logits.scatter(1, own, -torch.inf), 1)
    return -ahead if aim == "wrong" else ahead


def slope_of(value: Tensor, rows: Tensor, again: bool = False) -> Tensor:
    """The gradient of each row's value. It is zero where a model hides it."""
    if not value.requires_grad:
        return torch.zeros_like(rows)
    (slope,) = torch.autograd.grad(
        value, rows, torch.ones_like(value), retain_graph=again, materialize_grads=True
    )
    return slope.nan_to_num(0, 0, 0)


def cached(rows: Tensor) -> int:
    """How many of these rows to put through a model at once."""
    return _CACHED if rows.is_cpu else max(1, len(rows))


class Look(NamedTuple):
    """Each row's `progress`, and the gradient that raises it."""

    lead: Tensor
    slope: Tensor


class Chase:
    """The rows that a search still works on. Finished ones are dropped, and cost nothing more.

    Attributes:
        reach: The threat around the remaining rows.
        labels: Their classes.
        found: The proposal for every row that the search began with.
    """

    def __init__(self, attack: Attack, model: Model, reach: Reach, labels: Tensor, aim: Aim) -> None:
        self.model, self.reach, self.labels = model, reach, labels
        self.aim: Aim = aim
        self.found = reach.origin.clone()
        self._index = torch.arange(len(labels), device=labels.device)
        self._shortcuts, self._looks = attack.shortcuts, 0
        self._steepest = torch.zeros_like(reach.origin[:, 0])

    def __len__(self) -> int:
        return len(self._index)

    def look(self, rows: Tensor, gain: Callable[[Tensor, Tensor, Aim], Tensor]) -> Look:
        """Ask the model about the remaining rows, and for the gradient of `gain`."""
        looks = []
        for part, labels in zip(rows.split(cached(rows)), self.labels.split(cached(rows)), strict=True):
            with torch.enable_grad():
                logits = self.model(part := part.detach().requires_grad_())
                slope = slope_of(gain(logits, labels, self.aim), part)
            looks.append((progress(logits.detach(), labels, self.aim), slope))
        return Look(*map(torch.cat, zip(*looks, strict=True)))

    def hopeless(self, look: Look) -> Tensor:
        """The rows that would not get there on a slope several times the steepest that they have met."""
        self._looks += 1
        self._steepest = self._steepest.maximum(self.reach.most_gain(look.slope))
        far = -look.lead > _HOPE * self._steepest
        return far & (self._shortcuts and self._looks >= _LOOKS)

    def propose(self, points: Tensor, where: Tensor | None = None) -> None:
        """Make these the proposals for the remaining rows, or for some of them."""
        chosen = slice(None) if where is None else where
        self.found[self._index[chosen]] = points[chosen]

    def keep(self, going: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Go on with these rows alone, and return their share of a search's state."""
        index = going.nonzero()[:, 0]
        if len(index) == len(self):
            return state
        self.reach, self.labels = self.reach.take(index), self.labels[index]
        self._index, self._steepest = self._index[index], self._steepest[index]
        return tuple(tensor[index] for tensor in state)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Use a module without dropout and without moving its batch statistics, then leave it as it was."""
    training = [part for part in model.modules() if part.training] if isinstance(model, nn.Module) else []
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def searchable(model: Model) -> Model:
    """What a search calls in a model's place: its `folded()`, where it offers one."""
    return model.folded() if hasattr(model, "folded") else model
