"""The copy and digest kernels in Triton: one launch for a whole table, one program per tile.

A tile whose address, stride and width are multiples of 16 moves in 16-byte vectors; any other, byte by byte.
`keys.py` defines the digest.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from fp8sync.bridge.kernels import RESULT_COLUMNS, keys
from fp8sync.bridge.kernels.tiles import CHECK_MASKS, TABLE_COLUMNS, TAG_COLUMNS, Masks, Table, Tiles

# A kernel can read a module's constant only if that is a `tl.constexpr`. First, the columns of each array.
_ADDRESS, _STRIDE, _ROWS, _WIDTH = map(tl.constexpr, TABLE_COLUMNS)
_TABLE_COLUMNS = tl.constexpr(len(TABLE_COLUMNS))
_TAG_PIECE, _TAG_CHECK, _TAG_KEY = map(tl.constexpr, TAG_COLUMNS)
_TAG_COLUMNS = tl.constexpr(len(TAG_COLUMNS))
_MAGNITUDE, _HEADROOM, _ALONE, _SIGN, _TOPS = map(tl.constexpr, range(len(Masks._fields)))
_MASK_COLUMNS = tl.constexpr(len(Masks._fields))
_RESULT_SUM, _RESULT_INVALID = map(tl.constexpr, RESULT_COLUMNS)
_RESULT_COLUMNS = tl.constexpr(len(RESULT_COLUMNS))

_SLOW_COPY_BYTES = tl.constexpr(1024)  # at a time, in a tile that is not aligned
_SLOW_DIGEST_WORDS = tl.constexpr(128)  # likewise; a run has a whole number of these
_SCATTER_BYTES = 1024  # for each program
_LANES = tl.constexpr(keys.LANES)
COPY_VECTORS = 4096
COPY_WARPS = 16
DIGEST_VECTORS = keys.LANES // 2  # one run of words at a time
DIGEST_WARPS = 4


@triton.jit
def _vectors(
    address: tl.tensor, stride: tl.tensor, across: tl.tensor, index: tl.tensor, DENSE: tl.constexpr
) -> tl.tensor:
    """Pointers to both words of each 16-byte vector in `index`, in a tile that is `across` vectors wide.

    A `DENSE` tile has no gaps between its rows, which saves a division for each vector.
    """
    if DENSE:
        starts = address + index * 16
    else:
        row = index // across
        starts = address + row.to(tl.int64) * stride + (index - row * across) * 16
    return tl.multiple_of(starts.to(tl.pointer_type(tl.uint64))[:, None] + tl.arange(0, 2)[None, :], (16, 16))


@triton.jit
def _bytes(address: tl.tensor, stride: tl.tensor, width: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Pointers to each byte in `index`, in a tile that is `width` bytes wide."""
    row = index // width
    return (address + row.to(tl.int64) * stride + (index - row * width)).to(tl.pointer_type(tl.uint8))


