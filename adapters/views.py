"""Between torch tensors and layouts: where a tensor lies, and a layout's regions joined into tensors again."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.formats import ALIGNED, DTYPES, FP8, Box, Region, TensorSpec, ceil_div, dtype_name, matrix
from fp8sync.bridge.formats.elements import stored_as
from fp8sync.bridge.layout import Held, Layout, Place


class AbsentError(InputError):
    """A weight is not in this rank's memory now. It may be later, and on other ranks."""


def unless_absent(group: "dist.ProcessGroup | None") -> contextlib.AbstractContextManager[None]:
    """For a source's constructor: with several ranks, an `AbsentError` is left for `layout()` to raise again.

    The bridge hands that one to all ranks. Raised here, it would leave the others waiting for this rank.
    """
    return contextlib.suppress(AbsentError) if group is not None and group.size() > 1 else contextlib.nullcontext()


class Shard(NamedTuple):
    """One rank's part of a tensor: `data` and, if that is quantized, its `scale`, whose blocks start at its corner.

    4-bit data is packed into uint8, and so are powers of two. `tensor_scale` is NVFP4's second level.
    """

    region: Region
    data: torch.Tensor
    scale: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None

    @classmethod
    def empty(cls, region: Region, device: torch.device) -> "Shard":
        """A shard in new, uninitialized memory."""
        tensors = [torch.empty(rows, cols, dtype=DTYPES[dtype], device=device) for rows, cols, dtype in _forms(region)]
        return cls(region, *tensors)

    @property
    def planes(self) -> list[torch.Tensor]:
        return [tensor for tensor in (self.data, self.scale, self.tensor_scale) if tensor is not None]


def indexed_device(device: torch.device | str) -> torch.device:
    """`device` with its index filled in: "cuda" becomes the current GPU."""
    return torch.empty(0, device=device).device


def _forms(region: Region) -> list[tuple[int, int, str]]:
    """The rows, columns and type of each of a region's planes."""
    by_plane = zip(region.spec.cells(region.box, region.grid), region.spec.planes, strict=True)
    return [(cells.rows, cells.cols, plane.dtype) for cells, plane in by_plane]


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


def layout_of(shards: Sequence[Shard], *, writable: bool = False, fused: Iterable[Sequence[str]] = ()) -> Layout:
    """The layout of tensors that the caller owns. Unless `writable`, any that is not rowwise is copied on each sync."""
    tensors: list[torch.Tensor] = []
    held = []
    for shard in shards:
        _check_shard(shard)
        places = []
        for tensor, (_, cols, _) in zip(shard.planes, _forms(shard.region), strict=True):
            place = place_of(tensor, buffer=len(tensors))
            if cols == 1 and tensor.dim() == 1:  # a vector of scales, one for each row or matrix
                place = place._replace(stride=tensor.element_size())
            places.append(place)
            tensors.append(tensor)
        held.append(Held.at(shard.region, places))
    needs_copy = [index for index, tensor in enumerate(tensors) if not is_rowwise(tensor)]
    if needs_copy and writable:
        raise InputError("a tensor to be written in place must have adjacent elements in each row")
    return Layout(held, _buffers_of(tensors, needs_copy), _common_device(tensors), fused=fused)


def layout_of_files(specs: Sequence[TensorSpec], tensors: Mapping[str, torch.Tensor]) -> Layout:
    """The layout of whole tensors, given under the names and shapes that a checkpoint has for their planes."""
    buffers: list[torch.Tensor] = []
    needs_copy = []
    held = []
    for spec in specs:
        planes = {index: tensors[each.name] for index, each in enumerate(spec.file_tensors, len(buffers))}
        buffers += planes.values()
        if spec.format.block is None or (spec.format.scheme is FP8.scheme and not spec.spelling):
            # These planes have the shapes of their matrices, so gaps between their rows do no harm.
            held.append(Held.at(Region(spec, spec.box), [place_of(plane, index) for index, plane in planes.items()]))
            needs_copy += [index for index, plane in planes.items() if not is_rowwise(plane)]
        else:
            held += Held.as_in_files(spec, [(index, 0) for index in planes])
            needs_copy += [index for index, plane in planes.items() if not plane.is_contiguous()]
    return Layout(held, _buffers_of(buffers, needs_copy), _common_device(buffers))


