"""Reading a model that PEFT has adapted: which weights its forward pass uses, and what LoRA adds to each.

PEFT's classes are known by their names, so that it need not be imported.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fp8sync.adapters.lora import LowRankUpdate
from fp8sync.adapters.module.flat import FlatShard
from fp8sync.adapters.module.wrappers import lineage, own_class, own_name, unwrap
from fp8sync.bridge.errors import InputError

Stored = torch.Tensor | FlatShard
Reader = Callable[[Module, str], Stored]
"""Gives a module's parameter by its name there, as this rank stores it."""

CLASSES = frozenset({"PeftModel", "PeftMixedModel", "BaseTuner", "BaseTunerLayer", "AuxiliaryTrainingWrapper"})
_WAY_OUT = "sync the model that merge_and_unload() returns"


class Adapter(NamedTuple):
    """One active LoRA adapter on one weight, with its factors as PEFT holds them."""

    a: Stored
    b: Stored
    scaling: float
    experts: int  # the number of matrices in the weight
    transposed: bool  # the weight's rows are inputs

    @property
    def matrix_shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    def update(self, a: torch.Tensor, b: torch.Tensor) -> LowRankUpdate:
        """From the whole factors. The experts follow each other in the rows of `a`, and alternate in those of `b.T`."""
        a = a.unflatten(0, (self.experts, -1))
        b = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return LowRankUpdate(a.mT, b.mT, self.scaling) if self.transposed else LowRankUpdate(b, a, self.scaling)


@dataclass(eq=False)
class Adapted:
    """A weight that the forward pass sees with updates added."""

    base: Stored
    adapters: list[Adapter]

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype


def as_computed(model: Module, state: Mapping[str, Stored], read: Reader) -> dict[str, Stored | Adapted]:
    """`state` under the names of the model before PEFT changed it, with each weight as the forward pass sees it."""
    body = unwrap(model)
    _refuse_other_methods(model)
    weights: dict[str, Stored | Adapted] = {own_name(body, key): tensor for key, tensor in state.items()}
    factor_homes = set()
    copies = []
    for path, module in body.named_modules(remove_duplicate=False):
        kinds = lineage(type(module))
        if "BaseTunerLayer" in kinds:
            name = own_name(body, path)
            _add_adapters(weights, name, module, read)
            factor_homes |= {f"{name}.{home}" for home in module.adapter_layer_names}  # type: ignore[union-attr]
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
                if config.peft_type != "LORA":
                    raise InputError(f"the model uses PEFT's {config.peft_type.value}; only LoRA can be merged")


def _add_adapters(weights: dict[str, Stored | Adapted], name: str, layer: Any, read: Reader) -> None:
    from peft.tuners.lora.layer import Embedding, Linear, ParamWrapper

    kind = own_class(layer)
    if kind not in (Linear, Embedding, ParamWrapper):
        raise InputError(f"{name} is PEFT's {kind.__name__}, which fp8sync cannot merge: {_WAY_OUT}")
    if layer.merged and layer.disable_adapters:
        raise InputError(f"{name} has LoRA adapters that are merged but disabled: call unmerge_adapter()")
    if layer.merged or layer.disable_adapters:
        return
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
        weight.adapters.append(_adapter_of(layer, adapter, read))
        _require_fit(key, weight)


def _adapter_of(layer: Any, adapter: str, read: Reader) -> Adapter:
    scaling = float(layer.scaling[adapter])  # rsLoRA and per-module ranks are all in this
    if adapter in layer.lora_embedding_A:
        a, b = read(layer.lora_embedding_A, adapter), read(layer.lora_embedding_B, adapter)
        return Adapter(a, b, scaling, experts=1, transposed=True)
    a, b = read(unwrap(layer.lora_A[adapter]), "weight"), read(unwrap(layer.lora_B[adapter]), "weight")
    experts = getattr(layer, "num_experts", 1)
    transposed = not getattr(layer, "_did_swap_in_out_features", False) if experts > 1 else layer.fan_in_fan_out
    return Adapter(a, b, scaling, experts, bool(transposed))


def _require_fit(name: str, weight: Adapted) -> None:
    adapter = weight.adapters[-1]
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
