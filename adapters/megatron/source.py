"""A Megatron model as a source."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from fp8sync.adapters.checkpoint.origin import Origin
from fp8sync.adapters.fake_quantization import may_fake_quantize, refuse_fake_quantization
from fp8sync.adapters.lora import MERGED, lies_on_grid, refuse_rounded_away
from fp8sync.adapters.megatron import lora
from fp8sync.adapters.megatron.gather import ParameterGather
from fp8sync.adapters.megatron.naming import Naming, Slot
from fp8sync.adapters.megatron.probe import MappedPart
from fp8sync.adapters.megatron.sample import Samples
from fp8sync.adapters.megatron.settings import check_settings, compute_dtype_of, require_own_class
from fp8sync.adapters.megatron.storage import (
    amax_of,
    check_present,
    format_of,
    require_unswizzled,
    storage_of,
    stored,
    tensor_scales,
    values_of,
)
from fp8sync.adapters.tensors import named_tensors, place_of
from fp8sync.adapters.versions import MEGATRON_BRIDGE, MEGATRON_CORE, TRANSFORMER_ENGINE
from fp8sync.adapters.views import unless_absent
from fp8sync.adapters.watch import Watch, spread
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import (
    FP8_TENSOR,
    FP32,
    MXFP8,
    NVFP4,
    Box,
    Format,
    Recipe,
    Region,
    TensorSpec,
    dtype_name,
    matrix,
)
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.layout import BATCH, Feed, Held, Layout, Place


@dataclass(frozen=True)
class ExportTask:
    """One rectangle of a Hugging Face tensor, in the live storage of the Megatron parameter `parameter`."""

    parameter: str
    held: Held
    source: "MegatronSource"

    @property
    def name(self) -> str:
        return self.held.spec.name

    @property
    def box(self) -> Box:
        return self.held.box

    def tensors(self) -> list[torch.Tensor]:
        """Views of the data and, if it is quantized, of its scales without padding. With LoRA, a merged copy."""
        self.source._require_exchanged(self)
        indices = [plane.place.buffer for plane in self.held.planes()]
        buffers: Any = {index: self.source._buffer(index) for index in indices}
        return self.held.views(buffers)


class MegatronSource(Source):
    """This rank's shards of `model` (a module, or its chunks), named through a Megatron-Bridge `AutoBridge`.

    Make it after the model is wrapped in DDP. Iterating gives `(name, tensor)` pairs as in a checkpoint.
    LoRA adapters are merged on the way.
    `group` holds all ranks that have a part of the model, by default every rank.
    `compute_dtype` is what weights are rounded to before they are quantized, by default the forward pass's type.
    """

    @MEGATRON_BRIDGE.blamed()
    @MEGATRON_CORE.blamed()
    @TRANSFORMER_ENGINE.blamed()
    def __init__(
        self,
        model: torch.nn.Module | Sequence[torch.nn.Module],
        auto_bridge: Any,
        *,
        group: "dist.ProcessGroup | None" = None,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        for library in (MEGATRON_BRIDGE, MEGATRON_CORE, TRANSFORMER_ENGINE):
            library.warn()
        chunks = list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
        if not chunks:
            raise InputError("the model list is empty: pass the model chunks of this rank")
        self.group = dist.group.WORLD if group is None else group
        self._naming = Naming(chunks, auto_bridge)
        name = getattr(auto_bridge.hf_pretrained, "model_name_or_path", None)
        self.origin = Origin(name, getattr(self._naming.hf_config, "_commit_hash", None))
        require_own_class(self._naming.hf_config)
        check_settings(self._naming.config, auto_bridge.to_megatron_provider(load_weights=False))
        self.power_of_two = _uses_power_of_two()
        self.compute_dtype = compute_dtype_of(self._naming.config) if compute_dtype is None else compute_dtype
        recipe_of(self)  # refuses a type that weights cannot be rounded to
        self._chunks = chunks
        self._suspects = _may_fake_quantize(self._naming.models)
        refuse_fake_quantization(self._suspects)
        self._watch = Watch()
        self._layout: Layout | None = None
        with unless_absent(self.group):
            self._layout = self._plan()

    def _plan(self) -> Layout:
        """Find where each parameter goes. It asks no other rank."""
        self.tasks: list[ExportTask] = []
        self._readers: list[tuple[dict[Any, Any], Any, str | None]] = []  # by buffer: a store, key and attribute
        self._plain_buffers: list[int] = []
        self._computed: list[Slot] = []
        self._outputs: dict[tuple[str, str], torch.Tensor] = {}  # by Megatron name and Hugging Face name
        self._has_exchanged = False
        self._slots = self._naming.slots()
        self._swizzlable: list[Slot] = []  # their scales can change their order at the same address
        self._with_amax: list[Slot] = []  # in the order of their tensor scales, which are the first buffer
        self._add_tensor_scales()
        for slot in self._slots:
            if slot.wrapper is None:
                self._add(slot)
        own_tasks = len(self.tasks)
        self._adapted = dict(enumerate((slot for slot in self._slots if slot.wrapper is not None), len(self._readers)))
        self._factors: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # by LoRA layer
        for index, slot in self._adapted.items():
            self._add_adapted(slot, index)
        if not self.tasks:
            raise InputError("the model has no parameters")
        # LoRA freezes the base, so its quantized parameters need no gather.
        trained = [slot for slot in self._slots if slot.tensor.requires_grad or not self._adapted]
        quantized = {storage.format for slot in trained if (storage := storage_of(slot.tensor))}
        self._gather = ParameterGather(self._chunks, self._slots, quantized)
        self._samples = Samples([slot for slot in self._slots if slot.wrapper is None])
        self._by_wrapper = {slot.wrapper: slot for slot in self._adapted.values()}
        self._sampled = spread(list(self._by_wrapper.values()) or _trained(self._slots))
        held = [task.held for task in self.tasks]
        return Layout(
            held,
            self._buffers,
            stored(self._slots[0].tensor).device,
            self._notes(),
            strided=self._plain_buffers,
            feed=Feed(self._adapted.keys(), lambda wanted, _: self._merge(wanted), can_repeat=True),
            converted={task.name: MERGED for task in self.tasks[own_tasks:]},
            exchange=self._exchange,
            revision=self._watch.revision,
            check_quantizing=self._require_updates_to_arrive,
        )

    def _add_tensor_scales(self) -> None:
        """Make the buffer that each sync fills with the tensor scales of NVFP4 parameters, if there are any."""
        count = sum(format_of(slot.name, slot.tensor) == NVFP4 for slot in self._slots)
        device = stored(self._slots[0].tensor).device if self._slots else None
        self._tensor_scales = torch.empty(count, dtype=torch.float32, device=device)
        if count:
            self._add_buffer({"tensor scales": self._tensor_scales}, "tensor scales")

    def _add(self, slot: Slot) -> None:
        """Offer a parameter where it lies or, if that cannot be, as a copy that each sync renews."""
        format = format_of(slot.name, slot.tensor)
        if (patches := self._naming.patches(slot)) is not None:
            self._add_tasks(slot, format, patches, tuple(slot.tensor.shape), self._add_planes(slot, format))
            return
        self._computed.append(slot)
        blank = torch.zeros(slot.tensor.shape, dtype=slot.tensor.dtype, device=stored(slot.tensor).device)
        for name, tensor in self._compute(slot, blank, simulate=True).items():
            whole = matrix(tuple(tensor.shape))
            patches = self._naming.place(slot, [MappedPart(name, tuple(tensor.shape), whole, whole)])
            place = self._add_buffer(self._outputs, (slot.name, name))
            self._add_tasks(slot, Format(dtype_name(tensor.dtype)), patches, tuple(tensor.shape), [place])

    def _add_adapted(self, slot: Slot, index: int) -> None:
        """Offer a parameter that has a LoRA adapter from the fed buffer `index`, unquantized."""
        format_of(slot.name, slot.tensor)  # refuses storage that cannot be read
        patches = self._naming.patches(slot)
        if patches is None:
            raise InputError(f"{slot.name} has a LoRA adapter, and Megatron-Bridge changes its values when it exports")
        shape = tuple(slot.tensor.shape)
        format = Format(dtype_name(slot.tensor.dtype))
        self._add_tasks(slot, format, patches, shape, [Place(index, 0, matrix(shape).cols * format.itemsize)])

    def _merge(self, wanted: Collection[int]) -> Iterator[tuple[int, torch.Tensor]]:
        for index in sorted(wanted):
            slot = self._adapted[index]
            if slot.wrapper not in self._factors:
                raise InputError(
                    f"the adapter of {slot.name} has not been read: call layout().exchange() on every rank"
                )
            yield index, lora.merged(slot.name, slot.key, slot.wrapper, self._factors[slot.wrapper])

    def _add_planes(self, slot: Slot, format: Format) -> list[Place]:
        """Make buffers of a parameter's storage. Returns the place of each plane."""
        storage = storage_of(slot.tensor)
        if storage is None:
            return [self._add_buffer(slot.store, slot.key)]
        data, scales = (self._add_buffer(slot.store, slot.key, name) for name in (storage.data, storage.scales))
        if format in (MXFP8, NVFP4):
            self._swizzlable.append(slot)
        # With a stride of 0, a parameter's one scale serves all the matrices that it may be exported as.
        if format == FP8_TENSOR:
            return [data, scales._replace(stride=0)]
        if format == NVFP4:
            self._with_amax.append(slot)
            return [data, scales, Place(0, (len(self._with_amax) - 1) * FP32.itemsize, 0)]
        return [data, scales]

    def _add_buffer(self, store: dict[Any, Any], key: Any, attribute: str | None = None) -> Place:
        index = len(self._readers)
        self._readers.append((store, key, attribute))
        if attribute is None:
            self._plain_buffers.append(index)
        return place_of(self._buffer(index), index)

    def _add_tasks(
        self, slot: Slot, format: Format, patches: list[MappedPart], shape: tuple[int, ...], places: list[Place]
    ) -> None:
        """Offer the `patches` of a local tensor of this `shape`, whose planes are at `places`."""
        own = TensorSpec(slot.name, shape, format)
        whole = Held.at(Region(own, own.box), places)
        for patch in patches:
            spec = TensorSpec(patch.name, patch.shape, format.transposed() if patch.transposed else format)
            # The blocks' boundaries move along with the data.
            corner = patch.local.transposed() if patch.transposed else patch.local
            grid = spec.format.grid_at(patch.box.top - corner.top, patch.box.left - corner.left)
            held = Held.at(Region(spec, patch.box, grid), whole.part(patch.local).places, patch.transposed)
            self.tasks.append(ExportTask(slot.name, held, self))

    def _compute(self, slot: Slot, values: torch.Tensor, *, simulate: bool) -> dict[str, torch.Tensor]:
        """Run Megatron-Bridge's export of a parameter's `values`, into memory that stays where it is."""
        with torch.no_grad():
            exported = self._naming.export(slot, values, simulate=simulate)
            for name, value in exported.items():
                key = slot.name, name
                if key not in self._outputs:
                    self._outputs[key] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
                self._outputs[key].copy_(value)
        return exported

    def _notes(self) -> list[str]:
        """One line for each parameter that is copied, and for each stack of experts that is."""
        names = (slot.hf_names[0] if slot.expert else slot.name for slot in self._computed)
        return [f"{name} takes Megatron-Bridge's ordinary export, which changes it" for name in dict.fromkeys(names)]

    def _buffer(self, index: int) -> torch.Tensor:
        if index >= len(self._readers):
            return dict(self._merge([index]))[index]
        store, key, attribute = self._readers[index]
        return getattr(store[key], attribute) if attribute else store[key]

    def _buffers(self) -> Iterator[torch.Tensor]:
        return chain.from_iterable(map(self._read_batch, range(0, len(self._readers), BATCH)))

    def _read_batch(self, start: int) -> list[torch.Tensor]:
        readers = self._readers[start : start + BATCH]
        buffers = [getattr(store[key], name, None) if name else store[key] for store, key, name in readers]
        if not set(map(type, buffers)) <= {torch.Tensor, torch.nn.Parameter}:
            for slot in self._slots:
                format_of(slot.name, slot.tensor)
            if any(buffer is None or storage_of(buffer) for buffer in buffers):
                raise InputError("a parameter has changed its precision: make a new MegatronSource")
        return buffers  # type: ignore[return-value]

    @TRANSFORMER_ENGINE.blamed()
    def layout(self) -> Layout:
        """It starts no collective, and raises what would else be raised between those of `exchange`."""
        refuse_fake_quantization(self._suspects)
        if self._layout is None:
            self._layout = self._plan()
        self._gather.check()
        for slot in self._swizzlable:
            require_unswizzled(slot.name, slot.tensor)
        for slot in self._with_amax:
            amax_of(slot.name, slot.tensor)
        for slot in self._computed:
            check_present(slot.name, slot.tensor)
        for wrapper, slot in self._by_wrapper.items():
            lora.require_factors(slot.name, wrapper)
        self._samples.check()
        trained = (slot.wrapper.adapter.linear_out.weight if slot.wrapper else slot.tensor for slot in self._sampled)
        self._watch.follow(data for data in map(stored, trained) if data is not None)
        return self._layout

    @torch.no_grad()
    def _exchange(self) -> None:
        """Collective: finish the parameter gather, and then renew all that is made from the parameters."""
        if self._gather.finish():
            self._watch.excuse_writes()
        for slot in self._computed:
            self._compute(slot, values_of(slot.tensor), simulate=False)
        for wrapper, slot in self._by_wrapper.items():
            self._factors[wrapper] = lora.factors_of(slot.name, wrapper, rows=slot.tensor.shape[0])
        if self._with_amax:
            names = [slot.name for slot in self._with_amax]
            self._tensor_scales.copy_(tensor_scales(names, [slot.tensor for slot in self._with_amax]))
        self._has_exchanged = True

    def _require_exchanged(self, task: ExportTask) -> None:
        if not self._has_exchanged and any(slot.name == task.parameter for slot in self._computed + self._with_amax):
            raise InputError(f"{task.name} has not been made yet: call layout().exchange() on every rank")

    def _require_updates_to_arrive(self, formats: Mapping[str, Format], recipe: Recipe) -> None:
        """One expert stands for all that share its LoRA layer."""
        verdicts: dict[object, bool] = {}
        lost = {}
        for task in self.tasks if self._adapted else ():
            slot = self._adapted.get(task.held.data.buffer)
            format = formats.get(task.name)
            if slot is None or format is None:
                continue
            if (slot.wrapper, format) not in verdicts:
                check_present(slot.name, slot.tensor)
                base = values_of(slot.tensor).T if task.held.transposed else values_of(slot.tensor)
                verdicts[slot.wrapper, format] = lies_on_grid(base, format, recipe.power_of_two)
            if verdicts[slot.wrapper, format]:
                lost[task.name] = format
        refuse_rounded_away(lost)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return named_tensors(self.layout())

    def files(self) -> Mapping[str, bytes]:
        return self._files

    @cached_property
    def _files(self) -> Mapping[str, bytes]:
        config = json.loads(self._naming.hf_config.to_json_string())
        config.pop("quantization_config", None)
        # The provider may tie or untie the head against the config. A loader would then miss the head, or drop it.
        if self._naming.tied != _ties_head(self._naming.hf_config):
            for level in filter(None, (config, config.get("text_config"))):
                level["tie_word_embeddings"] = self._naming.tied
        return {**self.origin.files(), "config.json": json.dumps(config, indent=2).encode()}


def _trained(slots: list[Slot]) -> list[Slot]:
    """The parameters that a step is likeliest to change. A norm's values are too large to."""
    return [slot for slot in slots if slot.tensor.requires_grad and slot.tensor.dim() > 1] or slots


def _may_fake_quantize(models: Sequence[torch.nn.Module]) -> list[tuple[str, torch.nn.Module]]:
    """The layers whose class, or a child's, suggests it."""
    return [
        (name, layer)
        for model in models
        for name, layer in model.named_modules()
        if any(may_fake_quantize(type(each).__name__) for each in (layer, *layer.children()))
    ]


def _ties_head(hf_config: Any) -> bool:
    in_text_config = getattr(hf_config.get_text_config(), "tie_word_embeddings", False)
    return bool(getattr(hf_config, "tie_word_embeddings", in_text_config))


def _uses_power_of_two() -> bool:
    from transformer_engine.common.recipe import Float8BlockScaling

    return bool(Float8BlockScaling().fp8_quant_fwd_weight.power_2_scale)
