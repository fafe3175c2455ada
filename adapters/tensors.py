"""Plain tensors on either end: a dict as a source, and a callback as a sink."""

import itertools
import math
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8sync.adapters.schemes import Stored, pair
from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.formats import ALIGNED, BLOCK, DTYPES, Region, TensorSpec, dtype_name, matrix
from fp8sync.bridge.interfaces import Pulse, Sink, Source
from fp8sync.bridge.layout import Arena, Held, Layout, Place


class Shard(NamedTuple):
    """One rank's part of a tensor: `data` and, if that is FP8, its `scale`, whose blocks start at its corner."""

    region: Region
    data: torch.Tensor
    scale: torch.Tensor | None = None

    @classmethod
    def empty(cls, region: Region, device: torch.device) -> "Shard":
        format, box, scales = region.spec.format, region.box, region.box.scales(region.grid)
        data = torch.empty(box.rows, box.cols, dtype=DTYPES[format.dtype], device=device)
        if format.scale is None:
            return cls(region, data)
        return cls(region, data, torch.empty(scales.rows, scales.cols, dtype=DTYPES[format.scale], device=device))


def is_rowwise(tensor: torch.Tensor) -> bool:
    """Whether the kernels can address `tensor` as rows of adjacent elements."""
    return tensor.is_contiguous() or (tensor.dim() == 2 and tensor.stride(1) == 1)


def place_of(tensor: torch.Tensor, buffer: int) -> Place:
    """The place of `tensor`, or of a contiguous copy if it is not rowwise, as a layout's buffer."""
    strided = not tensor.is_contiguous() and is_rowwise(tensor)
    return Place(buffer, 0, (tensor.stride(0) if strided else matrix(tensor.shape).cols) * tensor.element_size())


def layout_of(shards: Sequence[Shard], *, writable: bool = False) -> Layout:
    """The layout of tensors that the caller owns. Unless `writable`, any that is not rowwise is copied on each sync."""
    tensors: list[torch.Tensor] = []
    held = []
    for region, data, scale in shards:
        _check_shard(region, data, scale)
        places = [place_of(tensor, len(tensors) + i) for i, tensor in enumerate((data, scale)) if tensor is not None]
        tensors += [data] if scale is None else [data, scale]
        held.append(Held(region.spec, region.box, places[0], None if scale is None else places[1], region.grid))
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise InputError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}: put them on one device")
    awkward = [index for index, tensor in enumerate(tensors) if not is_rowwise(tensor)]
    if awkward and writable:
        raise InputError("a tensor to be written in place must have adjacent elements in each row")

    def buffers() -> list[torch.Tensor]:
        current = tensors.copy()
        for index in awkward:
            current[index] = tensors[index].contiguous()
        return current

    return Layout(held, buffers, devices.pop() if devices else torch.device("cpu"))


def _check_shard(region: Region, data: torch.Tensor, scale: torch.Tensor | None) -> None:
    format, box, scales = region.spec.format, region.box, region.box.scales(region.grid)
    due = [(box.rows, box.cols, format.dtype)] + [(scales.rows, scales.cols, format.scale)] * bool(format.scale)
    given = [(*matrix(t.shape)[2:], dtype_name(t.dtype)) for t in (data, scale) if t is not None]
    if given != due:
        raise InputError(f"the tensors given for {region.spec.name} {box} are {given}, where {due} is due")


def shards_of(tensors: Mapping[str, torch.Tensor]) -> list[Shard]:
    """Whole tensors under checkpoint names: an FP8 `X.weight` comes with its `X.weight_scale_inv`."""
    for name, tensor in tensors.items():
        if not isinstance(name, str) or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_sparse:
            raise InputError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor under a name")
    specs = pair({name: Stored(tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in tensors.items()})
    scales = {spec.name: tensors[spec.name + spec.scale_suffix] for spec in specs if spec.format.block}
    return [Shard(Region(spec, spec.box), tensors[spec.name], scales.get(spec.name)) for spec in specs]


def named_tensors(layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
    """A layout as a checkpoint would list it. A tensor in one piece is a view of live memory, else a copy.

    Where the rank holds only a shard of a tensor, that shard is what comes.
    """
    buffers = layout.locate().buffers
    by_name = defaultdict(list)
    for held in layout.held:
        by_name[held.spec.name].append(held)
    for name, parts in by_name.items():
        spec = parts[0].spec
        if spec.format.block and any(p.grid != ALIGNED or p.box.top % BLOCK or p.box.left % BLOCK for p in parts):
            raise RefusedError(f"{name} shares {BLOCK}x{BLOCK} blocks with its neighbours, so it has no exact export")
        is_whole = sum(part.box.rows * part.box.cols for part in parts) == math.prod(spec.shape)
        shapes = {name: spec.shape}
        if spec.format.block:
            shapes[name + spec.scale_suffix] = spec.scale_shape
        for (key, shape), tensor in zip(shapes.items(), _join(parts, buffers), strict=True):
            if is_whole:
                yield key, tensor.reshape(shape)
            else:
                yield key, tensor.squeeze(0) if len(shape) == 1 else tensor


def _join(parts: list[Held], buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each plane of `parts` as one matrix: those that start on one row side by side, and the rows in order."""
    bands = []
    for _, band in itertools.groupby(sorted(parts, key=lambda part: part.box), key=lambda part: part.box.top):
        planes = zip(*(part.views(buffers) for part in band), strict=True)
        bands.append([_concatenate(views, 1) for views in planes])
    return [_concatenate(views, 0) for views in zip(*bands, strict=True)]


def _concatenate(views: Sequence[torch.Tensor], along: int) -> torch.Tensor:
    if len(views) == 1:
        return views[0] if is_rowwise(views[0]) else views[0].contiguous()
    return torch.cat(list(views), along)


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
        self.tensors, self.group, self.power_of_two = tensors, group, power_of_two
        self.compute_dtype = compute_dtype
        self._files = files or {}
        self._read()

    def _read(self) -> None:
        self._layout = layout_of(shards_of(self.tensors))
        self._names, self._values = list(self.tensors), list(self.tensors.values())

    def layout(self) -> Layout:
        if list(self.tensors) != self._names or not all(map(operator.is_, self.tensors.values(), self._values)):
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
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > free:
        raise InputError(f"{what} needs {size / 1e9:,.1f} GB on {device}, which has {free / 1e9:,.1f} GB")


class CallbackSink(Sink):
    """Calls `callback(version, tensors)` with each whole, verified version. If that raises, the sync fails.

    The tensors are written again by the next sync: clone what you keep.
    """

    def __init__(
        self, callback: Callable[[int, dict[str, torch.Tensor]], object], *, device: torch.device | str = "cpu"
    ) -> None:
        self._callback, self.device = callback, torch.empty(0, device=device).device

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
