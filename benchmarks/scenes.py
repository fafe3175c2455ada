"""A sync as RL runs make it, scene by scene, on one GPU: after an offload, under load, from other trainers.

python -m benchmarks.scenes --shape qwen3-8b --scenes idle offload --out scenes.json
"""

import argparse
import contextlib
import importlib.util
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from benchmarks import full_size, load, scene_rows, trainers
from benchmarks.common import measure_floor
from benchmarks.rows import ResultFile, Row, Rows, at_least, prepare_process
from benchmarks.scene_rows import Stage
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import engine_settings
from tests.support.stack import sglang_engines, tiny
from tests.support.stack.engines import Server
from tests.support.stack.processes import GPU, Ranks, alone
from tests.support.stack.trainer import Trainer


class Scene(NamedTuple):
    server: str
    trainer: str
    measure: Callable[[Stage], Row]


# In the order in which they run. Neighbours share their server, and their trainer's process, if they can.
SCENES = {
    "first": Scene("fp8sync", "fp8", scene_rows.first_sync),
    "idle": Scene("fp8sync", "fp8", scene_rows.idle),
    "offload": Scene("fp8sync", "fp8", scene_rows.after_offload),
    "load-keep": Scene("fp8sync", "fp8", partial(scene_rows.under_load, in_flight="keep")),
    "load-continue": Scene("fp8sync", "fp8", partial(scene_rows.under_load, in_flight="continue")),
    "expandable": Scene("fp8sync", "fp8 expandable", scene_rows.expandable),
    "bf16": Scene("fp8sync", "bf16", partial(scene_rows.with_memory, staging_bytes=None)),
    "bf16-bounded": Scene("fp8sync", "bf16", partial(scene_rows.with_memory, staging_bytes=128 << 20)),
    "fsdp2": Scene("fp8sync", "fsdp2", trainers.idle),
    "lora": Scene("fp8sync", "lora", trainers.idle),
    "masters": Scene("fp8sync", "fsdp2 masters", trainers.idle),
    "masters-moved": Scene("fp8sync", "fsdp2 masters", trainers.moved),
    "masters-pinned": Scene("fp8sync", "fsdp2 masters", partial(trainers.on_the_host, pinned=True)),
    "masters-pinned-bounded": Scene(
        "fp8sync", "fsdp2 masters", partial(trainers.on_the_host, pinned=True, staging_bytes=512 << 20)
    ),
    "masters-pageable": Scene("fp8sync", "fsdp2 masters", partial(trainers.on_the_host, pinned=False)),
    "fsdp2-two-engines": Scene("two", "fsdp2", trainers.idle),
    "stock-idle": Scene("stock", "fp8", partial(scene_rows.stock_fp8, offload=False)),
    "verl-idle": Scene("stock", "fp8", partial(scene_rows.verl_transfer, offload=False)),
    "stock-offload": Scene("stock", "fp8", partial(scene_rows.stock_fp8, offload=True)),
    "verl-offload": Scene("stock", "fp8", partial(scene_rows.verl_transfer, offload=True)),
    "export-idle": Scene("stock", "fp8", scene_rows.export_into_stock),
    "stock-unpacked": Scene("stock", "fp8", partial(scene_rows.stock_fp8, offload=False, packed=False)),
    "stock-packed": Scene("stock", "fp8", partial(scene_rows.stock_fp8, offload=False, packed=True)),
    "stock-bf16": Scene("stock", "fp8", scene_rows.stock_bf16),
    "checkpoint-engine": Scene("stock", "fp8", scene_rows.checkpoint_engine),
    "sglang-idle": Scene("sglang", "fp8", scene_rows.idle),
    "sglang-own": Scene("sglang", "fp8", scene_rows.sglangs_own),
    "idle-defaults": Scene("defaults", "fp8", scene_rows.idle),
}
FLOOR = "copy floor"
# By the start of their scenes' names.
PEERS = {"verl-": "verl==0.9.1", "checkpoint-engine": "checkpoint_engine==0.4.2", "sglang-": "sglang==0.5.12"}
COMPARED_WITH = {
    "expandable": "idle",
    "bf16": "idle",
    "fsdp2": "idle",
    "idle-defaults": "idle",
    "sglang-idle": "idle",
    "sglang-own": "sglang-idle",
    "stock-idle": "idle",
    "verl-idle": "idle",
    "stock-offload": "offload",
    "verl-offload": "offload",
}


def compare(rows: Rows) -> Rows:
    """How many times as long each scene's sync takes as the floor, and as fp8sync's sync in the like scene."""
    seconds = {name: row["median_seconds"] for name, row in rows.items()}
    ratios: Rows = {}
    for name in (name for name in SCENES if name in seconds):
        bases = [base for base in (FLOOR, COMPARED_WITH.get(name)) if base in seconds]
        ratios[name] = {f"times {base}": seconds[name] / seconds[base] for base in bases}
        if "floor_seconds" in rows[name]:
            ratios[name]["times its own floor"] = seconds[name] / rows[name]["floor_seconds"]
    return ratios


def write_checkpoint(shape: str, folder: Path) -> int:
    """Returns the model's size in FP8."""
    size = full_size.write_empty_checkpoint(shape, folder)
    if not GPU:  # there Megatron makes no random weights, and loads these
        (path,) = folder.glob("*.safetensors")
        save_file(tiny.randomize({spec.name: torch.empty(spec.shape) for spec in full_size.specs_of(shape)}, 0), path)
    return size


