"""A BF16 Megatron trainer into `vllm serve` in other formats, on one GPU: a verified sync, and vLLM's own reload.

The reload is given the same tensors, already quantized and already on the GPU.

python -m benchmarks.formats --shape qwen3-30b-a3b --out formats.json
"""

import argparse
import contextlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import full_size, scene_rows, scenes
from benchmarks.common import summary
from benchmarks.rows import ResultFile, Row, Rows, at_least, prepare_process
from benchmarks.scene_rows import Stage
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.bridge import Bridge, Remote
from tests.support.stack.engines import Server
from tests.support.stack.processes import GPU

MARLIN = {"linear_backend": "marlin", "moe_backend": "marlin"} if GPU else {}


class Case(NamedTuple):
    format: str
    only: str | None


CASES = {"nvfp4-experts": Case("nvfp4", "experts"), "mxfp8": Case("mxfp8", None)}


def reload_row(name: str) -> str:
    return f"{name}, vLLM's reload"


def compare(rows: Rows) -> Rows:
    """How many times faster each sync is than the reload, and its extra memory against `staging_bytes` and a layer."""
    ratios: Rows = {}
    for name in (name for name in CASES if name in rows):
        row = rows[name]
        ratios[name] = {}
        if reload := rows.get(reload_row(name)):
            ratios[name]["times faster than the reload"] = reload["median_seconds"] / row["median_seconds"]
        for peak in (key for key in row if key.endswith("peak_bytes")):
            sides = 2 if peak.startswith("both_sides") else 1
            ratios[name][f"{peak} as a share of the bound"] = row[peak] / (
                sides * (row["staging_bytes"] + row["layer_bytes"])
            )
    return ratios


def _sync(stage: Stage, staging_bytes: int) -> Row:
    row = scene_rows.with_memory(stage, staging_bytes)
    (size,) = stage.server.inspect("largest_layer")
    return row | size | ({} if row["verified"] else {"failed": "the sync was not verified"})


def _reload(stage: Stage, case: Case, shape: str, repeats: int) -> Row:
    """The engine must then generate what it did after the sync."""
    server = stage.server
    expected = server.generate(scene_rows.PROMPT)
    (address,) = server.inspect("receive_checkpoint", json.dumps([shape, *case]))
    with Bridge(stage.source, [Remote(address)], timeout=300, staging_bytes=512 << 20) as bridge:
        bridge.sync()
    torch.cuda.empty_cache()
    call = {"method": "inspect_reload", "args": [str(repeats + 1)]}
    (row,) = server.post("/collective_rpc", call, timeout=1800)["results"]
    output = server.generate(scene_rows.PROMPT)
    return summary(row.pop("times")) | row | scene_rows.check_output(output, expected)


def _start_server(case: Case, shape: str, folder: Path) -> Server:
    config = quantization_config(full_size.specs_of(shape), format=case.format, only=case.only)
    settings = {"kv_cache_memory_bytes": 1 << 28, "worker_extension_cls": "benchmarks.reloading.Reloader"}
    return Server(folder, config, **settings, **MARLIN)


def measure(folder: Path, arguments: argparse.Namespace, results: ResultFile) -> None:
    """This process is the trainer of all cases, and starts while their servers do."""
    with contextlib.ExitStack() as stack:
        lives = {name: stack.enter_context(contextlib.ExitStack()) for name in arguments.cases}
        servers = {
            name: life.enter_context(_start_server(CASES[name], arguments.shape, folder))
            for name, life in lives.items()
        }
        os.environ.update(TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0")
        os.environ.update(RANK="0", WORLD_SIZE="1", RENDEZVOUS=f"file://{folder}/rendezvous")
        trainer = scenes.build_stage("bf16", folder, servers[arguments.cases[0]], arguments.repeats)
        torch.cuda.empty_cache()
        for server in servers.values():
            server.ready(600)
        for name, server in servers.items():
            stage = replace(trainer, server=server)
            with results.attempt(name):
                results.record(name, _sync(stage, arguments.staging_mib << 20))
            with results.attempt(reload_row(name)):
                results.record(reload_row(name), _reload(stage, CASES[name], arguments.shape, arguments.reload_repeats))
            lives[name].close()  # which makes room for the next reload's tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=at_least(1), default=20)
    parser.add_argument("--reload-repeats", type=at_least(1), default=2)
    parser.add_argument("--staging-mib", type=at_least(1), default=2048)
    parser.add_argument("--out", type=Path, required=True, help="gains rows if it exists")
    arguments = parser.parse_args()
    prepare_process()
    results = ResultFile(arguments.out.resolve(), {"shape": arguments.shape}, compare)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        scenes.write_checkpoint(arguments.shape, Path(scratch))
        measure(Path(scratch), arguments, results)
    results.finish([row for name in arguments.cases for row in (name, reload_row(name))])


if __name__ == "__main__":
    main()
