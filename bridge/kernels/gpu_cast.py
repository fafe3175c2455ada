"""Casting between float types in Triton: one launch for many matrices, one program per block."""

import triton
import triton.language as tl

from fp8sync.bridge.kernels.jobs import OTHER_COLUMNS, PLACE_COLUMNS, PROGRAM_BLOCK, Launch

_HEIGHT, _WIDTH = map(tl.constexpr, PROGRAM_BLOCK)
_WARPS = 8
# The columns of the table of jobs.
_SOURCE, _SOURCE_STRIDE, _DATA, _DATA_STRIDE, _, _ = map(tl.constexpr, PLACE_COLUMNS)
_ROWS, _COLS, _, _FIRST_BLOCK, _, _, _COLUMNS = map(tl.constexpr, OTHER_COLUMNS)


@triton.jit
def _pointers(
    address: tl.tensor, stride: tl.tensor, top: tl.tensor, left: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers to each element of the block at `top` and `left`, in the matrix that starts at `address`."""
    corner = address + top * stride + left * (TYPE.primitive_bitwidth // 8)
    starts = (corner + tl.arange(0, _HEIGHT) * stride).to(tl.pointer_type(TYPE))
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    return starts[:, None] + tl.arange(0, _WIDTH)[None, :]


@triton.jit
def _cast(jobs: tl.tensor, owners: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """Cast one block."""
    job = jobs + tl.load(owners + tl.program_id(0)).to(tl.int64) * _COLUMNS
    rows = tl.load(job + _ROWS).to(tl.int32)
    cols = tl.load(job + _COLS).to(tl.int32)
    block = tl.program_id(0) - tl.load(job + _FIRST_BLOCK).to(tl.int32)
    blocks_across = tl.cdiv(cols, _WIDTH)
    top = block // blocks_across * _HEIGHT
    left = block % blocks_across * _WIDTH
    width = cols - left
    if ALIGNED:
        width = tl.multiple_of(width, 16)
    inside = (tl.arange(0, _HEIGHT) < rows - top)[:, None] & (tl.arange(0, _WIDTH) < width)[None, :]
    source = _pointers(tl.load(job + _SOURCE), tl.load(job + _SOURCE_STRIDE), top, left, FROM, ALIGNED)
    target = _pointers(tl.load(job + _DATA), tl.load(job + _DATA_STRIDE), top, left, TO, ALIGNED)
    tl.store(target, tl.load(source, inside).to(tl.float32).to(TO), inside)


def cast(launch: Launch) -> None:
    """Round to the nearest, as torch does: a value that is too large becomes an infinity."""
    table, owners, variant, aligned = launch
    types = getattr(tl, variant.dtype), getattr(tl, variant.format.dtype)
    _cast[(len(owners),)](table, owners, *types, aligned, num_warps=_WARPS)
