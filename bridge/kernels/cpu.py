"""The kernels on host memory.

The digest of a tile, read as little-endian 64-bit words w[i] and padded with zeros, is the sum of
(w[i] ^ w[i] >> 32) * key(i), modulo 2**64. That of a piece is the sum of digest(tile t) * key(t + 2**20).
Keys are odd, so a change to any one word always shows.
"""

import ctypes
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from fp8sync.bridge.kernels.tiles import CHECK_MASKS, TILE_BYTES, Table, Tiles

GOLDEN = 0x9E3779B97F4A7C15
TILE_KEYS_FROM = 1 << 20
_ORIGIN = 4096
# Tables hold raw addresses, as on the GPU. This is the address space as one buffer, to take views of.
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 56)).from_address(_ORIGIN))
_SHIFT = np.uint64(32)


def _keys(start: int, count: int) -> np.ndarray:
    product = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    return product ^ product >> np.uint64(29) | np.uint64(1)


_WORD_KEYS = _keys(0, TILE_BYTES // 8)


def _view(address: int, stride: int, rows: int, width: int) -> np.ndarray:
    return np.ndarray((rows, width), np.uint8, _MEMORY, address - _ORIGIN, (stride, 1))


def copy(source: Table, target: Table, span: range, source_base: int, target_base: int) -> None:
    origin, goal = source.array[span.start : span.stop], target.array[span.start : span.stop]
    reads, writes, rows, width = origin[:, 0] + source_base, goal[:, 0] + target_base, goal[:, 2], goal[:, 3]
    dense = (origin[:, 1] == width) & (goal[:, 1] == width)
    for i in np.flatnonzero(~dense).tolist():
        shape = int(rows[i]), int(width[i])
        _view(int(writes[i]), int(goal[i, 1]), *shape)[:] = _view(int(reads[i]), int(origin[i, 1]), *shape)
    reads, writes, sizes = reads[dense], writes[dense], (rows * width)[dense]
    if len(sizes):  # tiles that follow each other on both sides move as one
        apart = (reads[1:] != reads[:-1] + sizes[:-1]) | (writes[1:] != writes[:-1] + sizes[:-1])
        firsts = np.flatnonzero(np.concatenate([[True], apart]))
        runs = writes[firsts].tolist(), reads[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()
        deque(map(ctypes.memmove, *runs), maxlen=0)


def digest(
    tiles: Tiles, table: Table, span: range, results: torch.Tensor, check: bool, pulse: Callable[[], None]
) -> None:
    sums, flags = results.numpy().view(np.uint64).T
    by_tile, tags = np.zeros(len(span), np.uint64), tiles.tags[span.start : span.stop]
    gathered, scratch = np.empty((2, TILE_BYTES // 8), np.uint64)
    masks = [tuple(row) for row in CHECK_MASKS]
    for index, ((address, stride, rows, width), (piece, kind)) in enumerate(
        zip(table.array[span.start : span.stop].tolist(), tags.tolist(), strict=True)
    ):
        size = rows * width
        count = -(-size // 8)
        if stride == width and not (size | address) % 8:
            words = np.ndarray(count, np.uint64, _MEMORY, address - _ORIGIN)
        else:
            words = gathered[:count]
            words[-1] = 0
            words.view(np.uint8)[:size].reshape(rows, width)[:] = _view(address, stride, rows, width)
        work = scratch[:count]
        np.bitwise_xor(np.right_shift(words, _SHIFT, work), words, work)
        by_tile[index] = work.dot(_WORD_KEYS[:count])
        if check and kind:
            magnitude, headroom, sign, tops = masks[kind]
            found = np.bitwise_or.reduce(np.add(np.bitwise_and(words, magnitude, work), headroom, work))
            if (found | np.bitwise_or.reduce(words) if sign else found) & tops:
                flags[piece] = 1
        if not index % 1024:
            pulse()
    np.add.at(sums, tags[:, 0], by_tile * _keys(TILE_KEYS_FROM + span.start, len(span)))


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    np.frombuffer(_MEMORY, np.uint8)[addresses.numpy() - _ORIGIN] = values.numpy()
