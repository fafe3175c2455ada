"""Holding an engine in the formats besides blockwise FP8 against vLLM's own load of the unquantized checkpoint.

The live tensors are decoded as the stand-in kernels decode them, so no checkpoint's spelling is assumed.
"""

import torch

from tests.support import oracle
from tests.support.stack import cpu_formats

# The largest error of a row, relative to its length. A row from another place is off by about 1.4.
_FP8_ROW_ERROR = 0.06
_FP4_ROW_ERROR = 0.25
_MXFP8_BLOCK_BYTES = 32  # under one scale; the 4-bit formats have fewer


def is_close(module, key, expected):
    """Whether the module's tensor `key` is `expected`, but for quantization."""
    live = getattr(module, key).data
    stem = key.removesuffix("bias").removesuffix("weight")
    values = getattr(module, f"{stem}weight", None)
    is_marlin = torch.is_tensor(values) and values.dtype == torch.int32
    if key.endswith("bias") and is_marlin:
        bias = _unpadded(module, stem, cpu_formats.marlin_bias(live)[..., None], (expected.shape[-1], 1))
        return torch.equal(bias[..., 0], expected.float())
    if live.dtype not in (torch.int32, oracle.E4M3) or live.dtype == expected.dtype:
        return torch.equal(live.double(), expected.double())
    decoded = _unpadded(module, stem, _marlin(module, stem) if is_marlin else _fp8(module, stem), expected.shape[-2:])
    if decoded.shape != expected.shape:
        return False
    is_fp8 = not is_marlin or live.nbytes == getattr(module, f"{stem}weight_scale").numel() * _MXFP8_BLOCK_BYTES
    errors = (decoded - expected.float()).norm(dim=-1)
    allowed = _FP8_ROW_ERROR if is_fp8 else _FP4_ROW_ERROR
    return bool((errors <= allowed * expected.float().norm(dim=-1)).all())


def _marlin(module, stem):
    values, scales = getattr(module, f"{stem}weight"), getattr(module, f"{stem}weight_scale")
    if not stem:
        return cpu_formats.marlin_weight(values, scales, getattr(module, "weight_global_scale", None))
    overall = getattr(module, f"{stem}weight_scale_2", [None] * len(values))
    return torch.stack([cpu_formats.marlin_weight(*each) for each in zip(values, scales, overall, strict=True)])


def _fp8(module, stem):
    values = getattr(module, f"{stem}weight")
    scales = getattr(module, f"{stem}weight_scale", None)
    scales = getattr(module, f"{stem}weight_scale_inv") if scales is None else scales
    if scales.dim() == values.dim() and scales.shape[-1] > 1:  # blockwise
        scales = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
        return values.float() * scales[..., : values.shape[-2], : values.shape[-1]]
    if not stem:  # CUTLASS holds it transposed
        return values.T.float() * scales.reshape(-1, 1)
    return values.float() * scales.reshape(len(values), -1, 1)


def _unpadded(module, stem, decoded, shape):
    """Gate and up are padded apart, unless their rows alternate."""
    rows, cols = shape
    has_halves = stem == "w13_" and module.moe_config.is_act_and_mul and "OAI" not in module.activation.name
    parts = 2 if has_halves else 1
    return decoded.unflatten(-2, (parts, -1))[..., : rows // parts, :cols].flatten(-3, -2)
