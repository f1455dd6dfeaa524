"""Adversarial training against a frozen IDSGAN."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from attacks.idsgan import LEARNING_RATE, Evader
from datamodules.batches import FlowBatch
from lightning_modules.adversarial import AdversarialDetector, training_reach
from lightning_modules.replay import Step


class IDSGANAT(AdversarialDetector):
    """Train an IDSGAN against an undefended surrogate, freeze it, then train on its rows (Lin et al., 2022).

    Args:
        pretraining_share: The GAN's epochs, as a share of `max_epochs` and on top of it. At least one.
    """

    def __init__(self, pretraining_share: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < pretraining_share < math.inf:
            raise ValueError("pretraining_share must be above 0.")
        self.pretraining_share = pretraining_share

    def build(self, fitted: dict[str, Any]) -> None:
        super().build(fitted)
        self.evader = Evader(self.space.width, len(self.classes), self.width)

    def configure_optimizers(self) -> list[Optimizer]:
        self.surrogate_optimizer = self.adam(self.evader.surrogate, LEARNING_RATE)
        self.critic_optimizer = self.adam(self.evader.critic, LEARNING_RATE)
        self.generator_optimizer = self.adam(self.evader.generator, LEARNING_RATE)
        gan = [self.surrogate_optimizer, self.critic_optimizer, self.generator_optimizer]
        return [*super().configure_optimizers(), *gan]

    def on_fit_start(self) -> None:
        super().on_fit_start()
        features, labels = self.data.parts["train"]
        self.benign_rows = features[labels == 0].to(self.device)

    def pretraining_for(self, epochs: int) -> int:
        return max(1, round(self.pretraining_share * epochs))

    def step_for(self, index: int) -> Step:
        return self.pretraining_step if self.pretraining else self.step

    def pretraining_step(self, batch: FlowBatch) -> None:
        evader = self.evader
        with self.float32():  # the penalty's second derivative underflows in 16 bits
            loss = cross_entropy(evader.surrogate(batch.features), batch.labels)
            self._update("surrogate", self.surrogate_optimizer, loss)
            changed = self._generate(batch)
            drawn = torch.randint(
                len(self.benign_rows), batch.labels.shape, generator=self.random, device=self.device
            )
            loss = evader.critic_loss(self.benign_rows[drawn], changed, self.random)
            self._update("critic", self.critic_optimizer, loss)
            loss = evader.generator_loss(changed, batch.labels, batch.labels > 0)
            self._update("generator", self.generator_optimizer, loss)

    @torch.no_grad()
    def adversary(self, batch: FlowBatch) -> Tensor:
        return self._generate(batch)

    def _generate(self, batch: FlowBatch) -> Tensor:
        """Attack rows aimed at benign, and benign rows at a false alarm."""
        reach = training_reach(self, batch, self.budget)
        return self.evader(reach, batch.labels > 0, self.random)  # type: ignore[no-any-return]

    def _update(self, name: str, optimizer: Optimizer, loss: Tensor) -> None:
        self.descend(optimizer, loss)
        self.track(f"gan/{name}_loss", loss)
