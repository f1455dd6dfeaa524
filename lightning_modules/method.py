"""The base of every method: it owns the optimisers' steps, randomness, logging and the fast path."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from datamodules.base import DataSource
from datamodules.errors import InputError
from lightning_modules.networks.layers import Dropout
from lightning_modules.replay import Replayer, Step

FORMAT = 1
"""The version of checkpoints and run folders."""

SCORE = "val/score"
"""The logged value by which the best checkpoint is chosen. Higher is better; without it, the last wins."""


class Method(LightningModule, ABC):
    """A way to train. A subclass builds its networks from the data, and says what one step does.

    Args:
        cuda_graphs: Replay each step as a CUDA graph on a GPU.

    Attributes:
        seed: The seed in force when the method was made. Its weights and every draw follow from it.
        random: The generator for every draw in a step.
        results: The entries of `results.json`, which `test_step` fills.
    """

    data_kind: ClassVar[type[DataSource]]
    """The data that it trains on."""
    default_data: ClassVar[str]
    """The `--data` that it gets when none is named."""
    default_epochs: ClassVar[int] = 100

    random: torch.Generator
    fitted: dict[str, Any]

    def __init__(self, cuda_graphs: bool = True) -> None:
        super().__init__()
        self.save_hyperparameters()  # of every subclass too, so arguments must be plain values
        self.automatic_optimization = False
        self.cuda_graphs = cuda_graphs
        self.seed = torch.initial_seed()
        self.results: dict[str, Any] = {}
        self.epochs = self.pretraining_epochs = 0
        self._built = False
        self._budgeted: Trainer | None = None
        self._replayer: Replayer | None = None
        self._totals: dict[str, Tensor] = {}

    @abstractmethod
    def build(self, fitted: dict[str, Any]) -> None:
        """Make the networks, given the data's `state_dict`."""

    @abstractmethod
    def step(self, batch: Any) -> None:
        """One whole update.

        A GPU replays its kernels without running its Python. So it keeps to fixed shapes, never reads a value
        back (no `.item()`, boolean index or branch on a tensor), makes no tensor from Python values, draws
        only from `self.random`, and reads whatever changes between steps from tensors updated in place.
        """

    def step_for(self, index: int) -> Step:
        """The step for this batch of the epoch. Each distinct one is a graph of its own."""
        return self.step

    def pretraining_for(self, epochs: int) -> int:
        """How many epochs of pre-training come before this many of training."""
        return 0

    @property
    def pretraining(self) -> bool:
        return self.current_epoch < self.pretraining_epochs

    def adam(self, network: nn.Module, learning_rate: float, **options: Any) -> Adam:
        """Fused Adam, which `on_train_start` makes fit for a graph."""
        return Adam(network.parameters(), learning_rate, fused=True, **options)

    def descend(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Take one optimiser step. Only that optimiser's parameters get gradients."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        scaler = self._scaler
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(
                scaler.scale(loss) if scaler else loss, parameters, materialize_grads=True
            )
        if self._trainer is not None and self.trainer.world_size > 1:
            flat = self.trainer.strategy.reduce(
                torch.cat([gradient.flatten() for gradient in gradients]), reduce_op="mean"
            )
            gradients = flat.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # Fused Adam walks a gradient's memory in the order of its parameter's.
            parameter.grad = gradient.contiguous().view_as(parameter)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    def track(self, name: str, value: Tensor) -> None:
        """Log a value's mean over the epoch, without reading it back."""
        if name not in self._totals:
            self._totals[name] = torch.zeros(2, device=value.device)
        self._totals[name][0].add_(value.detach())
        self._totals[name][1].add_(1)

    @contextmanager
    def float32(self) -> Iterator[None]:
        """Leave mixed precision."""
        with torch.autocast(self.device.type, enabled=False):
            yield

    @staticmethod
    @contextmanager
    def evaluating(network: nn.Module) -> Iterator[None]:
        """Use a network without dropout, and without moving its batch statistics."""
        training = network.training
        network.eval()
        try:
            yield
        finally:
            network.train(training)

    def check_data(self, data: DataSource) -> None:
        if not isinstance(data, self.data_kind):
            raise InputError(
                f"{type(self).__name__} cannot use {type(data).__name__}. Try --data {self.default_data}."
            )

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.check_data(data)
        if not self._built:
            self._build(data.state_dict())
        elif stage != "fit":
            data.load_state_dict(self.fitted)
        if stage == "fit" and self._budgeted is not self.trainer:
            self._budgeted, self.epochs = self.trainer, self.trainer.max_epochs or self.default_epochs
            if self.epochs < 0:
                raise InputError("Schedules need a number of epochs: set --trainer.max_epochs.")
            self.pretraining_epochs = self.pretraining_for(self.epochs)
            self.trainer.fit_loop.max_epochs = self.epochs + self.pretraining_epochs

    def _build(self, fitted: dict[str, Any]) -> None:
        self.fitted, self._built = fitted, True
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.build(fitted)
        self.random = torch.Generator().manual_seed(self.seed)

    def on_train_start(self) -> None:
        on_gpu = self.device.type == "cuda"
        self.random, self._totals = torch.Generator(self.device), {}
        for module in self.modules():
            if isinstance(module, Dropout):
                module.generator = self.random
        eager = self._scaler is not None or self.trainer.world_size > 1
        if on_gpu and self.cuda_graphs and eager:
            rank_zero_warn(
                "Steps run eagerly: a CUDA graph cannot serve a gradient scaler or several devices."
            )
        self._replayer = Replayer(self.random) if on_gpu and self.cuda_graphs and not eager else None
        # Set here because a resumed optimiser brings the settings of the device that it was saved on.
        for group in (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups):
            group["capturable"] = on_gpu
            group["lr"] = torch.tensor(float(group["lr"]), device=self.device)

    def on_train_epoch_start(self) -> None:
        # Each epoch has its own stream of draws, so that a resumed run repeats an unbroken one.
        self.random.manual_seed(hash((self.seed, self.current_epoch, self.global_rank, 1)) % 2**32)

    def training_step(self, batch: Any, index: int) -> None:
        step, kind = self.step_for(index), self.device.type
        # Autocast's cache would keep weights from before an update within the step.
        with (
            torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False),
            _tensor_cores(),
        ):
            if self._replayer is None:
                step(batch)
            else:
                self._replayer(step, batch)
        # `descend` goes round Lightning's optimiser wrapper, which would count the step. Here a batch is one.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()

    def on_train_epoch_end(self) -> None:
        for name, totals in self._totals.items():
            total, count = self.trainer.strategy.reduce(totals.clone(), reduce_op="mean").tolist()
            totals.zero_()
            if not math.isfinite(total):
                raise InputError(
                    f"Training diverged: {name} is {total} in epoch {self.current_epoch}. "
                    "Try a lower learning rate or --trainer.precision 32-true, in a new --run."
                )
            if count:
                self.log(name, total / count)

    def on_train_end(self) -> None:
        self._replayer = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {
            "format": FORMAT,
            "method": type(self).__name__,
            "seed": self.seed,
            "fitted": self.fitted,
        }
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        checkpoint["data"] = data.arguments()
        checkpoint.pop(data.CHECKPOINT_HYPER_PARAMS_KEY, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.seed = checkpoint["seed"]
        # Optimisers are made after this hook, so they get the new parameters.
        self._build(checkpoint["fitted"])

    @property
    def _scaler(self) -> Any:
        return None if self._trainer is None else getattr(self.trainer.precision_plugin, "scaler", None)


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """TF32 for training steps only: attacks are judged in full float32."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
