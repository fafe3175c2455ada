"""Lossless deltas: the bytes of a route's packed stream that differ from the last version's.

A patch covers a range of tiles, cut into pages of 64 KiB. It holds a uint32 count of changes per page, then
each change's uint16 offset in its page, then each change's new byte.
"""

from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles

_PAGE_BITS = 16
_CHUNK_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}  # compared at a time
_DENSE_FROM = 6  # with one byte in this many changed, a patch is half the size of the bytes themselves


class Change(NamedTuple):
    span: range
    patch: np.ndarray | None  # None: send these tiles whole


def _pages(size: int) -> int:
    return -(-size >> _PAGE_BITS)


class Base:
    """A sender's copy of the version that it last prepared. It costs the route's size, on the device or the host."""

    def __init__(self, tiles: Tiles, on_host: bool) -> None:
        self._spans = list(tiles.frames(_CHUNK_BYTES[tiles.device.type]))
        self._on_host = on_host and tiles.device.type == "cuda"
        self._chunks: dict[range, torch.Tensor] = {}
        self._digests: bytes | None = None

    def advance(
        self, tiles: Tiles, table: Table, digests: bytes | None, pulse: Pulse
    ) -> tuple[bytes | None, list[Change]]:
        """Become the version in `table`. Returns the last version's digests, if there was one, and the way from it."""
        before, self._digests, changes = self._digests, None, []
        for span in self._spans:
            position, size = tiles.extent(span)
            new = torch.zeros(size, dtype=torch.uint8, device=tiles.device)
            kernels.copy(table, tiles.packed, span, target_base=new.data_ptr() - position)
            if before is not None:
                changes.append(Change(span, _encode(self._chunks[span].to(new.device, non_blocking=True), new)))
            if not self._on_host:
                self._chunks[span] = new
            else:
                if span not in self._chunks:
                    self._chunks[span] = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._chunks[span].copy_(new, non_blocking=True)
            pulse()
        self._digests = digests
        return before, changes


def _encode(old: torch.Tensor, new: torch.Tensor) -> np.ndarray | None:
    words = (old.view(torch.int64) != new.view(torch.int64)).nonzero()[:, 0]
    differ = old.view(torch.int64)[words].view(torch.uint8) != new.view(torch.int64)[words].view(torch.uint8)
    if len(words) * 8 * _DENSE_FROM > len(new) and int(differ.sum()) * _DENSE_FROM > len(new):
        return None
    hits = differ.nonzero()[:, 0]
    positions = words[hits >> 3] << 3 | hits & 7
    edges = torch.arange(_pages(len(new)) + 1, device=new.device) << _PAGE_BITS
    counts = torch.searchsorted(positions, edges).diff().int()
    return torch.cat([counts.view(torch.uint8), positions.short().view(torch.uint8), new[positions]]).cpu().numpy()


def apply(patch: memoryview, span: range, tiles: Tiles, target: Table) -> None:
    """Write a peer's patch. Whatever it holds, only bytes of the tiles in `span` can change."""
    (start, size), raw = tiles.extent(span), np.frombuffer(patch, np.uint8)
    head = 4 * _pages(size)
    total, odd = divmod(len(raw) - head, 3)
    if total < 0 or odd or total > size or raw[:head].view(np.uint32).sum(dtype=np.uint64) != total:
        raise PeerError("a patch is malformed")
    if not total:
        return
    counts, offsets, values = (
        torch.from_numpy(part.copy()).to(target.device) for part in (raw[:head], raw[head:-total], raw[-total:])
    )
    pages = torch.repeat_interleave(counts.view(torch.int32).long(), output_size=total)
    positions = start + (pages << _PAGE_BITS | offsets.view(torch.int16).long() & 0xFFFF)
    starts = torch.from_numpy(tiles.positions[span.start : span.stop]).to(target.device)
    index = torch.searchsorted(starts, positions, right=True) - 1
    address, stride, rows, width = target.tensor[index + span.start].unbind(1)
    within = positions - starts[index]
    if bool((within >= rows * width).any()):
        raise PeerError("a patch points outside its tiles")
    kernels.scatter(address + within // width * stride + within % width, values)
