"""Scenes of the trainers that most teams run: transformers models under FSDP2 or with LoRA. Each row has its floor."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.common import DEVICE, median_of
from benchmarks.memory import DriverPeak, PeakMemory
from benchmarks.offload import offload_and_reload
from benchmarks.rows import Row
from benchmarks.scene_rows import PEER_REPEATS, SLOW_REPEATS, Stage, time_syncs
from tests.support.stack.processes import GPU

KINDS = ("fsdp2", "fsdp2 masters", "lora")
LORA_RANK = 32
_RATE_BYTES = 1 << (30 if GPU else 24)


def build(kind: str, folder: Path) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = torch.float32 if "masters" in kind else torch.bfloat16
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    if kind == "lora":
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if GPU else "gloo", os.environ["RENDEZVOUS"], rank=0, world_size=1)
    mesh = init_device_mesh(DEVICE, (1,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def _seconds_a_byte(*, from_host: bool) -> float:
    source = torch.zeros(_RATE_BYTES, dtype=torch.uint8, device="cpu" if from_host else DEVICE)
    source = source.pin_memory() if from_host and GPU else source
    target = torch.empty_like(source, device=DEVICE)
    return median_of(lambda: target.copy_(source), 5) / _RATE_BYTES


def _with_floor(stage: Stage, row: Row, *, from_host: bool = False) -> Row:
    """The time to read the trainer's bytes and write the engines' once, or to bring the former over the host link."""
    held = sum(parameter.numel() * parameter.element_size() for parameter in stage.model.parameters())
    copied = held if from_host else (held + row["bytes"]) / 2  # a copy both reads and writes
    return row | {"floor_seconds": copied * _seconds_a_byte(from_host=from_host)}


def idle(stage: Stage) -> Row:
    with stage.bridge() as bridge:
        return _with_floor(stage, time_syncs(stage, bridge, stage.repeats))


def moved(stage: Stage) -> Row:
    """The weights have been offloaded and brought back before each sync."""

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        bridge.release()
        offload_and_reload([stage.model])
        yield

    with stage.bridge() as bridge:
        return _with_floor(stage, time_syncs(stage, bridge, SLOW_REPEATS, step))


def on_the_host(stage: Stage, *, pinned: bool, staging_bytes: int | None = None) -> Row:
    """The weights are offloaded during the sync. A copy that does not block lands in pinned memory."""
    local = next(stage.model.parameters())._local_tensor
    if local.is_cuda or local.is_pinned() != pinned:
        stage.model.to(DEVICE).to("cpu", non_blocking=pinned)
        torch.cuda.empty_cache()
    with stage.bridge(staging_bytes=staging_bytes) as bridge:
        row = time_syncs(stage, bridge, PEER_REPEATS)
        if GPU:
            by_torch = PeakMemory(stage.server)
            with DriverPeak() as by_driver:
                bridge.sync()
            row |= by_torch.read() | {"both_sides_driver_peak_bytes": by_driver.rise}
    return _with_floor(stage, row, from_host=True)
