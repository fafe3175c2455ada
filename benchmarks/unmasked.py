"""Importing this lets verl's Megatron engine run on Transformer Engine's unfused attention.

verl passes a padding mask in a shape that only the fused back ends take, and they ignore it: the padding is on the
right, and attention is causal. So the mask is dropped here too.
"""

from typing import Any

import torch


def _drop_mask(module: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if type(module).__name__ != "TEDotProductAttention":
        return None
    query, key, value, _ = arguments
    return query, key, value, None


torch.nn.modules.module.register_module_forward_pre_hook(_drop_mask)
