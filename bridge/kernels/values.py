"""Between a region's planes and its values, in torch, on any device."""

from collections.abc import Iterator, Sequence

import torch

from fp8sync.bridge.formats import SAFE_CUT, Box, Format
from fp8sync.bridge.formats.scheme import Context
from fp8sync.bridge.layout import Held
from fp8sync.bridge.low_rank import LowRank

_CPU_VALUES = 1 << 18  # worked on at a time, so that the passes over them stay in cache
_GPU_VALUES = 1 << 23  # likewise, so that the FP32 temporaries stay small


def rows_at_a_time(cols: int, device: torch.device) -> int:
    """How many rows of this length are good to work on. They are whole blocks in any format."""
    most = _CPU_VALUES if device.type == "cpu" else _GPU_VALUES
    return max(1, most // (SAFE_CUT * max(1, cols))) * SAFE_CUT


def portions(held: Held, device: torch.device) -> Iterator[Box]:
    """The region's box in parts that are good to work on. Each has whole blocks, and lies within one matrix."""
    step = rows_at_a_time(held.box.cols, device)
    unit_rows, _ = held.spec.format.unit
    for box in matrices(held):
        first = box.top - (box.top - held.grid[0]) % unit_rows
        for top in range(first, box.bottom, step):
            yield box._replace(top=max(top, box.top), bottom=min(top + step, box.bottom))


def matrices(held: Held) -> Iterator[Box]:
    """The region's box in parts that the format's arithmetic can take at once."""
    if held.spec.format.shared_plane is None:
        return iter([held.box])
    return held.spec.by_matrix(held.box)


def decode(held: Held, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
    """A region's values: in FP32 if it is quantized, else a view."""
    format = held.spec.format
    if format.block is None:
        (data,) = held.views(buffers)
        return data
    parts = []
    for box in matrices(held):
        part = held.part(box)
        planes = [_along_rows(view, format) for view in part.views(buffers)]
        parts.append(_along_rows(format.scheme.dequantize(planes, _context(part)), format))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def floats(held: Held, box: Box, update: LowRank | None, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
    """The part `box` of an unquantized region, with the region's `update`. Without one, it is a view."""
    (view,) = held.part(box).views(buffers)
    if update is None:
        return view
    down, across = box.top - held.box.top, box.left - held.box.left
    if held.transposed:
        return update.at(0, across, down).added_to(view.T, buffers).T
    return update.at(0, down, across).added_to(view, buffers)


def encode(
    values: torch.Tensor, target: Held, buffers: Sequence[torch.Tensor], amax: torch.Tensor | None, power_of_two: bool
) -> None:
    """Quantize `values` into one of a region's `matrices`. `amax` has a number for each shared scale, if any."""
    format = target.spec.format
    views = target.views(buffers)
    context = _context(target)._replace(amax=None if amax is None else amax[:, None], power_of_two=power_of_two)
    planes = format.scheme.quantize(_along_rows(values, format), context)
    for view, plane in zip(views, planes, strict=True):
        _along_rows(view, format).copy_(plane)


def round_trip(matrix: torch.Tensor, format: Format, amax: torch.Tensor | None, power_of_two: bool) -> torch.Tensor:
    """What an engine computes with once `matrix` is quantized, in FP32. `amax` is as for `encode`."""
    context = Context(None if amax is None else amax[:, None], power_of_two)
    planes = format.scheme.quantize(_along_rows(matrix, format), context)
    return _along_rows(format.scheme.dequantize(list(planes), context), format)


def largest_magnitudes(values: torch.Tensor, format: Format) -> torch.Tensor:
    """The FP32 amax of a rectangle of one matrix under each shared scale of `format`. A NaN counts as infinity."""
    by_row = _along_rows(values, format).abs().amax(1).float().nan_to_num_(torch.inf, torch.inf)
    assert format.shared_plane is not None
    is_for_the_matrix = not any(format.planes[format.shared_plane].block)
    return by_row.amax(0, keepdim=True) if is_for_the_matrix else by_row


def _along_rows(matrix: torch.Tensor, format: Format) -> torch.Tensor:
    """`matrix`, turned so that the format's blocks run along its rows, or back."""
    return matrix.T if format.columnwise else matrix


def _context(held: Held) -> Context:
    format = held.spec.format
    grid_row, grid_col = held.grid
    inset = format.grid_at(held.box.top - grid_row, held.box.left - grid_col)
    return Context(inset=inset, divides=format.tensor_scale == "divisor")
