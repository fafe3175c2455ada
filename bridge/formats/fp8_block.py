"""Blockwise FP8: E4M3 with an FP32 scale for each 128x128 values, by Transformer Engine's arithmetic."""

import torch

from fp8sync.bridge.formats.elements import E4M3, E4M3_MAX, FLOAT_SCALES, from_e4m3
from fp8sync.bridge.formats.scheme import Context, Scheme
from fp8sync.bridge.formats.units import ALIGNED, Grid, ceil_div, round_up

BLOCK = 128
EXPONENT_BITS = -(1 << 23)  # an int32 mask that clears an FP32's mantissa, which rounds it down to a power of two


def blocks(length: int) -> int:
    """How many blocks cover `length` elements. The last may be partial."""
    return ceil_div(length, BLOCK)


def _in_blocks(values: torch.Tensor, inset: Grid) -> torch.Tensor:
    """View a matrix as [block rows, BLOCK, block columns, BLOCK], padded with zeros.

    `inset` is the place of the matrix's corner in its block.
    """
    top, left = inset
    rows, cols = values.shape
    bottom = round_up(top + rows, BLOCK) - (top + rows)
    right = round_up(left + cols, BLOCK) - (left + cols)
    if top or left or bottom or right:
        values = torch.nn.functional.pad(values, (left, right, top, bottom))
    return values.reshape(blocks(values.shape[0]), BLOCK, blocks(values.shape[1]), BLOCK)


def _flat(blocked: torch.Tensor, shape: torch.Size, inset: Grid) -> torch.Tensor:
    """Undo `_in_blocks`, for a matrix of this `shape`."""
    top, left = inset
    return blocked.flatten(2).flatten(0, 1)[top : top + shape[0], left : left + shape[1]]


def quantize(weight: torch.Tensor, pow2: bool = True, inset: Grid = ALIGNED) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix's E4M3 data and FP32 `scale_inv`. With `pow2`, scales are powers of two."""
    values = _in_blocks(weight.float(), inset)
    # A NaN does not count towards its block's largest magnitude.
    amax = values.abs().nan_to_num_(0.0, torch.inf).amax(3).amax(1)
    scale = torch.full_like(amax, E4M3_MAX) / amax
    # A tiny amax overflows the division, and a block of zeros or with an infinity has no useful scale.
    scale = torch.where(scale.isinf(), torch.finfo(weight.dtype).max, scale)
    scale = torch.where((amax == 0) | amax.isinf(), 1.0, scale)
    if pow2:
        scale = (scale.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    data = (values * scale[:, None, :, None]).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return _flat(data, weight.shape, inset), 1.0 / scale


def dequantize(data: torch.Tensor, scale_inv: torch.Tensor, inset: Grid = ALIGNED) -> torch.Tensor:
    """The FP32 values of a matrix's E4M3 data."""
    scaled = _in_blocks(from_e4m3(data), inset).mul_(scale_inv.float()[:, None, :, None])
    return _flat(scaled, data.shape, inset)


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    return quantize(values, context.power_of_two, context.inset)


def _dequantize(planes: list[torch.Tensor], context: Context) -> torch.Tensor:
    data, scale_inv = planes
    return dequantize(data, scale_inv, context.inset)


SCHEME = Scheme("fp8-block", E4M3, (BLOCK, BLOCK), FLOAT_SCALES, _quantize, _dequantize, has_partial_blocks=True)
