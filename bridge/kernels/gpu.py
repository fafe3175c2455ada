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
from fp8sync.bridge.tiles import CHECK_MASKS, Table, Tiles

_GOLDEN = tl.constexpr(cpu.GOLDEN)
_TILE_KEYS_FROM = tl.constexpr(cpu.TILE_KEYS_FROM)
COPY_VECTORS, COPY_WARPS = 4096, 16
DIGEST_VECTORS, DIGEST_WARPS = 512, 8


@triton.jit
def _vectors(address: tl.tensor, stride: tl.tensor, across: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Pointers to both words of each 16-byte vector in `index`, in a tile that is `across` vectors wide."""
    row = index // across
    starts = (address + row.to(tl.int64) * stride + (index - row * across) * 16).to(tl.pointer_type(tl.uint64))
    return tl.multiple_of(starts[:, None] + tl.arange(0, 2)[None, :], (16, 16))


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
            words = tl.load(_vectors(source, source_stride, width // 16, index), inside)
            tl.store(_vectors(target, target_stride, width // 16, index), words, inside)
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
def _digest(
    table: tl.tensor,
    tags: tl.tensor,
    masks: tl.tensor,
    results: tl.tensor,
    CHECK: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    row = table + tile.to(tl.int64) * 4
    address, stride, width = tl.load(row), tl.load(row + 1), tl.load(row + 3).to(tl.int32)
    size = tl.load(row + 2).to(tl.int32) * width
    lanes = masks + tl.load(tags + tile * 2 + 1) * 4
    magnitude, headroom = tl.load(lanes).to(tl.uint64), tl.load(lanes + 1).to(tl.uint64)
    sign, tops = tl.load(lanes + 2).to(tl.uint64), tl.load(lanes + 3).to(tl.uint64)
    if (address | stride | width) & 15 == 0:
        sums, found = tl.zeros([VECTORS, 2], tl.uint64), tl.zeros([VECTORS, 2], tl.uint64)
        for start in range(0, size // 16, VECTORS):
            index = start + tl.arange(0, VECTORS)
            words = tl.load(_vectors(address, stride, width // 16, index), (index < size // 16)[:, None], 0)
            sums += (words ^ words >> 32) * _key(index[:, None] * 2 + tl.arange(0, 2)[None, :])
            if CHECK:
                found |= (words & magnitude) + headroom | words & sign
        total, invalid = tl.sum(sums), tl.max((found & tops != 0).to(tl.int32))
    else:
        slow_sums, slow_found = tl.zeros([128], tl.uint64), tl.zeros([128], tl.uint64)
        for start in range(0, (size + 7) // 8, 128):
            word = start + tl.arange(0, 128)
            byte = word[:, None] * 8 + tl.arange(0, 8)[None, :]
            values = tl.load(_bytes(address, stride, width, byte), byte < size, 0).to(tl.uint64)
            joined = tl.sum(values << (tl.arange(0, 8)[None, :] * 8).to(tl.uint64), 1)
            slow_sums += (joined ^ joined >> 32) * _key(word)
            if CHECK:
                slow_found |= (joined & magnitude) + headroom | joined & sign
        total, invalid = tl.sum(slow_sums), tl.max((slow_found & tops != 0).to(tl.int32))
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


def digest(tiles: Tiles, table: Table, check: bool, pulse: Callable[[], None]) -> tuple[np.ndarray, np.ndarray]:
    results = torch.zeros((tiles.pieces, 2), dtype=torch.int64, device=table.device)
    if len(table):
        arguments = table.tensor, tiles.tags_tensor, _masks(table.device), results
        _digest[(len(table),)](*arguments, check, DIGEST_VECTORS, num_warps=DIGEST_WARPS)
    sums, flags = results.cpu().numpy().T
    return np.ascontiguousarray(sums).view(np.uint64), flags


@triton.jit(do_not_specialize=["count"])
def _scatter(addresses: tl.tensor, values: tl.tensor, count: tl.int32, STEP: tl.constexpr) -> None:
    index = tl.program_id(0) * STEP + tl.arange(0, STEP)
    targets = tl.load(addresses + index, index < count).to(tl.pointer_type(tl.uint8))
    tl.store(targets, tl.load(values + index, index < count), index < count)


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    _scatter[(triton.cdiv(len(values), 1024),)](addresses, values, len(values), 1024)
