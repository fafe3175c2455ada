"""Weights that ranks share as runs of elements: FSDP1's, DeepSpeed ZeRO-3's, and FSDP2's rows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Module

from fp8sync.adapters.module.placements import cuts_of
from fp8sync.adapters.views import AbsentError
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ceil_div


@dataclass(eq=False)
class FlatShard:
    """This rank's run of a flattened tensor. The ranks of `group` each have `room` elements of one long buffer."""

    shape: torch.Size
    local: torch.Tensor  # of one dimension
    group: dist.ProcessGroup
    room: int
    offset: int = 0  # where the tensor starts in that buffer

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    def cut(self, rank: int) -> int:
        """How many of the tensor's elements the ranks below `rank` hold."""
        return min(max(rank * self.room - self.offset, 0), self.shape.numel())

    @property
    def span(self) -> range:
        """The elements that this rank holds."""
        rank = self.group.rank()
        return range(self.cut(rank), self.cut(rank + 1))


def has_no_storage(tensor: torch.Tensor) -> bool:
    """Whether an offload has freed the memory behind the tensor's elements."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def _from_buffer(
    name: str, shape: torch.Size, buffer: torch.Tensor, group: dist.ProcessGroup | None, offset: int = 0
) -> torch.Tensor | FlatShard:
    """A tensor, from this rank's part of the long buffer that it lies in. With no `group`, that part is all."""
    if has_no_storage(buffer):
        raise AbsentError(f"{name} has storage that has been freed: load the weights back before syncing")
    room = buffer.numel()
    if offset + shape.numel() > room * (group.size() if group else 1):
        raise AbsentError(f"{name} is not all in memory: load the weights back before syncing")
    if group is None or group.size() == 1:
        return buffer.detach()[offset : offset + shape.numel()].view(shape)
    shard = FlatShard(shape, buffer, group, room, offset)
    start = shard.span.start + offset - group.rank() * room if shard.span else 0
    shard.local = buffer.detach()[start : start + len(shard.span)]
    return shard


def of_zero3(name: str, parameter: Any) -> torch.Tensor | FlatShard:
    """The partition that DeepSpeed's optimizer updates."""
    partition = parameter.ds_tensor
    if partition.dtype != parameter.dtype or hasattr(parameter, "comm"):
        raise InputError(f"{name} is held by ZeRO-3 with quantized weights or MiCS, whose shards fp8sync cannot read")
    if partition.numel() != partition.ds_numel:
        raise InputError(f"{name} is offloaded to NVMe by ZeRO-3: keep the parameters on the GPU or the host")
    return _from_buffer(name, parameter.ds_shape, partition, parameter.ds_process_group)


def of_fsdp1(unit: Any) -> Iterator[tuple[Module, str, torch.Tensor | FlatShard]]:
    """Each parameter that one FSDP1 wrapper has flattened, with its module and its name there."""
    handle = unit._handle
    if handle is None:
        return
    flat = handle.flat_param
    # From the first forward pass on, the parameter is the gathered buffer at times.
    buffer = getattr(flat, "_local_shard", flat)
    group = handle.process_group if handle.uses_sharded_strategy else None
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    offsets = [start for start, is_padding in zip(starts, flat._is_padding_mask, strict=False) if not is_padding]
    weights = {}
    for index, (info, shape, offset) in enumerate(zip(flat._param_infos, flat._shapes, offsets, strict=True)):
        name = f"{info.module_name}.{info.param_name}".lstrip(".")
        if not flat._contiguities[index]:
            raise InputError(f"{name} was not contiguous when FSDP1 flattened it")
        weight = _from_buffer(name, shape, buffer, group, offset)
        if flat._params is not None and flat.data_ptr() == buffer.data_ptr():
            _require_in_place(name, flat._params[index], weight)
        weights[info.module, info.param_name] = weight
        yield info.module, info.param_name, weight
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, weights[tied.prim_module, tied.prim_param_name]


def _require_in_place(name: str, original: torch.Tensor, weight: torch.Tensor | FlatShard) -> None:
    """With `use_orig_params`, a parameter that was given other memory reaches the flat buffer only later."""
    local = weight.local if isinstance(weight, FlatShard) else weight
    if local.numel() and original.data_ptr() != local.data_ptr():
        raise AbsentError(f"{name} has left FSDP1's flat buffer: change it in place, or run a forward pass first")


def of_rows(tensor: torch.Tensor) -> FlatShard | None:
    """A DTensor that is cut along its first dimension alone, in the order of the ranks. None for any other tensor."""
    if not isinstance(tensor, DTensor):
        return None
    mesh = tensor.device_mesh
    cuts = cuts_of(tensor)
    if [(type(each), each.dim) for each in cuts.values()] != [(Shard, 0)]:
        return None
    (axis,) = cuts
    if (mesh.mesh.diff(dim=axis) < 0).any():
        return None
    room = ceil_div(tensor.shape[0], mesh.size(axis)) * math.prod(tensor.shape[1:])
    return FlatShard(tensor.shape, tensor._local_tensor.detach().reshape(-1), mesh.get_group(axis), room)


def as_flat(stored: torch.Tensor | FlatShard) -> FlatShard | None:
    """None unless the ranks share `stored` as runs of elements."""
    if not stored.shape.numel():
        return None
    return stored if isinstance(stored, FlatShard) else of_rows(stored)


def present(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, unless its storage is gone: torch would crash on reading that."""
    if has_no_storage(tensor):
        raise AbsentError(f"the storage of {name} has been freed: load the weights back before syncing")
    return tensor