def _room_for_load(shape: str) -> dict[str, int]:
    """Settings with which all the requests run at once, and none is preempted."""
    config = full_size.SHAPES[shape]
    bytes_a_token = 2 * torch.bfloat16.itemsize * config["num_key_value_heads"] * config["head_dim"]  # key and value
    return {
        "max_model_len": 4096,
        "max_num_seqs": load.REQUESTS,
        "max_num_batched_tokens": 8192 if GPU else 4096,
        "kv_cache_memory_bytes": load.REQUESTS * 4096 * config["num_hidden_layers"] * bytes_a_token,
    }


def start_server(kind: str, shape: str, folder: Path, names: list[str]) -> Any:
    if kind == "sglang":
        on_triton = {"fp8_gemm_backend": "triton", "environment": {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}}
        return sglang_engines.Server(folder, enable_memory_saver=True, **on_triton, **sglang_engines.ADMIN)
    changes: dict[str, Any] = {"enable_sleep_mode": GPU or None}
    if kind == "stock":
        from benchmarks import stock

        changes |= stock.SERVER
    elif kind == "defaults":  # what `fp8sync serve` passes, with vLLM's own choice of kernels and compilation
        changes = engine_settings(folder)
        if GPU:
            changes |= dict.fromkeys(("enforce_eager", "compilation_config", "linear_backend", "moe_backend"))
    elif GPU:
        changes |= {"enforce_eager": None, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    if any(name.startswith("load-") for name in names):
        changes |= _room_for_load(shape)
    return full_size.start_server(shape, folder, **changes)


def build_stage(trainer: str, folder: Path, servers: list[Server], repeats: int) -> Stage:
    server, *replicas = servers
    if trainer in trainers.KINDS:
        model = trainers.build(trainer, folder)
        return Stage(server, ModuleSource(model), model, None, repeats, replicas)
    has_fp8_parameters = trainer != "bf16"
    if GPU:
        auto_bridge, model = full_size.build_trainer(folder, fp8_param=has_fp8_parameters)
    else:
        on_the_cpu = Trainer(folder, fp8=has_fp8_parameters)
        auto_bridge = on_the_cpu.bridge
        model = on_the_cpu.model
    return Stage(server, MegatronSource(model, auto_bridge), model, auto_bridge, repeats)


@torch.no_grad()
def _in_trainer(names: list[str], folder: Path, servers: list[Server], repeats: int, results: ResultFile) -> None:
    stage = build_stage(SCENES[names[0]].trainer, folder, servers, repeats)
    for server in servers:
        server.ready(600)
    for name in names:
        torch.cuda.empty_cache()
        with results.attempt(name):
            results.record(name, SCENES[name].measure(stage))


def run_trainer(names: list[str], folder: Path, servers: list[Server], repeats: int, results: ResultFile) -> None:
    """Measure scenes that share a trainer. It has a process of its own, and starts while the server does."""
    environment = {"TORCHDYNAMO_DISABLE": "1", "NVTE_TORCH_COMPILE": "0"}
    if SCENES[names[0]].trainer not in trainers.KINDS:
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # as Megatron is run on Hopper
    if "expandable" in SCENES[names[0]].trainer:
        environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    earlier = results.rows
    trainer = Ranks(1, _in_trainer, names, folder, servers, repeats, results, environment=environment)
    try:
        for server in servers:
            server.ready(600)  # only this process sees it die
        trainer.results(timeout=None)
    except Exception:
        for name in names:
            if results.rows.get(name) == earlier.get(name):
                results.fail(name)
    finally:
        trainer.processes[0].kill()
        trainer.processes[0].join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-8b")
    parser.add_argument("--scenes", nargs="+", choices=SCENES, help="by default all; on a CPU, all of fp8sync's")
    parser.add_argument("--repeats", type=at_least(1), default=40)
    parser.add_argument("--out", type=Path, required=True, help="gains rows if it exists")
    arguments = parser.parse_args()
    possible = [name for name, scene in SCENES.items() if GPU or scene.server not in ("stock", "sglang")]
    if impossible := [name for name in arguments.scenes or () if name not in possible]:
        parser.error(f"{impossible[0]} needs a GPU")
    names = [name for name in possible if name in (arguments.scenes or possible)]
    for start, release in PEERS.items():
        if any(name.startswith(start) for name in names) and not importlib.util.find_spec(release.partition("=")[0]):
            parser.error(f"the {start} scenes need `pip install --no-deps {release}`; or choose others with --scenes")

    prepare_process()
    results = ResultFile(arguments.out.resolve(), {"shape": arguments.shape}, compare)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        size = write_checkpoint(arguments.shape, folder)
        results.record(FLOOR, alone(measure_floor, size, arguments.repeats))
        for kind, group in itertools.groupby(names, lambda name: SCENES[name].server):
            on_this_server = list(group)
            with contextlib.ExitStack() as stack:
                started = (
                    start_server(kind, arguments.shape, folder, on_this_server) for _ in range(1 + (kind == "two"))
                )
                servers = list(map(stack.enter_context, started))
                for _, scenes in itertools.groupby(on_this_server, lambda name: SCENES[name].trainer):
                    run_trainer(list(scenes), folder, servers, arguments.repeats, results)
    results.finish(names)


if __name__ == "__main__":
    main()
