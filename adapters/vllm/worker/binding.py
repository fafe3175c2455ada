"""Turning traced copies into regions of live memory."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.vllm.worker.computed import Computed
from fp8sync.adapters.vllm.worker.kernel_layouts import Arrangement, arrangement, kernel_name
from fp8sync.adapters.vllm.worker.kv_scales import KvScales, is_kv_scale
from fp8sync.adapters.vllm.worker.layers.written import WrittenLayers
from fp8sync.adapters.vllm.worker.padding import Padding
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace, Rectangle, footprint, rectangles_of
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.adapters.vllm.worker.twins import Target
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import BLOCK, FP8, FP32, Box, Format, TensorSpec, blocks, dtype_name, matrix, uncovered
from fp8sync.bridge.layout import Held, Layout, Place

SCALES = "_scale_inv"


class Binding(NamedTuple):
    """All that a sync writes in place."""

    layout: Layout
    padding: Padding
    kv_scales: KvScales
    computed: Computed
    layers: WrittenLayers


def format_of(target: Target) -> Format:
    return FP8 if target.twin.dtype == torch.float8_e4m3fn else Format(dtype_name(target.twin.dtype))


def bind(trace: Trace, layers: WrittenLayers, device: torch.device, find_computed: Callable[[], Computed]) -> Binding:
    """Raises NotInPlace where the live memory is not what the loaders write, or a known permutation of it."""
    by_key = {(target.module, target.key): target for target in trace.targets}
    loaded = [target for target in trace.targets if (target.writes or target.fills) and target not in layers.targets]
    kv_scales = KvScales([target for target in loaded if is_kv_scale(target)], device)
    obstacles = [f"its loader sets {name}" for name in trace.rebound]
    computed = None
    try:
        computed = find_computed()
    except NotInPlace as error:
        obstacles.append(str(error))
    buffers: list[Any] = layers.buffers.copy()  # each has its tensor as `live`
    held = layers.held.copy()
    constants = layers.constants.copy()
    for layer in layers.layers:
        for target in layer.plain:
            parameter = _Parameter(target, None, len(buffers), swapped=False)
            buffers.append(layer.filler.landings[target.key])
            held += parameter.regions(())
            constants += parameter.constants()
    for target in loaded:
        if is_kv_scale(target):
            continue
        scales = by_key.get((target.module, target.key + SCALES))
        parts = [target] if scales is None else [target, scales]
        kinds = {arrangement(part) for part in parts}
        if Arrangement.OPAQUE in kinds:
            obstacles.append(f"{kernel_name(target.module)} rearranges {target.name}")
        parameter = _Parameter(target, scales, len(buffers), Arrangement.SWAPPED in kinds)
        buffers += parts
        try:  # go on after an obstacle, since a later parameter may be one that no path can fill
            held += parameter.regions(computed.names if computed else set(trace.computed))
            constants += parameter.constants()
        except NotInPlace as error:
            obstacles.append(str(error))
    if obstacles or computed is None:
        raise NotInPlace(obstacles[0])
    held += kv_scales.regions(len(buffers))
    held += computed.allocate(len(buffers) + 1, device)
    own_buffers = [kv_scales.arrived, computed.arrived]
    layout = Layout(held, lambda: [target.live for target in buffers] + own_buffers, device, fused=layers.fused)
    return Binding(layout, Padding(constants, device), kv_scales, computed, layers)


class _Parameter:
    """One parameter, which is the layout's buffer number `buffer`. Its scales, if any, are the next."""

    def __init__(self, target: Target, scales: Target | None, buffer: int, swapped: bool) -> None:
        self._target = target
        self._scales = scales
        self._buffer = buffer
        self._swapped = swapped
        self._format = format_of(target)
        self._shape = tuple(target.twin.shape)
        self._whole = matrix(self._shape)

    def regions(self, but: Collection[str]) -> Iterator[Held]:
        """The rectangles of the trainer's tensors that fill it, without the tensors named in `but`."""
        if self._target.writes and not self._target.twin.is_contiguous():
            raise NotInPlace(f"{self._target.name} is not contiguous")
        for write in self._target.writes:
            if write.source.name in but:
                continue
            spec = TensorSpec(write.source.name, write.source.shape, self._format)
            for rectangle in rectangles_of(*write):
                yield self._region(spec, rectangle)

    def _region(self, spec: TensorSpec, rectangle: Rectangle) -> Held:
        row, col = divmod(rectangle.offset, self._whole.cols)
        stored = rectangle.box.transposed() if rectangle.transposed else rectangle.box
        if self._swapped or self._format.block:
            if stored.rows > 1 and rectangle.stride != self._whole.cols:
                raise NotInPlace(f"its loader reshapes {spec.name}")
            row = self._live_row(row, stored.rows)
        itemsize = self._format.itemsize
        data = Place(self._buffer, (row * self._whole.cols + col) * itemsize, rectangle.stride * itemsize)
        if not self._format.block:
            return Held(spec, rectangle.box, data, transposed=rectangle.transposed)
        self._require_aligned(spec, rectangle.box, row, col)
        return Held(spec, rectangle.box, data, self._scale_at(row // BLOCK, col // BLOCK), (0, 0), rectangle.transposed)

    def _live_row(self, row: int, count: int) -> int:
        """Where the kernel keeps `count` rows that a loader writes from `row` on."""
        if not self._swapped:
            return row
        half = self._shape[1] // 2
        if row % half + count > half:
            raise NotInPlace(f"its loader writes both halves of {self._target.name} at once, and its kernel swaps them")
        return row + half if row % self._shape[1] < half else row - half

    def _scale_at(self, row: int, col: int) -> Place:
        stride = blocks(self._whole.cols) * FP32.itemsize
        return Place(self._buffer + 1, row * stride + col * FP32.itemsize, stride)

    def _require_aligned(self, spec: TensorSpec, box: Box, row: int, col: int) -> None:
        shape, scales = self._shape, self._scales
        if scales is None or scales.twin.dtype != torch.float32:
            raise NotInPlace(f"{self._target.name} has no FP32 {SCALES}")
        stacked = len(shape) > 2
        starts = [box.top, box.left, row, col, shape[-2] if stacked else 0]
        if tuple(scales.twin.shape) == (*shape[:-2], *map(blocks, shape[-2:])) and not any(n % BLOCK for n in starts):
            return
        length = spec.box.cols if box.cols < spec.box.cols else spec.shape[-2]
        sizes = [str(tp) for tp in range(1, 65) if length % (tp * BLOCK) == 0]
        advice = "this layer in ignored_layers"
        if sizes and getattr(self._target.module, "tp_size", 2) > 1:
            advice = f"tensor-parallel size {' or '.join(sizes)}"
        if stacked:
            advice += ", or with --enable-expert-parallel"
        raise RefusedError(
            f"the engine cuts {spec.name} at {box}, inside a {BLOCK}x{BLOCK} block. It would work with {advice}"
        )

    def constants(self) -> Iterator[tuple[Held, float]]:
        """What the loaders fill and no tensor then overwrites, each with its value. Such FP8 blocks have scale 1."""
        target = self._target
        values = {fill.value for fill in target.fills if fill.view.size}
        if not values or target.computed:
            return
        if len(values) > 1:
            raise NotInPlace(f"its loader fills {target.name} with several constants")
        (value,) = values
        written = [self._live_box(box) for write in target.writes for box in footprint(write.written, self._shape)]
        spec = TensorSpec(target.name, self._shape, Format("uint8") if self._format.block else self._format)
        data = Held(spec, self._whole, Place(self._buffer, 0, self._whole.cols * self._format.itemsize))
        for box in uncovered(written, self._whole):
            yield data.part(box), value
        if self._format.block:
            if value:
                raise NotInPlace(f"its loader fills {target.name} with {value}")
            grid = self._whole.scales()
            scales = Held(TensorSpec(target.name + SCALES, (grid.rows, grid.cols), FP32), grid, self._scale_at(0, 0))
            for box in uncovered([box.scales() for box in written], grid):
                yield scales.part(box), 1.0

    def _live_box(self, box: Box) -> Box:
        top = self._live_row(box.top, box.rows)
        return box._replace(top=top, bottom=top + box.rows)
