"""Plain tensors on either end: a dict as a source, and a callback as a sink."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from fp8sync.adapters.schemes import Stored, pair
from fp8sync.adapters.views import (
    Shard,
    indexed_device,
    is_rowwise,
    layout_of,
    layout_of_files,
    named_tensors,
    place_of,
    require_plain,
)
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Region, TensorSpec, dtype_name
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Sink, Source
from fp8sync.bridge.layout import Arena, Held, Layout

__all__ = [
    "CallbackSink",
    "Shard",
    "ShardSink",
    "ShardSource",
    "TensorSource",
    "is_rowwise",
    "layout_of",
    "named_tensors",
    "place_of",
    "require_memory",
    "shards_of",
    "whole_tensors",
]


def _specs_of(tensors: Mapping[str, torch.Tensor]) -> list[TensorSpec]:
    for name, tensor in tensors.items():
        require_plain(name, tensor)
    return pair({name: Stored(tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items()})


def shards_of(tensors: Mapping[str, torch.Tensor]) -> list[Shard]:
    """Whole tensors under checkpoint names: a quantized `X.weight` comes with its scales."""
    shards = []
    for spec in _specs_of(tensors):
        if spec.format.columnwise:
            raise InputError(f"{spec.name} is stored transposed, which a shard cannot be")
        shards.append(Shard(Region(spec, spec.box), *(tensors[each.name] for each in spec.file_tensors)))
    return shards


class TensorSource(Source):
    """A dict of named tensors on one device, read again on every sync: change them in place, or replace them.

    With `group`, each of its ranks gives the tensors that it has, and ranks that have the same ones share the sending.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        *,
        group: "dist.ProcessGroup | None" = None,
        files: Mapping[str, bytes] | None = None,
        power_of_two: bool = True,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        self.tensors = tensors
        self.group = group
        self.power_of_two = power_of_two
        self.compute_dtype = compute_dtype
        self._files = files or {}
        self._read()

    def _read(self) -> None:
        self._layout = layout_of_files(_specs_of(self.tensors), self.tensors)
        self._names = list(self.tensors)
        self._values = list(self.tensors.values())

    def _is_as_read(self) -> bool:
        """Whether the dict still holds the same tensor objects under the same names."""
        return list(self.tensors) == self._names and all(map(operator.is_, self.tensors.values(), self._values))

    def layout(self) -> Layout:
        if not self._is_as_read():
            self._read()
        return self._layout

    def files(self) -> Mapping[str, bytes]:
        return self._files


class ShardSource(Source):
    """One rank's shards, for trainers that have no adapter."""

    def __init__(
        self,
        shards: Sequence[Shard],
        *,
        group: "dist.ProcessGroup | None" = None,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        self._layout = layout_of(shards)
        self.group = group
        self.compute_dtype = compute_dtype

    def layout(self) -> Layout:
        return self._layout


class ShardSink(Sink):
    """Writes in place into one rank's shards, for engines that have no adapter. `fused` is as in `Layout`."""

    def __init__(self, shards: Sequence[Shard], *, fused: Iterable[Sequence[str]] = ()) -> None:
        self._layout = layout_of(shards, writable=True, fused=fused)
        self.device = self._layout.device

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        return self._layout


def require_memory(size: int, device: torch.device, what: str) -> None:
    """Raise if `size` bytes cannot possibly fit on `device`. Passing does not promise that they will."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        room = free + torch.cuda.memory_reserved(device)
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > room:
        raise InputError(f"{what} needs {size / 1e9:,.1f} GB on {device}, which has {room / 1e9:,.1f} GB")


class CallbackSink(Sink):
    """Calls `callback(version, tensors)` with each whole, verified version. If that raises, the sync fails.

    The tensors are written again by the next sync: clone what you keep.
    """

    def __init__(
        self, callback: Callable[[int, dict[str, torch.Tensor]], object], *, device: torch.device | str = "cpu"
    ) -> None:
        self._callback = callback
        self.device = indexed_device(device)

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        layout, self._tensors = allocate_as_in_files(offered, self.device)
        return layout

    def commit(self, version: int) -> None:
        self._callback(version, dict(self._tensors))
        super().commit(version)


def whole_tensors(specs: Sequence[TensorSpec], device: torch.device) -> Layout:
    """New memory for all of each tensor."""
    layout, _ = allocate_as_in_files(specs, device)
    return layout


def allocate_as_in_files(specs: Sequence[TensorSpec], device: torch.device) -> tuple[Layout, dict[str, torch.Tensor]]:
    """New memory for all of each tensor, as a layout and as the tensors that a checkpoint would list."""
    arena = Arena(0)
    offsets = {each: arena.place(1, each.nbytes).offset for spec in specs for each in spec.file_tensors}
    require_memory(arena.size, device, "the model")
    buffer = arena.allocate(device)
    held = [
        part for spec in specs for part in Held.as_in_files(spec, [(0, offsets[each]) for each in spec.file_tensors])
    ]
    tensors = {
        each.name: buffer[offset : offset + each.nbytes].view(each.torch_dtype).view(each.shape)
        for each, offset in offsets.items()
    }
    return Layout(held, lambda: [buffer], device), tensors
