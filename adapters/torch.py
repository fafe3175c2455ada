"""A plain torch, transformers or FSDP2 model as a source."""

import re
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

from fp8sync.adapters.checkpoint.reader import side_files
from fp8sync.adapters.pairing import Stored, pair
from fp8sync.adapters.tensors import is_rowwise, place_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK, Box, TensorSpec, dtype_name, matrix
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import Held, Layout

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


class ModuleSource(Source):
    """The parameters and persistent buffers of `model`, under their `state_dict` names.

    With FSDP2 or tensor parallelism each rank sends its own DTensor shards. Tied weights go once, and experts
    that transformers stacks go under the per-expert names of a checkpoint. `group` defaults to all ranks if the
    model has DTensors; pass it for DDP.
    """

    def __init__(
        self, model: torch.nn.Module, *, group: "dist.ProcessGroup | None" = None, power_of_two: bool = True
    ) -> None:
        self.model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        self.power_of_two = power_of_two
        self._signature: object = None
        self.layout()
        sharded = any(isinstance(tensor, dtensor.DTensor) for tensor in self._state().values())
        self.group = dist.group.WORLD if group is None and sharded else group

    def _state(self) -> dict[str, torch.Tensor]:
        """FSDP2 puts its shards back for `state_dict`, whatever the last forward pass left gathered."""
        state: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and not name.endswith("_extra_state"):
                state.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
        return dict(state.values())

    def layout(self) -> Layout:
        state = self._state()
        with torch.no_grad():
            local = {name: _local(name, tensor) for name, tensor in state.items()}
        self._buffers = list(local.values())
        signature = [(name, t.shape, t.stride(), t.dtype, t.device) for name, t in local.items()]
        if signature != self._signature:
            self._layout, self._signature = self._describe(state, local), signature
        return self._layout

    def _describe(self, state: Mapping[str, torch.Tensor], local: Mapping[str, torch.Tensor]) -> Layout:
        if not state:
            raise InputError("the model has no parameters")
        places = {name: place_of(tensor, index) for index, (name, tensor) in enumerate(local.items())}
        hidden = getattr(getattr(self.model, "config", None), "hidden_size", None)
        held: list[Held] = []
        for spec in pair({name: Stored(tuple(t.shape), dtype_name(t.dtype)) for name, t in state.items()}):
            box = _box(spec, state[spec.name], local[spec.name])
            if spec.format.block and box != spec.box:
                raise InputError(f"{spec.name} is FP8 and sharded: only unquantized DTensors are supported")
            scale = places[spec.name + spec.scale_suffix] if spec.format.block else None
            held += _unstack(Held(spec, box, places[spec.name], scale), hidden)
        return Layout(held, self._take_buffers, self._buffers[0].device)

    def _take_buffers(self) -> list[torch.Tensor]:
        """Hands them over, so that none stays alive here when the trainer frees it."""
        if not self._buffers:
            self.layout()
        buffers, self._buffers = self._buffers, []
        return buffers

    def files(self) -> Mapping[str, bytes]:
        config = getattr(self.model, "config", None)
        if config is None or not hasattr(config, "to_json_string"):
            return {}
        return {**side_files(config.name_or_path), "config.json": config.to_json_string().encode()}


def _local(name: str, tensor: torch.Tensor) -> torch.Tensor:
    local = tensor.to_local() if isinstance(tensor, dtensor.DTensor) else tensor
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise InputError(f"{name} is a {type(local).__name__}, whose storage fp8sync cannot read")
    return local.detach() if is_rowwise(local) else local.detach().contiguous()


def _box(spec: TensorSpec, tensor: torch.Tensor, local: torch.Tensor) -> Box:
    if not isinstance(tensor, dtensor.DTensor):
        return spec.box
    if not all(type(p) in (dtensor.Shard, dtensor.Replicate) for p in tensor.placements):
        raise InputError(f"{spec.name} is placed as {tensor.placements}; only Shard and Replicate are supported")
    (chunk,) = tensor.__create_chunk_list__()
    if tuple(local.shape[1:-1]) != spec.shape[1:-1]:
        raise InputError(f"{spec.name} is sharded along a middle dimension")
    size = matrix(tuple(local.shape))
    top = chunk.offsets[0] * (spec.box.rows // spec.shape[0]) if len(spec.shape) > 1 else 0
    left = chunk.offsets[-1] if spec.shape else 0
    return Box(top, left, top + size.rows, left + size.cols)


def _unstack(held: Held, hidden: int | None) -> Iterator[Held]:
    """`experts.gate_up_proj` [experts, 2 * width, hidden] as each expert's `gate_proj` and `up_proj`, and so on."""
    match, shape = _STACKED.fullmatch(held.spec.name), held.spec.shape
    if match is None or len(shape) != 3 or shape[2 if match[2] == "gate_up" else 1] != hidden:
        yield held
        return
    kinds = match[2].split("_")
    rows = shape[1] // len(kinds)
    for index in range(shape[0] * len(kinds)):
        if box := held.box.overlap(Box(index * rows, 0, (index + 1) * rows, shape[2])):
            name = f"{match[1]}.{index // len(kinds)}.{kinds[index % len(kinds)]}_proj.weight"
            spec, top = TensorSpec(name, (rows, shape[2]), held.spec.format), index * rows
            part, own = held.part(box), Box(box.top - top, box.left, box.bottom - top, box.right)
            yield Held(spec, own, part.data, part.scale, (-top % BLOCK if spec.format.block else 0, 0))
