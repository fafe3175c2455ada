"""One trainer into many receivers, on simulated hosts with equally slow links, beside a chain of plain sockets.

sudo python -m benchmarks.fleet --out fleet.json
"""

import argparse
import contextlib
import secrets
import socket
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import hosts
from benchmarks.common import publish
from benchmarks.hosts import Host
from fp8sync.adapters.tensors import CallbackSink, TensorSource
from fp8sync.bridge import Bridge, Network, Receiver, Remote

_PORT = 7000
_NETWORK = Network(secret=secrets.token_hex(16))
_CHANGED_ONE_IN = 100
_served: dict[str, torch.Tensor] = {}  # on a receiver's host


def _model(mebibytes: int, version: int) -> dict[str, torch.Tensor]:
    """From one version to the next, 1% of the bytes change."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for layer in range(mebibytes):
        data = torch.randint(100, (1024, 1024), dtype=torch.uint8, generator=generator)
        data.view(-1)[::_CHANGED_ONE_IN] += version
        name = f"layers.{layer}.mlp.down_proj.weight"
        tensors |= {name: data.view(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(8, 8)}
    return tensors


def _listen(ip: str) -> str:
    sink = CallbackSink(lambda _, tensors: _served.update(tensors))
    return Receiver(sink, f"tcp://{ip}:0", network=_NETWORK).start().address


def _holds(mebibytes: int, version: int) -> bool:
    expected = _model(mebibytes, version).items()
    return all(torch.equal(_served[name].view(torch.uint8), tensor.view(torch.uint8)) for name, tensor in expected)


def _train(addresses: list[str], mebibytes: int, repeats: int, delta: bool) -> dict[str, float]:
    """Medians of `repeats` syncs. With `delta`, one more comes first."""
    tensors = _model(mebibytes, 0)
    runs = []
    with Bridge(TensorSource(tensors), map(Remote, addresses), network=_NETWORK, delta=delta) as bridge:
        for version in range(1 - delta, repeats + 1):
            for name, tensor in _model(mebibytes, version).items():
                tensors[name].copy_(tensor)
            before = hosts.bytes_sent()
            report = bridge.sync()
            assert report.verified and not report.failed, report
            paused = max(engine.paused_seconds for engine in report.engines)
            runs.append((report.seconds, (hosts.bytes_sent() - before) / (mebibytes << 20), paused))
    columns = zip(*runs[-repeats:], strict=True)
    return dict(zip(("seconds", "models_sent", "longest_pause_seconds"), map(statistics.median, columns), strict=True))


def _pass_on(ip: str | None, next_ip: str | None, mebibytes: int) -> None:
    """One host of the floor's chain. The first has no `ip`, and the last no `next_ip`."""
    with contextlib.ExitStack() as stack:
        chunks: Any = [bytes(mebibytes << 20)]
        if ip:
            inflow, _ = stack.enter_context(socket.create_server((ip, _PORT))).accept()
            chunks = iter(lambda: inflow.recv(1 << 16), b"")
            stack.enter_context(inflow)
        outflow = stack.enter_context(socket.create_connection((next_ip, _PORT))) if next_ip else None
        for chunk in chunks:
            if outflow:
                outflow.sendall(chunk)


def _floor(trainer: Host, receivers: list[Host], mebibytes: int) -> float:
    ips = [host.ip for host in receivers]
    ends = [host.start(_pass_on, host.ip, ip, mebibytes) for host, ip in zip(receivers, [*ips[1:], None], strict=True)]
    time.sleep(1)  # until all listen
    began = time.perf_counter()
    trainer.call(_pass_on, None, ips[0], mebibytes)
    for end in ends:
        end.result()
    return time.perf_counter() - began


def measure(counts: list[int], mebibytes: int, megabits: int, repeats: int) -> dict[str, object]:
    hosts.make_switch()
    trainer, *receivers = (Host(number, megabits) for number in range(1 + max(counts)))
    addresses = [host.call(_listen, host.ip) for host in receivers]
    rows = {}
    for count in counts:
        row: dict[str, object] = {"plain_sockets_seconds": _floor(trainer, receivers[:count], mebibytes)}
        for name, delta in ("whole", False), ("delta", True):
            row[name] = trainer.call(_train, addresses[:count], mebibytes, repeats, delta)
            assert all(host.call(_holds, mebibytes, repeats) for host in receivers[:count])
        rows[str(count)] = row
    return {"mebibytes": mebibytes, "megabits": megabits, "repeats": repeats, "receivers": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receivers", type=int, nargs="+", default=[1, 8, 16])
    parser.add_argument("--mebibytes", type=int, default=32, help="the model's size")
    parser.add_argument("--megabits", type=int, default=80, help="each host's link, each way")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path)
    chosen = parser.parse_args()
    torch.set_num_threads(1)
    publish(measure(chosen.receivers, chosen.mebibytes, chosen.megabits, chosen.repeats), chosen.out)
