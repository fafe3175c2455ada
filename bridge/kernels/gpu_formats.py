"""The fused kernels in Triton: amax, quantize, dequantize and cast. One launch serves many matrices.

Each merges a job's update and rounds as it reads.

They repeat the arithmetic of `formats/`, operation by operation. Triton's `/` is approximate, hence `div_rn`.
"""

import torch
import triton
import triton.language as tl

from fp8sync.bridge.formats import DTYPES, E2M1, WHOLE, fp8_block, fp8_channel, mxfp8, nvfp4
from fp8sync.bridge.kernels import jobs
from fp8sync.bridge.kernels.gpu_elements import (
    E2M1_MAX,
    E4M3_MAX,
    INFINITY_BITS,
    bits_of,
    float_of,
    from_e2m1,
    from_e4m3,
    from_e8m0,
    largest_bits,
    reciprocal_of_e8m0,
    to_e2m1,
    to_e4m3,
    to_e8m0,
)

_SOURCE, _, _DATA, _, _SCALES, _SCALES_STRIDE = map(tl.constexpr, jobs.PLACE_COLUMNS)
_ROWS, _COLS, _NUMBER, _FIRST_BLOCK, _TENSOR_SCALE, _FIRST_CELL = map(tl.constexpr, jobs.OTHER_COLUMNS)
_LEFT, _, _, _RIGHT, _, _, _RANK, _SCALING = map(tl.constexpr, jobs.UPDATE_COLUMNS)
_COLUMNS = tl.constexpr(jobs.COLUMNS)
_RANK_STEP = tl.constexpr(16)  # the least that `dot` takes
_WIDTH = tl.constexpr(jobs.PROGRAM_WIDTH)
_EXPONENT_BITS = tl.constexpr(fp8_block.EXPONENT_BITS)
_SMALLEST_CHANNEL_SCALE = tl.constexpr(fp8_channel.SMALLEST_SCALE)
_SMALLEST_NORMAL = tl.constexpr(mxfp8.SMALLEST_NORMAL)
_NVFP4_RANGE = tl.constexpr(nvfp4.RANGE)
_FP32_MAX = tl.constexpr(nvfp4.FP32_MAX)
_EXACT = {"enable_reflect_ftz": False, "enable_fp_fusion": False}  # no flush to zero, and each product is rounded


