"""Reading a torch model's tensors, and refusing those that are not the weights its forward pass uses."""

import re
from collections.abc import Collection, Mapping

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import Module

from fp8sync.adapters.wrappers import lineage, own_name, unwrap
from fp8sync.bridge.errors import InputError

_FSDP1 = "is held by FSDP1, whose flat shards fp8sync cannot read: shard the model with FSDP2's fully_shard"
_LORA = "has PEFT adapters such as LoRA, which fp8sync does not merge: sync the model that merge_and_unload() returns"
_COMPUTED = "is parametrized, so its weight is computed on each use: remove the parametrization before syncing"
# By the name of a module's class, or of one of its bases.
_REFUSED_MODULES = {
    "FullyShardedDataParallel": _FSDP1,
    "PeftModel": _LORA,
    "BaseTunerLayer": _LORA,
    "ParametrizationList": _COMPUTED,
}
_WEIGHT_COMPUTING_HOOKS = {"BasePruningMethod", "SpectralNorm", "WeightNorm"}
_LORA_FACTOR = re.compile(r"(^|\.)lora_(embedding_)?(a|b|up|down)(\.|$)", re.IGNORECASE)


def read_state(model: Module) -> dict[str, torch.Tensor]:
    """The live parameters and persistent buffers, by `state_dict` key. It starts no collective.

    FSDP2 puts its shards back for `state_dict`, whatever the last forward pass left gathered.
    """
    _refuse_modules(model)  # first, because FSDP1's `state_dict` waits for every rank
    state = unwrap(model).state_dict(keep_vars=True)
    return {
        key: tensor
        for key, tensor in state.items()
        if isinstance(tensor, torch.Tensor) and not key.endswith("_extra_state")
    }


def _refuse_modules(model: Module) -> None:
    kinds = set(map(type, model.modules()))
    if all(lineage(kind).isdisjoint(_REFUSED_MODULES) for kind in kinds):
        return
    for path, module in model.named_modules():
        for kind in lineage(type(module)) & _REFUSED_MODULES.keys():
            raise InputError(f"{own_name(model, path) or 'the model'} {_REFUSED_MODULES[kind]}")


def local_part(key: str, tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that this rank holds of `tensor`."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        kind = type(local)
        library = kind.__module__.partition(".")[0]
        raise InputError(f"{key} is a {kind.__name__} of {library}, whose storage fp8sync cannot read")
    if local.layout != torch.strided:
        raise InputError(f"{key} is stored as {local.layout}, which fp8sync cannot read")
    return local


def first_holders(state: Mapping[str, torch.Tensor]) -> list[str]:
    """For each key, the first key whose tensor is the same memory, read in the same way."""
    first: dict[object, str] = {}
    return [first.setdefault(_identity(tensor), key) for key, tensor in state.items()]


def _identity(tensor: torch.Tensor) -> object:
    # A DTensor counts as itself: a rank whose shard is empty has no address, and all ranks must agree.
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def keys_by_name(model: Module, state: Mapping[str, torch.Tensor], copies: Collection[str]) -> dict[str, str]:
    """The `state_dict` key for each of the model's own names. Of tied tensors one is kept, if possible no `copies`."""
    model = unwrap(model)
    tied: dict[str, list[tuple[str, str]]] = {}
    for key, holder in zip(state, first_holders(state), strict=True):
        tied.setdefault(holder, []).append((own_name(model, key), key))
    keys: dict[str, str] = {}
    for aliases in tied.values():
        name, key = min(aliases, key=lambda alias: alias[0] in copies)
        if keys.setdefault(name, key) != key:
            raise InputError(f"{keys[name]} and {key} would both be called {name}")
    return keys


def check_readable(model: Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raises unless `tensors`, which are under their own names, hold the values that `model` computes with."""
    for path, module in model.named_modules():
        name = own_name(model, path) or "the model"
        if any(lineage(type(hook)) & _WEIGHT_COMPUTING_HOOKS for hook in module._forward_pre_hooks.values()):
            raise InputError(f"{name} {_COMPUTED}")
        # A module taken out of FSDP1's wrapper may list none of its weights.
        if not vars(module).get("_fsdp_use_orig_params", True):
            raise InputError(f"{name} {_FSDP1}")
    for name, tensor in tensors.items():
        if problem := _problem_of(name, tensor):
            raise InputError(f"{name} {problem}")


def _problem_of(name: str, tensor: torch.Tensor) -> str | None:
    local = local_part(name, tensor)
    if hasattr(tensor, "ds_id"):
        return "is partitioned by DeepSpeed ZeRO-3, whose shards fp8sync cannot read: use ZeRO-1, ZeRO-2 or FSDP2"
    if getattr(tensor, "ds_is_replaced_module", False):
        return "is cut by DeepSpeed's tensor parallelism, whose shards fp8sync cannot place"
    if hasattr(tensor, "_fsdp_flattened"):
        return _FSDP1
    if _LORA_FACTOR.search(name):
        return "is a LoRA factor, which fp8sync does not merge: merge it into its weight before syncing"
    if local.is_meta:
        return "is on the meta device, so it has no values: load the weights before syncing"
    if isinstance(tensor, torch.nn.Parameter) and tensor.shape == (0,):
        return "is empty, as a weight is that has been partitioned or offloaded: load the weights back before syncing"
    if local.numel() and not local.untyped_storage().nbytes():
        return "has storage that has been freed: load the weights back before syncing"
    if isinstance(tensor, DTensor) and not all(
        type(placement) in (Shard, Replicate) for placement in tensor.placements
    ):
        return f"is placed as {tensor.placements}; only Shard and Replicate are supported"
    return None
