"""From the traced copies into a quantized weight to regions of its loaded form, with a place in each plane."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from fp8sync.adapters.vllm.worker.layers.loaded import Weight, method_of, spans_a_matrix
from fp8sync.adapters.vllm.worker.packing import Packing
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace, Rectangle, View, rectangles_of
from fp8sync.adapters.vllm.worker.twins import Fill, Target
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import ALIGNED, WHOLE, Box, Format, Region, TensorSpec, fits, uncovered
from fp8sync.bridge.layout import Held, Place


class WeightRegions:
    """`target` is the weight's data, which is a layout's buffer number `buffer`. Its other planes are the next."""

    def __init__(self, weight: Weight, target: Target, packings: Mapping[str, Packing], buffer: int) -> None:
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
        if any(r.splits_a_block or r.spec.format.grid_at(r.box.top, r.box.left) != ALIGNED for r in (source, here)):
            advice = "a smaller tensor-parallel size" + (
                ", or --enable-expert-parallel" if self.weight.matrices > 1 else ""
            )
            raise RefusedError(
                f"the engine cuts {source.spec.name} at {source.box}, inside a block of {here.spec.format}. "
                f"It may work with {advice}"
            )

    def fused(self) -> Iterator[tuple[str, ...]]:
        """The groups of the trainer's tensors that lie under one scale."""
        if not spans_a_matrix(self.weight.spec.format.planes[-1]):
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
        # Any scale will do for zeros. These are the ones that a cold load leaves.
        byte_scale = 1 if type(method_of(self.target.module)).__name__.startswith("Quark") else 0
        for index, plane in enumerate(self._whole.planes()):
            is_float = plane.dtype == "float32"
            plain = TensorSpec(spec.name, (plane.rows, plane.cols), Format("float32" if is_float else "uint8"))
            for box in uncovered([spec.cells(box)[index] for box in self.boxes], plain.box):
                yield Held(plain, plain.box, plane.place).part(box), 1 if is_float else byte_scale if index else 0


def spec_in(format: Format, spec: TensorSpec) -> TensorSpec:
    """The trainer's tensor as the engine wants it."""
    if not fits(spec.shape, format):
        raise RefusedError(f"the engine holds {spec.name} in {format}, whose blocks do not fit {list(spec.shape)}")
    return TensorSpec(spec.name, spec.shape, format)


def values_in(box: Box, format: Format) -> Box:
    """The values that this box of a format's data holds."""
    rows, cols = format.planes[0].block
    return Box(box.top * rows, box.left * cols, box.bottom * rows, box.right * cols)


def note_padding(module: Any, weights: list[WeightRegions], biases: list[Target]) -> None:
    """Some experts are made wider than the model's, and their loader leaves the rest at zero. Note that as fills.

    Nothing is noted unless each expert gets all of its projections, at the model's size. Accounting then names the gap.
    """
    config = getattr(module, "moe_config", None)
    if config is None or len(weights) != 2:
        return
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    first, second = sorted(weights, key=lambda regions: regions.target.key)  # w13, then w2
    if second.weight.spec.shape[-2:] == unpadded:
        return
    sizes = [_values_by_expert(regions) for regions in (first, second)]
    parts = 2 if config.is_act_and_mul else 1
    size = sizes[1][0]
    has_all = size and set(sizes[0]) == {parts * size} and set(sizes[1]) == {size}
    due = sorted([config.hidden_dim_unpadded, config.intermediate_size])
    if not has_all or any(sorted(held.spec.shape[-2:]) != due for held in second.held):
        return
    experts = first.weight.matrices
    rows = {"w13_bias": parts * size // config.hidden_dim_unpadded, "w2_bias": config.hidden_dim_unpadded}
    whole = [bias for bias in biases if sum(write.written.size for write in bias.writes) == experts * rows[bias.key]]
    # As on all tensor-parallel ranks but the first.
    zeroed = [bias for bias in biases if bias.fills and not bias.writes]
    for target in (first.target, second.target, *whole, *zeroed):
        target.fills.append(Fill(View((math.prod(target.twin.shape),), (1,), 0), 0))


def _values_by_expert(regions: WeightRegions) -> list[int]:
    counts = [0] * regions.weight.matrices
    for box in regions.boxes:
        counts[box.top // regions.weight.spec.shape[-2]] += box.rows * box.cols
    return counts
