"""Per-tensor FP8: E4M3 with one FP32 scale for a matrix, as Transformer Engine's current scaling makes it."""

import torch

from fp8sync.bridge.formats.elements import E4M3, E4M3_MAX, FLOAT_SCALES, divide, from_e4m3, to_e4m3
from fp8sync.bridge.formats.scheme import Context, Scheme
from fp8sync.bridge.formats.units import WHOLE


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    assert context.amax is not None
    factor = divide(E4M3_MAX, context.amax)
    # A tiny amax overflows the division, and a matrix of zeros has no useful scale.
    factor = torch.where(factor.isinf(), torch.finfo(values.dtype).max, factor)
    factor = torch.where(context.amax == 0, 1.0, factor)
    return to_e4m3(values.float() * factor), divide(1.0, factor)


def _dequantize(planes: list[torch.Tensor], context: Context) -> torch.Tensor:
    data, scale = planes
    return from_e4m3(data).mul_(scale.float())


SCHEME = Scheme("fp8-tensor", E4M3, (WHOLE, WHOLE), FLOAT_SCALES, _quantize, _dequantize)
