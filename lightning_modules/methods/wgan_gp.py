"""The Wasserstein GAN with a gradient penalty."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from games.gan import gradient_penalty
from lightning_modules.tactic_gan import TacticGAN


class WGANGP(TacticGAN):
    """A Wasserstein GAN for one tactic, whose critic's slope is held near 1 (Gulrajani et al., 2017).

    Args:
        penalty_weight: Of the gradient penalty (lambda).
    """

    objective = "wasserstein"

    def __init__(self, penalty_weight: float = 10.0, critic_steps: int = 5, **kwargs: Any) -> None:
        super().__init__(critic_steps=critic_steps, **kwargs)
        self.penalty_weight = penalty_weight

    def optimizer_for(self, network: nn.Module) -> Optimizer:
        return self.adam(network, self.learning_rate, betas=(0.5, 0.9))

    def penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        mix = torch.rand(real.shape[1], 1, device=real.device, generator=self.random)
        with self.float32():
            return self.penalty_weight * gradient_penalty(self.critic, real, fake, mix)
