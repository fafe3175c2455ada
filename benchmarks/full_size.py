"""A full-size Megatron model and vLLM servers with random weights, so that nothing is downloaded."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fp8sync.adapters.checkpoint.writer import Blueprint
from fp8sync.adapters.models import families, shapes
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.bridge.formats import BF16, TensorSpec
from tests.support.stack.engines import CUTLASS, Server
from tests.support.stack.processes import GPU

# The tiny shapes are for trying a benchmark out, also on a CPU.
SHAPES = shapes.SHAPES | {
    "tiny-dense": shapes.shape("qwen3", 384, (4, 2, 128), 512, 2, 1024),
    "tiny-moe": shapes.shape("qwen3_moe", 384, (4, 2, 128), 512, 2, 1024, **shapes.experts(256, 4, 2)),
}


def specs_of(shape: str) -> Sequence[TensorSpec]:
    return families.describe(ModelConfig(SHAPES[shape], shape)).specs


def write_empty_checkpoint(shape: str, folder: Path) -> int:
    """A sparse file: Megatron-Bridge's FP8 export insists on a checkpoint, but reads only its names.

    Returns the model's size in FP8.
    """
    specs = specs_of(shape)
    blueprint = Blueprint([TensorSpec(spec.name, spec.shape, BF16) for spec in specs], shard_bytes=1 << 60)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"rms_norm_eps": 1e-6, "hidden_act": "silu"}))
    (folder / blueprint.names[0]).write_bytes(blueprint.headers[0])
    os.truncate(folder / blueprint.names[0], blueprint.sizes[0])
    return sum(spec.nbytes for spec in specs)


def start_server(shape: str, folder: Path, **changes: Any) -> Server:
    config = quantization_config(specs_of(shape))
    settings = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, **CUTLASS}
    if GPU:
        settings["compilation_config"] = None
    return Server(folder, config, **settings | changes)


def build_trainer(folder: Path, *, fp8_param: bool) -> tuple[Any, list[torch.nn.Module]]:
    """With no DDP and no optimizer, which would not fit. Each parameter is then an allocation of its own."""
    from megatron.bridge import AutoBridge
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer.enums import AttnBackend

    if not torch.distributed.is_initialized():
        torch.cuda.set_device(0)
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        model_parallel_cuda_manual_seed(0)
    bridge = AutoBridge.from_hf_pretrained(str(folder))
    provider = bridge.to_megatron_provider(load_weights=False)
    provider.fp8, provider.fp8_recipe, provider.fp8_param = "e4m3", "blockwise", fp8_param
    provider.attention_backend, provider.gradient_accumulation_fusion = AttnBackend.unfused, False
    provider.masked_softmax_fusion = provider.cross_entropy_loss_fusion = provider.moe_permute_fusion = False
    provider.finalize()
    with torch.no_grad():
        return bridge, provider.provide_distributed_model(wrap_with_ddp=False)
