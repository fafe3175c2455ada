"""A Megatron model as a source."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from fp8sync.adapters.checkpoint.reader import side_files
from fp8sync.adapters.megatron.naming import Naming, Slot
from fp8sync.adapters.megatron.probe import Patch
from fp8sync.adapters.megatron.storage import DATA, SCALES, format_of
from fp8sync.adapters.tensors import named_tensors, place_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, BLOCK, Box, Format, TensorSpec, dtype_name, matrix
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import BATCH, Held, Layout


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
        """Views of the data and, if it is FP8, of `scale_inv` without its padding."""
        planes = self.held.planes()
        buffers: Any = {plane.place.buffer: self.source._buffer(plane.place.buffer) for plane in planes}
        return [plane.view(buffers) for plane in planes]


class MegatronSource(Source):
    """This rank's shards of `model` (a module, or its chunks), named through a Megatron-Bridge `AutoBridge`.

    Make it after the model is wrapped in DDP. Iterating gives `(name, tensor)` pairs as in a checkpoint.
    `group` holds all ranks that have a part of the model, by default every rank.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sequence[torch.nn.Module],
        auto_bridge: Any,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._chunks = list(model) if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
        if not self._chunks:
            raise InputError("the model list is empty: pass the model chunks of this rank")
        self.group = dist.group.WORLD if group is None else group
        self._naming, self._pretrained = Naming(self._chunks, auto_bridge), auto_bridge.hf_pretrained
        self.tasks: list[ExportTask] = []
        self._readers: list[tuple[dict[str, Any], str, str | None]] = []  # by buffer: a store, key and attribute
        self._slots: list[Slot] = []
        self._computed: list[Slot] = []
        self._outputs: dict[str, torch.Tensor] = {}
        for slot in self._naming.slots():
            self._add(slot)
        if not self.tasks:
            raise InputError("the model has no parameters")
        self._check_training_setup()
        self.power_of_two = _uses_power_of_two()
        notes = [f"{slot.name} takes Megatron-Bridge's ordinary export, which changes it" for slot in self._computed]
        device = self._buffer(0).device
        self._layout = Layout([task.held for task in self.tasks], self._buffers, device, notes)

    def _add(self, slot: Slot) -> None:
        format = format_of(slot.name, slot.tensor)
        self._slots.append(slot)
        if (patches := self._naming.patches(slot)) is not None:
            attributes = (DATA, SCALES) if format.block else (None,)
            self._add_patches(slot, format, patches, [(slot.store, slot.key, name) for name in attributes])
            return
        self._computed.append(slot)
        for name, tensor in self._compute(slot).items():
            whole = matrix(tuple(tensor.shape))
            patch = Patch(name, tuple(tensor.shape), whole, whole)
            self._add_patches(slot, Format(dtype_name(tensor.dtype)), [patch], [(self._outputs, name, None)])

    def _add_patches(self, slot: Slot, format: Format, patches: list[Patch], readers: list[Any]) -> None:
        first = len(self._readers)
        self._readers += readers
        data, *scales = (place_of(self._buffer(index), index) for index in range(first, len(self._readers)))
        whole = matrix(tuple(self._buffer(first).shape))
        for name, shape, box, local in patches:
            spec = TensorSpec(name, shape, format)
            part = Held(spec, whole, data, scales[0] if scales else None).part(local)
            grid = ((box.top - local.top) % BLOCK, (box.left - local.left) % BLOCK) if format.block else ALIGNED
            self.tasks.append(ExportTask(slot.name, Held(spec, box, part.data, part.scale, grid), self))

    def _compute(self, slot: Slot) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            tensor = slot.tensor.dequantize() if hasattr(slot.tensor, DATA) else slot.tensor.detach()
            exported = self._naming.export(slot, tensor, simulate=False)
            for name, value in exported.items():
                if name not in self._outputs:
                    self._outputs[name] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
                self._outputs[name].copy_(value)
        return exported

    def _check_training_setup(self) -> None:
        quantized = any(task.held.spec.format.block for task in self.tasks)
        for config in filter(None, (getattr(chunk, "ddp_config", None) for chunk in self._chunks)):
            if getattr(config, "use_megatron_fsdp", False):
                raise InputError("Megatron-FSDP is not supported: its local tensors are not tensor-parallel shards")
            if quantized and config.use_distributed_optimizer and not config.fp8_param_gather:
                raise InputError(
                    "with fp8_param=True and fp8_param_gather=False the optimizer never changes the FP8 weights: "
                    "set fp8_param_gather=True in DistributedDataParallelConfig"
                )
            if quantized and config.reuse_grad_buf_for_mxfp8_param_ag:
                raise InputError("reuse_grad_buf_for_mxfp8_param_ag is for MXFP8: turn it off for blockwise FP8")

    def _buffer(self, index: int) -> torch.Tensor:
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
            if any(buffer is None or hasattr(buffer, DATA) for buffer in buffers):
                raise InputError("a parameter has changed its precision: make a new MegatronSource")
        return buffers  # type: ignore[return-value]

    def layout(self) -> Layout:
        for chunk in self._chunks:
            # Until the gather, a step has changed all scales but only this rank's slice of the bytes.
            if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
                chunk.start_param_sync(force_sync=True)  # type: ignore[operator]
        for slot in self._computed:
            self._compute(slot)
        return self._layout

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return named_tensors(self.layout())

    def files(self) -> Mapping[str, bytes]:
        return self._files

    @cached_property
    def _files(self) -> Mapping[str, bytes]:
        config = json.loads(self._naming.hf_config.to_json_string())
        config.pop("quantization_config", None)
        folder = getattr(self._pretrained, "model_name_or_path", None)
        return {**side_files(folder), "config.json": json.dumps(config, indent=2).encode()}


def _uses_power_of_two() -> bool:
    from transformer_engine.common.recipe import Float8BlockScaling

    return bool(Float8BlockScaling().fp8_quant_fwd_weight.power_2_scale)
