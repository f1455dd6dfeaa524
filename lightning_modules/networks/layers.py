"""Layers that give torch's results at less cost."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class Dropout(nn.Module):
    """Dropout from a generator of its own, so that several models can train in one process.

    It takes four masks from each 64-bit draw, since drawing is most of dropout's time on a CPU.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropped = round(rate * 2**16)
        self.generator: torch.Generator | None = None

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training or not self.dropped:
            return rows
        words = torch.empty(-(-rows.numel() // 4), dtype=torch.int64, device=rows.device)
        draws = words.random_(-(2**63), None, generator=self.generator).view(torch.int16)[: rows.numel()]
        kept = (draws >= self.dropped - 2**15).view_as(rows)
        return rows * kept.to(rows.dtype).mul_(2**16 / (2**16 - self.dropped))


class SpectralLinear(nn.Linear):
    """A linear layer with spectral normalisation (Miyato et al., 2018), computed when asked for.

    Torch's version normalises on every call; a training step makes several calls with one set of weights.
    """

    right: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("right", normalize(torch.randn(inputs), dim=0))
        for _ in range(15):
            self.normalised()

    def normalised(self) -> Tensor:
        """The weights over their largest singular value. In training, one power iteration refines that."""
        with torch.no_grad():
            left = normalize(self.weight.mv(self.right), dim=0)
            right = normalize(self.weight.T.mv(left), dim=0)
            if self.training:
                self.right.copy_(right)
        return self.weight * left.dot(self.weight.mv(right)).reciprocal()


def leaky_relu(rows: Tensor, slope: float = 0.2) -> Tensor:
    """Leaky ReLU that autograd knows to have no curvature.

    A gradient penalty on torch's own sends a second derivative of zeros back through every layer, which
    is two of its six passes.
    """
    return torch.ops.aten.leaky_relu_backward(rows, rows.detach(), slope, False)  # type: ignore[no-any-return]
