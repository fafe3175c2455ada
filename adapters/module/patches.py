"""The rectangles that a rank holds of a model's tensors, and what becomes of them in the tensors that are saved."""

import bisect
import itertools
import math
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from fp8sync.adapters.module.flat import FlatShard
from fp8sync.adapters.module.moves import RectangleMove
from fp8sync.adapters.module.placements import cuts_of, held_runs
from fp8sync.adapters.module.state import Weight, local_part, stored_of
from fp8sync.adapters.rectangles import View, rectangles
from fp8sync.adapters.views import is_rowwise, place_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Box, TensorSpec, matrix
from fp8sync.bridge.layout import Held, Place


class LocalPart(NamedTuple):
    """A rectangle of one of the model's tensors that this rank holds."""

    box: Box
    place: Place


def is_cut(weight: Weight) -> bool:
    """Whether any rank holds less than all of `weight`, so that every rank gives the same answer."""
    tensor = stored_of(weight)
    if not isinstance(tensor, DTensor):
        return isinstance(tensor, FlatShard)
    return bool(cuts_of(tensor))


def patch_of_run(shard: FlatShard, span: range, buffer: int, start: int) -> LocalPart:
    """`span` is whole rows, or a part of the only row. It lies in `buffer` from the element `start` on."""
    whole = matrix(tuple(shard.shape))
    if whole.rows == 1:
        box = Box(0, span.start, 1, span.stop)
    else:
        box = Box(span.start // whole.cols, 0, span.stop // whole.cols, whole.cols)
    return LocalPart(box, Place(buffer, start * shard.dtype.itemsize, whole.cols * shard.dtype.itemsize))


def patches_of(name: str, tensor: torch.Tensor, buffer: int) -> list[LocalPart]:
    """What this rank holds of `tensor`, from the top down."""
    local = local_part(name, tensor)
    place = place_of(local, buffer)
    if not is_cut(tensor):
        return [LocalPart(matrix(tuple(local.shape)), place)]
    assert isinstance(tensor, DTensor)
    runs = held_runs(tensor)
    due = [sum(map(len, each)) for each in runs]
    if due != list(local.shape) and (local.numel() or math.prod(due)):
        raise InputError(f"this rank's shard of {name} is {list(local.shape)}, where {due} is due")
    whole = torch.empty(tensor.shape, device="meta")
    stored = local.detach() if is_rowwise(local) else torch.empty(local.shape, device="meta")
    patches = []
    for pairs in itertools.product(*map(_in_whole_and_shard, runs)):
        in_whole, in_shard = zip(*pairs, strict=True)
        for each in rectangles(View.of(whole[in_whole]), View.of(stored[in_shard]), tensor.shape[-1], local.numel()):
            patches.append(LocalPart(each.box, place._replace(offset=each.offset * local.element_size())))
    return sorted(patches)


def _in_whole_and_shard(runs: list[range]) -> list[tuple[slice, slice]]:
    ends = itertools.accumulate(map(len, runs))
    return [(slice(run.start, run.stop), slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]


def touching(patches: list[LocalPart], box: Box) -> list[LocalPart]:
    """Those of `patches` that may share rows with `box`."""
    start = bisect.bisect_left(patches, box.top, key=lambda patch: patch.box.bottom)
    stop = bisect.bisect_right(patches, box.bottom, key=lambda patch: patch.box.top)
    return patches[start:stop]


def moved(own: Held, move: RectangleMove, spec: TensorSpec) -> Held | None:
    """The part of `own` that `move` takes, as a region of the saved tensor `spec` in the same memory."""
    if not math.prod(spec.shape):
        return Held(spec, spec.box, own.data, own.scale)
    box = own.box.overlap(move.box)
    if box is None:
        return None
    part = own.part(box)
    landing = move.landing(box)
    # The blocks' boundaries move along with the data.
    origin = box.transposed() if move.transposed else box
    grid = spec.format.grid_at(landing.top - origin.top, landing.left - origin.left)
    return Held(spec, landing, part.data, part.scale, grid, move.transposed)
