"""Lossless deltas: the bytes of a route's packed stream that differ from the last version's.

A patch covers a range of tiles, cut into pages of 64 KiB. It holds a uint32 count of changes per page, then
each change's uint16 offset in its page, then each change's new byte. Stores keep patches in this form too.
"""

from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import ceil_div
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles

_PAGE_BITS = 16
_PAGE_BYTES = 1 << _PAGE_BITS
_COUNT_BYTES = 4  # for each page
_CHANGE_BYTES = 3  # for each change: its offset and its new byte
_WORD_BITS = 3  # versions are compared in words of 8 bytes
_WORD_BYTES = 1 << _WORD_BITS
_CHUNK_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}  # compared at a time
_DENSE_FROM = 6  # with one byte in this many changed, a patch is half the size of the bytes themselves


class Change(NamedTuple):
    """How a range of tiles gets from one version to the next."""

    span: range
    patch: np.ndarray | None  # None: send these tiles whole


def _pages(size: int) -> int:
    return ceil_div(size, _PAGE_BYTES)


class Base:
    """A sender's copy of the version that it last prepared. It costs the route's size, on the device or the host."""

    def __init__(self, tiles: Tiles, on_host: bool) -> None:
        self._spans = list(tiles.buckets(_CHUNK_BYTES[tiles.device.type]))
        self._on_host = on_host and tiles.device.type == "cuda"
        self._chunks: dict[range, torch.Tensor] = {}
        self._digests: bytes | None = None

    def advance(
        self, tiles: Tiles, table: Table, digests: bytes | None, pulse: Pulse
    ) -> tuple[bytes | None, list[Change]]:
        """Become the version in `table`. Returns the last version's digests, if there was one, and the way from it."""
        before = self._digests
        # If this is cut short, the copy is a mix of two versions, and must not be the base of a patch.
        self._digests = None
        changes = []
        for span in self._spans:
            position, size = tiles.extent(span)
            new = torch.zeros(size, dtype=torch.uint8, device=tiles.device)
            kernels.copy(table, tiles.packed, span, target_base=new.data_ptr() - position)
            if before is not None:
                old = self._chunks[span].to(new.device, non_blocking=True)
                changes.append(Change(span, encode(old, new)))
                del old  # before the next chunk is allocated
            self._keep(span, new)
            pulse()
        self._digests = digests
        return before, changes

    def _keep(self, span: range, chunk: torch.Tensor) -> None:
        if not self._on_host:
            self._chunks[span] = chunk
            return
        if span not in self._chunks:
            self._chunks[span] = torch.empty(len(chunk), dtype=torch.uint8, pin_memory=True)
        self._chunks[span].copy_(chunk, non_blocking=True)


def encode(old: torch.Tensor, new: torch.Tensor) -> np.ndarray | None:
    """The patch that turns the bytes `old` into `new`, or None if too many differ for a patch to pay."""
    # Find the words that differ first, and then the bytes within only those.
    old_words = old.view(torch.int64)
    new_words = new.view(torch.int64)
    changed_words = (old_words != new_words).nonzero().flatten()
    differs = old_words[changed_words].view(torch.uint8) != new_words[changed_words].view(torch.uint8)
    may_be_dense = len(changed_words) * _WORD_BYTES * _DENSE_FROM > len(new)  # if not, counting can be skipped
    if may_be_dense and int(differs.sum()) * _DENSE_FROM > len(new):
        return None

    hits = differs.nonzero().flatten()
    positions = (changed_words[hits >> _WORD_BITS] << _WORD_BITS) | (hits & (_WORD_BYTES - 1))
    page_edges = torch.arange(_pages(len(new)) + 1, device=new.device) << _PAGE_BITS
    counts = torch.searchsorted(positions, page_edges).diff().int()
    offsets = positions.short()  # the low 16 bits are the offset in the page
    return torch.cat([counts.view(torch.uint8), offsets.view(torch.uint8), new[positions]]).cpu().numpy()


def decode(patch: memoryview, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The position and the new byte of each change in a patch to `size` bytes, or None if it has no change."""
    raw = np.frombuffer(patch, np.uint8)
    head = _COUNT_BYTES * _pages(size)
    total, left_over = divmod(len(raw) - head, _CHANGE_BYTES)
    if left_over or not 0 <= total <= size or raw[:head].view(np.uint32).sum(dtype=np.uint64) != total:
        raise PeerError("a patch is malformed")
    if total == 0:
        return None

    def upload(part: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(part.copy()).to(device)

    counts = upload(raw[:head]).view(torch.int32).long()
    offsets = upload(raw[head:-total]).view(torch.int16).long() & (_PAGE_BYTES - 1)  # read as unsigned
    pages = torch.repeat_interleave(counts, output_size=total)
    return (pages << _PAGE_BITS) | offsets, upload(raw[-total:])


def apply(patch: memoryview, span: range, tiles: Tiles, target: Table) -> None:
    """Write a peer's patch. Whatever it holds, only bytes of the tiles in `span` can change."""
    start, size = tiles.extent(span)
    changes = decode(patch, size, target.device)
    if changes is None:
        return
    positions, values = changes
    positions += start

    # From positions in the packed stream to tiles, and from there to addresses.
    tile_starts = torch.from_numpy(tiles.positions[span.start : span.stop]).to(target.device)
    tile = torch.searchsorted(tile_starts, positions, right=True) - 1
    address, stride, rows, width = target.tensor[tile + span.start].unbind(1)
    within = positions - tile_starts[tile]
    if bool((within >= rows * width).any()):
        raise PeerError("a patch points outside its tiles")
    kernels.scatter(address + (within // width) * stride + within % width, values)
