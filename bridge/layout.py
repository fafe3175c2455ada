"""Regions tied to live memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.errors import InputError, RefusedError, some
from fp8sync.bridge.formats import ALIGNED, DTYPES, E4M3, Box, Format, Grid, Recipe, Region, TensorSpec, round_up
from fp8sync.bridge.low_rank import LowRank

BATCH = 2048  # buffers whose addresses are read at a time
ALIGNMENT = 16  # the GPU kernels are fastest on multiples of this many bytes


class Place(NamedTuple):
    """Where a rectangle starts in one of a layout's buffers, and the distance between its rows, in bytes."""

    buffer: int
    offset: int
    stride: int

    def at(self, inner: Box, outer: Box, itemsize: int) -> "Place":
        """The place of `inner`, when this is the place of `outer`."""
        shift = (inner.top - outer.top) * self.stride + (inner.left - outer.left) * itemsize
        return Place(self.buffer, self.offset + shift, self.stride)


class Plane(NamedTuple):
    """A rectangle of one element type: the data of a region, or its scales."""

    place: Place
    rows: int
    cols: int
    dtype: str

    @property
    def width(self) -> int:
        """The bytes in one row."""
        return self.cols * DTYPES[self.dtype].itemsize

    def view(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """This plane as a matrix that shares the buffer's memory."""
        buffer = buffers[self.place.buffer]
        dtype = DTYPES[self.dtype]
        if self.rows == 0 or self.cols == 0:
            return torch.empty(self.rows, self.cols, dtype=dtype, device=buffer.device)
        start = int(buffer.storage_offset()) * buffer.element_size() + self.place.offset
        stride = self.place.stride if self.rows > 1 else self.width
        raw = torch.empty(0, dtype=torch.uint8, device=buffer.device)
        raw.set_(buffer.untyped_storage(), start, (self.rows, self.width), (stride, 1))
        return raw.view(dtype)


class Held(NamedTuple):
    """A region and its memory: a place for each plane of its format. That of a scale is the first block's.

    If `transposed`, each row in memory is a column of the region, for data and scales alike. Such a region
    lies within one matrix of a stacked tensor.
    """

    spec: TensorSpec
    box: Box
    data: Place
    scale: Place | None = None
    grid: Grid = ALIGNED
    transposed: bool = False
    tensor_scale: Place | None = None

    @classmethod
    def at(cls, region: Region, places: Sequence[Place], transposed: bool = False) -> "Held":
        """From the places of its planes, in order."""
        data, *scales = places
        scale = scales[0] if scales else None
        tensor_scale = scales[1] if len(scales) > 1 else None
        return cls(region.spec, region.box, data, scale, region.grid, transposed, tensor_scale)

    @classmethod
    def as_in_files(cls, spec: TensorSpec, starts: Sequence[tuple[int, int]]) -> list["Held"]:
        """A whole tensor whose `file_tensors` are contiguous, from the buffer and offset of each."""
        transposed = spec.format.columnwise
        held = []
        for number, box in enumerate(spec.by_matrix(spec.box) if transposed else [spec.box]):
            places = []
            for (buffer, offset), cells, plane in zip(starts, spec.cells(box), spec.planes, strict=True):
                width = (cells.rows if transposed else cells.cols) * plane.itemsize
                places.append(Place(buffer, offset + number * cells.rows * cells.cols * plane.itemsize, width))
            held.append(cls.at(Region(spec, box), places, transposed))
        return held

    @property
    def region(self) -> Region:
        return Region(self.spec, self.box, self.grid)

    @property
    def places(self) -> list[Place]:
        """The place of each plane. Raises unless there is one for each that the format has."""
        places = [place for place in (self.data, self.scale, self.tensor_scale) if place is not None]
        if len(places) != len(self.spec.planes):
            due = len(self.spec.planes)
            raise InputError(f"{self.spec.name} is {self.spec.format}, which has {due} planes, not {len(places)}")
        return places

    def part(self, box: Box) -> "Held":
        """The rectangle `box` of this region, in the same memory."""
        if box == self.box:
            return self
        spec = self.spec
        by_plane = zip(self.places, spec.planes, self._stored_cells(box), self._stored_cells(self.box), strict=True)
        places = [place.at(inner, outer, plane.itemsize) for place, plane, inner, outer in by_plane]
        return Held.at(Region(spec, box, self.grid), places, self.transposed)

    def planes(self) -> list[Plane]:
        """The data and each level of scales, as they lie in memory."""
        by_plane = zip(self.places, self.spec.planes, self._stored_cells(self.box), strict=True)
        return [Plane(place, cells.rows, cells.cols, plane.dtype) for place, plane, cells in by_plane]

    def by_plane(self) -> list["Held"]:
        """Each plane as an unquantized matrix of its own, for work that treats data and scales apart."""
        matrices = []
        for plane in self.planes():
            shape = (plane.cols, plane.rows) if self.transposed else (plane.rows, plane.cols)
            spec = TensorSpec(self.spec.name, shape, Format("uint8" if plane.dtype == E4M3 else plane.dtype))
            matrices.append(Held(spec, spec.box, plane.place, transposed=self.transposed))
        return matrices

    def views(self, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The planes as tensors on live memory, with the region's own rows and columns."""
        views = [plane.view(buffers) for plane in self.planes()]
        return [view.T for view in views] if self.transposed else views

    def _stored_cells(self, box: Box) -> Sequence[Box]:
        cells = self.spec.cells(box, self.grid)
        return [each.transposed() for each in cells] if self.transposed else cells


def bytes_held(name: str, buffer: int, nbytes: int) -> Held:
    """The first `nbytes` bytes of a buffer, whatever they mean."""
    spec = TensorSpec(name, (nbytes,), Format("uint8"))
    return Held(spec, spec.box, Place(buffer, 0, nbytes))


class Memory(NamedTuple):
    """A layout's buffers at one moment. Holding this keeps their storage alive."""

    buffers: Sequence[torch.Tensor]
    addresses: np.ndarray  # the same object for as long as nothing moves


Make = Callable[[Collection[int], Sequence[torch.Tensor]], Iterable[tuple[int, torch.Tensor]]]


class Merge(NamedTuple):
    """A fed buffer that is `base` plus `update`. It is the rectangle `box` of a stack of matrices of `height` rows."""

    base: Plane
    update: LowRank
    box: Box
    height: int


class Feed(NamedTuple):
    """A source's buffers that are made anew in each sync, one at a time, so that they need not all fit in memory.

    `make` is given the indices that are wanted, and the layout's other buffers as this sync found them.
    It yields each index with its contiguous tensor, in any order.
    The bridge quantizes or copies what it needs from one tensor, before it asks for the next.

    With `can_repeat` it keeps no more than a bucket of that. It makes each buffer again while it sends it,
    for each receiver. `make` must then give the same values each time, in a tensor that it does not write again.

    `merges` says of some buffers how `make` makes them. The kernels then do that themselves, as they read.
    """

    buffers: Collection[int] = frozenset()  # their indices follow those of the layout's other buffers
    make: Make = lambda wanted, other_buffers: ()
    is_collective: bool = False  # every rank then calls `make` equally often, even if it wants nothing
    can_repeat: bool = False
    merges: Mapping[int, Merge] = {}

    @property
    def can_be_bucketed(self) -> bool:
        """Whether it has buffers that may be made again for each bucket. Ranks do not send their buckets in step."""
        return bool(self.buffers) and self.can_repeat and not self.is_collective


class _Need(NamedTuple):
    """How many bytes a buffer must have, and the tensor that reaches that far."""

    nbytes: int
    tensor: str


def _needs_of(held: Sequence[Held], merges: Mapping[int, Merge]) -> dict[int, _Need]:
    """What `held` needs of each buffer that it uses."""
    needs: dict[int, _Need] = {}

    def add(plane: Plane, name: str) -> None:
        buffer, offset, stride = plane.place
        end = offset + (plane.rows - 1) * stride + plane.width
        if plane.rows and plane.cols and (buffer not in needs or end > needs[buffer].nbytes):
            needs[buffer] = _Need(end, name)

    for part in held:
        for plane in part.planes():
            add(plane, part.spec.name)
    for index in merges.keys() & needs.keys():
        base, update, _, _ = merges[index]
        add(base, needs[index].tensor)
        for factor in update.left, update.right:
            needs[factor.buffer] = _Need(factor.nbytes, f"the adapter of {needs[index].tensor}")
    return needs


@dataclass
class _Extents:
    """How far buffers reach in their storage, and where that is."""

    storage_bytes: list[int] = field(default_factory=list)
    offsets: list[object] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    devices: set[torch.device] = field(default_factory=set)

    def add(self, buffers: Sequence[torch.Tensor]) -> None:
        self.storage_bytes += map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, buffers))
        self.offsets += map(torch.Tensor.storage_offset, buffers)
        self.sizes += map(torch.Tensor.numel, buffers)
        self.devices.update(map(attrgetter("device"), buffers))

    def __len__(self) -> int:
        return len(self.sizes)


