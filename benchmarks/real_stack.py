"""A real Megatron trainer into a real `vllm serve` on one GPU: fp8sync, the stock routes and the copy floor.

python -m benchmarks.real_stack --shape qwen3-8b --out result.json
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size, peers, stock
from benchmarks.common import measure_floor, median_phases, summary, timed
from benchmarks.memory import PeakMemory
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.adapters.vllm.weight_source import Fp8WeightSource
from fp8sync.bridge import Bridge
from tests.support.stack.engines import AlwaysPaused, Server


def measure_fp8sync(
    auto_bridge: Any, model: Any, server: Server, repeats: int, handle: type[VllmServer] = VllmServer
) -> dict[str, Any]:
    memory, free, began = PeakMemory(server), torch.cuda.mem_get_info()[0], time.perf_counter()
    source = MegatronSource(model, auto_bridge)
    described = time.perf_counter()
    with Bridge(source, [handle(server.url)], timeout=300) as bridge:
        row: dict[str, Any] = {"connect_seconds": time.perf_counter() - began, "source_seconds": described - began}
        reports = []
        row |= summary(timed(lambda: reports.append(bridge.sync()), repeats + 1))
        row |= memory.read() | {"both_sides_driver_bytes": free - torch.cuda.mem_get_info()[0]}
    row["phases"] = median_phases(reports[1:])
    row["paused_seconds"] = statistics.median(report.engines[0].paused_seconds for report in reports[1:])
    return row | {"bytes": reports[0].bytes_sent, "converted": len(reports[0].converted)}


def measure_peer(
    send: Callable[[], object], server: Server, repeats: int, size: int, before: Callable[[], object] = lambda: None
) -> dict[str, Any]:
    """The engine is paused for `send`, but not for `before`."""
    pauses = []

    def sync() -> None:
        before()
        began = time.perf_counter()
        server.post("/pause?mode=keep")
        send()
        server.post("/resume")
        pauses.append(time.perf_counter() - began)

    memory = PeakMemory(server)
    row = summary(timed(sync, repeats + 1))
    return row | memory.read() | {"paused_seconds": statistics.median(pauses[1:]), "bytes": size}


class Run:
    """Saves the result after each row."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder = arguments, folder
        self.rows: dict[str, dict[str, Any]] = {}

    def record(self, name: str, row: dict[str, Any]) -> None:
        self.rows[name] = row
        print(name, row, flush=True)
        if self.arguments.out:
            result = {"shape": self.arguments.shape, "gpu": torch.cuda.get_device_name(), "rows": self.rows}
            self.arguments.out.write_text(json.dumps(result, indent=2) + "\n")

    def measure(self) -> None:
        shape, folder, repeats = self.arguments.shape, self.folder, self.arguments.repeats
        size = full_size.write_empty_checkpoint(shape, folder)
        crowded = 3.5 * size > torch.cuda.mem_get_info()[1]  # then the two servers take turns
        with contextlib.ExitStack() as stack:

            def start_stock_server() -> Server:
                return stack.enter_context(full_size.start_server(shape, folder, **stock.SERVER))

            theirs = start_stock_server() if self.arguments.peer_repeats and not crowded else None
            with full_size.start_server(shape, folder) as ours:
                trainer = full_size.build_trainer(folder, fp8_param=True)
                wait_for(ours, theirs)
                self.record("fp8sync", measure_fp8sync(*trainer, ours, repeats))
                self.record("fp8sync with a pause", measure_fp8sync(*trainer, ours, repeats, AlwaysPaused))
                expected = ours.generate([1, 2, 3])
                if self.arguments.bf16_parameters:
                    row = measure_fp8sync(*full_size.build_trainer(folder, fp8_param=False), ours, repeats)
                    self.record("fp8sync from BF16 parameters", row)
            self.record("copy floor", measure_floor(size, repeats))
            torch.cuda.empty_cache()
            if self.arguments.peer_repeats:
                self.compare(*trainer, (theirs or start_stock_server()).ready(), expected, crowded)

    def compare(self, auto_bridge: Any, model: Any, server: Server, expected: object, crowded: bool) -> None:
        """Each route starts from poisoned weights, and those that are exact must end with fp8sync's output."""

        def row(name: str, send: Callable[[], object], *before: Callable[[], object], exact: bool = True) -> float:
            server.inspect("poison")
            size = self.rows["fp8sync"]["bytes"]
            self.record(name, measure_peer(send, server, self.arguments.peer_repeats, size, *before))
            assert not exact or server.generate([1, 2, 3]) == expected, f"{name} gave another model"
            return self.rows[name]["median_seconds"]

        fp8, bf16 = stock.fp8_export(auto_bridge, model), stock.bf16_export(auto_bridge, model)
        known = stock.describe(fp8)
        packed = row("stock FP8 export, packed", stock.connect(server.url, stock.Exported(fp8, known), True))
        unpacked = row("stock FP8 export, unpacked", stock.connect(server.url, stock.Exported(fp8, known), False))
        requantizing = stock.connect(server.url, stock.Exported(bf16, known), crowded or packed < unpacked)
        row("stock BF16 export, requantized", requantizing, exact=False)
        torch.cuda.empty_cache()
        exported = Fp8WeightSource(MegatronSource(model, auto_bridge))
        if peers.installed():
            tensors = dict(exported.iter_full())
            row("verl bucketed transfer", peers.verl(server, tensors))
            register, update = peers.checkpoint_engine(server, tensors)
            row("checkpoint-engine", update, register)
        row("fp8sync's export into vLLM's IPC engine", stock.connect(server.url, exported, packed < unpacked))


def wait_for(*servers: Server | None) -> None:
    for server in filter(None, servers):
        server.ready()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-8b")
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--peer-repeats", type=int, default=5, help="0 measures fp8sync and the floor alone")
    parser.add_argument("--bf16-parameters", action="store_true", help="also sync from a trainer with BF16 parameters")
    parser.add_argument("--out", type=Path)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", NCCL_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1"
    )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        Run(parser.parse_args(), Path(scratch)).measure()
    sys.stdout.flush()
    os._exit(0)  # after the peers have run, an ordinary exit can hang
