"""A real Megatron trainer into a real `vllm serve` on one GPU: fp8sync, the stock routes and the copy floor.

python -m benchmarks.real_stack --shape qwen3-8b --out result.json
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size, peers, stock
from benchmarks.common import median_of, summary, timed
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.adapters.vllm.weight_source import Fp8WeightSource
from fp8sync.bridge import Bridge
from tests.stack.engines import Server


class PeakMemory:
    """How far torch's allocations on each side rise above where they stood."""

    def __init__(self, server: Server) -> None:
        self._server = server
        server.inspect("peak")
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()

    def read(self) -> dict[str, int]:
        trainer = torch.cuda.max_memory_allocated() - self._before
        return {"trainer_peak_bytes": trainer, "engine_peak_bytes": self._server.inspect("peak")[0][0]}


def measure_fp8sync(auto_bridge: Any, model: Any, server: Server, repeats: int) -> dict[str, Any]:
    memory, free, began = PeakMemory(server), torch.cuda.mem_get_info()[0], time.perf_counter()
    source = MegatronSource(model, auto_bridge)
    described = time.perf_counter()
    with Bridge(source, [VllmServer(server.url)], timeout=300) as bridge:
        row: dict[str, Any] = {"connect_seconds": time.perf_counter() - began, "source_seconds": described - began}
        reports = []
        row |= summary(timed(lambda: reports.append(bridge.sync()), repeats + 1))
        row |= memory.read() | {"both_sides_driver_bytes": free - torch.cuda.mem_get_info()[0]}
    row["phases"] = {key: statistics.median(r.phases[key] for r in reports[1:]) for key in reports[0].phases}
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


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    shape, rows = arguments.shape, {}

    def record(name: str, row: dict[str, Any]) -> None:
        rows[name] = row
        print(name, row, flush=True)
        if arguments.out:
            arguments.out.write_text(
                json.dumps({"shape": shape, "gpu": torch.cuda.get_device_name(), "rows": rows}, indent=2)
            )

    full_size.write_empty_checkpoint(shape, folder)
    with full_size.start_server(shape, folder) as ours, full_size.start_server(shape, folder, **stock.SERVER) as theirs:
        auto_bridge, model = full_size.build_trainer(folder, fp8_param=True)
        exports = stock.fp8_export(auto_bridge, model), stock.bf16_export(auto_bridge, model)
        known = stock.describe(exports[0])
        ours.ready(), theirs.ready()
        record("fp8sync", measure_fp8sync(auto_bridge, model, ours, arguments.repeats))
        size = rows["fp8sync"]["bytes"]

        def compare(name: str, send: Callable[[], object], *before: Callable[[], object], exact: bool = True) -> None:
            theirs.inspect("poison")
            record(name, measure_peer(send, theirs, arguments.peer_repeats, size, *before))
            assert not exact or theirs.generate([1, 2, 3]) == expected, f"{name} gave another model"

        expected = ours.generate([1, 2, 3])
        packed, unpacked = "stock FP8 export, packed", "stock FP8 export, unpacked"
        compare(packed, stock.connect(theirs.url, stock.Exported(exports[0], known), packed=True))
        compare(unpacked, stock.connect(theirs.url, stock.Exported(exports[0], known), packed=False))
        faster = rows[packed]["median_seconds"] < rows[unpacked]["median_seconds"]
        requantizing = stock.connect(theirs.url, stock.Exported(exports[1], known), faster)
        compare("stock BF16 export, requantized", requantizing, exact=False)
        record("copy floor", measure_floor(size, arguments.repeats))
        torch.cuda.empty_cache()
        if arguments.bf16_parameters:
            other = full_size.build_trainer(folder, fp8_param=False)
            record("fp8sync from BF16 parameters", measure_fp8sync(*other, ours, arguments.repeats))
        exported = Fp8WeightSource(MegatronSource(model, auto_bridge))
        compare("fp8sync's export into vLLM's IPC engine", stock.connect(theirs.url, exported, faster))
        if peers.installed():
            tensors = dict(exported.iter_full())
            compare("verl bucketed transfer", peers.verl(theirs, tensors))
            register, update = peers.checkpoint_engine(theirs, tensors)
            compare("checkpoint-engine", update, register)
    return rows


def measure_floor(size: int, repeats: int) -> dict[str, Any]:
    """As few copies as fit beside the three models."""
    parts = -(-size // (10 << 30))
    source, target = torch.empty((2, size // parts // 256 * 256), dtype=torch.uint8, device="cuda")
    for part in source.split(1 << 30):
        part.random_()
    seconds = median_of(lambda: [target.copy_(source) for _ in range(parts)], repeats)
    return {"median_seconds": seconds, "bytes": size}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--peer-repeats", type=int, default=5)
    parser.add_argument("--bf16-parameters", action="store_true", help="also sync from a trainer with BF16 parameters")
    parser.add_argument("--out", type=Path)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", NCCL_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1"
    )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        measure(parser.parse_args(), Path(scratch))
