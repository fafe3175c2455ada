"""Per-channel FP8: E4M3 with one FP32 scale for each row, by the rule that vLLM quantizes with."""

import torch

from fp8sync.bridge.formats import fp8_tensor
from fp8sync.bridge.formats.elements import E4M3, E4M3_MAX, FLOAT_SCALES, divide, to_e4m3
from fp8sync.bridge.formats.scheme import Context, Scheme
from fp8sync.bridge.formats.units import WHOLE

SMALLEST_SCALE = 1 / (E4M3_MAX * 512)


def _quantize(values: torch.Tensor, context: Context) -> tuple[torch.Tensor, ...]:
    assert context.amax is not None
    scales = divide(context.amax, E4M3_MAX).clamp_(min=SMALLEST_SCALE)
    return to_e4m3(values.float() / scales), scales


SCHEME = Scheme("fp8-channel", E4M3, (1, WHOLE), FLOAT_SCALES, _quantize, fp8_tensor.SCHEME.dequantize)
