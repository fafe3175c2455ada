"""Reading a torch model's tensors, and refusing those that are not the weights its forward pass uses."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from fp8sync.adapters.fake_quantization import may_fake_quantize, refuse_fake_quantization
from fp8sync.adapters.module import flat, four_bit, peft, placements
from fp8sync.adapters.module.adapted import Adapted, Stored
from fp8sync.adapters.module.flat import FlatShard
from fp8sync.adapters.module.wrappers import lineage, own_name, unwrap
from fp8sync.adapters.views import AbsentError
from fp8sync.bridge.errors import InputError

Weight = Stored | Adapted
_Flattened = Mapping[Module, Mapping[str, Stored]]  # FSDP1's parameters, by their module and their name there

_FSDP1 = "FullyShardedDataParallel"
_FLOAT8_WRAPPER = "WeightWithDynamicFloat8CastTensor"
_OUTSIDE_FSDP1 = "is held by an FSDP1 wrapper around the model: pass that wrapper"
_COMPUTED = "is parametrized, so its weight is computed on each use: remove the parametrization before syncing"
_WEIGHT_COMPUTING_HOOKS = {"BasePruningMethod", "SpectralNorm", "WeightNorm"}
_LORA_FACTOR = re.compile(r"(^|\.)lora_(embedding_)?(a|b|up|down)(\.|$)", re.IGNORECASE)


def read_state(model: Module) -> dict[str, Weight]:
    """The live parameters and persistent buffers, by `state_dict` key. It starts no collective.

    FSDP2 puts its shards back for `state_dict`, whatever the last forward pass left gathered.
    """
    kinds = _kinds_in(model)
    if "ParametrizationList" in kinds:
        path = next(path for path, each in model.named_modules() if "ParametrizationList" in lineage(type(each)))
        raise InputError(f"{own_name(model, path)} {_COMPUTED}")
    if any(map(may_fake_quantize, kinds)):
        refuse_fake_quantization((own_name(model, path), each) for path, each in model.named_modules())
    flattened = _flattened(model) if _FSDP1 in kinds else {}
    # FSDP1's own `state_dict` would gather.
    listed = _walk(unwrap(model), "", flattened) if flattened else unwrap(model).state_dict(keep_vars=True).items()
    state: dict[str, Stored] = {}
    by_identity: dict[int, Stored] = {}  # so that tied parameters stay one object
    for key, tensor in listed:
        if isinstance(tensor, Stored) and not key.endswith("_extra_state"):
            state[key] = by_identity.setdefault(id(tensor), _as_stored(key, tensor))
    weights = four_bit.as_computed(model, state) if kinds & four_bit.CLASSES else dict[str, Weight](state)
    if kinds.isdisjoint(peft.CLASSES):
        return weights

    def read(module: Module, name: str) -> Stored:
        return flattened[module][name] if module in flattened else _as_stored(name, module.get_parameter(name))

    return peft.as_computed(model, weights, read)


def _kinds_in(model: Module) -> frozenset[str]:
    return frozenset().union(*map(lineage, set(map(type, model.modules()))))


def is_plain(model: Module) -> bool:
    """Whether its state depends on no module's settings but PEFT's, as it does with quantizers or flat shards."""
    kinds = _kinds_in(model)
    is_partitioned = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return kinds.isdisjoint({_FSDP1, *four_bit.CLASSES}) and not (is_partitioned or any(map(may_fake_quantize, kinds)))


def _as_stored(key: str, tensor: Stored) -> Stored:
    is_partitioned = hasattr(tensor, "ds_id") and not getattr(tensor, "ds_is_replaced_module", False)
    return flat.of_zero3(key, tensor) if is_partitioned else _without_float8_wrapper(tensor)


def _without_float8_wrapper(tensor: Any) -> Stored:
    """torchao's float8 training wraps the weight that it trains, so that FSDP2 gathers it in FP8."""
    local: Any = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if type(local).__name__ != _FLOAT8_WRAPPER:
        return tensor
    trained = local._tensor.detach()
    return DTensor(trained, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else trained


def _flattened(model: Module) -> _Flattened:
    flattened: dict[Module, dict[str, Stored]] = defaultdict(dict)
    for unit in model.modules():
        if _FSDP1 in lineage(type(unit)):
            for module, name, weight in flat.of_fsdp1(unit):
                flattened[module][name] = weight
    return dict(flattened)


def _walk(module: Module, prefix: str, flattened: _Flattened) -> Iterator[tuple[str, Stored | None]]:
    """What `state_dict` would list, with shards in place of FSDP1's parameters."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    for name, tensor in {**module._parameters, **flattened.get(module, {}), **buffers}.items():
        if name != "_flat_param":
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.", flattened)


def stored_of(weight: Weight) -> Stored:
    """`weight` without its adapters."""
    return weight.base if isinstance(weight, Adapted) else weight


def local_part(key: str, weight: Weight) -> torch.Tensor:
    """The plain tensor that this rank holds of `weight`, without its adapters."""
    stored = stored_of(weight)
    local = stored.local if isinstance(stored, FlatShard) else stored
    local = local._local_tensor if isinstance(local, DTensor) else local
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise InputError(f"{key} is a {torch.typename(type(local))}, whose storage fp8sync cannot read")
    if local.layout != torch.strided:
        raise InputError(f"{key} is stored as {local.layout}, which fp8sync cannot read")
    return local


def first_holders(state: Mapping[str, Weight]) -> list[str]:
    """For each key, the first key whose tensor is the same memory, read in the same way."""
    first: dict[object, str] = {}
    return [first.setdefault(_identity(tensor), key) for key, tensor in state.items()]


def _identity(tensor: Any) -> object:
    # A sharded tensor counts as itself: a rank whose shard is empty has no address, and all ranks must agree.
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def keys_by_name(model: Module, state: Mapping[str, Weight], copies: Collection[str]) -> dict[str, str]:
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


def check_readable(model: Module, tensors: Mapping[str, Weight]) -> None:
    """Raises unless `tensors`, which are under their own names, hold the values that `model` computes with."""
    units = [module for module in model.modules() if _FSDP1 in lineage(type(module))]
    inside_fsdp1 = {module for unit in units for module in unit.modules()}
    for path, module in model.named_modules():
        name = own_name(model, path) or "the model"
        if any(lineage(type(hook)) & _WEIGHT_COMPUTING_HOOKS for hook in module._forward_pre_hooks.values()):
            raise InputError(f"{name} {_COMPUTED}")
        # A module taken out of FSDP1's wrapper may list none of its weights.
        if not vars(module).get("_fsdp_use_orig_params", True) and module not in inside_fsdp1:
            raise InputError(f"{name} {_OUTSIDE_FSDP1}")
    for name, weight in tensors.items():
        if problem := _problem_of(name, stored_of(weight)):
            raise InputError(f"{name} {problem}")
        if absence := _absence_of(name, stored_of(weight)):
            raise AbsentError(f"{name} {absence}")


def _problem_of(name: str, tensor: Stored) -> str | None:
    if getattr(tensor, "ds_is_replaced_module", False):
        return "is cut by DeepSpeed's tensor parallelism, whose shards fp8sync cannot place"
    if hasattr(tensor, "_fsdp_flattened"):
        return _OUTSIDE_FSDP1
    if _LORA_FACTOR.search(name):
        return "is a LoRA factor, but not PEFT's: merge it into its weight before syncing"
    if isinstance(tensor, DTensor) and not all(type(each) in placements.SUPPORTED for each in tensor.placements):
        return f"is placed as {tensor.placements}; only shards and replicas are supported"
    return None


def _absence_of(name: str, tensor: Stored) -> str | None:
    local = local_part(name, tensor)
    if local.is_meta:
        return "is on the meta device, so it has no values: load the weights before syncing"
    if isinstance(tensor, torch.nn.Parameter) and tensor.shape == (0,):
        return "is empty, as a weight is that has been partitioned or offloaded: load the weights back before syncing"
    if flat.has_no_storage(local):
        return "has storage that has been freed: load the weights back before syncing"
    return None
