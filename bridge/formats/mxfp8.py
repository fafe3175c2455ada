"""MXFP8: E4M3 with a power of two for each 32 values of a row, rounded up as Transformer Engine does it."""

import torch

from fp8sync.bridge.formats import elements
from fp8sync.bridge.formats.elements import E4M3, E4M3_MAX, E8M0
from fp8sync.bridge.formats.scheme import Context, Scheme

GROUP = 32
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    groups = elements.in_groups(values, GROUP)
    unrounded = groups.abs().amax(2) * (1 / E4M3_MAX)
    # Transformer Engine flushes a subnormal scale to the smallest one.
    scales = elements.to_e8m0(unrounded.masked_fill(unrounded < SMALLEST_NORMAL, 0))
    # It leaves the values under that scale as they are, and so they round to zero.
    factors = torch.where(scales == 0, 1.0, elements.reciprocal_of_e8m0(scales))
    return elements.to_e4m3(groups * factors[:, :, None]).flatten(1), scales


def _dequantize(planes: list[torch.Tensor], context: Context) -> torch.Tensor:
    data, scales = planes
    groups = elements.in_groups(elements.from_e4m3(data), GROUP)
    return (groups * elements.from_e8m0(scales)[:, :, None]).flatten(1)


SCHEME = Scheme("mxfp8", E4M3, (1, GROUP), (E8M0,), _quantize, _dequantize)
