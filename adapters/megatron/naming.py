"""Each local parameter with its Megatron-Bridge mapping. Unlike Bridge's task builder, this asks no other rank."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.megatron import lora
from fp8sync.adapters.megatron.experts import Expert
from fp8sync.adapters.megatron.probe import MappedPart, confined, probe
from fp8sync.adapters.megatron.rearranged import Rearranged, find_mapping, hf_names
from fp8sync.bridge.errors import InputError, some

_VOCABULARY = ("word_embeddings.weight", "output_layer.weight")
_MODEL_PARTS = ("embedding", "decoder", "output_layer", "mtp")  # what makes a Megatron language model's logits
_TOP_MODULE = re.compile(r"(?:.*language_model\.)?([^.]*)")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)|\d+$")  # a layer's or an expert's number
_WEIGHT = re.compile(r"weight\d*")  # a grouped layer has one for each expert
_HEAD_SETTINGS = ("num_attention_heads", "num_query_groups", "kv_channels")


class LocalParameter(NamedTuple):
    """A parameter or persistent buffer, under its name on this rank."""

    name: str
    store: dict[str, Any]
    key: str
    module: torch.nn.Module
    parent: torch.nn.Module
    wrapper: Any = None  # the LoRA layer that adapts it


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a parameter or buffer. Reading it anew follows one that has been replaced."""

    name: str  # with global layer and expert numbers
    store: dict[str, Any]
    key: str
    module: torch.nn.Module
    mapping: Any
    expert: Expert | None = None  # if the checkpoint stacks it with others
    wrapper: Any = None  # the LoRA layer that adapts it

    @property
    def tensor(self) -> Any:
        return self.store[self.key]

    @property
    def hf_names(self) -> list[str]:
        if self.expert is not None and self.expert.single_names:
            return self.expert.single_names
        return hf_names(self.mapping)


