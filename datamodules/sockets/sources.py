"""`SocketCapture`: socket traffic to learn from, or to test on."""

import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.base import DataSource
from datamodules.batches import Batches
from datamodules.errors import InputError

# The readers need numba, which a fit on other data should not wait for.
if TYPE_CHECKING:
    from datamodules.sockets.packets import Packets

_MOST_LOOKBACK = 64
_FEWEST_PACKETS = 50
_SAMPLE = 10_000
_EVALUATION_BATCH = 2**16
# A feature that hardly varies in training must not turn every small change into a vast score.
_LEAST_SCALE = 0.1


class WindowBatch(NamedTuple):
    """Each packet's window, as `windows.Windows` describes it, and whether the packet is an attack."""

    windows: Tensor
    attack: Tensor


class SocketCapture(DataSource):
    """Payload size, entropy and direction, in a rolling window for each conversation.

    The first 60% of the benign packets train the detector, the next 20% set its threshold, and the rest test
    it, with every attack packet.

    Args:
        path: A capture or a gateway's recording of benign traffic, or a folder of them. Without one, the
            traffic is simulated.
        batch_size: Packets in a training step.
        labels: A file with a line `frame;0` (benign) or `frame;1` (attack) for each packet, counted from 1.
        lookback: The earlier packets in a window (k in Eq. 3).
        key: What a conversation in a capture is: one socket, or all that two hosts exchange.

    Attributes:
        view: `packets` for captures, and `reads` for a gateway's recordings.
        parts: The `train`, `val` and `test` packets, each in order.
    """

    def __init__(
        self,
        path: str | None = None,
        batch_size: int = 256,
        labels: str | None = None,
        lookback: int = 8,
        key: Literal["socket", "hosts"] = "socket",
    ) -> None:
        super().__init__(path, batch_size)
        if not 1 <= lookback <= _MOST_LOOKBACK:
            raise InputError(f"--data.lookback must lie between 1 and {_MOST_LOOKBACK}.")
        self.labels = None if labels is None else Path(labels).expanduser().resolve()
        self.lookback, self.key, self.view = lookback, key, "packets"
        self.parts: dict[str, WindowBatch] = {}
        self._fitted: dict[str, Any] = {}
        self._frames = 0

    def setup(self, stage: str) -> None:
        if stage == "predict" or self.parts:
            return
        packets, attack = self._labelled()
        columns = {name: getattr(packets, name) for name in ("time", "size", "entropy", "upload")}
        prints = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy().view(np.int64)
        digest = int(prints.sum())
        other_traffic = self._fitted.get("digest", digest) != digest
        if self.labels is not None and other_traffic and self._has_training_labels():
            self.notes.append(
                f"{self.labels} labels the training traffic, so it is not used. Give --data.labels."
            )
        elif self.labels is not None:
            from datamodules.sockets.files import read_labels

            if self.path is None or self.path.is_dir():
                raise InputError("--data.labels numbers the frames of one file: name it with --data.path.")
            attack = read_labels(self.labels, packets.frame, self._frames)
        attacks = int(prints[attack].sum())
        self.other_data = other_traffic or self._fitted.get("attacks", attacks) != attacks
        if self.other_data and stage == "fit":
            raise InputError(
                f"The packets in {self.path} are not those that this run began with. Use a new --run."
            )

        if self.other_data:
            test = ~np.isin(prints, self._fitted["seen"].numpy())
            if not attack.any():
                self.notes.append("No packet is labelled as an attack, so every alarm counts as false.")
            if not test.any():
                raise InputError(f"The model trained or was calibrated on every packet in {self.path}.")
            if not test.all():
                self.notes.append(
                    f"Left out {np.sum(~test):,} packets that the model trained or was calibrated on."
                )
        else:
            if (benign := np.count_nonzero(~attack)) < _FEWEST_PACKETS:
                raise InputError(f"{self.path} has {benign} benign packets, which is too few to learn from.")
            test = attack | (np.cumsum(~attack) > benign * 4 // 5)
            # Attack packets stay out of these windows too.
            windows, trained = self._windows(packets.take(~test)), benign * 3 // 5
            for name, part in (("train", windows[:trained]), ("val", windows[trained:])):
                self.parts[name] = WindowBatch(part, torch.zeros(len(part), dtype=torch.bool))
        self.parts["test"] = WindowBatch(
            self._windows(packets)[torch.from_numpy(test)], torch.from_numpy(attack[test])
        )
        if not self._fitted:
            features = self.parts["train"].windows[:, -1, :3]
            self._fitted = {
                "view": self.view,
                "key": self.key,
                "lookback": self.lookback,
                "mean": features.mean(0),
                "scale": features.std(0).clamp(min=_LEAST_SCALE),
                "digest": digest,
                "attacks": attacks,
                "labels": None if self.labels is None else [str(self.labels), _checksum(self.labels)],
                "seen": torch.from_numpy(np.unique(prints[~test])),
                # For the baselines, which `test` fits when the training traffic may be gone.
                "samples": {name: spread(self.parts[name].windows, _SAMPLE) for name in ("train", "val")},
            }

    def _has_training_labels(self) -> bool:
        """`test --data.path OTHER` inherits the run's labels, which say nothing of the other file."""
        path, checksum = self._fitted["labels"] or (None, None)
        return path == str(self.labels) and (not Path(path).exists() or _checksum(Path(path)) == checksum)

    def _labelled(self) -> tuple["Packets", NDArray[np.bool_]]:
        """All packets, with the simulator's labels or else as benign."""
        from datamodules.sockets.packets import Packets
        from datamodules.sockets.simulator import simulate

        batches = list(self._read())
        if not batches:
            raise InputError(f"{self.path} holds no TCP or UDP packets.")
        packets = Packets._make(np.concatenate(column) for column in zip(*batches, strict=True))
        return packets, simulate()[1] if self.path is None else np.zeros(len(packets.frame), bool)

    def _read(self) -> Iterator["Packets"]:
        from datamodules.sockets.files import VIEWS, read_capture, read_recording, traffic_files
        from datamodules.sockets.simulator import simulate

        if self.path is None:
            yield from read_capture(io.BytesIO(simulate()[0]), self.key, self.notes)
            return
        files, self.view = traffic_files(self.path)
        if (learned := self._fitted.get("view", self.view)) != self.view:
            raise InputError(
                f"The model learned from {VIEWS[learned]}, and {self.path} holds {VIEWS[self.view]}."
            )
        for file in files:
            self._frames = yield from (
                read_recording(file) if self.view == "reads" else read_capture(file, self.key, self.notes)
            )

    def _windows(self, packets: "Packets") -> Tensor:
        from datamodules.sockets.windows import Conversations

        return torch.from_numpy(Conversations(self.lookback).windows(packets))

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments()
        arguments["init_args"]["labels"] = None if self.labels is None else str(self.labels)
        return arguments

    def describe(self) -> dict[str, Any]:
        rows = dict.fromkeys(("train", "val"), 0) | {
            name: len(part.attack) for name, part in self.parts.items()
        }
        return {"rows": rows, "view": self.view, "simulated": self.path is None}

    def state_dict(self) -> dict[str, Any]:
        return self._fitted

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (state_dict["lookback"], state_dict["key"]) != (self.lookback, self.key):
            raise InputError("A trained model's --data.lookback and --data.key cannot change.")
        self._fitted = state_dict

    def train_dataloader(self) -> Iterable[WindowBatch]:
        return self.shuffled(self.parts["train"])

    def val_dataloader(self) -> Iterable[WindowBatch]:
        return Batches(self.parts["test" if self.other_data else "val"], _EVALUATION_BATCH)

    def test_dataloader(self) -> Iterable[WindowBatch]:
        return Batches(self.parts["test"], len(self.parts["test"].attack))

    def predict_dataloader(self) -> Iterator[tuple["Packets", NDArray[np.float32]]]:
        from datamodules.sockets.windows import Conversations

        conversations = Conversations(self.lookback)
        return ((packets, conversations.windows(packets)) for packets in self._read())


def spread(rows: Tensor, most: int) -> Tensor:
    """At most so many of the rows, drawn with a fixed seed and kept in order."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most].sort().values]


def _checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())
