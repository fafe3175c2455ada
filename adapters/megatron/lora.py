"""Megatron-Bridge's LoRA layers: which can be merged, and the update that one adds to this rank's shard."""

from typing import Any

import torch
import torch.distributed as dist

from fp8sync.adapters import lora
from fp8sync.adapters.megatron.storage import check_present, values_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import matrix

WRAPPED = "to_wrap"  # the child of a wrapper that has the base weights
_WRAPPERS = ("LoRALinear", "TEFusedLoRALinear")
_ADAPTERS = ("ParallelLinearAdapter", "GroupedExpertLinearAdapter")


def is_wrapper(module: torch.nn.Module) -> bool:
    return WRAPPED in module._modules


def require_mergeable(name: str, wrapper: Any) -> None:
    adapter = wrapper.adapter
    for kind, known in ((type(wrapper).__name__, _WRAPPERS), (type(adapter).__name__, _ADAPTERS)):
        if kind not in known:
            raise InputError(f"{name} has a {kind}; only plain LoRA on linear layers can be merged")
    if not isinstance(adapter.activation, torch.nn.Identity):
        raise InputError(f"the LoRA adapter of {name} has an activation, so no weight can stand for it")
    if getattr(adapter, "is_expert", True) and _group_of(adapter).size() > 1:
        raise InputError(f"{name} has a LoRA adapter on experts that are cut: set expert_tensor_parallel_size=1")


def _group_of(adapter: Any) -> Any:
    return adapter.expert_tp_group if hasattr(adapter, "expert_tp_group") else adapter.tp_group


def require_factors(name: str, wrapper: Any) -> None:
    """Raises if this rank could not take part in `factors_of`."""
    for layer in (wrapper.adapter.linear_out, wrapper.adapter.linear_in):
        check_present(f"the LoRA adapter of {name}", layer.weight)


def factors_of(name: str, wrapper: Any, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of the two factors, for a base shard of `rows` rows. Collective over the tensor-parallel group.

    They are not cut as the base is. A column-parallel layer's are cut along the low rank too, a row-parallel one's
    along the outputs.
    """
    adapter = wrapper.adapter
    left, right = adapter.linear_out.weight, adapter.linear_in.weight
    group = _group_of(adapter)
    whole_left = _gathered(left, group) if left.shape[-2] < rows else left.detach().clone()
    whole_right = _gathered(right, group) if right.shape[-2] < left.shape[-1] else right.detach().clone()
    return whole_left, whole_right


def _gathered(shard: torch.Tensor, group: Any) -> torch.Tensor:
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard.detach().contiguous(), group=group)
    return torch.cat(shards, -2)


def merged(name: str, key: str, wrapper: Any, factors: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """A new tensor: the base parameter `key` of `wrapper`, unquantized, with the adapter's update."""
    base = getattr(wrapper.to_wrap, key)
    check_present(name, base)
    values = values_of(base)
    left, right = factors
    if left.dim() == 3:  # each expert has its own, and its number ends the key
        expert = int(key.removeprefix("weight"))
        left, right = left[expert], right[expert]
    if (left.shape[0], right.shape[1]) != tuple(values.shape) or left.shape[1] != right.shape[0]:
        raise InputError(f"the LoRA factors {list(left.shape)} and {list(right.shape)} do not fit {name}")
    scaling = wrapper.adapter.alpha / wrapper.adapter.dim
    updates = (
        [lora.LowRankUpdate(left[None], right[None], scaling)] if getattr(wrapper, "_adapter_enabled", True) else []
    )
    return lora.merge(values, matrix(tuple(values.shape)), updates)
