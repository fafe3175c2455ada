"""LoRA's arithmetic: a weight with its low-rank updates added, and whether those would outlast quantizing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import FLOATS, SAFE_CUT, Box, Format, dtype_name
from fp8sync.bridge.formats.scheme import Context
from fp8sync.bridge.kernels.values import largest_magnitudes
from fp8sync.bridge.low_rank import Factor, LowRank

MERGED = "merged"  # the word in reports
_ELEMENTS = 1 << 24  # merged at a time, which bounds the FP32 temporaries
_TRIAL_UPDATE = 0.005  # of the mean magnitude of a value's neighbours
_NEIGHBOURS = 32  # along a row; a multiple of the blocks that cannot be partial
_FEWEST_VALUES = 4096  # in fewer, chance would decide


class LowRankUpdate(NamedTuple):
    """`scaling * left @ right`. Each factor is a stack with one matrix for each of the weight's."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    def within(self, box: Box) -> torch.Tensor:
        """Its FP32 values in a rectangle of the weight. The rows of a stack count on from matrix to matrix."""
        height = self.left.shape[1]
        first, top = divmod(box.top, height)
        matrices = slice(first, (box.bottom - 1) // height + 1)
        left = self.left[matrices]
        if len(left) == 1:
            left = left[:, top : top + box.rows]
            top = 0
        product = left.float() @ self.right[matrices, :, box.left : box.right].float()
        return product.flatten(0, 1)[top : top + box.rows].mul_(self.scaling)

    def applied(self, values: torch.Tensor, box: Box) -> torch.Tensor:
        return self.within(box).add_(values)

    def placed(self, buffers: Mapping[int, torch.Tensor]) -> LowRank | None:
        """For the kernels, if its factors have one type. They are views of these contiguous `buffers`, by index."""
        if self.left.dtype != self.right.dtype or dtype_name(self.left.dtype) not in FLOATS:
            return None

        def factor(view: torch.Tensor) -> Factor:
            index = next(index for index, buffer in buffers.items() if view._base is buffer)
            places = (int(amount) * view.element_size() for amount in (view.storage_offset(), *view.stride()))
            return Factor(index, buffers[index].nbytes, *places)

        rank = self.left.shape[2]
        return LowRank(factor(self.left), factor(self.right.mT), rank, dtype_name(self.left.dtype), self.scaling)


class ReplacedRows(NamedTuple):
    """Rows that take the place of the weight's at `indices`, as trainable tokens do."""

    indices: Sequence[int]
    rows: torch.Tensor

    def applied(self, values: torch.Tensor, box: Box) -> torch.Tensor:
        inside = [number for number, index in enumerate(self.indices) if box.top <= index < box.bottom]
        replaced = values.clone()
        replaced[[self.indices[each] - box.top for each in inside]] = self.rows[inside, box.left : box.right].float()
        return replaced


Update = LowRankUpdate | ReplacedRows


def merge(values: torch.Tensor, box: Box, updates: Sequence[Update]) -> torch.Tensor:
    """A new matrix: `values`, which are the rectangle `box` of a weight, plus its updates. It is rounded once."""
    merged = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    step = max(1, _ELEMENTS // box.cols)
    with torch.autocast(values.device.type, enabled=False):
        for start in range(0, box.rows, step):
            rows = slice(start, start + step)
            band = Box(box.top + start, box.left, min(box.top + start + step, box.bottom), box.right)
            total = values[rows].float()
            for update in updates:
                total = update.applied(total, band)
            merged[rows] = total
    return merged


def lies_on_grid(weight: torch.Tensor, format: Format, power_of_two: bool = True) -> bool:
    """Whether quantizing to `format` would take back most of a small update to `weight`, judged by its first corner.

    That is so if the weight was dequantized from this format, or from one whose values it can hold. On any other, an
    update carries some values across a boundary between steps, and so arrives whole on average.
    """
    whole = weight.detach()[(0,) * (weight.dim() - 2)]
    whole = whole.T if format.columnwise else whole
    corner = whole[:SAFE_CUT, : min(2 * SAFE_CUT, whole.shape[1] // _NEIGHBOURS * _NEIGHBOURS)].float()
    if corner.numel() < _FEWEST_VALUES:
        return False
    amax = None
    if format.shared_plane is not None:
        amax = largest_magnitudes(whole.T if format.columnwise else whole, format)[:SAFE_CUT, None]
    context = Context(amax, power_of_two)

    magnitudes = corner.unflatten(1, (-1, _NEIGHBOURS)).abs()
    largest = magnitudes.amax(2).repeat_interleave(_NEIGHBOURS, 1)

    def rounded(values: torch.Tensor) -> torch.Tensor:
        # A larger value could double its block's scale. That rounds the block anew, which is noise and no update.
        planes = format.scheme.quantize(values.clamp(-largest, largest), context)
        return format.scheme.dequantize(list(planes), context)

    sizes = magnitudes.mean(2).repeat_interleave(_NEIGHBOURS, 1) * _TRIAL_UPDATE
    signs = torch.randint(2, corner.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    update = sizes * signs.to(corner.device)
    arrived = (rounded(corner + update) - rounded(corner - update)) / (2 * update)
    return bool(arrived[sizes > 0].mean() < 0.5)


def refuse_rounded_away(formats: Mapping[str, Format]) -> None:
    """Raises if there are any `formats`: of merged tensors by name, on whose grids their bases lie."""
    if formats:
        raise RefusedError(
            f"LoRA's updates would be rounded away in {some(list(formats))}: the base weights were dequantized, and "
            f"quantizing to {next(iter(formats.values())).scheme.name} gives them back unchanged. Keep the adapted "
            "layers unquantized with ignore= or --ignore, or train on the model's unquantized release"
        )
