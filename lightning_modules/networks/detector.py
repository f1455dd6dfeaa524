"""The residual detector that all flow methods share (GT-CSAT, section 4.2)."""

from torch import Tensor, nn

from lightning_modules.networks.layers import Dropout


class ResidualBlock(nn.Module):
    """Two linear layers with batch normalisation and GELU, a skip connection, then dropout."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        # Batch normalisation would cancel a bias.
        self.first = nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width))
        self.second = nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width))
        self.activation = nn.GELU()
        self.dropout: nn.Module = Dropout(dropout)

    def forward(self, rows: Tensor) -> Tensor:
        change = self.second(self.activation(self.first(rows)))
        return self.dropout(self.activation(rows + change))  # type: ignore[no-any-return]


class ResidualDetector(nn.Module):
    """Model rows to one logit for each class."""

    def __init__(
        self, features: int, classes: int, width: int = 256, blocks: int = 6, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.stem: nn.Module = nn.Linear(features, width)
        self.blocks = nn.Sequential(*(ResidualBlock(width, dropout) for _ in range(blocks)))
        self.head = nn.Linear(width, classes)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(rows)))  # type: ignore[no-any-return]
