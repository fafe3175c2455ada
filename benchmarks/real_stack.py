"""A real Megatron trainer into a real `vllm serve` on one GPU: fp8sync, the stock routes and the copy floor.

python -m benchmarks.real_stack --shape qwen3-8b --out result.json
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size, stock
from benchmarks.common import median_of, publish, summary, timed
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmServer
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


def measure_peer(send: Callable[[], object], server: Server, repeats: int, size: int) -> dict[str, Any]:
    """The engine is paused for all of it."""

    def sync() -> None:
        server.post("/pause?mode=keep")
        send()
        server.post("/resume")

    memory = PeakMemory(server)
    row = summary(timed(sync, repeats + 1))
    return row | memory.read() | {"paused_seconds": row["median_seconds"], "bytes": size}


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    shape, rows = arguments.shape, {}

    def record(name: str, row: dict[str, Any]) -> None:
        rows[name] = row
        publish({"shape": shape, "gpu": torch.cuda.get_device_name(), "rows": rows}, arguments.out)

    full_size.write_empty_checkpoint(shape, folder)
    with full_size.start_server(shape, folder) as ours, full_size.start_server(shape, folder, **stock.SERVER) as theirs:
        auto_bridge, model = full_size.build_trainer(folder, fp8_param=True)
        exports = stock.fp8_export(auto_bridge, model), stock.bf16_export(auto_bridge, model)
        known = stock.describe(exports[0])
        ours.ready(), theirs.ready()
        record("fp8sync", measure_fp8sync(auto_bridge, model, ours, arguments.repeats))
        size = rows["fp8sync"]["bytes"]

        def measure_stock(export: stock.Export, packed: bool) -> dict[str, Any]:
            return measure_peer(stock.connect(theirs.url, export, known, packed), theirs, arguments.peer_repeats, size)

        record("stock FP8 export, packed", measure_stock(exports[0], True))
        record("stock FP8 export, unpacked", measure_stock(exports[0], False))
        assert ours.generate([1, 2, 3]) == theirs.generate([1, 2, 3]), "the two routes gave different models"
        packed = rows["stock FP8 export, packed"]["median_seconds"] < rows["stock FP8 export, unpacked"]["median_seconds"]
        record("stock BF16 export, requantized", measure_stock(exports[1], packed))
        if arguments.bf16_parameters:
            auto_bridge, model = full_size.build_trainer(folder, fp8_param=False)
            record("fp8sync from BF16 parameters", measure_fp8sync(auto_bridge, model, ours, arguments.repeats))
    gc.collect()
    torch.cuda.empty_cache()
    source, target = torch.empty((2, size), dtype=torch.uint8, device="cuda")
    for part in source.split(1 << 30):
        part.random_()
    record("copy floor", {"median_seconds": median_of(lambda: target.copy_(source), arguments.repeats), "bytes": size})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--peer-repeats", type=int, default=5)
    parser.add_argument("--bf16-parameters", action="store_true", help="also sync from a trainer with BF16 parameters")
    parser.add_argument("--out", type=Path)
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", NCCL_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        measure(parser.parse_args(), Path(scratch))
