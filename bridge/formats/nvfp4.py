"""NVFP4: E2M1 with an E4M3 scale for each 16 values of a row, and an FP32 one for the matrix.

The operations and their order are those of Transformer Engine's reference, with blocks of one row.
"""

import torch

from fp8sync.bridge.formats import elements
from fp8sync.bridge.formats.elements import E2M1, E2M1_MAX, E4M3, E4M3_MAX, divide
from fp8sync.bridge.formats.scheme import Context, Scheme

GROUP = 16
RANGE = E2M1_MAX * E4M3_MAX  # the largest element times the largest scale
FP32_MAX = torch.finfo(torch.float32).max


def tensor_scale(amax: torch.Tensor) -> torch.Tensor:
    """The matrix's scale, from its largest magnitude."""
    return divide(amax, RANGE)


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    amax = context.amax
    assert amax is not None
    divisor = torch.where(amax == 0, 1.0, divide(RANGE, amax).clamp_(max=FP32_MAX))
    groups = elements.in_groups(values, GROUP)
    scales = elements.to_e4m3(divide(groups.abs().amax(2), E2M1_MAX) * divisor)
    # A scale may have rounded to zero.
    factors = divide(1.0, elements.from_e4m3(scales) * divide(1.0, divisor)).clamp_(max=FP32_MAX)
    data = elements.to_e2m1((groups * factors[:, :, None]).flatten(1))
    return data, scales, divisor if context.divides else tensor_scale(amax)


def _dequantize(planes: list[torch.Tensor], context: Context) -> torch.Tensor:
    data, scales, overall = planes
    groups = elements.in_groups(elements.from_e2m1(data), GROUP)
    values = (groups * elements.from_e4m3(scales)[:, :, None]).flatten(1)
    return values * (divide(1.0, overall) if context.divides else overall)


SCHEME = Scheme("nvfp4", E2M1, (1, GROUP), (E4M3,), _quantize, _dequantize, has_tensor_scale=True)
