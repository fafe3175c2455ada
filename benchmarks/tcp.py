"""The TCP link against a bare ZeroMQ stream of the same bytes, between two processes on loopback.

python -m benchmarks.tcp --shape small-moe --device cpu
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import zmq

from benchmarks.common import publish
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.threads import background
from fp8sync.cli.bench_model import BenchModel, BenchSource, Rollout
from fp8sync.cli.child import answer, child

FRAME_SIZES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)


def drain(stream: zmq.Socket) -> None:
    """The bare receiver throws each frame away, and answers the empty one that ends a run."""
    while True:
        if not len(stream.recv(copy=False)):
            stream.send(b"")


def bare_seconds(stream: zmq.Socket, data: np.ndarray, frame: int) -> float:
    began = time.perf_counter()
    for start in range(0, len(data), frame):
        stream.send(data[start : start + frame], copy=False)
    stream.send(b"")
    stream.recv()
    return time.perf_counter() - began


def measure(shape: str, device: str, repeats: int) -> dict[str, object]:
    model = BenchModel(shape, torch.device(device), pow2=True, copies=2)
    model.randomize()
    data, link, whole = model.buffers[0].cpu().numpy(), [], []
    bare: dict[int, list[float]] = {frame: [] for frame in FRAME_SIZES}
    with child("benchmarks.tcp", "serve", shape, device) as ask, zmq.Context().socket(zmq.PAIR) as stream:
        ours, theirs = ask("addresses")
        stream.connect(theirs)
        with Bridge(BenchSource(model, False), [Remote(ours)], link="tcp") as bridge:
            for _ in range(repeats + 1):
                report = bridge.sync()
                link.append(report.phases["copy"])
                whole.append(report.seconds)
                for frame, times in bare.items():
                    times.append(bare_seconds(stream, data, frame))
    rates = {frame: len(data) / statistics.median(times[1:]) for frame, times in bare.items()}
    rate = len(data) / statistics.median(link[1:])
    return {
        "shape": shape,
        "hardware": f"{os.cpu_count()} CPU cores" + (f", {torch.cuda.get_device_name()}" if device == "cuda" else ""),
        "device": device,
        "tensors": sum(len(held.planes()) for held in model.fp8.held),
        "bytes": len(data),
        "link_bytes_per_second": rate,
        "bare_bytes_per_second_by_frame_size": rates,
        "share_of_best_bare": rate / max(rates.values()),
        "sync_seconds": statistics.median(whole[1:]),
    }


def serve(shape: str, device: str) -> None:
    stream = zmq.Context().socket(zmq.PAIR)
    bare = f"tcp://127.0.0.1:{stream.bind_to_random_port('tcp://127.0.0.1')}"
    background(drain, stream)
    with Receiver(Rollout(BenchModel(shape, torch.device(device), pow2=True), False)) as receiver:
        answer(addresses=lambda: (receiver.address, bare))
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="small-moe")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    publish(measure(arguments.shape, arguments.device, arguments.repeats), arguments.out)
