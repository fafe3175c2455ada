"""Between torch tensors and layouts: where a tensor lies, and a layout's regions joined into tensors again."""

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.formats import ALIGNED, BLOCK, DTYPES, Region, TensorSpec, dtype_name, matrix
from fp8sync.bridge.layout import Held, Layout, Place


class Shard(NamedTuple):
    """One rank's part of a tensor: `data` and, if that is FP8, its `scale`, whose blocks start at its corner."""

    region: Region
    data: torch.Tensor
    scale: torch.Tensor | None = None

    @classmethod
    def empty(cls, region: Region, device: torch.device) -> "Shard":
        """A shard in new, uninitialized memory."""
        tensors = [torch.empty(rows, cols, dtype=DTYPES[dtype], device=device) for rows, cols, dtype in _forms(region)]
        return cls(region, *tensors)


def indexed_device(device: torch.device | str) -> torch.device:
    """`device` with its index filled in: "cuda" becomes the current GPU."""
    return torch.empty(0, device=device).device


def _forms(region: Region) -> list[tuple[int, int, str]]:
    """The rows, columns and type of a region's data and, if it has any, of its scales."""
    format = region.spec.format
    forms = [(region.box.rows, region.box.cols, format.dtype)]
    if format.scale is not None:
        scales = region.box.scales(region.grid)
        forms.append((scales.rows, scales.cols, format.scale))
    return forms


def require_plain(name: str, tensor: torch.Tensor) -> None:
    """A subclass, such as a sharded or a quantized tensor, need not keep its values at its own address."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    if not isinstance(name, str) or not is_plain:
        raise InputError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor under a name")


def is_rowwise(tensor: torch.Tensor) -> bool:
    """Whether the kernels can address `tensor` as rows of adjacent elements."""
    return tensor.is_contiguous() or (tensor.dim() == 2 and tensor.stride(1) == 1)


def place_of(tensor: torch.Tensor, buffer: int) -> Place:
    """The place of `tensor`, or of a contiguous copy if it is not rowwise, as a layout's buffer."""
    has_gaps = not tensor.is_contiguous() and is_rowwise(tensor)
    elements_per_row = tensor.stride(0) if has_gaps else matrix(tensor.shape).cols
    return Place(buffer, 0, elements_per_row * tensor.element_size())


def layout_of(shards: Sequence[Shard], *, writable: bool = False) -> Layout:
    """The layout of tensors that the caller owns. Unless `writable`, any that is not rowwise is copied on each sync."""
    tensors: list[torch.Tensor] = []

    def add_buffer(tensor: torch.Tensor) -> Place:
        tensors.append(tensor)
        return place_of(tensor, buffer=len(tensors) - 1)

    held = []
    for region, data, scale in shards:
        _check_shard(region, data, scale)
        data_place = add_buffer(data)
        scale_place = None if scale is None else add_buffer(scale)
        held.append(Held(region.spec, region.box, data_place, scale_place, region.grid))
    device = _common_device(tensors)
    needs_copy = [index for index, tensor in enumerate(tensors) if not is_rowwise(tensor)]
    if needs_copy and writable:
        raise InputError("a tensor to be written in place must have adjacent elements in each row")

    def buffers() -> list[torch.Tensor]:
        current = tensors.copy()
        for index in needs_copy:
            current[index] = tensors[index].contiguous()
        return current

    return Layout(held, buffers, device)


def _common_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise InputError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}: put them on one device")
    return devices.pop() if devices else torch.device("cpu")


def _check_shard(region: Region, data: torch.Tensor, scale: torch.Tensor | None) -> None:
    """Raise unless the tensors have the shapes and types that `region` calls for."""
    given = []
    for tensor in (data, scale):
        if tensor is not None:
            box = matrix(tensor.shape)
            given.append((box.rows, box.cols, dtype_name(tensor.dtype)))
    due = _forms(region)
    if given != due:
        raise InputError(f"the tensors given for {region.spec.name} {region.box} are {given}, where {due} is due")


def named_tensors(layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
    """A layout as a checkpoint would list it. A tensor in one piece is a view of live memory, else a copy.

    Where the rank holds only a shard of a tensor, that shard is what comes. Call it on every rank.
    """
    if layout.feed.is_collective:
        raise InputError("a stream cannot be read by name: iterate the stream itself")
    layout.exchange()
    buffers: Any = ChainMap({}, dict(enumerate(layout.locate().buffers)))
    by_name = defaultdict(list)
    for held in layout.held:
        by_name[held.spec.name].append(held)
    for name, parts in by_name.items():
        spec = parts[0].spec
        if spec.format.block and not all(part.grid == ALIGNED and part.box.starts_on_a_block for part in parts):
            raise RefusedError(f"{name} shares {BLOCK}x{BLOCK} blocks with its neighbours, so it has no exact export")
        shapes = _checkpoint_shapes(spec)
        # Neighbours, such as a layer's experts, often share a fed buffer.
        fed = {index for part in parts if math.prod(spec.shape) for index in layout.fed_buffers(part)}
        if not fed <= buffers.maps[0].keys():
            buffers.maps[0] = dict(layout.fed(fed))
        planes = _join(parts, buffers)
        if len(planes) != len(shapes):
            raise RefusedError(f"{name} has {len(planes)} planes, but a checkpoint has names for {len(shapes)}")
        is_whole = sum(part.box.rows * part.box.cols for part in parts) == math.prod(spec.shape)
        for (key, shape), plane in zip(shapes.items(), planes, strict=True):
            if is_whole:
                yield key, plane.reshape(shape)
            elif len(shape) == 1:
                yield key, plane.squeeze(0)
            else:
                yield key, plane


def _checkpoint_shapes(spec: TensorSpec) -> dict[str, tuple[int, ...]]:
    """The name and shape under which a checkpoint keeps each plane of a tensor."""
    shapes = {spec.name: spec.shape}
    if spec.format.block:
        shapes[spec.name + spec.scale_suffix] = spec.scale_shape
    return shapes


def _join(parts: list[Held], buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each plane of `parts` as one matrix: those that start on one row side by side, and the rows in order."""
    in_reading_order = sorted(parts, key=lambda part: part.box)
    bands = []
    for _, band in itertools.groupby(in_reading_order, key=lambda part: part.box.top):
        by_plane = zip(*(part.views(buffers) for part in band), strict=True)
        bands.append([_concatenate(views, along=1) for views in by_plane])
    return [_concatenate(views, along=0) for views in zip(*bands, strict=True)]


def _concatenate(views: Sequence[torch.Tensor], along: int) -> torch.Tensor:
    """Like `torch.cat`, but a single rowwise view is not copied."""
    if len(views) > 1:
        return torch.cat(list(views), along)
    (view,) = views
    return view if is_rowwise(view) else view.contiguous()
