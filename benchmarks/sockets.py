"""`watch` against a per-packet loop, and the gateway's added latency: `python -m benchmarks.sockets`."""

import json
import math
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import dpkt
import numpy as np
import torch
from jsonargparse import auto_cli

from datamodules.sockets.simulator import simulate
from experiments.commands import run_command
from experiments.console import show_table
from experiments.game.policy import Policy, load_detector
from experiments.runs import hardware
from lightning_modules.methods.socket_lstm import SocketLSTM
from serving.trust import Ledger

_REDOUBT = [sys.executable, "-m", "cli"]
_PCAP_HEADER = 24
_MESSAGE = b'{"sensor":17,"celsius":21.5}'


@torch.inference_mode()
def plain_watch(model: SocketLSTM, capture: Path) -> Iterator[tuple[int, float, float]]:
    """Each socket packet's frame, score and belief, by dpkt and one PyTorch call a packet."""
    lookback = model.fitted["lookback"]
    windows: dict[Any, deque[list[float]]] = defaultdict(lambda: deque([[0.0] * 4] * lookback, lookback + 1))
    ledger, threshold = Ledger(Policy.of(model), lookback), model.threshold
    with capture.open("rb") as file:
        for frame, (seconds, data) in enumerate(dpkt.pcap.Reader(file), 1):
            ip = dpkt.ethernet.Ethernet(data).data
            if not isinstance(segment := getattr(ip, "data", None), dpkt.tcp.TCP | dpkt.udp.UDP):
                continue
            size = len(segment.data)
            bits = -sum(count / size * math.log2(count / size) for count in Counter(segment.data).values())
            window = windows[frozenset([(ip.src, segment.sport), (ip.dst, segment.dport)])]
            window.append([math.log1p(size), bits, segment.dport <= segment.sport, 1])
            score = model.predictor(torch.tensor([list(window)])).item()
            yield frame, score, ledger.observe(ip.src, score > threshold, seconds)


def watching(folder: Path, copies: int, plain_packets: int) -> None:
    run, capture = folder / "packets", folder / f"large-{copies}.pcap"
    run_command(["fit", "--run", str(run), "--model", "SocketLSTM", "--trainer.max_epochs", "5"], quiet=True)
    if not capture.exists():
        data, _ = simulate(connections=20_000, intrusions=300, seed=1)
        capture.write_bytes(data + data[_PCAP_HEADER:] * (copies - 1))
    output, started = folder / "watched.csv", time.perf_counter()
    command = [*_REDOUBT, "watch", str(capture), "--run", str(run), "--output", str(output)]
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    with output.open("rb") as file:
        packets = sum(1 for _ in file) - 1
    model, plain, threads = load_detector(run), 0.0, torch.get_num_threads()
    for count in {1, threads}:  # the loop gets whichever suits it
        torch.set_num_threads(count)
        started = time.perf_counter()
        done = sum(1 for _ in islice(plain_watch(model, capture), plain_packets))
        plain = max(plain, done / (time.perf_counter() - started))
    torch.set_num_threads(threads)
    rows = [
        ("dpkt and PyTorch, without start-up or output", f"{done:,}", f"{plain:,.0f}", "1x"),
        ("redoubt watch", f"{packets:,}", f"{packets / seconds:,.0f}", f"{packets / seconds / plain:.1f}x"),
    ]
    title = f"Simulated traffic, on {hardware(torch.device('cpu'))}"
    show_table(title, ("program", "packets", "packets a second", "ratio"), rows)


def _echo(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            while data := connection.recv(4096):
                connection.sendall(data)


def _round_trips(port: int, count: int) -> list[float]:
    seconds = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for _ in range(count):
            started = time.perf_counter()
            connection.sendall(_MESSAGE)
            assert connection.recv(len(_MESSAGE), socket.MSG_WAITALL) == _MESSAGE
            seconds.append(time.perf_counter() - started)
    return seconds


@contextmanager
def _gateway(upstream: int, *flags: str) -> Iterator[int]:
    command = [*_REDOUBT, "gateway", "--listen", "0", "--upstream", str(upstream), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout is not None
            yield json.loads(process.stdout.readline())["port"]
        finally:
            process.terminate()
            process.communicate()


def latency(folder: Path, round_trips: int) -> None:
    run, recording = folder / "reads", folder / "reads.csv"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = get_context("fork").Process(target=_echo, args=(listener,), daemon=True)
        server.start()
    if not recording.exists():
        with _gateway(port, "--record", str(recording)) as front:
            for _ in range(50):
                _round_trips(front, 20)
    fit = ["fit", "--run", str(run), "--model", "SocketLSTM", "--data.path", str(recording)]
    run_command(fit, quiet=True)
    with _gateway(port, "--run", str(run)) as front:
        direct, through = (np.percentile(_round_trips(one, round_trips), [50, 99]) for one in (port, front))
    server.terminate()
    found = {"direct": direct, "through the gateway": through, "added": through - direct}
    rows = [(name, *(f"{1000 * value:.3f}" for value in values)) for name, values in found.items()]
    show_table("Milliseconds for a request and its reply, on loopback", ("path", "median", "99%"), rows)


def main(folder: Path, copies: int = 15, plain_packets: int = 10_000, round_trips: int = 5000) -> None:
    """Time `watch` as a whole command, and round trips through an enforcing gateway.

    Args:
        folder: Where the capture and the detectors are made, and kept for the next time.
        copies: How often the capture repeats its 300,000 simulated packets.
        plain_packets: How many of them the per-packet loop reads.
        round_trips: The requests to time.
    """
    folder.mkdir(parents=True, exist_ok=True)
    latency(folder, round_trips)
    watching(folder, copies, plain_packets)


if __name__ == "__main__":
    auto_cli(main)
