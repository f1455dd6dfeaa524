"""Packets a second from a capture to flows, against NFStream: `python -m benchmarks.captures`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli

from datamodules.packets.simulator import simulate
from datamodules.packets.writer import frame, pcap, simulated_frames
from experiments.console import show_table

_HEADER = len(pcap([]))
_REPEAT_SECONDS = 4000  # longer than either sample, and than a flow's timeout

# NFStream is spared its protocol detection and the writing of a file.
_NFSTREAM = """
import sys, nfstream
flows = nfstream.NFStreamer(sys.argv[1], statistical_analysis=True, n_dissections=0, active_timeout=120)
assert sum(flow.bidirectional_packets for flow in flows) == int(sys.argv[2])
"""


def long_flows(flows: int = 200, packets: int = 500) -> Iterator[tuple[int, bytes]]:
    """Downloads side by side: a full packet from the server for each ACK."""
    request = [frame(source_port=1024 + flow) for flow in range(flows)]
    reply = [frame("10.0.0.2", "10.0.0.1", 80, 1024 + flow, bytes(1460)) for flow in range(flows)]
    for index in range(flows * packets):
        yield 100 * index, (reply if index // flows % 2 else request)[index % flows]


def write_repeated(path: Path, frames: list[tuple[int, bytes]], repeats: int) -> None:
    """Write the frames over and over, each time later."""
    data = np.frombuffer(pcap(frames), np.uint8).copy()
    starts = np.cumsum([_HEADER, *(16 + len(one) for _, one in frames[:-1])])
    seconds = starts[:, None] + np.arange(4)
    with path.open("wb") as file:
        file.write(data[:_HEADER].data)
        for _ in range(repeats):
            data[seconds] = (data[seconds].view("<u4") + _REPEAT_SECONDS).view(np.uint8)
            file.write(data[_HEADER:].data)


def run(*arguments: object) -> float:
    """A Python command's seconds, start-up included."""
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    return time.perf_counter() - started


def main(packets: int = 1_000_000) -> None:
    """Time both as whole commands, on simulated captures that the system has cached.

    Args:
        packets: About how many packets each capture has.
    """
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder) / "capture.pcap"
        flows = ("-m", "cli", "flows", capture, "--output", Path(folder) / "flows.csv")
        for name, sample in ("short flows", simulated_frames(simulate(5000))), ("long flows", long_flows()):
            frames = list(sample)
            write_repeated(capture, frames, 1)
            run(*flows)  # the first use compiles the kernels
            repeats = max(1, round(packets / len(frames)))
            write_repeated(capture, frames, repeats)
            count = repeats * len(frames)
            ours = run(*flows)
            theirs = run("-c", _NFSTREAM, capture, count)
            speeds = (f"{count / seconds:,.0f}" for seconds in (ours, theirs))
            rows.append((name, f"{count:,}", *speeds, f"{theirs / ours:.1f}x"))
    header = ("capture", "packets", "redoubt", "NFStream", "ratio")
    show_table(f"Packets a second on {os.cpu_count()} cores", header, rows)


if __name__ == "__main__":
    auto_cli(main)
