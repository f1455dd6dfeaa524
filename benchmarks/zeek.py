"""Stacked GANs against one plain Lightning fit after another, and the memory of reading many connections.

python -m benchmarks.zeek stack [--gans 30] [--steps 20]
python -m benchmarks.zeek generate FOLDER [--rows 18000000]
python -m benchmarks.zeek read FOLDER
"""

import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jsonargparse
import numpy as np
import pandas as pd
import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from datamodules.zeek.fields import FEATURES
from datamodules.zeek.simulator import simulate
from datamodules.zeek.sources import UWFZeekData22
from experiments.augment.synthesis import all_gans, train_stack
from experiments.commands import without_advice
from games.gan import critic_loss, generator_loss, gradient_penalty

_ROWS_A_FILE = 1_000_000


class PlainGAN(LightningModule):
    """One of Table 2's GANs from torch's own layers. It does the arithmetic of ours, and logs nothing."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.name, self.settings = name, all_gans()[name]()
        extra = int(self.settings.conditional)
        self.generator = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs + extra, 128), nn.BatchNorm1d(128), nn.LeakyReLU(0.2))
            for inputs in (32, 128)
        ).append(nn.Sequential(nn.Linear(128 + extra, len(FEATURES)), nn.Tanh()))
        self.critic = nn.ModuleList(
            nn.Sequential(
                nn.Linear(inputs + extra, 128), nn.LeakyReLU(0.2), nn.Dropout(self.settings.dropout)
            )
            for inputs in (len(FEATURES), 128)
        ).append(nn.Sequential(nn.Linear(128 + extra, 1), nn.Flatten(0)))

    def through(self, layers: nn.ModuleList, rows: Tensor) -> Tensor:
        for layer in layers:
            rows = layer(nn.functional.pad(rows, (0, 1), value=1) if self.settings.conditional else rows)
        return rows

    def configure_optimizers(self) -> Any:
        return [self.settings.optimizer_for(network) for network in (self.critic, self.generator)]

    def training_step(self, batch: list[Tensor]) -> None:
        critic_optimizer, generator_optimizer = self.optimizers()  # type: ignore[attr-defined]
        real, objective, critic = batch[0], self.settings.objective, partial(self.through, self.critic)
        for left in reversed(range(self.settings.critic_steps)):
            with torch.set_grad_enabled(left == 0):
                fake = self.through(self.generator, real.new_empty(len(real), 32).uniform_(-1, 1))
            loss = critic_loss(objective, critic(real), critic(fake.detach()))
            if self.name == "WGANGP":
                loss = loss + 10 * gradient_penalty(critic, real, fake, torch.rand_like(real[:, :1]))
            self._update(critic_optimizer, loss)
            for weights in self.critic.parameters() if self.name == "WGAN" else ():
                weights.data.clamp_(-0.01, 0.01)
        self._update(generator_optimizer, generator_loss(objective, critic(fake)))

    def _update(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


def stack(gans: int = 30, steps: int = 20, batch_size: int = 64) -> None:
    """Print milliseconds a step for each GAN. Set-up is timed apart, and taken off both sides."""
    data = UWFZeekData22(batch_size=batch_size)
    data.setup("fit")
    rows = data.sets[0].rows[torch.arange(batch_size) % len(data.sets[0].rows)]

    @without_advice()
    def plain(name: str, count: int) -> None:
        quiet: dict[str, Any] = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        loader = DataLoader(TensorDataset(rows), batch_size, shuffle=True)
        Trainer(max_epochs=count, devices=1, **quiet).fit(PlainGAN(name), loader)

    def stacked(name: str, count: int) -> None:
        data.steps_per_epoch = count
        train_stack(name, data.sets * gans, data, 1)

    print(f"{gans} GANs, batch {batch_size}, {torch.get_num_threads()} threads")
    totals = np.zeros(2)
    for name in all_gans():
        times = np.array(
            [_step_ms(partial(plain, name), 5 * steps), _step_ms(partial(stacked, name), steps) / gans]
        )
        totals += times
        print(f"{name}: plain {times[0]:.2f} ms, stacked {times[1]:.2f} ms, {times[0] / times[1]:.1f}x")
    print(f"all four: plain {totals[0]:.2f} ms, stacked {totals[1]:.2f} ms, {totals[0] / totals[1]:.1f}x")


def _step_ms(fit: Callable[[int], None], steps: int) -> float:
    seconds = []
    for count in (5, 5, 5 + steps):
        started = time.perf_counter()
        fit(count)
        seconds.append(time.perf_counter() - started)
    return (seconds[2] - seconds[1]) / steps * 1000


def generate(folder: Path, rows: int = 18_000_000) -> None:
    """Write Parquet files of simulated connections, each with a uid of its own."""
    connections = simulate()
    table = connections.rows.assign(label_tactic="none")
    table.loc[connections.tactics["Reconnaissance"], "label_tactic"] = "Reconnaissance"
    table = table.astype({"ts": float}).sample(min(rows, _ROWS_A_FILE), replace=True, random_state=0)
    numbers = pd.Series(np.arange(len(table)), table.index).astype(str).str.zfill(12)
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(rows // len(table)):
        table.assign(uid=(f"C{part:05}" + numbers).array).to_parquet(folder / f"{part}.parquet", index=False)


def read(folder: Path) -> None:
    """Read a folder as the study does, and print the process's time and peak memory."""
    data, started = UWFZeekData22(str(folder)), time.process_time()
    print(data.connections.counts, *data.notes, sep="\n")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time() - started:.0f} s of CPU time, {peak:.2f} GB at the peak")


if __name__ == "__main__":
    jsonargparse.auto_cli([stack, generate, read])
