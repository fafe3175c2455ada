"""What a transformers model offers and saves, also when it is sharded."""

import os

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from fp8sync.adapters.tensors import named_tensors
from fp8sync.adapters.torch import ModuleSource


def offered(model):
    return dict(named_tensors(ModuleSource(model).layout()))


def saved(folder):
    return load_file(folder / "model.safetensors")


def save(model, folder):
    model.save_pretrained(folder)
    return saved(folder)


def join_ranks():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=int(os.environ["WORLD_SIZE"]))


def deepspeed_engine(model, stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first, for a minute
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 20, "allgather_bucket_size": 1 << 20},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]
