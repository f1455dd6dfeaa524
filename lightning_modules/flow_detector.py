"""The base of the methods that classify flows."""

import math
import sys
from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from attacks.evaluation import AttackPlan, Trial, evaluate
from attacks.scores import scores
from datamodules.batches import FlowBatch, moved, take
from datamodules.features.space import FeatureSpace
from datamodules.flows.files import FlowRows
from datamodules.flows.module import FlowData
from games.costs import Errors
from lightning_modules.method import SCORE, Method
from lightning_modules.networks.detector import ResidualDetector
from lightning_modules.yardstick import yardstick

UNREADABLE = "Unreadable"
"""The prediction for a row with an empty cell that no other feature settles."""


class FlowDetector(Method):
    """The residual detector, with the optimiser and schedule that GT-CSAT gives every method.

    Args:
        width: Units in each layer.
        blocks: Residual blocks.
        dropout: The share of units dropped after each block.
        learning_rate: Adam's first learning rate, which falls along a cosine.
        final_learning_rate: Where that cosine ends.
        weight_decay: Adam's weight decay.

    Attributes:
        detector: Model rows to logits.
        space: Raw features to model rows.
        classes: The class names, `Benign` first.
        attack_plan: The attacks of `test`.
    """

    data_kind = FlowData
    default_data = "SimulatedCloud"

    def __init__(
        self,
        width: int = 256,
        blocks: int = 6,
        dropout: float = 0.3,
        learning_rate: float = 1e-3,
        final_learning_rate: float = 1e-5,
        weight_decay: float = 1e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if width < 1 or blocks < 0 or not 0 <= dropout < 1:
            raise ValueError("The width must be positive, blocks 0 or more, and dropout from 0 to below 1.")
        self.width, self.blocks, self.dropout = width, blocks, dropout
        self.learning_rate, self.final_learning_rate = learning_rate, final_learning_rate
        self.weight_decay = weight_decay
        self.attack_plan = AttackPlan()
        self._validated: list[tuple[Tensor, Tensor, Tensor]] = []

    @abstractmethod
    def loss(self, batch: FlowBatch) -> Tensor:
        """What the detector minimises, under the rules of `step`."""

    def adversary(self, batch: FlowBatch) -> Tensor | None:
        """A changed row for each of the batch's, if there is an adversary. Validation passes only attacks."""
        return None

    def on_validation_rates(self, clean: Errors, attacked: Errors) -> None:
        """Answer an epoch's error rates on the validation rows, and on the adversary's rows for them."""

    def build(self, fitted: dict[str, Any]) -> None:
        self.space = FeatureSpace.from_state(fitted["space"])
        self.classes: list[str] = fitted["classes"]
        self.detector: nn.Module = ResidualDetector(
            self.space.width, len(self.classes), self.width, self.blocks, self.dropout
        )

    @property
    def data(self) -> FlowData:
        return self.trainer.datamodule  # type: ignore[attr-defined, no-any-return]

    def forward(self, rows: Tensor) -> Tensor:
        return self.detector(rows)  # type: ignore[no-any-return]

    def configure_optimizers(self) -> list[Optimizer]:
        self.optimizer = self.adam(self.detector, self.learning_rate, weight_decay=self.weight_decay)
        return [self.optimizer]

    def step(self, batch: FlowBatch) -> None:
        loss = self.loss(batch)
        self.descend(self.optimizer, loss)
        self.track("train/loss", loss)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        done = max(0, self.current_epoch - self.pretraining_epochs) / self.epochs
        span = self.learning_rate - self.final_learning_rate
        rate = self.final_learning_rate + span * (1 + math.cos(math.pi * done)) / 2
        self.optimizer.param_groups[0]["lr"].fill_(rate)
        self.log("train/learning_rate", rate)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self.random = torch.Generator(self.device).manual_seed(self.seed)

    def validation_step(self, batch: FlowBatch, index: int) -> None:
        if self.pretraining and self.trainer.state.fn == "fit":
            return
        # An adversary may need gradients, which Lightning's inference mode forbids.
        with torch.inference_mode(False), torch.no_grad():
            batch = FlowBatch(batch.features.clone(), batch.labels.clone())
            clean = attacked = self(batch.features).argmax(1)
            hostile = batch.labels > 0
            if hostile.any() and (rows := self.adversary(take(batch, hostile))) is not None:
                attacked = clean.masked_scatter(hostile, self(rows).argmax(1))
        self._validated.append((clean, attacked, batch.labels))

    def on_validation_epoch_end(self) -> None:
        validated, self._validated = self._validated, []
        if not validated or self.trainer.sanity_checking:
            return
        *predictions, labels = (torch.cat(parts) for parts in zip(*validated, strict=True))
        # Each rank's adversary draws its own rows; all must go on with the same figures.
        clean, attacked = self.trainer.strategy.broadcast(
            [scores(found, labels, self.classes) for found in predictions]
        )
        self.log_dict(
            {
                f"val/{name}": clean[name]
                for name in ("accuracy", "f1", "fnr", "fpr")
                if clean[name] is not None
            }
        )
        self.log("val/adversary_accuracy", attacked["accuracy"])
        self.log(SCORE, (clean["accuracy"] + attacked["accuracy"]) / 2)
        if self.trainer.state.fn == "fit":
            self.on_validation_rates(*(Errors(found["fnr"], found["fpr"]) for found in (clean, attacked)))

    def test_step(self, batch: FlowBatch, index: int) -> None:
        with torch.inference_mode(False), torch.no_grad(), self.float32():
            surrogate = moved(self.data.parts["surrogate" if self.data.published else "val"], self.device)
            test = FlowBatch(batch.features.clone(), batch.labels.clone())
            trial = Trial(self.space, self.classes, test, surrogate, self.data.unseen, self.seed)
            self.results = evaluate(self.detector, trial, self.attack_plan, _announce)
        if self.attack_plan.yardstick and not self.data.other_data:
            _announce("LightGBM")
            self.results["yardstick"] = yardstick(self.data.parts, self.classes, self.seed)
        _announce(None)

    def predict_step(self, batch: FlowRows, index: int) -> pd.DataFrame:
        return pd.concat([batch.identifiers, self.verdicts(self.probabilities(batch.features))], axis=1)

    def probabilities(self, features: pd.DataFrame) -> Tensor:
        """Each class's probability for named raw features; NaN for a row that cannot be read."""
        with torch.no_grad(), self.float32(), self.evaluating(self.detector):
            rows = self.space.encode(features).to(self.device)
            return torch.cat([self(part).softmax(1) for part in rows.split(1024)]).cpu()

    def verdicts(self, probabilities: Tensor) -> pd.DataFrame:
        """The columns that `predict` writes."""
        names = np.array([*self.classes, UNREADABLE])
        chosen = torch.where(probabilities[:, 0].isnan(), len(self.classes), probabilities.argmax(1))
        return pd.DataFrame(
            {
                "prediction": names[chosen.numpy()],
                "attack_probability": probabilities[:, 1:].sum(1).clamp_max(1).numpy(),
            }
        )


def _announce(work: str | None) -> None:
    """Say on a terminal's last line what a test is doing, or clear it."""
    if sys.stderr.isatty():
        print("\r\033[K" + (f"Testing: {work}" if work else ""), end="", file=sys.stderr, flush=True)
