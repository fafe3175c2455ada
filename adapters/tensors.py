"""Plain tensors on either end: a dict as a source, and a callback as a sink."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from fp8sync.adapters.schemes import Stored, pair
from fp8sync.adapters.views import Shard, indexed_device, is_rowwise, layout_of, named_tensors, place_of, require_plain
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Region, TensorSpec, dtype_name
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Sink, Source
from fp8sync.bridge.layout import Arena, Layout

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


def shards_of(tensors: Mapping[str, torch.Tensor]) -> list[Shard]:
    """Whole tensors under checkpoint names: an FP8 `X.weight` comes with its `X.weight_scale_inv`."""
    for name, tensor in tensors.items():
        require_plain(name, tensor)
    specs = pair({name: Stored(tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items()})
    scales = {spec.name: tensors[spec.name + spec.scale_suffix] for spec in specs if spec.format.block}
    return [Shard(Region(spec, spec.box), tensors[spec.name], scales.get(spec.name)) for spec in specs]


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
        self._layout = layout_of(shards_of(self.tensors))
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
    """Writes in place into one rank's shards, for engines that have no adapter."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._layout = layout_of(shards, writable=True)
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
        layout = whole_tensors(offered, self.device)
        self._tensors = dict(named_tensors(layout))
        return layout

    def commit(self, version: int) -> None:
        self._callback(version, dict(self._tensors))
        super().commit(version)


def whole_tensors(specs: Sequence[TensorSpec], device: torch.device) -> Layout:
    """New memory for all of each tensor."""
    arena = Arena(0)
    held = [arena.hold(Region(spec, spec.box)) for spec in specs]
    require_memory(arena.size, device, "the model")
    buffers = [arena.allocate(device)]
    return Layout(held, lambda: buffers, device)
