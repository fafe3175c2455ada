"""Reference arithmetic and test weights. Nothing here imports fp8sync."""

import math

import numpy as np
import torch

E4M3 = torch.float8_e4m3fn


def spread(scales, shape):
    return scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]


def blocky(rows, cols, generator, low=-4, high=2):
    """Another magnitude in every block, so that a misplaced scale shows."""
    exponents = torch.randint(low, high, (math.ceil(rows / 128), math.ceil(cols / 128)), generator=generator)
    return (torch.randn(rows, cols, generator=generator) * 0.02 * spread(2.0**exponents, (rows, cols))).bfloat16()


def quantize(weight, pow2=True, compute_dtype=None):
    """Transformer Engine's recipe, a block at a time, on what a forward pass sees: by default FP32 as BF16."""
    weight = weight.to(compute_dtype or (torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype))
    largest, values = torch.finfo(weight.dtype).max, weight.detach().float().cpu()
    data = torch.empty(values.shape, dtype=E4M3)
    scales = torch.empty(math.ceil(values.shape[0] / 128), math.ceil(values.shape[1] / 128))
    for i, j in np.ndindex(*scales.shape):
        where = slice(i * 128, i * 128 + 128), slice(j * 128, j * 128 + 128)
        amax = np.fmax.reduce(values[where].abs().numpy(), None, initial=0)
        with np.errstate(all="ignore"):
            scale = np.float32(448) / amax if 0 < amax < np.inf else np.float32(1)
            scale = np.float32(largest) if np.isinf(scale) else scale
            scale = np.float32(2.0 ** (math.frexp(scale)[1] - 1)) if pow2 else scale
            scales[i, j] = float(np.float32(1) / scale)
        data[where] = (values[where] * float(scale)).clamp(-448, 448).to(E4M3)
    return data, scales


def dequantize(data, scales):
    return data.float() * spread(scales.float(), data.shape)


def quantize_all(tensors, keep=lambda name: False, pow2=True):
    """A checkpoint with each `*proj*.weight` matrix in FP8."""
    result = {}
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and "proj" in name and "eh_proj" not in name and not keep(name):
            result[name], result[name + "_scale_inv"] = quantize(tensor, pow2)
        else:
            result[name] = tensor
    return result


def small_model(seed, device="cpu"):
    """FP8 with a square, a ragged and a wide matrix, and plain tensors of odd sizes and several types."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a.q_proj": (256, 256), "a.kv_proj": (576, 200), "b.down_proj": (384, 768), "embed": (1001, 96)}
    tensors = quantize_all({f"{name}.weight": blocky(*shape, generator) for name, shape in shapes.items()})
    tensors["norm.weight"] = torch.randn(77, generator=generator).bfloat16()
    tensors["bias"] = torch.tensor([1.0001, 1.0002]) + seed
    tensors["conv.weight"] = torch.randn(9, 1, 3, generator=generator).half()
    tensors["steps"] = torch.tensor(seed)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def raw(tensor):
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and (not a.numel() or torch.equal(raw(a), raw(b)))


def assert_same(got, expected):
    assert sorted(got) == sorted(expected), sorted(set(got) ^ set(expected))
    differ = [name for name in expected if not same_bits(got[name], expected[name])]
    assert not differ, differ