@triton.jit
def _block(table: tl.tensor, owners: tl.tensor, HEIGHT: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """This program's job; its rows there, and which of them exist; its first column, and how many follow."""
    job = table + tl.load(owners + tl.program_id(0)).to(tl.int64) * _COLUMNS
    cols = tl.load(job + _COLS).to(tl.int32)
    block = tl.program_id(0) - tl.load(job + _FIRST_BLOCK).to(tl.int32)
    blocks_across = tl.cdiv(cols, _WIDTH)
    rows = block // blocks_across * HEIGHT + tl.arange(0, HEIGHT)
    left = block % blocks_across * _WIDTH
    width = cols - left
    if ALIGNED:
        width = tl.multiple_of(width, 16)
    return job, rows, rows < tl.load(job + _ROWS).to(tl.int32), left, width


@triton.jit
def _plane(
    block: tl.tuple, PLACE: tl.constexpr, TYPE: tl.constexpr, PER: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a block's elements in one plane, and which exist. An element stands for `PER` values.

    The plane's address is in the column `PLACE`, and its stride in the next.
    """
    job, rows, has_row, left, width = block
    corner = tl.load(job + PLACE) + left // PER * (TYPE.primitive_bitwidth // 8)
    starts = (corner + rows * tl.load(job + PLACE + 1)).to(tl.pointer_type(TYPE))
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    cols = tl.arange(0, _WIDTH // PER)
    return starts[:, None] + cols[None, :], has_row[:, None] & (cols < width // PER)[None, :]


@triton.jit
def _factor(
    corner: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    step: tl.tensor,
    inside: tl.tensor,
    FACTORS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A part of a factor, in FP32. `down` is in bytes, and `across` in elements that are `step` bytes apart."""
    if ALIGNED:  # `step` is then one element
        places = tl.multiple_of((corner + down).to(tl.pointer_type(FACTORS)), (16, 16)) + across
    else:
        places = (corner + down + across * step).to(tl.pointer_type(FACTORS))
    return tl.load(places, inside, 0.0).to(tl.float32)


@triton.jit
def _update(block: tl.tuple, FACTORS: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """A block of the job's update. The products are added in the order of the rank, as a CPU's library adds them."""
    job, rows, has_row, left, width = block
    cols = tl.arange(0, _WIDTH)[None, :]
    rank = tl.load(job + _RANK).to(tl.int32)
    if ALIGNED:
        rank = tl.multiple_of(rank, 128 // FACTORS.primitive_bitwidth)
    product = tl.zeros([rows.shape[0], _WIDTH], tl.float32)
    lefts, left_step = tl.load(job + _LEFT), tl.load(job + _LEFT + 2)
    rights, right_step = tl.load(job + _RIGHT), tl.load(job + _RIGHT + 1)
    down_left = rows[:, None] * tl.load(job + _LEFT + 1)
    for start in tl.range(0, rank, _RANK_STEP, num_stages=1):
        ranks = start + tl.arange(0, _RANK_STEP)
        has_left = has_row[:, None] & (ranks < rank)[None, :]
        by_row = _factor(lefts, down_left, ranks[None, :], left_step, has_left, FACTORS, ALIGNED)
        down_right = ranks[:, None] * tl.load(job + _RIGHT + 2)
        has_right = (ranks < rank)[:, None] & (cols < width)
        by_col = _factor(rights, down_right, left + cols, right_step, has_right, FACTORS, ALIGNED)
        product = tl.dot(by_row, by_col, product, input_precision="ieee")
    return product * float_of(tl.load(job + _SCALING).to(tl.int32))


@triton.jit
def _values(
    block: tl.tuple, TYPE: tl.constexpr, ROUNDED: tl.constexpr, FACTORS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """A block as the forward pass sees it, in FP32, padded with zeros."""
    floats, inside = _plane(block, _SOURCE, TYPE, 1, ALIGNED)
    if FACTORS is None:
        values = tl.load(floats, inside, 0.0).to(tl.float32)
    else:
        values = (
            (_update(block, FACTORS, ALIGNED) + tl.load(floats, inside, 0.0).to(tl.float32)).to(TYPE).to(tl.float32)
        )
    if ROUNDED != TYPE:
        values = values.to(ROUNDED).to(tl.float32)
    return values


@triton.jit
def _scale_at(job: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    return tl.load(job + PLACE).to(tl.pointer_type(tl.float32))


@triton.jit
def _scales_of_rows(job: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (tl.load(job + _SCALES) + rows * tl.load(job + _SCALES_STRIDE)).to(tl.pointer_type(tl.float32))


@triton.jit
def _scale_of_block(block: tl.tuple, HEIGHT: tl.constexpr) -> tl.tensor:
    """For a format whose blocks are the programs'."""
    job, _, _, left, _ = block
    down = (tl.program_id(0) - tl.load(job + _FIRST_BLOCK)) // tl.cdiv(tl.load(job + _COLS), _WIDTH)
    return _scales_of_rows(job, down) + left // _WIDTH


@triton.jit
def _fp8_factor(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """What takes `amax` to E4M3's largest value. A tiny one overflows the division, and zero has no useful factor."""
    factor = tl.div_rn(E4M3_MAX, amax)
    factor = tl.where(bits_of(factor) == INFINITY_BITS, LARGEST, factor)
    return tl.where((amax == 0) | (bits_of(amax) == INFINITY_BITS), 1.0, factor)


@triton.jit
def _amax(
    table: tl.tensor,
    owners: tl.tensor,
    pool: tl.tensor,
    TYPE: tl.constexpr,
    ROUNDED: tl.constexpr,
    FACTORS: tl.constexpr,
    BY_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Raise the pool's magnitudes to those of one block. The pool is given as bits, which have the same order."""
    block = _block(table, owners, HEIGHT, ALIGNED)
    job, rows, has_row, _, _ = block
    values = _values(block, TYPE, ROUNDED, FACTORS, ALIGNED)
    cells = pool + tl.load(job + _FIRST_CELL)
    if BY_ROW:
        tl.atomic_max(cells + rows, largest_bits(values, 1), has_row, sem="relaxed")
    else:
        tl.atomic_max(cells, largest_bits(values, None), sem="relaxed")


@triton.jit
def _quantize(
    table: tl.tensor,
    owners: tl.tensor,
    pool: tl.tensor,
    infinite: tl.tensor,
    TYPE: tl.constexpr,
    ROUNDED: tl.constexpr,
    FACTORS: tl.constexpr,
    LARGEST: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    DIVIDES: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Quantize one block. A shared scale is written by the first of the job's blocks that lie under it."""
    block = _block(table, owners, HEIGHT, ALIGNED)
    job, rows, has_row, left, _ = block
    is_first = tl.program_id(0) == tl.load(job + _FIRST_BLOCK)
    cells = pool + tl.load(job + _FIRST_CELL)
    groups = tl.reshape(_values(block, TYPE, ROUNDED, FACTORS, ALIGNED), HEIGHT, _WIDTH // GROUP, GROUP)
    largest = float_of(largest_bits(groups, 2))

    most = tl.max(bits_of(largest))
    if SCHEME == "fp8-block":
        amax = float_of(most)
        if most == INFINITY_BITS:  # Transformer Engine skips a NaN here, as a float's `max` does
            amax = tl.maximum(tl.max(tl.abs(groups)), 0.0)
        factor = _fp8_factor(amax, LARGEST)
        if POWER_OF_TWO:
            factor = float_of(bits_of(factor) & _EXPONENT_BITS)
        scaled = groups * factor
        tl.store(_scale_of_block(block, HEIGHT), tl.div_rn(1.0, factor))
    elif SCHEME == "fp8-tensor":
        factor = _fp8_factor(tl.load(cells), LARGEST)
        scaled = groups * factor
        tl.store(_scale_at(job, _SCALES), tl.div_rn(1.0, factor), is_first)
    elif SCHEME == "fp8-channel":
        by_row = tl.maximum(tl.div_rn(tl.load(cells + rows, has_row, 0.0), E4M3_MAX), _SMALLEST_CHANNEL_SCALE)
        scaled = tl.div_rn(groups, by_row[:, None, None])
        tl.store(_scales_of_rows(job, rows), by_row, has_row & (left == 0))
    else:
        if SCHEME == "mxfp8":
            unrounded = largest * (1 / E4M3_MAX)
            scales = to_e8m0(tl.where(unrounded < _SMALLEST_NORMAL, 0.0, unrounded))
            factors = tl.where(scales == 0, 1.0, reciprocal_of_e8m0(scales))
        elif SCHEME == "mxfp4":
            scales = to_e8m0(tl.div_rn(largest, E2M1_MAX))
            factors = reciprocal_of_e8m0(scales)
        else:
            tl.static_assert(SCHEME == "nvfp4")
            amax = tl.load(cells)
            divisor = tl.where(amax == 0, 1.0, tl.minimum(tl.div_rn(_NVFP4_RANGE, amax), _FP32_MAX))
            scales = to_e4m3(tl.div_rn(largest, E2M1_MAX) * divisor)
            factors = tl.minimum(tl.div_rn(1.0, from_e4m3(scales) * tl.div_rn(1.0, divisor)), _FP32_MAX)
            tl.store(_scale_at(job, _TENSOR_SCALE), divisor if DIVIDES else tl.div_rn(amax, _NVFP4_RANGE), is_first)
        scaled = groups * factors[:, :, None]
        scale_bytes, has_scale = _plane(block, _SCALES, tl.uint8, GROUP, False)
        tl.store(scale_bytes, scales.to(tl.uint8), has_scale)

    matrix = tl.reshape(scaled, HEIGHT, _WIDTH)
    data, inside = _plane(block, _DATA, tl.uint8, PACKING, ALIGNED)
    tl.store(data, to_e2m1(matrix) if PACKING == 2 else to_e4m3(matrix), inside)
    tl.store(infinite + tl.load(job + _NUMBER), 1, most == INFINITY_BITS)


@triton.jit
def _dequantize(
    table: tl.tensor,
    owners: tl.tensor,
    TYPE: tl.constexpr,
    DIVIDES: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    block = _block(table, owners, HEIGHT, ALIGNED)
    job, rows, has_row, _, _ = block
    data, inside = _plane(block, _DATA, tl.uint8, PACKING, ALIGNED)
    stored = tl.load(data, inside, 0)
    values = from_e2m1(stored) if PACKING == 2 else from_e4m3(stored)
    if SCHEME == "fp8-block":
        values *= tl.load(_scale_of_block(block, HEIGHT))
    elif SCHEME == "fp8-tensor":
        values *= tl.load(_scale_at(job, _SCALES))
    elif SCHEME == "fp8-channel":
        values *= tl.load(_scales_of_rows(job, rows), has_row, 0.0)[:, None]
    else:
        scale_bytes, has_scale = _plane(block, _SCALES, tl.uint8, GROUP, False)
        scales = tl.load(scale_bytes, has_scale, 0)
        factors = from_e4m3(scales) if SCHEME == "nvfp4" else from_e8m0(scales)
        values = tl.reshape(tl.reshape(values, HEIGHT, _WIDTH // GROUP, GROUP) * factors[:, :, None], HEIGHT, _WIDTH)
        if SCHEME == "nvfp4":
            overall = tl.load(_scale_at(job, _TENSOR_SCALE))
            values *= tl.div_rn(1.0, overall) if DIVIDES else overall
    floats, has_value = _plane(block, _SOURCE, TYPE, 1, ALIGNED)
    tl.store(floats, values.to(TYPE), has_value)


@triton.jit
def _cast(
    table: tl.tensor,
    owners: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    FACTORS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    block = _block(table, owners, HEIGHT, ALIGNED)
    target, inside = _plane(block, _DATA, TO, 1, ALIGNED)
    tl.store(target, _values(block, FROM, FROM, FACTORS, ALIGNED).to(TO), inside)


def _run(kernel: triton.JITFunction, launch: jobs.Launch, *arguments: object) -> None:
    options = {"num_warps": 4 if launch.aligned else 16, **_EXACT}
    if launch.aligned and launch.variant.factors:
        options |= {"num_warps": 8, "maxnreg": 128}  # two programs then fit a multiprocessor
    kernel[(len(launch.owners),)](
        launch.table, launch.owners, *arguments, launch.variant.height, launch.aligned, **options
    )


def _types(variant: jobs.Variant) -> tuple[tl.dtype | None, ...]:
    return tuple(name and getattr(tl, name) for name in (variant.dtype, variant.rounded, variant.factors))


def _scheme(variant: jobs.Variant) -> tuple[bool, str, int, int]:
    """The constants from `DIVIDES` to `PACKING`."""
    format = variant.format
    _, cols = format.scheme.block
    group = _WIDTH.value if cols == WHOLE else cols
    return format.tensor_scale == "divisor", format.scheme.name, group, 2 if format.dtype == E2M1 else 1


def find_amaxes(launch: jobs.Launch, pool: torch.Tensor) -> None:
    """Raise the FP32 magnitudes in `pool` to those of the jobs. A NaN counts as infinity."""
    by_row = launch.variant.format.scheme is fp8_channel.SCHEME
    _run(_amax, launch, pool.view(torch.int32), *_types(launch.variant), by_row)


def quantize(launch: jobs.Launch, pool: torch.Tensor | None, infinite: torch.Tensor) -> None:
    """A job that meets an infinity or a NaN sets its flag in `infinite`. Only shared scales need a `pool`."""
    variant = launch.variant
    if variant.format.shared_plane is None:
        pool = infinite  # any pointer will do, as long as it is always of one type
    assert pool is not None
    largest = torch.finfo(DTYPES[variant.rounded]).max
    _run(_quantize, launch, pool, infinite, *_types(variant), largest, variant.power_of_two, *_scheme(variant))


def dequantize(launch: jobs.Launch) -> None:
    _run(_dequantize, launch, getattr(tl, launch.variant.dtype), *_scheme(launch.variant))


def cast(launch: jobs.Launch) -> None:
    """Round to the nearest, as torch does: a value that is too large becomes an infinity."""
    _run(_cast, launch, *_types(launch.variant))
