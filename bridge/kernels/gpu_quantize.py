"""The fused quantize kernel in Triton, and its reverse: one launch for many matrices, one program per block.

It gives the bits of `fp8_block.quantize`, and of Transformer Engine.
"""

import torch
import triton
import triton.language as tl

from fp8sync.bridge.formats import BLOCK, DTYPES
from fp8sync.bridge.formats.fp8_block import E4M3_MAX, EXPONENT_BITS
from fp8sync.bridge.kernels.jobs import OTHER_COLUMNS, PLACE_COLUMNS

_BLOCK = tl.constexpr(BLOCK)
_E4M3_MAX = tl.constexpr(E4M3_MAX)
_EXPONENT_BITS = tl.constexpr(EXPONENT_BITS)
_SCALE_BYTES = tl.constexpr(4)
_INFINITY = tl.constexpr(float("inf"))
# The columns of the table of jobs.
_SOURCE, _SOURCE_STRIDE, _DATA, _DATA_STRIDE, _SCALES, _SCALES_STRIDE = map(tl.constexpr, PLACE_COLUMNS)
_ROWS, _COLS, _NUMBER, _FIRST_BLOCK, _, _, _COLUMNS = map(tl.constexpr, OTHER_COLUMNS)


@triton.jit
def _pointers(address: tl.tensor, stride: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Pointers to each element of the block whose corner is at `address`."""
    starts = (address + tl.arange(0, _BLOCK) * stride).to(tl.pointer_type(TYPE))
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    return starts[:, None] + tl.arange(0, _BLOCK)[None, :]


@triton.jit
def _quantize(
    jobs: tl.tensor,
    owners: tl.tensor,
    infinite: tl.tensor,
    TYPE: tl.constexpr,
    ROUNDED: tl.constexpr,
    LARGEST: tl.constexpr,
    POW2: tl.constexpr,
    ALIGNED: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Quantize one block or, with `REVERSE`, dequantize it."""
    job = jobs + tl.load(owners + tl.program_id(0)).to(tl.int64) * _COLUMNS
    source_stride = tl.load(job + _SOURCE_STRIDE)
    target_stride = tl.load(job + _DATA_STRIDE)
    rows = tl.load(job + _ROWS).to(tl.int32)
    cols = tl.load(job + _COLS).to(tl.int32)
    block = tl.program_id(0) - tl.load(job + _FIRST_BLOCK).to(tl.int32)
    blocks_across = tl.cdiv(cols, _BLOCK)
    down = block // blocks_across
    along = block % blocks_across
    top = down * _BLOCK
    left = along * _BLOCK
    width = cols - left
    if ALIGNED:
        width = tl.multiple_of(width, 16)
    inside = (tl.arange(0, _BLOCK) < rows - top)[:, None] & (tl.arange(0, _BLOCK) < width)[None, :]

    source = tl.load(job + _SOURCE) + top * source_stride + left * (TYPE.primitive_bitwidth // 8)
    floats = _pointers(source, source_stride, TYPE, ALIGNED)
    data = _pointers(tl.load(job + _DATA) + top * target_stride + left, target_stride, tl.float8e4nv, ALIGNED)
    scale_address = tl.load(job + _SCALES) + down * tl.load(job + _SCALES_STRIDE) + along * _SCALE_BYTES
    scale_inv = scale_address.to(tl.pointer_type(tl.float32))
    if REVERSE:
        tl.store(floats, (tl.load(data, inside).to(tl.float32) * tl.load(scale_inv)).to(TYPE), inside)
    else:
        values = tl.load(floats, inside, 0.0).to(tl.float32)
        if ROUNDED != TYPE:
            values = values.to(ROUNDED).to(tl.float32)
        amax = tl.maximum(tl.max(tl.abs(values)), 0.0)  # both skip NaN
        # Triton's `/` is approximate, and would not give Transformer Engine's bits.
        scale = tl.div_rn(_E4M3_MAX, amax)
        scale = tl.where(scale == _INFINITY, LARGEST, scale)
        scale = tl.where((amax == 0) | (amax == _INFINITY), 1.0, scale)
        if POW2:
            scale = (scale.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
        tl.store(data, (values * scale).to(tl.float8e4nv), inside)
        tl.store(scale_inv, tl.div_rn(1.0, scale))
        if amax == _INFINITY:
            tl.store(infinite + tl.load(job + _NUMBER), 1)


def launch(
    jobs: torch.Tensor,
    owners: torch.Tensor,
    infinite: torch.Tensor,
    dtype: str,
    rounded: str,
    pow2: bool,
    aligned: bool,
    reverse: bool,
) -> None:
    """Quantize the matrices in `jobs`, which are of type `dtype`, after rounding them to the type `rounded`.

    `owners` names each block's job. A job that meets an infinity sets its flag in `infinite`.
    `aligned` promises multiples of 16 for sources, data and columns.
    """
    types = getattr(tl, dtype), getattr(tl, rounded)
    constants = *types, torch.finfo(DTYPES[rounded]).max, pow2, aligned, reverse
    warps = 4 if aligned else 16
    # Subnormal scales and values must not be flushed to zero.
    _quantize[(len(owners),)](jobs, owners, infinite, *constants, num_warps=warps, enable_reflect_ftz=False)
