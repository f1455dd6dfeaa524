"""The LSTM that predicts a conversation's next packet (Eq. 4 and 5)."""

import torch
from torch import Tensor, nn


class Predictor(nn.Module):
    """Turns windows of packets into anomaly scores.

    Args:
        mean: The mean of log(1 + size), entropy and direction in benign traffic.
        scale: Their deviations.
        width: The size of the LSTM's state.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Tensor, scale: Tensor, width: int = 32) -> None:
        super().__init__()
        self.register_buffer("mean", torch.cat([mean, torch.zeros(1)]))
        self.register_buffer("scale", torch.cat([scale, torch.ones(1)]))
        self.lstm = nn.LSTM(4, width, batch_first=True)
        self.head = nn.Linear(width, 3)

    def standardised(self, windows: Tensor) -> Tensor:
        """The last column says whether a row is a packet. Other rows stay all zeros."""
        return (windows - self.mean) / self.scale * windows[..., 3:]

    def forward(self, windows: Tensor) -> Tensor:
        rows = self.standardised(windows)
        predicted = self.head(self.lstm(rows[:, :-1])[0][:, -1])
        scores: Tensor = (rows[:, -1, :3] - predicted).square().sum(1)
        return scores
