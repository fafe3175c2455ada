"""Each local parameter with its Megatron-Bridge mapping. Unlike Bridge's task builder, this asks no other rank."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8sync.adapters.megatron.probe import Patch, confine, probe
from fp8sync.bridge.errors import InputError, some

_VOCABULARY = ("word_embeddings.weight", "output_layer.weight")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or buffer. Reading it anew follows one that has been replaced."""

    name: str  # with global layer and expert numbers
    store: dict[str, Any]
    key: str
    module: torch.nn.Module
    mapping: Any

    @property
    def tensor(self) -> Any:
        return self.store[self.key]


class Naming:
    def __init__(self, chunks: Sequence[torch.nn.Module], auto_bridge: Any) -> None:
        from megatron.core.utils import unwrap_model

        self.models = unwrap_model(list(chunks))
        self.config = self.models[0].config
        self._groups = getattr(self.models[0], "language_model", self.models[0]).pg_collection
        self._bridge, pretrained = auto_bridge._model_bridge, auto_bridge.hf_pretrained
        self.hf_config = getattr(pretrained, "config", pretrained)
        self._bridge.hf_pretrained, self._bridge.hf_config = pretrained, self.hf_config
        self._patches: dict[object, tuple[list[str], list[Patch] | None]] = {}

    def slots(self) -> Iterator[Slot]:
        from megatron.bridge.models.conversion.model_bridge import _megatron_local_name_to_global

        registry, unmapped = self._bridge.mapping_registry(), []
        tied = self._bridge._share_embeddings_and_output_weights(self.config)
        for stage, model in enumerate(self.models):
            for local, module, store, key in _tensors(model):
                if tied and local.endswith("output_layer.weight"):
                    continue
                if ".adapter." in local or ".to_wrap." in local:
                    raise InputError(f"{local} belongs to a LoRA adapter, which fp8sync does not merge")
                name = _megatron_local_name_to_global(self.models, self.config, local, stage)
                if (mapping := registry.megatron_to_hf_lookup(name)) is not None:
                    yield Slot(name, store, key, module, mapping)
                elif store is module._parameters:
                    unmapped.append(name)
        if unmapped:
            raise InputError(f"Megatron-Bridge has no Hugging Face name for {some(unmapped)}")

    def export(self, slot: Slot, tensor: torch.Tensor, *, simulate: bool) -> dict[str, torch.Tensor]:
        """Megatron-Bridge's ordinary export of one parameter. Unless simulated, collective over its TP group."""
        from megatron.bridge.models.conversion.model_bridge import WeightConversionTask

        confine(slot.mapping, self._groups, simulate=simulate)
        if not hasattr(slot.module, "config"):  # mappings look for it there, and Bridge sets it likewise
            slot.module.config = self.config
        exported = slot.mapping.megatron_to_hf(tensor, slot.module)
        if getattr(slot.mapping, "is_grouped_export", False):
            return _unstack(slot, exported)
        task = WeightConversionTask(slot.name, slot.name, slot.mapping, megatron_module=slot.module)
        return self._bridge.maybe_modify_converted_hf_weight(task, exported, {})

    def patches(self, slot: Slot) -> list[Patch] | None:
        """Parameters that differ only in their layer and expert numbers are probed once."""
        shape, names = tuple(slot.tensor.shape), _hf_names(slot)
        kind = type(slot.mapping), type(slot.module), re.sub(r"\d+", "", slot.name), shape
        known_names, patches = self._patches.get(kind, (None, None))
        if known_names is None or not {patch.name for patch in patches or ()} <= set(known_names):
            patches = probe(lambda indices: self.export(slot, indices, simulate=True), shape, slot.mapping)
            self._patches[kind] = known_names, patches = names, patches
        if patches is None:
            return None
        rename = dict(zip(known_names, names, strict=True))
        patches = [patch._replace(name=rename.get(patch.name, patch.name)) for patch in patches]
        return self._trim_vocabulary(patches) if slot.name.endswith(_VOCABULARY) else patches

    def _trim_vocabulary(self, patches: list[Patch]) -> list[Patch]:
        rows, trimmed = self.hf_config.get_text_config().vocab_size, []
        for name, shape, box, local in patches:
            if shape[0] < rows:
                raise InputError(f"{name} has {shape[0]:,} rows in the trainer, but the vocabulary has {rows:,}")
            if (kept := min(box.bottom, rows) - box.top) > 0:
                boxes = box._replace(bottom=box.top + kept), local._replace(bottom=local.top + kept)
                trimmed.append(Patch(name, (rows, *shape[1:]), *boxes))
        return trimmed


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, dict[str, Any], str]]:
    seen = set()
    for prefix, module in model.named_modules():
        for store in (module._parameters, module._buffers):
            for key, tensor in store.items():
                if tensor is not None and key not in module._non_persistent_buffers_set and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield f"{prefix}.{key}" if prefix else key, module, store, key


def _hf_names(slot: Slot) -> list[str]:
    names = slot.mapping.hf_param
    if getattr(slot.mapping, "is_grouped_export", False):
        return _expert_names(slot, names)
    return list(names.values()) if isinstance(names, dict) else [names]


def _expert_names(slot: Slot, stacked: str) -> list[str]:
    """A checkpoint may stack all experts in one tensor. Engines take them one by one too."""
    match, expert = _STACKED.fullmatch(stacked), re.search(r"weight(\d+)$|local_experts\.(\d+)", slot.name)
    if not (match and expert) or slot.mapping.permute_dims or getattr(slot.mapping, "transpose_on_export", False):
        raise InputError(f"{stacked} stacks its experts in a way that fp8sync does not support")
    return [f"{match[1]}.{expert[1] or expert[2]}.{kind}_proj.weight" for kind in match[2].split("_")]


def _unstack(slot: Slot, exported: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ((stacked, tensor),) = exported.items()
    names = _expert_names(slot, stacked)
    return dict(zip(names, tensor.chunk(len(names)), strict=True))
