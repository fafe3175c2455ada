"""MXFP4: E2M1 with a power of two for each 32 values of a row. The scale is rounded up, so no value saturates."""

import torch

from fp8sync.bridge.formats import elements
from fp8sync.bridge.formats.elements import E2M1, E2M1_MAX, E8M0
from fp8sync.bridge.formats.scheme import Context, Scheme

GROUP = 32


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    groups = elements.in_groups(values, GROUP)
    scales = elements.to_e8m0(elements.divide(groups.abs().amax(2), E2M1_MAX))
    scaled = groups * elements.reciprocal_of_e8m0(scales)[:, :, None]
    return elements.to_e2m1(scaled.flatten(1)), scales


def _dequantize(planes: list[torch.Tensor], context: Context) -> torch.Tensor:
    data, scales = planes
    groups = elements.in_groups(elements.from_e2m1(data), GROUP)
    return (groups * elements.from_e8m0(scales)[:, :, None]).flatten(1)


SCHEME = Scheme("mxfp4", E2M1, (1, GROUP), (E8M0,), _quantize, _dequantize)
