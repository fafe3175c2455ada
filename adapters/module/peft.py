"""Reading a model that PEFT has adapted: which weights its forward pass uses, and what its adapters do to each.

PEFT's classes are known by their names, so that it need not be imported.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from fp8sync.adapters.module.adapted import Adapted, LoraAdapter, Stored, TokenAdapter
from fp8sync.adapters.module.wrappers import lineage, own_class, own_name, unwrap
from fp8sync.bridge.errors import InputError

Reader = Callable[[Module, str], Stored]
"""Gives a module's parameter by its name there, as this rank stores it."""

CLASSES = frozenset({"PeftModel", "PeftMixedModel", "BaseTuner", "BaseTunerLayer", "AuxiliaryTrainingWrapper"})
_TOKENS = "TrainableTokensLayer"
_WAY_OUT = "sync the model that merge_and_unload() returns"


def as_computed(model: Module, state: Mapping[str, Stored | Adapted], read: Reader) -> dict[str, Stored | Adapted]:
    """`state` under the names of the model before PEFT changed it, with each weight as the forward pass sees it."""
    body = unwrap(model)
    _refuse_other_methods(model)
    weights: dict[str, Stored | Adapted] = {own_name(body, key): tensor for key, tensor in state.items()}
    factor_homes = set()
    copies = []
    with_tokens: dict[tuple[int, int], Adapted] = {}
    for path, module in body.named_modules(remove_duplicate=False):
        kinds = lineage(type(module))
        if "BaseTunerLayer" in kinds:
            name = own_name(body, path)
            if _has_active_adapters(name, module):
                if own_class(module).__name__ == _TOKENS:
                    _add_tokens(weights, name, module, read, with_tokens)
                else:
                    _add_adapters(weights, name, module, read)
            homes = (*module.adapter_layer_names, "trainable_tokens_original")  # type: ignore[misc]
            factor_homes |= {f"{name}.{home}" for home in homes}
        elif "ModulesToSaveWrapper" in kinds:
            copies.append((own_name(body, path), module))
    weights = {name: weight for name, weight in weights.items() if factor_homes.isdisjoint(_parents(name))}
    for name, wrapper in copies:
        weights = _with_active_copy(weights, name, wrapper)
    return weights


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _refuse_other_methods(model: Module) -> None:
    """Some methods, such as prompt tuning, change what the model computes and leave no layer of their own in it."""
    for module in model.modules():
        if "peft_config" in vars(module) or "PeftModel" in lineage(type(module)):
            for config in module.peft_config.values():  # type: ignore[union-attr, operator]
                if config.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
                    raise InputError(f"the model uses PEFT's {config.peft_type.value}; only LoRA can be merged")


def _has_active_adapters(name: str, layer: Any) -> bool:
    """Whether the forward pass of one of PEFT's layers uses adapters that are not in its weight yet."""
    from peft.tuners.lora.layer import Embedding, Linear, ParamWrapper

    kind = own_class(layer)
    if kind not in (Linear, Embedding, ParamWrapper) and kind.__name__ not in (_TOKENS, "Linear4bit"):
        raise InputError(f"{name} is PEFT's {kind.__name__}, which fp8sync cannot merge: {_WAY_OUT}")
    if layer.merged and layer.disable_adapters:
        raise InputError(f"{name} has LoRA adapters that are merged but disabled: call unmerge_adapter()")
    return not (layer.merged or layer.disable_adapters)


def _add_tokens(
    weights: dict[str, Stored | Adapted], name: str, layer: Any, read: Reader, known: dict[tuple[int, int], Adapted]
) -> None:
    """A head that is tied to the embedding has the same trained rows, and so stays the same weight."""
    key = f"{name}.weight"
    base, rows = weights.get(key), layer.trainable_tokens_delta
    if base is None or isinstance(base, Adapted) or base.dtype.itemsize < 2:
        raise InputError(f"{name} has trainable tokens, but no unquantized weight that fp8sync can read")
    if active := [adapter for adapter in layer.active_adapters if adapter in rows]:
        adapted = Adapted(base, [TokenAdapter(tuple(layer.token_indices[each]), read(rows, each)) for each in active])
        weights[key] = known.setdefault((id(base), id(rows)), adapted)


def _add_adapters(weights: dict[str, Stored | Adapted], name: str, layer: Any, read: Reader) -> None:
    key = f"{name}.{getattr(layer, 'parameter_name', 'weight')}"
    for adapter in layer.active_adapters:
        if adapter not in layer.lora_A and adapter not in layer.lora_embedding_A:
            continue
        if adapter in layer.lora_variant:
            variant = type(layer.lora_variant[adapter]).__name__
            raise InputError(f"{name} uses {variant}; plain LoRA can be merged, DoRA and the like not: {_WAY_OUT}")
        if layer.lora_bias.get(adapter):
            raise InputError(f"{name} uses lora_bias, which fp8sync cannot merge: {_WAY_OUT}")
        weight = weights.get(key)
        if weight is None:
            raise InputError(f"{name} has LoRA adapters, but no weight that fp8sync can read")
        weight = weights[key] = weight if isinstance(weight, Adapted) else Adapted(weight, [])
        factors = _adapter_of(layer, adapter, read)
        _require_fit(key, weight, factors)
        weight.adapters.append(factors)


def _adapter_of(layer: Any, adapter: str, read: Reader) -> LoraAdapter:
    scaling = float(layer.scaling[adapter])  # rsLoRA and per-module ranks are all in this
    if adapter in layer.lora_embedding_A:
        a, b = read(layer.lora_embedding_A, adapter), read(layer.lora_embedding_B, adapter)
        return LoraAdapter(a, b, scaling, experts=1, transposed=True)
    a, b = read(unwrap(layer.lora_A[adapter]), "weight"), read(unwrap(layer.lora_B[adapter]), "weight")
    experts = getattr(layer, "num_experts", 1)
    transposed = not getattr(layer, "_did_swap_in_out_features", False) if experts > 1 else layer.fan_in_fan_out
    return LoraAdapter(a, b, scaling, experts, bool(transposed))


def _require_fit(name: str, weight: Adapted, adapter: LoraAdapter) -> None:
    if weight.dtype.itemsize < 2:
        raise InputError(f"{name} is quantized and has LoRA adapters: load the model unquantized")
    stack = (adapter.experts,) if len(weight.shape) == 3 else ()
    if tuple(weight.shape) != (*stack, *adapter.matrix_shape):
        raise InputError(f"the LoRA factors of {name} {list(weight.shape)} give {list(adapter.matrix_shape)}")


def _with_active_copy(weights: dict[str, Any], name: str, wrapper: Any) -> dict[str, Any]:
    """Of a module in `modules_to_save`, keep the copy that its forward pass calls, under the module's name."""
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    uses_a_copy = bool(active) and all(adapter in wrapper.modules_to_save for adapter in active)
    used = f"{name}.modules_to_save.{active[0]}." if uses_a_copy else f"{name}.original_module."
    kept = {}
    for key, weight in weights.items():
        if key.startswith(used):
            kept[f"{name}.{key.removeprefix(used)}"] = weight
        elif not key.startswith(f"{name}."):
            kept[key] = weight
    return kept