@triton.jit(do_not_specialize=["first", "source_base", "target_base"])
def _copy(
    sources: tl.tensor,
    targets: tl.tensor,
    first: tl.int64,
    source_base: tl.int64,
    target_base: tl.int64,
    VECTORS: tl.constexpr,
) -> None:
    """Copy one tile, from where the table `sources` has it to where `targets` has it."""
    row = (first + tl.program_id(0)) * _TABLE_COLUMNS
    source = tl.load(sources + row + _ADDRESS) + source_base
    source_stride = tl.load(sources + row + _STRIDE)
    target = tl.load(targets + row + _ADDRESS) + target_base
    target_stride = tl.load(targets + row + _STRIDE)
    width = tl.load(targets + row + _WIDTH).to(tl.int32)
    size = tl.load(targets + row + _ROWS).to(tl.int32) * width
    # Whether all of them are multiples of 16.
    if (source | source_stride | target | target_stride | width) & 15 == 0:
        for start in range(0, size // 16, VECTORS):
            index = start + tl.arange(0, VECTORS)
            inside = (index < size // 16)[:, None]
            words = tl.load(_vectors(source, source_stride, width // 16, index, False), inside)
            tl.store(_vectors(target, target_stride, width // 16, index, False), words, inside)
    else:
        for start in range(0, size, _SLOW_COPY_BYTES):
            byte = start + tl.arange(0, _SLOW_COPY_BYTES)
            values = tl.load(_bytes(source, source_stride, width, byte), byte < size)
            tl.store(_bytes(target, target_stride, width, byte), values, byte < size)


@triton.jit
def _term(words: tl.tensor, word_keys: tl.tensor) -> tl.tensor:
    """What each word adds to its tile's digest."""
    keyed = words + word_keys
    return keyed * (keyed >> 32)


@triton.jit
def _factors(factors: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(factors + index).to(tl.uint64)


@triton.jit
def _either(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return one | other


@triton.jit
def _suspects(words: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """`words`, with the top bit of just the invalid elements set. `lanes` points to the tile's `Masks`."""
    magnitude = tl.load(lanes + _MAGNITUDE)
    headroom = tl.load(lanes + _HEADROOM)
    sign = tl.load(lanes + _SIGN)
    alone = tl.load(lanes + _ALONE)
    too_large = (words & magnitude.to(tl.uint64)) + headroom.to(tl.uint64)
    return (too_large & (words | alone.to(tl.uint64))) | (words & sign.to(tl.uint64))


@triton.jit
def _any_invalid(found: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """1 if any of the suspects in `found` is invalid, else 0."""
    tops = tl.load(lanes + _TOPS).to(tl.uint64)
    return tl.max(((found & tops) != 0).to(tl.int32))


@triton.jit
def _digest_vectors(
    address: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    factors: tl.tensor,
    CHECK: tl.constexpr,
    VECTORS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The digest of an aligned tile of `count` vectors, and whether it holds an invalid value."""
    sums = tl.zeros([VECTORS], tl.uint64)
    found = tl.zeros([VECTORS], tl.uint64)
    lane_factors = _factors(factors, tl.arange(0, VECTORS)[:, None] * 2 + tl.arange(0, 2)[None, :])
    for start in range(0, count, VECTORS):
        index = start + tl.arange(0, VECTORS)
        words = tl.load(_vectors(address, stride, width // 16, index, DENSE), (index < count)[:, None], 0)
        terms = _term(words, lane_factors * _factors(factors + _LANES, start // VECTORS))
        sums = tl.where(index < count, sums + tl.sum(terms, 1), sums)
        if CHECK:
            found |= tl.reduce(_suspects(words, lanes), 1, _either)
    return tl.sum(sums), _any_invalid(found, lanes)


@triton.jit(do_not_specialize=["first"])
def _digest(
    table: tl.tensor,
    tags: tl.tensor,
    masks: tl.tensor,
    factors: tl.tensor,
    results: tl.tensor,
    first: tl.int32,
    CHECK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Add one tile to its piece's sum in `results`. With `CHECK`, also flag the piece if the tile is invalid."""
    tile = first + tl.program_id(0)
    row = table + tile.to(tl.int64) * _TABLE_COLUMNS
    address = tl.load(row + _ADDRESS)
    stride = tl.load(row + _STRIDE)
    width = tl.load(row + _WIDTH).to(tl.int32)
    size = tl.load(row + _ROWS).to(tl.int32) * width
    lanes = masks + tl.load(tags + tile * _TAG_COLUMNS + _TAG_CHECK) * _MASK_COLUMNS
    if (address | stride | width) & 15 == 0:
        if stride == width:
            total, invalid = _digest_vectors(address, stride, width, size // 16, lanes, factors, CHECK, VECTORS, True)
        else:
            total, invalid = _digest_vectors(address, stride, width, size // 16, lanes, factors, CHECK, VECTORS, False)
    else:
        # Each word is put together from its 8 bytes, which may lie in several rows.
        slow_sums = tl.zeros([_SLOW_DIGEST_WORDS], tl.uint64)
        slow_found = tl.zeros([_SLOW_DIGEST_WORDS], tl.uint64)
        for start in range(0, tl.cdiv(size, 8), _SLOW_DIGEST_WORDS):
            word = start + tl.arange(0, _SLOW_DIGEST_WORDS)
            byte = word[:, None] * 8 + tl.arange(0, 8)[None, :]
            values = tl.load(_bytes(address, stride, width, byte), byte < size, 0).to(tl.uint64)
            joined = tl.sum(values << (tl.arange(0, 8)[None, :] * 8).to(tl.uint64), 1)
            word_keys = _factors(factors, word % _LANES) * _factors(factors + _LANES, start // _LANES)
            slow_sums = tl.where(word * 8 < size, slow_sums + _term(joined, word_keys), slow_sums)
            if CHECK:
                slow_found |= _suspects(joined, lanes)
        total = tl.sum(slow_sums)
        invalid = _any_invalid(slow_found, lanes)
    result = results + tl.load(tags + tile * _TAG_COLUMNS + _TAG_PIECE) * _RESULT_COLUMNS
    key = tl.load(tags + tile * _TAG_COLUMNS + _TAG_KEY).to(tl.uint64)
    # Sums wrap around, so the order in which the programs add does not matter.
    tl.atomic_add(result + _RESULT_SUM, (total * key).to(tl.int64), sem="relaxed")
    if CHECK:
        tl.store(result + _RESULT_INVALID, 1, invalid != 0)


def copy(source: Table, target: Table, span: range, source_base: int, target_base: int) -> None:
    arguments = source.tensor, target.tensor, span.start, source_base, target_base
    _copy[(len(span),)](*arguments, COPY_VECTORS, num_warps=COPY_WARPS)


@functools.cache
def _masks_and_factors(device: torch.device) -> list[torch.Tensor]:
    return [torch.from_numpy(array.view(np.int64)).to(device) for array in (CHECK_MASKS, keys.FACTORS)]


def digest(
    tiles: Tiles, table: Table, span: range, results: torch.Tensor, check: bool, pulse: Callable[[], None]
) -> None:
    arguments = table.tensor, tiles.tags_tensor, *_masks_and_factors(table.device), results, span.start
    _digest[(len(span),)](*arguments, check, DIGEST_VECTORS, num_warps=DIGEST_WARPS)


@triton.jit(do_not_specialize=["count"])
def _scatter(addresses: tl.tensor, values: tl.tensor, count: tl.int32, STEP: tl.constexpr) -> None:
    index = tl.program_id(0) * STEP + tl.arange(0, STEP)
    targets = tl.load(addresses + index, index < count).to(tl.pointer_type(tl.uint8))
    tl.store(targets, tl.load(values + index, index < count), index < count)


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    programs = triton.cdiv(len(values), _SCATTER_BYTES)
    _scatter[(programs,)](addresses, values, len(values), _SCATTER_BYTES)
