"""The CPU's quantizers against Transformer Engine's references in torch, bit for bit."""

import pytest
import torch

from tests.support import fused, oracle, oracle_formats
from tests.support.stack.processes import alone

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _per_tensor(weight):
    from transformer_engine.pytorch.custom_recipes.quantization_current_scaling import CurrentScalingQuantizerRef

    result = CurrentScalingQuantizerRef(torch.float8_e4m3fn, columnwise=False).quantize(weight)
    return [result.data, result.scale.view(1, 1)]


def _nvfp4(weight):
    """It keeps the amax, from which a checkpoint's tensor scale follows."""
    from transformer_engine.pytorch.custom_recipes.quantization_nvfp4 import NVFP4QuantizerRef
    from transformer_engine.pytorch.custom_recipes.utils import Fp4Formats

    result = NVFP4QuantizerRef(Fp4Formats.E2M1, columnwise=False).quantize(weight)
    return [result.data, result.scale, (result.global_amax_row / torch.tensor(6.0 * 448)).view(1, 1)]


def _mxfp4(weight):
    """Its `quantize` fails in this mode. The scales come as FP32."""
    from transformer_engine.pytorch.custom_recipes.quantization_nvfp4 import NVFP4QuantizerRef

    data, scales = NVFP4QuantizerRef._quantize_blockwise_reference(weight, None, 32, 1, pow_2_scales=True, eps=0.0)
    return [data, scales.to(torch.float8_e8m0fnu).view(torch.uint8)]


REFERENCES = {"fp8-tensor": _per_tensor, "nvfp4": _nvfp4, "mxfp4": _mxfp4}


def _differences(format):
    """FP32 masters give the result for the BF16 weights that the forward pass sees."""
    differ = []
    for dtype in DTYPES:
        weights = oracle_formats.awkward_weights(dtype)
        for (name, weight), ours in zip(
            weights.items(), fused.Matrices(weights, format, "cpu").quantize(), strict=True
        ):
            theirs = REFERENCES[format](weight.bfloat16() if dtype == torch.float32 else weight)
            if not all(oracle.same_bits(*pair) for pair in zip(ours, theirs, strict=True)):
                differ.append((dtype, name))
    return differ


@pytest.mark.parametrize("format", REFERENCES)
def test_random_zero_and_extreme_blocks_equal_transformer_engines(format):
    assert alone(_differences, format) == []