def _buffers_of(tensors: list[torch.Tensor], needs_copy: list[int]) -> Callable[[], list[torch.Tensor]]:
    def buffers() -> list[torch.Tensor]:
        current = tensors.copy()
        for index in needs_copy:
            current[index] = tensors[index].contiguous()
        return current

    return buffers


def _common_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise InputError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}: put them on one device")
    return devices.pop() if devices else torch.device("cpu")


def _check_shard(shard: Shard) -> None:
    """Raise unless the tensors have the shapes and types that the shard's region calls for."""
    region = shard.region
    given = []
    for tensor, due_form in itertools.zip_longest(shard.planes, _forms(region)):
        if tensor is not None:
            box = matrix(tensor.shape)
            is_column = due_form is not None and due_form[1] == 1 and tensor.dim() == 1
            rows, cols = (box.cols, 1) if is_column else (box.rows, box.cols)
            given.append((rows, cols, stored_as(dtype_name(tensor.dtype))))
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
    memory = layout.locate()
    buffers: Any = dict(enumerate(memory.buffers))
    at_hand: set[int] = set()  # the fed buffers among those
    by_name = defaultdict(list)
    for held in layout.held:
        by_name[held.spec.name].append(held)
    for name, parts in by_name.items():
        spec = parts[0].spec
        if any(part.grid != ALIGNED or spec.format.grid_at(part.box.top, part.box.left) != ALIGNED for part in parts):
            rows, cols = spec.format.unit
            raise RefusedError(f"{name} shares {rows}x{cols} blocks with its neighbours, so it has no exact export")
        # Neighbours, such as a layer's experts, often share a fed buffer.
        fed = {index for part in parts if math.prod(spec.shape) for index in layout.fed_buffers(part)}
        if not fed <= at_hand:
            for index in at_hand:
                del buffers[index]
            buffers.update(layout.fed(fed, memory))
            at_hand = fed
        yield from _file_tensors(spec, parts, buffers)


def _file_tensors(spec: TensorSpec, parts: list[Held], buffers: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each plane of the `parts` of one tensor, under its name in a checkpoint."""
    is_whole = sum(part.box.rows * part.box.cols for part in parts) == math.prod(spec.shape)
    views = [part.views(buffers) for part in parts]
    cells = [spec.cells(part.box) for part in parts]
    for index, tensor in enumerate(spec.file_tensors):
        key, shape, _ = tensor
        by_cells = _once_each(spec, [(boxes[index], each[index]) for boxes, each in zip(cells, views, strict=True)])
        plane = _join(by_cells)
        if spec.format.columnwise:
            plane = _turn_each_matrix(plane, spec, index)
        plane = plane.view(tensor.torch_dtype)
        if is_whole:
            yield key, plane.reshape(shape)
        elif len(shape) < 2:
            yield key, plane.flatten()
        else:
            yield key, plane


def _once_each(spec: TensorSpec, views: list[tuple[Box, torch.Tensor]]) -> dict[Box, torch.Tensor]:
    """Parts that lie under one shared scale each have it, and must have the same."""
    by_cells: dict[Box, torch.Tensor] = {}
    for cells, view in views:
        other = by_cells.setdefault(cells, view)
        if other is not view and not torch.equal(other, view):
            raise RefusedError(f"the shards of {spec.name} have different scales, so it has no exact export")
    return by_cells


def _join(views: dict[Box, torch.Tensor]) -> torch.Tensor:
    """One matrix: the views that start on one row side by side, and the rows in order."""
    bands = itertools.groupby(sorted(views), key=lambda box: box.top)
    return _concatenate([_concatenate([views[box] for box in band], along=1) for _, band in bands], along=0)


def _turn_each_matrix(plane: torch.Tensor, spec: TensorSpec, index: int) -> torch.Tensor:
    """A columnwise plane as a checkpoint has it."""
    height = ceil_div(spec.shape[-2], spec.planes[index].block[0])
    return plane.unflatten(0, (-1, min(height, len(plane)))).mT.flatten(0, 1).contiguous()


def _concatenate(views: Sequence[torch.Tensor], along: int) -> torch.Tensor:
    """Like `torch.cat`, but a single rowwise view is not copied."""
    if len(views) > 1:
        return torch.cat(list(views), along)
    (view,) = views
    return view if is_rowwise(view) else view.contiguous()
