"""The fused quantize kernel in Triton, and its reverse: one launch for many matrices, one program per block.

It gives the bits of `blockwise.quantize`, and of Transformer Engine.
"""

import torch
import triton
import triton.language as tl

from fp8sync.bridge.formats import BLOCK, DTYPES
from fp8sync.bridge.kernels.blockwise import E4M3_MAX, EXPONENT_BITS

_BLOCK, _E4M3_MAX, _EXPONENT_BITS = tl.constexpr(BLOCK), tl.constexpr(E4M3_MAX), tl.constexpr(EXPONENT_BITS)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _pointers(address: tl.tensor, stride: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    starts = (address + tl.arange(0, _BLOCK) * stride).to(tl.pointer_type(TYPE))
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    return starts[:, None] + tl.arange(0, _BLOCK)[None, :]


@triton.jit
def _quantize(
    jobs: tl.tensor,
    owners: tl.tensor,
    TYPE: tl.constexpr,
    LARGEST: tl.constexpr,
    POW2: tl.constexpr,
    ALIGNED: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    job = jobs + tl.load(owners + tl.program_id(0)).to(tl.int64) * 9
    source_stride, target_stride = tl.load(job + 1), tl.load(job + 3)
    rows, cols = tl.load(job + 6).to(tl.int32), tl.load(job + 7).to(tl.int32)
    block = tl.program_id(0) - tl.load(job + 8).to(tl.int32)
    down, along = block // tl.cdiv(cols, _BLOCK), block % tl.cdiv(cols, _BLOCK)
    top, left = down * _BLOCK, along * _BLOCK
    width = cols - left
    if ALIGNED:
        width = tl.multiple_of(width, 16)
    inside = (tl.arange(0, _BLOCK) < rows - top)[:, None] & (tl.arange(0, _BLOCK) < width)[None, :]

    source = tl.load(job) + top * source_stride + left * (TYPE.primitive_bitwidth // 8)
    floats = _pointers(source, source_stride, TYPE, ALIGNED)
    data = _pointers(tl.load(job + 2) + top * target_stride + left, target_stride, tl.float8e4nv, ALIGNED)
    scale_inv = (tl.load(job + 4) + down * tl.load(job + 5) + along * 4).to(tl.pointer_type(tl.float32))
    if REVERSE:
        tl.store(floats, (tl.load(data, inside).to(tl.float32) * tl.load(scale_inv)).to(TYPE), inside)
    else:
        values = tl.load(floats, inside, 0.0).to(tl.float32)
        amax = tl.maximum(tl.max(tl.abs(values)), 0.0)  # both skip NaN
        scale = tl.div_rn(_E4M3_MAX, amax)
        scale = tl.where(scale == _INFINITY, LARGEST, scale)
        scale = tl.where((amax == 0) | (amax == _INFINITY), 1.0, scale)
        if POW2:
            scale = (scale.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
        tl.store(data, (values * scale).to(tl.float8e4nv), inside)
        tl.store(scale_inv, tl.div_rn(1.0, scale))


def launch(jobs: torch.Tensor, owners: torch.Tensor, dtype: str, pow2: bool, aligned: bool, reverse: bool) -> None:
    """`jobs` has a row per matrix: address and stride of source, data and scales; rows; columns; first block.

    `owners` names each block's job. `aligned` promises multiples of 16 for sources, data and columns.
    """
    constants = getattr(tl, dtype), torch.finfo(DTYPES[dtype]).max, pow2, aligned, reverse
    _quantize[(len(owners),)](jobs, owners, *constants, num_warps=4 if aligned else 16, enable_reflect_ftz=False)
