"""Reference arithmetic for the formats besides blockwise FP8, by search and `frexp` in NumPy. It imports no fp8sync.

Planes are matrices, as a shard has them: a scale for a row or a tensor has the shape [rows, 1] or [1, 1].
"""

import numpy as np
import torch

from tests.support import oracle

NAMES = ("fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4")
GROUPS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
F32, F32_MAX = np.float32, np.finfo(np.float32).max


def varied(rows, cols, generator, low=-4, high=3):
    """Another magnitude in each 16 values of a row, so that a misplaced scale shows."""
    exponents = torch.randint(low, high, (rows, -(-cols // 16)), generator=generator)
    sizes = (2.0**exponents).repeat_interleave(16, 1)[:, :cols]
    return (torch.randn(rows, cols, generator=generator) * 0.02 * sizes).bfloat16()


def _e4m3(values):
    return torch.from_numpy(np.clip(values, -448, 448)).to(oracle.E4M3)


def _e2m1(values):
    """The nearest of the eight sizes. The even codes are tried first, and so win a tie."""
    order = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    sizes = np.minimum(np.abs(values), 6).astype(np.float64)
    codes = order[np.abs(sizes[..., None] - E2M1[order]).argmin(-1)] + 8 * (values < 0)
    return torch.from_numpy((codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8))


def _exponent_at_or_above(values):
    fraction, exponent = np.frexp(values)
    return np.where(values == 0, -127, np.clip(exponent - (fraction == 0.5), -127, 127))


def quantize(name, weight, amax=None):
    """The planes of a matrix. `amax` stands in for its own largest magnitude, as for a part of a fused layer."""
    weight = weight.bfloat16() if weight.dtype == torch.float32 else weight
    values = weight.detach().float().cpu().numpy()
    amax = F32(np.abs(values).max() if amax is None else float(amax))
    with np.errstate(all="ignore"):
        if name == "fp8-tensor":
            factor = F32(448) / amax if amax else F32(1)
            factor = F32(torch.finfo(weight.dtype).max) if np.isinf(factor) else factor
            return [_e4m3(values * factor), torch.tensor([[F32(1) / factor]])]
        if name == "fp8-channel":
            scales = np.maximum(np.abs(values).max(1, keepdims=True) / F32(448), F32(1 / (448 * 512)))
            return [_e4m3(values / scales), torch.from_numpy(scales)]
        group = GROUPS[name]
        tops = np.abs(values).reshape(len(values), -1, group).max(2)
        if name == "nvfp4":
            overall = min(F32(2688) / amax, F32_MAX) if amax else F32(1)
            scales = _e4m3(tops / F32(6) * overall)
            factors = np.minimum(F32(1) / (scales.float().numpy() * (F32(1) / overall)), F32_MAX)
            return [_e2m1(values * factors.repeat(group, 1)), scales, torch.tensor([[amax / F32(2688)]])]
        least = tops * F32(1 / 448) if name == "mxfp8" else tops / F32(6)
        if name == "mxfp8":
            least[least < 2.0**-126] = 0  # Transformer Engine's kernel has no subnormal numbers
        exponents = _exponent_at_or_above(least)
        scales = torch.from_numpy((exponents + 127).astype(np.uint8))
        if name == "mxfp4":
            return [_e2m1(np.ldexp(values, -exponents.repeat(group, 1))), scales]
        return [_e4m3(np.ldexp(values, -np.where(exponents == -127, 0, exponents).repeat(group, 1))), scales]


def dequantize(name, planes):
    data, scales, *overall = (plane.cpu() for plane in planes)
    if data.dtype == torch.uint8:
        codes = np.stack([data.numpy() % 16, data.numpy() // 16], 2).reshape(len(data), -1)
        data = torch.from_numpy(np.where(codes < 8, 1, -1).astype(F32) * E2M1[codes % 8])
    if scales.dtype == torch.uint8:
        scales = (2.0 ** (scales.double() - 127)).float()
    values = data.float() * scales.float().repeat_interleave(GROUPS.get(name, 1), 1)
    return values * overall[0] if overall else values


def part(name, planes, box):
    """The planes of the rectangle `box`, as strided views."""
    top, left, bottom, right = box
    data, scales, *overall = planes
    per_byte = 2 if name.endswith("fp4") else 1
    data = data[top:bottom, left // per_byte : right // per_byte]
    if name in GROUPS:
        scales = scales[top:bottom, left // GROUPS[name] : right // GROUPS[name]]
    elif name == "fp8-channel":
        scales = scales[top:bottom]
    return [data, scales, *overall]


def awkward_weights(dtype):
    """Random, zero and extreme blocks. All are finite."""
    generator = torch.Generator().manual_seed(0)
    weights = {str(shape): varied(*shape, generator) for shape in ((256, 512), (3, 32), (130, 992))}
    weights["zero"], weights["one element"] = torch.zeros(2, 16, 64)
    weights["one element"][9, 3] = -0.37
    low, high = (-24, 15) if dtype == torch.float16 else (-135, 127)
    exponents = torch.arange(low, high)[:, None]
    weights["every magnitude"] = (torch.rand(len(exponents), 64, generator=generator) * 2 - 1) * 2.0**exponents
    weights["tiny"] = weights["every magnitude"][:12]
    weights["largest"] = torch.randn(4, 64, generator=generator)
    weights["largest"][1, 5] = -torch.finfo(torch.float16 if dtype == torch.float16 else torch.bfloat16).max
    weights["ties"] = torch.arange(-24, 40).repeat(4, 1).clamp(max=24) / 4
    weights["ties"][0, 0] = -0.0
    return {name: weight.to(dtype) for name, weight in weights.items()}
