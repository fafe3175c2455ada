"""The copy and digest kernels in Triton: one launch for a whole table, one program per tile.

A tile whose address, stride and width are multiples of 16 moves in 16-byte vectors; any other, byte by byte.
`cpu.py` defines the digest.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from fp8sync.bridge.kernels import cpu
from fp8sync.bridge.kernels.tiles import CHECK_MASKS, Table, Tiles

_GOLDEN = tl.constexpr(cpu.GOLDEN)
_TILE_KEYS_FROM = tl.constexpr(cpu.TILE_KEYS_FROM)
COPY_VECTORS, COPY_WARPS = 4096, 16
DIGEST_VECTORS, DIGEST_WARPS = 256, 4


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
    row = (first + tl.program_id(0)) * 4
    source, source_stride = tl.load(sources + row) + source_base, tl.load(sources + row + 1)
    target, target_stride = tl.load(targets + row) + target_base, tl.load(targets + row + 1)
    width = tl.load(targets + row + 3).to(tl.int32)
    size = tl.load(targets + row + 2).to(tl.int32) * width
    if (source | source_stride | target | target_stride | width) & 15 == 0:
        for start in range(0, size // 16, VECTORS):
            index = start + tl.arange(0, VECTORS)
            inside = (index < size // 16)[:, None]
            words = tl.load(_vectors(source, source_stride, width // 16, index, False), inside)
            tl.store(_vectors(target, target_stride, width // 16, index, False), words, inside)
    else:
        for start in range(0, size, 1024):
            byte = start + tl.arange(0, 1024)
            values = tl.load(_bytes(source, source_stride, width, byte), byte < size)
            tl.store(_bytes(target, target_stride, width, byte), values, byte < size)


@triton.jit
def _key(index: tl.tensor) -> tl.tensor:
    product = (index + 1).to(tl.uint32).to(tl.uint64) * tl.full([], _GOLDEN, tl.uint64)
    return product ^ product >> 29 | 1


@triton.jit
def _either(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return one | other


@triton.jit
def _suspects(words: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    magnitude, headroom, sign = tl.load(lanes), tl.load(lanes + 1), tl.load(lanes + 2)
    return (words & magnitude.to(tl.uint64)) + headroom.to(tl.uint64) | words & sign.to(tl.uint64)


@triton.jit
def _any_invalid(found: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.max((found & tl.load(lanes + 3).to(tl.uint64) != 0).to(tl.int32))


@triton.jit
def _digest_vectors(
    address: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    lanes: tl.tensor,
    CHECK: tl.constexpr,
    VECTORS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    sums, found = tl.zeros([VECTORS], tl.uint64), tl.zeros([VECTORS], tl.uint64)
    for start in range(0, count, VECTORS):
        index = start + tl.arange(0, VECTORS)
        words = tl.load(_vectors(address, stride, width // 16, index, DENSE), (index < count)[:, None], 0)
        sums += tl.sum((words ^ words >> 32) * _key(index[:, None] * 2 + tl.arange(0, 2)[None, :]), 1)
        if CHECK:
            found |= tl.reduce(_suspects(words, lanes), 1, _either)
    return tl.sum(sums), _any_invalid(found, lanes)


@triton.jit(do_not_specialize=["first"])
def _digest(
    table: tl.tensor,
    tags: tl.tensor,
    masks: tl.tensor,
    results: tl.tensor,
    first: tl.int32,
    CHECK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    tile = first + tl.program_id(0)
    row = table + tile.to(tl.int64) * 4
    address, stride, width = tl.load(row), tl.load(row + 1), tl.load(row + 3).to(tl.int32)
    size = tl.load(row + 2).to(tl.int32) * width
    lanes = masks + tl.load(tags + tile * 2 + 1) * 4
    if (address | stride | width) & 15 == 0:
        if stride == width:
            total, invalid = _digest_vectors(address, stride, width, size // 16, lanes, CHECK, VECTORS, True)
        else:
            total, invalid = _digest_vectors(address, stride, width, size // 16, lanes, CHECK, VECTORS, False)
    else:
        slow_sums, slow_found = tl.zeros([128], tl.uint64), tl.zeros([128], tl.uint64)
        for start in range(0, (size + 7) // 8, 128):
            word = start + tl.arange(0, 128)
            byte = word[:, None] * 8 + tl.arange(0, 8)[None, :]
            values = tl.load(_bytes(address, stride, width, byte), byte < size, 0).to(tl.uint64)
            joined = tl.sum(values << (tl.arange(0, 8)[None, :] * 8).to(tl.uint64), 1)
            slow_sums += (joined ^ joined >> 32) * _key(word)
            if CHECK:
                slow_found |= _suspects(joined, lanes)
        total, invalid = tl.sum(slow_sums), _any_invalid(slow_found, lanes)
    result = results + tl.load(tags + tile * 2) * 2
    tl.atomic_add(result, (total * _key(tile + _TILE_KEYS_FROM)).to(tl.int64), sem="relaxed")
    if CHECK:
        tl.store(result + 1, 1, invalid != 0)


def copy(source: Table, target: Table, span: range, source_base: int, target_base: int) -> None:
    arguments = source.tensor, target.tensor, span.start, source_base, target_base
    _copy[(len(span),)](*arguments, COPY_VECTORS, num_warps=COPY_WARPS)


@functools.cache
def _masks(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(CHECK_MASKS.view(np.int64)).to(device)


def digest(
    tiles: Tiles, table: Table, span: range, results: torch.Tensor, check: bool, pulse: Callable[[], None]
) -> None:
    arguments = table.tensor, tiles.tags_tensor, _masks(table.device), results, span.start
    _digest[(len(span),)](*arguments, check, DIGEST_VECTORS, num_warps=DIGEST_WARPS)


@triton.jit(do_not_specialize=["count"])
def _scatter(addresses: tl.tensor, values: tl.tensor, count: tl.int32, STEP: tl.constexpr) -> None:
    index = tl.program_id(0) * STEP + tl.arange(0, STEP)
    targets = tl.load(addresses + index, index < count).to(tl.pointer_type(tl.uint8))
    tl.store(targets, tl.load(values + index, index < count), index < count)


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    _scatter[(triton.cdiv(len(values), 1024),)](addresses, values, len(values), 1024)
