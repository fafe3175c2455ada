"""A BF16 Megatron trainer into `vllm serve` in other formats, on one GPU: a verified sync, and vLLM's own reload.

The reload is given the same tensors, already quantized and already on the GPU. They pass through an exported
checkpoint, so the temporary folder needs room for one.

python -m benchmarks.formats --shape qwen3-30b-a3b --out formats.json
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import full_size, scene_rows, scenes
from benchmarks.common import summary
from benchmarks.rows import ResultFile, Row, Rows, at_least, prepare_process
from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.models.quantization import quantization_config
from tests.stack.engines import CUTLASS, Server
from tests.stack.processes import GPU, Ranks

MARLIN = {"linear_backend": "marlin", "moe_backend": "marlin"} if GPU else {}


class Case(NamedTuple):
    format: str
    only: str | None
    kernels: dict[str, str]


CASES = {
    "nvfp4-experts": Case("nvfp4", "experts", MARLIN),
    "mxfp8": Case("mxfp8", None, MARLIN),
    "fp8-block": Case("fp8-block", None, CUTLASS),
}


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


def _largest_layer(checkpoint: Path) -> int:
    sizes: Counter[str] = Counter()
    for spec in CheckpointSource(checkpoint).specs:
        if layer := re.search(r"layers\.\d+", spec.name):
            sizes[layer[0]] += spec.nbytes
    return max(sizes.values())


@torch.no_grad()
def _sync_and_export(case: Case, folder: Path, server: Server, export: Path, arguments: argparse.Namespace) -> Row:
    """In the trainer's process, whose end makes room for the reload's tensors."""
    stage = scenes.build_stage("bf16", folder, server, arguments.repeats)
    row = scene_rows.with_memory(stage, arguments.staging_mib << 20)
    if not row["verified"]:
        row["failed"] = "the sync was not verified"
    export_checkpoint(stage.source, export, format=case.format, only=case.only)
    return row | {"layer_bytes": _largest_layer(export)}


def _reload(server: Server, export: Path, repeats: int) -> Row:
    """The engine must then generate what it did after the sync."""
    expected = server.generate(scene_rows.PROMPT)
    call = {"method": "inspect_reload", "args": [str(export), str(repeats + 1)]}
    (row,) = server.post("/collective_rpc", call, timeout=1800)["results"]
    output = server.generate(scene_rows.PROMPT)
    return summary(row.pop("times")) | row | scene_rows.check_output(output, expected)


def measure(name: str, folder: Path, arguments: argparse.Namespace, results: ResultFile) -> None:
    case = CASES[name]
    config = quantization_config(full_size.specs_of(arguments.shape), format=case.format, only=case.only)
    settings = {"kv_cache_memory_bytes": 1 << 28, "worker_extension_cls": "benchmarks.reloading.Reloader"}
    environment = {"TORCHDYNAMO_DISABLE": "1", "NVTE_TORCH_COMPILE": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    with Server(folder, config, **settings, **case.kernels) as server, tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "export")
        server.ready(600)
        trainer = Ranks(1, _sync_and_export, case, folder, server, export, arguments, environment=environment)
        results.record(name, trainer.results(timeout=None)[0])
        trainer.processes[0].join()
        with results.attempt(reload_row(name)):
            results.record(reload_row(name), _reload(server, export, arguments.reload_repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=at_least(1), default=20)
    parser.add_argument("--reload-repeats", type=at_least(1), default=2)
    parser.add_argument("--staging-mib", type=at_least(1), default=512)
    parser.add_argument("--out", type=Path, required=True, help="gains rows if it exists")
    arguments = parser.parse_args()
    prepare_process()
    results = ResultFile(arguments.out.resolve(), {"shape": arguments.shape}, compare)
    with tempfile.TemporaryDirectory() as scratch:
        scenes.write_checkpoint(arguments.shape, Path(scratch))
        for name in arguments.cases:
            with results.attempt(name):
                measure(name, Path(scratch), arguments, results)
    results.finish([row for name in arguments.cases for row in (name, reload_row(name)) if row in results.rows])


if __name__ == "__main__":
    main()