class Layout:
    """What one rank holds, and where.

    `buffers` is called on every sync, because frameworks move their storage. It gives tensors of the same
    shapes and strides each time, and may be lazy. `notes` go into every report.

    A tensor can be given other strides at the same address, so each sync checks those too. `strided` limits that
    check to these buffers, where the others are raw bytes whose strides mean nothing to their owner.

    `fused` is for sinks: groups of tensors for which the engine keeps one tensor-wide scale, such as q, k and v. In
    stacks of matrices, those of one index share it.

    The rest is for sources. `exchange` may use the trainer's collectives: every rank calls it once in each call, after
    all have arrived and before any buffer is read. `converted` says by tensor what the source has done to it.
    `revision` gives a value that changes with each optimizer step; a sync fails if it does so meanwhile. By default
    it is torch's count of the in-place writes to the buffers. `check_quantizing` is told, after `exchange`, the format
    that each tensor is to be quantized to for a new receiver, and raises if that would lose what was trained.
    `untrained` names the tensors that are no parameters.
    """

    def __init__(
        self,
        held: Sequence[Held],
        buffers: Callable[[], Iterable[torch.Tensor]],
        device: torch.device,
        notes: Iterable[str] = (),
        *,
        strided: Sequence[int] | None = None,
        fused: Iterable[Sequence[str]] = (),
        feed: Feed | None = None,
        exchange: Callable[[], None] = lambda: None,
        converted: Mapping[str, str] | None = None,
        revision: Callable[[], object] | None = None,
        check_quantizing: Callable[[Mapping[str, Format], Recipe], None] = lambda formats, recipe: None,
        untrained: Collection[str] | None = None,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise InputError(f"the weights are on the {device.type} device; fp8sync reads CPU and CUDA memory")
        self.held = held
        self.device = device
        self.notes = list(notes)
        self.fused = list(fused)
        self.feed = feed or Feed()
        self.exchange = exchange
        self.converted = dict(converted or {})
        self.revision = revision
        self.check_quantizing = check_quantizing
        self._untrained = untrained
        self._buffers = buffers
        self._strided = strided
        self._needs = _needs_of(held, self.feed.merges)
        self._forms: dict[int, object] = {}  # each buffer's shape, strides and type when it was first seen
        # What the last `locate` found.
        self._pointers: list[int] | None = None
        self._addresses = np.zeros(0, np.int64)
        self._strides: list[object] = []
        self._passed_extents: _Extents | None = None

    def locate(self, unmoved: Callable[[np.ndarray, int], None] = lambda addresses, count: None) -> Memory:
        """The buffers as they are now. Kernels use raw addresses, so storage that moved is checked again.

        With many buffers this takes milliseconds. So that work can start meanwhile, `unmoved` is told from time to
        time the last call's addresses, and how many of them, from the first on, are known to hold still.
        """
        remaining = iter(self._buffers())
        known = self._pointers or []
        moved = self._pointers is None
        buffers: list[torch.Tensor] = []
        pointers: list[int] = []
        extents = _Extents()
        # This runs on every sync, over tens of thousands of buffers: `map` and list comparison keep the loops in C.
        while batch := list(islice(remaining, BATCH)):
            found = list(map(torch.Tensor.data_ptr, batch))
            moved = moved or found != known[len(pointers) : len(pointers) + len(found)]
            buffers += batch
            pointers += found
            if moved:
                extents.add(buffers[len(extents) :])  # now, while the batch is in the processor's cache
            elif len(pointers) < len(known):
                unmoved(self._addresses, len(pointers))
        strides = self._read_strides(buffers)
        if moved or len(pointers) != len(known) or strides != self._strides:
            extents.add(buffers[len(extents) :])
            self._check_all(buffers, extents, has_same_strides=strides == self._strides)
            self._pointers = pointers
            self._addresses = np.array(pointers, np.int64)
            self._strides = strides
        return Memory(buffers, self._addresses)

    def fed(self, wanted: Collection[int], memory: Memory) -> Iterator[tuple[int, torch.Tensor]]:
        """Each of the `wanted` buffers of the feed, checked as `locate` has checked those in `memory`."""
        missing = set(wanted)
        for index, tensor in self.feed.make(wanted, memory.buffers):
            if index in missing:
                missing.remove(index)
                self._check(index, tensor, *self._needs[index])
                yield index, tensor
            del tensor  # before the next is made
        if missing:
            raise InputError(f"the source did not give {some([self._needs[index].tensor for index in missing])}")

    def fed_buffers(self, held: Held) -> set[int]:
        """Those of the feed's buffers that `held` lies in."""
        return {place.buffer for place in held.places if place.buffer in self.feed.buffers}

    def unmerged(self, held: Held) -> tuple[Held, LowRank | None]:
        """`held` as its base and its update, if it lies in one matrix of a merge. The update runs as memory does."""
        merge = self.feed.merges.get(held.data.buffer)
        if merge is None:
            return held, None
        (plane,) = held.planes()
        size = held.spec.format.itemsize
        row, col = divmod(plane.place.offset // size, merge.box.cols)
        matrix, top = divmod(merge.box.top + row, merge.height)
        has_the_buffers_rows = plane.rows == 1 or plane.place.stride == merge.base.width
        if not has_the_buffers_rows or top + plane.rows > merge.height or col + plane.cols > merge.box.cols:
            return held, None
        buffer, offset, stride = merge.base.place
        base = held._replace(data=Place(buffer, offset + row * stride + col * size, stride))
        return base, merge.update.at(matrix, top, merge.box.left + col)

    def may_be_infinite(self, name: str) -> bool:
        """Whether a tensor may hold infinities from the start, as a mask does. If the source cannot say, names tell."""
        if self._untrained is None:
            return name.rpartition(".")[2] not in ("weight", "bias")
        return name in self._untrained

    def require_unchanged(self) -> None:
        """Raises if another process has written the buffers since this layout was made, as it can with files."""

    @property
    def addresses(self) -> np.ndarray:
        """Where the last `locate` found the buffers."""
        return self._addresses

    def _read_strides(self, buffers: list[torch.Tensor]) -> list[object]:
        """The strides and types of the watched buffers, in one list that is quick to compare."""
        watched = buffers if self._strided is None else [buffers[index] for index in self._strided]
        return [*map(torch.Tensor.stride, watched), *map(attrgetter("dtype"), watched)]

    def _check_all(self, buffers: list[torch.Tensor], extents: _Extents, *, has_same_strides: bool) -> None:
        """`_check` each buffer that is not fed, unless all are as they were when they last passed, but for the address.

        An offload moves them all in every step, so that case has no Python per buffer.
        """
        if has_same_strides and extents.devices <= {self.device} and extents == self._passed_extents:
            return
        for index, (end, name) in self._needs.items():
            if index not in self.feed.buffers:
                self._check(index, buffers[index], end, name)
        self._passed_extents = extents

    def _check(self, index: int, buffer: torch.Tensor, end: int, name: str) -> None:
        """Raise unless the kernels can use the first `end` bytes of `buffer` as they were planned."""
        if buffer.untyped_storage().nbytes() < buffer.storage_offset() * buffer.element_size() + end:
            raise InputError(f"the storage of {name} has been freed: load the weights back before syncing")
        # A GPU can also reach pinned host memory.
        if buffer.device != self.device and not (self.device.type == "cuda" and buffer.is_pinned()):
            raise InputError(f"{name} is on {buffer.device}, not {self.device}: move it back before syncing")
        form = buffer.shape, buffer.stride(), buffer.dtype
        if self._forms.setdefault(index, form) != form:
            raise InputError(f"{name} has changed its shape, strides or type since the plan was made")


class Arena:
    """Lays regions out one after another in a buffer that is yet to be allocated."""

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer
        self.size = 0

    def place(self, rows: int, width: int) -> Place:
        """Room for `rows` rows of `width` bytes."""
        offset = self.size
        self.size += round_up(rows * width, ALIGNMENT)
        return Place(self.buffer, offset, width)

    def hold(self, region: Region, transposed: bool = False) -> Held:
        """Room for all of the region's planes."""
        places = [self.plane(region, index, transposed) for index in range(len(region.spec.planes))]
        return Held.at(region, places, transposed)

    def plane(self, region: Region, index: int, transposed: bool = False) -> Place:
        """Room for one of the region's planes."""
        cells = region.spec.cells(region.box, region.grid)[index]
        stored = cells.transposed() if transposed else cells
        return self.place(stored.rows, stored.cols * region.spec.planes[index].itemsize)

    def scales(self, region: Region, transposed: bool = False) -> Place | None:
        """Room for the scales of the region's blocks, if it has any."""
        return self.plane(region, 1, transposed) if region.spec.format.block else None

    def allocate(self, device: torch.device) -> torch.Tensor:
        """The buffer, uninitialized, with room for all that has been placed."""
        try:
            return torch.empty(self.size, dtype=torch.uint8, device=device)
        except RuntimeError:
            raise RefusedError(f"cannot allocate {self.size:,} bytes on {device}") from None
