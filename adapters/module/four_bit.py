"""Reading the 4-bit layers of bitsandbytes, which QLoRA trains on. They are known by their classes' names."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from fp8sync.adapters.module.adapted import Adapted, Packing, Stored
from fp8sync.adapters.module.wrappers import lineage, own_name, unwrap
from fp8sync.bridge.errors import InputError

CLASSES = frozenset({"Linear4bit", "Embedding4bit"})


def as_computed(model: Module, state: Mapping[str, Stored]) -> dict[str, Stored | Adapted]:
    """`state` with each 4-bit weight as its layer dequantizes it, and without the tensors that hold its scales."""
    body = unwrap(model)
    packed = {}
    for path, module in body.named_modules(remove_duplicate=False):
        if lineage(type(module)) & CLASSES and unwrap(module) is module:  # PEFT's layers have the same names
            name = f"{own_name(body, path)}.weight"
            packed[name] = _unpacked(name, module.weight)
    weights: dict[str, Stored | Adapted] = {}
    for key, tensor in state.items():
        name = own_name(body, key)
        if f"{name.rpartition('.weight.')[0]}.weight" not in packed:
            weights[key] = packed.get(name, tensor)
    return weights


def _unpacked(name: str, weight: Any) -> Adapted:
    from bitsandbytes.functional import dequantize_4bit

    scales = getattr(weight, "quant_state", None)
    if scales is None or weight.nbytes * 2 < torch.Size(scales.shape).numel():
        raise InputError(f"{name} is in 4 bits, and sharded or not loaded: give each rank the whole base, as DDP does")
    unpack = functools.partial(dequantize_4bit, quant_state=scales)
    return Adapted(weight.data.as_subclass(torch.Tensor), [], Packing(torch.Size(scales.shape), scales.dtype, unpack))
