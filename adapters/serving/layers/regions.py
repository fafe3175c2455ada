"""From the traced copies into a tensor to regions of its loaded form, with a place in each plane."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from fp8sync.adapters.rectangles import NotInPlace, Rectangle, footprint, rectangles_of
from fp8sync.adapters.serving.layers.loaded import QuantizedWeight
from fp8sync.adapters.serving.model import Kernel
from fp8sync.adapters.serving.packing import Packing
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import (
    ALIGNED,
    WHOLE,
    Box,
    Format,
    PlaneFormat,
    Region,
    Role,
    TensorSpec,
    ceil_div,
    dtype_name,
    fits,
    uncovered,
)
from fp8sync.bridge.layout import Held, Place

_MOST_REGIONS = 1 << 15  # of one tensor. Beyond that, planning them takes longer than running its loader
_MOST_RANKS = 64  # that the advice considers


class WeightRegions:
    """The regions of a quantized weight. `target` is its data, and a layout's buffer number `buffer`.

    Its other planes are the next buffers.
    """

    def __init__(
        self, weight: QuantizedWeight, kernel: Kernel, target: Target, packings: Mapping[str, Packing], buffer: int
    ) -> None:
        self.kernel = kernel
        self.weight = weight
        self.target = target
        spec = weight.spec
        widths = [cells.cols * plane.itemsize for cells, plane in zip(spec.cells(spec.box), spec.planes, strict=True)]
        places = [Place(buffer + index, 0, width) for index, width in enumerate(widths)]
        self._whole = Held.at(Region(spec, spec.box), places)
        self.held: list[Held] = []
        self.boxes: list[Box] = []  # for each of those, the values of the weight that it fills
        for write in target.writes:
            packing = packings.get(write.source.name)
            for rectangle in rectangles_of(*write):
                self._add(self._source(write.source, packing, rectangle.transposed), rectangle)

    def _source(self, traced: TensorSpec, packing: Packing | None, transposed: bool) -> TensorSpec:
        """The trainer's tensor in the engine's format."""
        format = self.weight.spec.format.transposed() if transposed else self.weight.spec.format
        if format.planes[0].block == (1, 1):
            return spec_in(format, traced)
        if packing is None or packing.spec.format != format:
            raise NotInPlace(f"its loader takes {traced.name} in a way that is not known")
        return packing.spec

    def _add(self, source: TensorSpec, rectangle: Rectangle) -> None:
        spec = self.weight.spec
        height = spec.shape[-2]
        stored = rectangle.box.transposed() if rectangle.transposed else rectangle.box
        top, left = divmod(rectangle.offset, self._whole.data.stride)
        is_reshaped = stored.rows > 1 and rectangle.stride != self._whole.data.stride
        if is_reshaped or left + stored.cols > self._whole.data.stride:
            raise NotInPlace(f"its loader reshapes {source.name}")
        box = values_in(rectangle.box, source.format)
        left *= spec.planes[0].block[1]
        for part in source.by_matrix(box):
            rows, cols = (part.cols, part.rows) if rectangle.transposed else (part.rows, part.cols)
            row = top + part.top - box.top
            here = Box(row, left, row + rows, left + cols)
            if row % height + rows > height or (rectangle.transposed and part != box):
                raise NotInPlace(f"its loader reshapes {source.name}")
            if left and spec.format.planes[-1].block == (1, WHOLE):
                raise NotInPlace(f"its loader puts {source.name} beside other values, under one scale for each row")
            self._require_aligned(Region(source, part), Region(spec, here))
            self.held.append(Held.at(Region(source, part), self._whole.part(here).places, rectangle.transposed))
            self.boxes.append(here)

    def _require_aligned(self, source: Region, here: Region) -> None:
        if not any(r.splits_a_block or r.spec.format.grid_at(r.box.top, r.box.left) != ALIGNED for r in (source, here)):
            return
        spec = source.spec
        rows, cols = spec.format.unit
        length, unit = (spec.box.cols, cols) if source.box.cols < spec.box.cols else (spec.shape[-2], rows)
        is_by_rank = source.box.rows > 1  # a loader that takes single rows cuts blocks however it is sharded
        is_sharded = is_by_rank and getattr(self.target.module, "tp_size", 2) > 1
        raise RefusedError(
            f"the engine cuts {spec.name} at {source.box}, inside a block of {here.spec.format}. "
            + advice_on_cut(length, unit, is_sharded=is_sharded, has_experts=is_by_rank and self.weight.matrices > 1)
        )

    def fused(self) -> Iterator[tuple[str, ...]]:
        """The groups of the trainer's tensors that lie under one scale."""
        if not self.weight.spec.format.planes[-1].spans_a_matrix:
            return
        sources: dict[int, dict[tuple[str, int], None]] = defaultdict(dict)  # their names and matrices, by matrix
        for held, box in zip(self.held, self.boxes, strict=True):
            sources[box.top // self.weight.spec.shape[-2]][held.spec.name, held.box.top // held.spec.shape[-2]] = None
        for group in sources.values():
            names, matrices = zip(*group, strict=True)
            if len(set(matrices)) > 1:
                raise NotInPlace(f"its loader puts several matrices of {some(list(names))} under one scale")
            if len(names) > 1:
                yield names

    def constants(self) -> Iterator[tuple[Held, float]]:
        """The padding in each plane, with its value."""
        values = {fill.value for fill in self.target.fills if fill.view.size}
        if not values:
            return
        if values != {0}:
            raise NotInPlace(f"its loader fills {self.target.name} with {max(values)}")
        spec = self.weight.spec
        for index, plane in enumerate(self._whole.by_plane()):
            for box in uncovered([spec.cells(box)[index] for box in self.boxes], plane.box):
                yield plane.part(box), padding_value(spec.planes[index], self.kernel)


def advice_on_cut(length: int, unit: int, *, is_sharded: bool, has_experts: bool) -> str:
    """How to serve a side of this `length` so that no block of `unit` values is cut."""
    sizes = [str(size) for size in range(1, _MOST_RANKS + 1) if length % (size * unit) == 0]
    way_out = f"tensor-parallel size {' or '.join(sizes)}" if sizes and is_sharded else "this layer in ignored_layers"
    return f"It would work with {way_out}" + (", or with --enable-expert-parallel" if has_experts else "")


def padding_value(plane: PlaneFormat, kernel: Kernel) -> float:
    """What a cold load leaves beyond the model's own rows and columns. Any scale will do for zeros."""
    if plane.role is Role.DATA:
        return 0
    return 1.0 if plane.dtype == "float32" else kernel.padding_scale_byte


class PlainRegions:
    """The regions of an unquantized tensor, a layout's buffer number `buffer`, without those named in `but`."""

    def __init__(self, target: Target, buffer: int, but: Collection[str]) -> None:
        self.target = target
        spec = TensorSpec(target.name, tuple(target.twin.shape), Format(dtype_name(target.twin.dtype)))
        itemsize = spec.format.itemsize
        self._whole = Held(spec, spec.box, Place(buffer, 0, spec.box.cols * itemsize))
        if target.writes and not target.twin.is_contiguous():
            raise NotInPlace(f"{target.name} is not contiguous")
        self.held: list[Held] = []
        for write in target.writes:
            source = TensorSpec(write.source.name, write.source.shape, spec.format)
            for box, offset, stride, transposed in rectangles_of(*write) if source.name not in but else ():
                place = Place(buffer, offset * itemsize, stride * itemsize)
                self.held.append(Held(source, box, place, transposed=transposed))
            if len(self.held) > _MOST_REGIONS:
                raise NotInPlace(f"its loader takes {source.name} row by row")

    def constants(self) -> Iterator[tuple[Held, float]]:
        """What the loaders fill and no tensor then overwrites, each with its value."""
        target = self.target
        values = {fill.value for fill in target.fills if fill.view.size}
        if not values or target.computed:
            return
        if len(values) > 1:
            raise NotInPlace(f"its loader fills {target.name} with several constants")
        (value,) = values
        written = [box for write in target.writes for box in footprint(write.written, self._whole.spec.shape)]
        for box in uncovered(written, self._whole.box):
            yield self._whole.part(box), value


def in_other_half(held: Held, halves: Mapping[int, int]) -> Iterator[Held]:
    """Where `held` lands, if the buffers in `halves` consist of pairs of that many bytes which trade places."""
    if held.data.buffer not in halves:
        yield held
        return
    half, (_, offset, stride) = halves[held.data.buffer], held.data
    rows_to_the_edge = ceil_div(half - offset % half, stride)
    if held.box.rows > rows_to_the_edge and not held.transposed:
        edges = [held.box.top, *range(held.box.top + rows_to_the_edge, held.box.bottom, max(1, half // stride))]
        for top, bottom in pairwise([*edges, held.box.bottom]):
            yield from in_other_half(held.part(held.box._replace(top=top, bottom=bottom)), halves)
        return
    places = []
    for plane in held.planes():
        buffer, offset, stride = plane.place
        half = halves.get(buffer, 0)
        if half and offset % half + (plane.rows - 1) * stride + plane.width > half:
            raise NotInPlace(f"its loader writes {held.spec.name} to both halves of a tensor whose kernel swaps them")
        places.append(Place(buffer, offset - half if half and offset // half % 2 else offset + half, stride))
    yield Held.at(held.region, places, held.transposed)


def spec_in(format: Format, spec: TensorSpec) -> TensorSpec:
    """The trainer's tensor as the engine wants it."""
    if not fits(spec.shape, format):
        raise RefusedError(f"the engine holds {spec.name} in {format}, whose blocks do not fit {list(spec.shape)}")
    return TensorSpec(spec.name, spec.shape, format)


def values_in(box: Box, format: Format) -> Box:
    """The values that this box of a format's data holds."""
    rows, cols = format.planes[0].block
    return Box(box.top * rows, box.left * cols, box.bottom * rows, box.right * cols)
