"""The original GAN."""

from torch import nn
from torch.optim import Optimizer

from lightning_modules.tactic_gan import TacticGAN


class VanillaGAN(TacticGAN):
    """A GAN for one tactic, trained with cross-entropy (Eq. 1; Goodfellow et al., 2014)."""

    objective = "vanilla"

    def optimizer_for(self, network: nn.Module) -> Optimizer:
        return self.adam(network, self.learning_rate, betas=(0.9, 0.999))
