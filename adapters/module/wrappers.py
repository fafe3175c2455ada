"""Seeing through what trainers wrap a model in: the model itself, its tensors' names, its ranks and its compute type.

Wrappers are known by the names of their classes, so that none of their libraries has to be imported.
"""

import functools
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import Module

# Each wrapper, and the child that holds what it wraps.
_WRAPPED_CHILD = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "PeftMixedModel": "base_model",
    "PeftModel": "base_model",
    "TrainableTokensWrapper": "token_adapter",
}
_MIXED_IN = {"DDP", "FSDPModule"}
_ON_ALL_RANKS = {*_MIXED_IN, "DeepSpeedEngine", "FullyShardedDataParallel"}
_BODY = "pretrained_model"  # TRL keeps the model here, and a value head beside it
_VALUE_HEAD = "v_head"
_ACCELERATE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def lineage(kind: type) -> frozenset[str]:
    """The names of a class and of all its bases."""
    return _names(kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _names(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(kind.__name__ for kind in classes)


def _wrapped_child(module: Module) -> str | None:
    """The name of the child that `module` only wraps, or None if it is no wrapper."""
    for wrapper in lineage(type(module)) & _WRAPPED_CHILD.keys():
        if _WRAPPED_CHILD[wrapper] in module._modules:
            return _WRAPPED_CHILD[wrapper]
    return None


def _has_value_head(module: Module) -> bool:
    return _BODY in module._modules and _VALUE_HEAD in module._modules


def unwrap(model: Module) -> Module:
    """`model` without the wrappers around it. A value head stays."""
    while child := _wrapped_child(model):
        model = model.get_submodule(child)
    return model


def body_of(model: Module) -> Module:
    """`model` without the wrappers around it, and without a value head."""
    model = unwrap(model)
    return unwrap(model.get_submodule(_BODY)) if _has_value_head(model) else model


def own_class(module: Module) -> type:
    """The class that `module` had before `fully_shard` or `replicate` mixed theirs in."""
    return next(kind for kind in type(module).__mro__ if lineage(kind).isdisjoint(_MIXED_IN))


def own_name(model: Module, path: str) -> str:
    """A dotted path into `model`, without the steps that only lead through a wrapper.

    Some wrappers take their step out of `state_dict` keys themselves, so each of those steps may be missing.
    """
    kept = []
    module: Module | None = model
    steps = path.split(".")
    while steps and module is not None:
        child = _BODY if module is model and _has_value_head(module) else _wrapped_child(module)
        if child is not None and steps[0] not in module._modules:
            module = module._modules[child]
            continue
        step = steps.pop(0)
        if step != child:
            kept.append(step)
        module = module._modules.get(step)
    return ".".join(kept + steps)


def group_of(model: Module) -> "dist.ProcessGroup | None":
    """The ranks that train `model` together, if anything about it says that there are several."""
    kinds = frozenset().union(*map(lineage, set(map(type, model.modules()))))
    is_sharded = any(isinstance(each, DTensor) or hasattr(each, "ds_id") for each in model.parameters())
    if is_sharded or any(isinstance(each, DTensor) for each in model.buffers()) or kinds & _ON_ALL_RANKS:
        return dist.group.WORLD
    replicas = (each for each in model.modules() if isinstance(each, torch.nn.parallel.DistributedDataParallel))
    return next((each.process_group for each in replicas), None)


def compute_dtype_of(model: Module) -> torch.dtype | None:
    """The type that FSDP, DeepSpeed or accelerate was told to run the forward pass in, if any was."""
    gathered = _fsdp_dtype(model)
    if gathered not in (None, torch.float32):
        return gathered
    # Autocast narrows what FSDP gathers in FP32.
    return _deepspeed_dtype(model) or _accelerate_dtype() or gathered


def _fsdp_dtype(model: Module) -> torch.dtype | None:
    """The type of most of the weights: routers and norms may have a policy of their own."""
    elements: Counter[torch.dtype | None] = Counter()

    def count(module: Module, dtype: torch.dtype | None) -> None:
        if "FSDPModule" in lineage(type(module)):
            dtype = module._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
        elif "FullyShardedDataParallel" in lineage(type(module)):
            dtype = module.mixed_precision.param_dtype  # type: ignore[union-attr, assignment]
        elements[dtype] += sum(parameter.numel() for parameter in module.parameters(recurse=False))
        for child in module.children():
            count(child, dtype)

    count(model, None)
    return max(elements, key=elements.__getitem__)


def _deepspeed_dtype(model: Module) -> torch.dtype | None:
    settings = {"bfloat16_enabled": torch.bfloat16, "fp16_enabled": torch.float16}
    for engine in model.modules():
        if "DeepSpeedEngine" not in lineage(type(engine)):
            continue
        if _ask(engine, "torch_autocast_enabled"):
            return engine.torch_autocast_dtype()  # type: ignore[operator]
        for question, dtype in settings.items():
            if _ask(engine, question):
                return dtype
    return None


def _ask(engine: Module, question: str) -> bool:
    """Older releases lack some of the questions."""
    return hasattr(engine, question) and bool(getattr(engine, question)())


def _accelerate_dtype() -> torch.dtype | None:
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    return _ACCELERATE_TYPES.get(state.AcceleratorState().mixed_precision)
