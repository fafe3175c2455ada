"""The kernels on host memory. `keys.py` defines the digest."""

import ctypes
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from fp8sync.bridge.formats import ceil_div
from fp8sync.bridge.kernels.keys import WORD_KEYS
from fp8sync.bridge.kernels.tiles import CHECK_MASKS, NO_CHECK, TILE_BYTES, Masks, Table, Tiles

_WORD_BYTES = 8
_TILE_WORDS = TILE_BYTES // _WORD_BYTES
_TILES_PER_PULSE = 1024
_ORIGIN = 4096  # a buffer cannot start at the null address
# Tables hold raw addresses, as on the GPU. This is the address space as one buffer, to take views of.
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 56)).from_address(_ORIGIN))
_HALF_WORD = np.uint64(32)


def _view(address: int, stride: int, rows: int, width: int) -> np.ndarray:
    return np.ndarray((rows, width), np.uint8, _MEMORY, address - _ORIGIN, (stride, 1))


def copy(source: Table, target: Table, span: range, source_base: int, target_base: int) -> None:
    """Copy the tiles in `span`: those with gaps between their rows one by one, and the others in runs."""
    reads, read_strides, _, _ = source.array[span.start : span.stop].T
    writes, write_strides, rows, width = target.array[span.start : span.stop].T
    reads = reads + source_base
    writes = writes + target_base
    dense = (read_strides == width) & (write_strides == width)
    for tile in np.flatnonzero(~dense).tolist():
        shape = int(rows[tile]), int(width[tile])
        written = _view(int(writes[tile]), int(write_strides[tile]), *shape)
        written[:] = _view(int(reads[tile]), int(read_strides[tile]), *shape)
    _copy_runs(reads[dense], writes[dense], (rows * width)[dense])


def _copy_runs(reads: np.ndarray, writes: np.ndarray, sizes: np.ndarray) -> None:
    """Copy ranges of bytes. Those that follow each other on both sides move as one."""
    if not len(sizes):
        return
    apart = (reads[1:] != reads[:-1] + sizes[:-1]) | (writes[1:] != writes[:-1] + sizes[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], apart]))
    run_sizes = np.add.reduceat(sizes, firsts)
    moves = map(ctypes.memmove, writes[firsts].tolist(), reads[firsts].tolist(), run_sizes.tolist())
    deque(moves, maxlen=0)  # runs them all, with no loop in Python


def digest(
    tiles: Tiles, table: Table, span: range, results: torch.Tensor, check: bool, pulse: Callable[[], None]
) -> None:
    """Add the tiles in `span` to their pieces' sums in `results`. With `check`, also flag invalid pieces there."""
    sums, flags = results.numpy().view(np.uint64).T
    pieces, check_column, keys = tiles.tags[span.start : span.stop].T
    checks = check_column.tolist()
    masks = [Masks(*row) for row in CHECK_MASKS]
    by_tile = np.zeros(len(span), np.uint64)
    # Every step writes into these buffers, which stay in cache.
    gathered, scratch, halves = np.empty((3, _TILE_WORDS), np.uint64)
    for index, (address, stride, rows, width) in enumerate(table.array[span.start : span.stop].tolist()):
        words = _words(address, stride, rows, width, gathered)
        count = len(words)
        work = np.add(words, WORD_KEYS[:count], scratch[:count])
        by_tile[index] = np.einsum("i,i", work, np.right_shift(work, _HALF_WORD, halves[:count]))  # faster than `dot`
        if check and checks[index] != NO_CHECK and _any_invalid(words, masks[checks[index]], work):
            flags[pieces[index]] = 1
        if index % _TILES_PER_PULSE == 0:
            pulse()
    np.add.at(sums, pieces, by_tile * keys.view(np.uint64))


def _words(address: int, stride: int, rows: int, width: int, room: np.ndarray) -> np.ndarray:
    """A tile as 64-bit words: in place if it lies so, else gathered into `room` and padded with zeros."""
    size = rows * width
    count = ceil_div(size, _WORD_BYTES)
    if stride == width and size % _WORD_BYTES == 0 and address % _WORD_BYTES == 0:
        return np.ndarray(count, np.uint64, _MEMORY, address - _ORIGIN)
    words = room[:count]
    words[-1] = 0
    words.view(np.uint8)[:size].reshape(rows, width)[:] = _view(address, stride, rows, width)
    return words


def _any_invalid(words: np.ndarray, masks: Masks, work: np.ndarray) -> bool:
    """Whether an element in `words` fails the test of `masks`. Overwrites `work`."""
    np.bitwise_and(words, masks.magnitude, work)
    np.add(work, masks.headroom, work)
    if not masks.alone:
        np.bitwise_and(work, words, work)
    found = np.bitwise_or.reduce(work)
    if masks.sign:
        found |= np.bitwise_or.reduce(words)
    return bool(found & masks.tops)


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    np.frombuffer(_MEMORY, np.uint8)[addresses.numpy() - _ORIGIN] = values.numpy()