class Naming:
    """Names this rank's parameters, and learns which rectangles of Hugging Face tensors they are."""

    def __init__(self, chunks: Sequence[torch.nn.Module], auto_bridge: Any) -> None:
        from megatron.core.utils import unwrap_model

        self.models = unwrap_model(list(chunks))
        language_model = _language_model(self.models[0])
        self.config = language_model.config
        self.tied: bool = language_model.share_embeddings_and_output_weights  # the forward pass ignores the config's
        self._groups = language_model.pg_collection
        pretrained = auto_bridge.hf_pretrained
        self.hf_config = getattr(pretrained, "config", pretrained)
        self._bridge = auto_bridge._model_bridge
        self._bridge.hf_pretrained = pretrained
        self._bridge.hf_config = self.hf_config
        self._patches: dict[object, tuple[list[str], list[MappedPart] | None]] = {}

    def slots(self) -> list[Slot]:
        """Every parameter and persistent buffer, except a tied head."""
        from megatron.bridge.models.conversion.model_bridge import _megatron_local_name_to_global

        registry = self._bridge.mapping_registry()
        slots = []
        unmapped = {}
        for stage, model in enumerate(self.models):
            head = getattr(_language_model(model), "output_layer", None) if self.tied else None
            if head is not None and lora.is_wrapper(head):
                raise InputError("output_layer has a LoRA adapter, but is tied to the embedding: untie them")
            for entry in stored_tensors(model):
                if self.tied and entry.name.endswith("output_layer.weight"):
                    continue
                name = entry.name
                if _top_module(name)[1] in _MODEL_PARTS or registry.megatron_to_hf_lookup(name) is not None:
                    name = _megatron_local_name_to_global(self.models, self.config, name, stage)
                mapping = find_mapping(registry, name, entry.store[entry.key], entry.parent)
                if mapping is None:
                    unmapped[name] = entry
                else:
                    expert = self._expert(name, mapping)
                    slots.append(Slot(name, entry.store, entry.key, entry.module, mapping, expert, entry.wrapper))
        return slots + _trainers_own(unmapped, slots)

    def _expert(self, name: str, mapping: Any) -> Expert | None:
        if isinstance(mapping, Rearranged):
            mapping = mapping.inner
        if not getattr(mapping, "is_grouped_export", False):
            return None
        return Expert(name, mapping, self.config.num_moe_experts)

    def export(self, slot: Slot, tensor: torch.Tensor, *, simulate: bool) -> dict[str, torch.Tensor]:
        """Megatron-Bridge's ordinary export of one parameter. Unless simulated, collective over its TP group."""
        if not hasattr(slot.module, "config"):  # mappings look for it there, and Bridge sets it likewise
            slot.module.config = self.models[0].config
        with confined(self._groups, simulate=simulate):
            exported = slot.mapping.megatron_to_hf(tensor, slot.module)
        if not exported:
            raise InputError(f"Megatron-Bridge exports {slot.name} only together with another parameter")
        if slot.expert is not None:
            return slot.expert.finish_export(exported)
        return self._family_hook(slot, exported)

    def _family_hook(self, slot: Slot, exported: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the family's bridge does after the mapping: it may drop, repeat or rearrange tensors."""
        from megatron.bridge.models.conversion.model_bridge import WeightConversionTask

        # Given no type, some families would pack the weights into their checkpoint's 4-bit format.
        # Megatron-Bridge 0.5 has no such field.
        typed = {"weight_dtype": slot.tensor.dtype} if hasattr(WeightConversionTask, "weight_dtype") else {}
        task = WeightConversionTask(slot.name, slot.name, slot.mapping, megatron_module=slot.module, **typed)
        return self._bridge.maybe_modify_converted_hf_weight(task, exported, {})

    def patches(self, slot: Slot) -> list[MappedPart] | None:
        """The rectangles of a parameter, or None if it must be exported on each sync.

        Parameters that differ only in their layer and expert numbers are probed once.
        """
        names = slot.hf_names
        kind = self._kind(slot, names)
        known_names, patches = self._patches.get(kind, (None, None))
        if known_names is None or not {patch.name for patch in patches or ()} <= set(known_names):
            shape = tuple(slot.tensor.shape)
            patches = probe(lambda indices: self.export(slot, indices, simulate=True), shape, slot.mapping)
            known_names = names
            self._patches[kind] = names, patches
        if patches is None:
            return None
        rename = dict(zip(known_names, names, strict=True))
        return self.place(slot, [MappedPart(rename.get(patch.name, patch.name), *patch[1:]) for patch in patches])

    def _kind(self, slot: Slot, names: list[str]) -> object:
        """All that decides where a parameter's elements go."""
        kind = type(slot.mapping), type(slot.module), _INDEX.sub("", slot.name), slot.tensor.shape
        if len(names) == 1 or ".experts." in slot.name:
            return kind
        # Layers may differ in their heads, and in which of query, key and value the checkpoint has.
        config = getattr(slot.module, "config", None)
        heads = tuple(getattr(config, setting, None) for setting in _HEAD_SETTINGS)
        kept = self._family_hook(slot, dict.fromkeys(names, torch.empty(0, 0)))
        return kind, heads, tuple(name in kept for name in names)

    def place(self, slot: Slot, patches: list[MappedPart]) -> list[MappedPart]:
        """Patches of what `export` gives, as patches of the checkpoint's tensors."""
        if slot.expert is not None:
            return [slot.expert.place(patch) for patch in patches]
        if slot.name.endswith(_VOCABULARY):
            return self._trim_vocabulary(patches)
        return patches

    def _trim_vocabulary(self, patches: list[MappedPart]) -> list[MappedPart]:
        rows = self.hf_config.get_text_config().vocab_size
        trimmed = []
        for name, shape, box, local, _ in patches:
            if shape[0] < rows:
                raise InputError(f"{name} has {shape[0]:,} rows in the trainer, but the vocabulary has {rows:,}")
            if (kept := min(box.bottom, rows) - box.top) > 0:
                boxes = box._replace(bottom=box.top + kept), local._replace(bottom=local.top + kept)
                trimmed.append(MappedPart(name, (rows, *shape[1:]), *boxes))
        return trimmed


def stored_tensors(model: torch.nn.Module) -> Iterator[LocalParameter]:
    """Each parameter and persistent buffer of `model` once, under the name that it had before any LoRA layer came."""
    modules = dict(model.named_modules())
    seen = set()
    for prefix, module in modules.items():
        if lora.is_wrapper(module):
            lora.require_mergeable(prefix, module)
            seen |= set(map(id, module.adapter.parameters()))  # type: ignore[union-attr]
        wrapper = None
        if prefix.endswith(f".{lora.WRAPPED}"):
            prefix = prefix.removesuffix(f".{lora.WRAPPED}")
            wrapper = modules[prefix]
        parent = modules[prefix.rpartition(".")[0]]
        for store in (module._parameters, module._buffers):
            for key, tensor in store.items():
                if tensor is not None and key not in module._non_persistent_buffers_set and id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = f"{prefix}.{key}" if prefix else key
                    yield LocalParameter(name, store, key, module, parent, wrapper if _WEIGHT.fullmatch(key) else None)


def _language_model(model: torch.nn.Module) -> Any:
    """The model itself, or the text half of one that also sees or hears."""
    from megatron.core.models.common.language_module.language_module import LanguageModule

    for module in model.modules():
        if isinstance(module, LanguageModule):
            return module
    raise InputError(f"{type(model).__name__} holds no Megatron language model on this rank")


def _top_module(name: str) -> tuple[str, str]:
    """The path and the name of the child of the model, or of its text half, that a parameter is in."""
    match = _TOP_MODULE.match(name)
    assert match is not None
    return match[0], match[1]


def _trainers_own(unmapped: dict[str, LocalParameter], mapped: list[Slot]) -> list[Slot]:
    """Slots for what only the trainer has, such as a value head. They keep their Megatron names.

    A tensor inside a module that the engine has too is refused: the trainer computes with it, and the engine cannot.
    """
    from megatron.bridge.models.conversion import param_mapping

    if not unmapped:
        return []
    served = {_top_module(slot.name)[0] for slot in mapped}
    needed = [name for name in unmapped if _top_module(name)[0] in served or _top_module(name)[1] in _MODEL_PARTS]
    if needed:
        raise InputError(
            f"Megatron-Bridge has no Hugging Face name for {some(needed)}, so no engine would compute as the trainer "
            "does: turn off the setting that adds it, or give the family's bridge a mapping for it"
        )
    slots = []
    for name, entry in unmapped.items():
        tensor = entry.store[entry.key]
        if not getattr(tensor, "tensor_model_parallel", False):
            mapping = param_mapping.ReplicatedMapping(name, name)
        elif tensor.partition_dim == 0:
            mapping = param_mapping.ColumnParallelMapping(name, name)
        else:
            mapping = param_mapping.RowParallelMapping(name, name)
        slots.append(Slot(name, entry.store, entry.key, entry.module, mapping, wrapper=entry.wrapper))
    return slots
