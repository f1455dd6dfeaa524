"""The Wasserstein GAN."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, RMSprop

from lightning_modules.tactic_gan import TacticGAN


class WGAN(TacticGAN):
    """A Wasserstein GAN for one tactic, whose critic's weights are clipped (Eq. 3; Arjovsky et al., 2017).

    Args:
        clip: The largest size of a critic's weight.
    """

    objective = "wasserstein"

    def __init__(
        self, clip: float = 0.01, learning_rate: float = 5e-5, critic_steps: int = 5, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, critic_steps=critic_steps, **kwargs)
        self.clip = clip

    def optimizer_for(self, network: nn.Module) -> Optimizer:
        return RMSprop(network.parameters(), self.learning_rate)

    def on_train_start(self) -> None:
        super().on_train_start()
        for optimizer in self.trainer.optimizers:
            optimizer.param_groups[0]["lr"] = self.learning_rate  # RMSprop would read a tensor back

    @torch.no_grad()
    def constrain_critic(self) -> None:
        for weights in self.critic.parameters():
            weights.clamp_(-self.clip, self.clip)
