"""Holding the places of scales, which follow from the data's by arithmetic, against the engine's own loaders."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fp8sync.adapters.serving.layers.regions import WeightRegions
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target, Write
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import DTYPES, Format, TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Held, Plane


class _Claim(NamedTuple):
    """That a loader takes one element of a checkpoint's tensor to one of these elements of a parameter."""

    source: TensorSpec
    read: int
    module: Any
    key: str
    written: range


def require_loaders_agree(model: EngineModel, weights: Sequence[WeightRegions], pulse: Pulse) -> None:
    """Trace the scales of each weight's first and last matrix, in the spelling of the engine's checkpoints.

    A scale that the loaders pass over shows nothing. The kernel reads it all the same.
    """
    claims = [claim for regions in weights for claim in _claims(regions)]
    if not claims:
        return
    trace = Trace(model, list(dict.fromkeys(claim.source for claim in claims)), pulse)
    writes: dict[str, list[tuple[Target, Write]]] = defaultdict(list)
    for target in trace.targets:
        for write in target.writes:
            writes[write.source.name].append((target, write))
    for source, read, module, key, written in claims:
        found = [_destination(write, read) for t, write in writes[source.name] if t.module is module and t.key == key]
        agrees = any(place is not None and place in written for place in found) and source.name not in trace.computed
        if source.name in trace.reads and not agrees:
            raise RefusedError(
                f"the engine's loader does not put {source.name} where its weight's place says that it belongs"
            )


def _claims(regions: WeightRegions) -> Iterator[_Claim]:
    weight = regions.weight
    module = regions.target.module
    for held, box in zip(regions.held, regions.boxes, strict=True):
        matrix = box.top // weight.spec.shape[-2]
        if matrix not in (0, weight.matrices - 1):
            continue
        files = Held.as_in_files(held.spec, [(0, 0)] * len(weight.keys))
        in_file = next(each for each in files if each.box.overlap(held.box)).part(held.box)
        for index, key in enumerate(weight.keys[1:], 1):
            source = _checkpoint_tensor(regions, held.spec, index)
            if source is None:
                continue
            if weight.spec.format.planes[index].spans_a_matrix:
                parts = weight.records[index].numel() // weight.matrices
                yield _Claim(source, 0, module, key, range(matrix * parts, (matrix + 1) * parts))
            else:
                for read, written in zip(
                    _corners(in_file.planes()[index]), _corners(held.planes()[index]), strict=True
                ):
                    yield _Claim(source, read, module, key, range(written, written + 1))


def _checkpoint_tensor(regions: WeightRegions, spec: TensorSpec, index: int) -> TensorSpec | None:
    """A plane as a checkpoint would have it. Most stacks have no spelling."""
    weight = regions.weight
    record = weight.records[index]
    _, shape, dtype = spec.file_tensors[index]
    if len(spec.shape) == 2 and spec.name.endswith(".weight") and not spec.format.columnwise:
        suffix = weight.keys[index].partition("weight")[2]
    elif regions.kernel.stack_scale_suffix and len(weight.keys) == 2:
        suffix = regions.kernel.stack_scale_suffix
    else:
        return None
    if record.dim() > len(weight.spec.shape):  # ModelOpt's blocks
        shape = (shape[0], 1, shape[1], 1)
    elif len(shape) == 1 and record.dim() == len(weight.spec.shape):
        shape = (*shape, 1)
    return TensorSpec(spec.name + suffix, shape, Format("uint8" if DTYPES[dtype].itemsize == 1 else dtype))


def _corners(plane: Plane) -> list[int]:
    """The offsets of its four corners, in elements."""
    itemsize = DTYPES[plane.dtype].itemsize
    starts = [(plane.place.offset + row * plane.place.stride) // itemsize for row in (0, plane.rows - 1)]
    return [start + col for start in starts for col in (0, plane.cols - 1)]


def _destination(write: Write, offset: int) -> int | None:
    """Where a copy takes the element at this offset, if it reads that."""
    rest = offset - write.read.offset
    place = write.written.offset
    for read, written, size in sorted(zip(write.read.stride, write.written.stride, write.read.shape, strict=True))[
        ::-1
    ]:
        index, rest = divmod(rest, read) if read else (0, rest)
        if not 0 <= index < size:
            return None
        place += index * written
    return None if rest else place
