"""One trainer rank's part of each version: its memory, and the objects that are written from it."""

from collections.abc import Sequence

import msgspec
import torch

from fp8sync.adapters.store.records import Blob, Chunk, Part, StoredRegion, sha256
from fp8sync.adapters.store.versions import Versions, side_by_side
from fp8sync.adapters.tensors import require_memory
from fp8sync.bridge.formats import Region
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels import delta
from fp8sync.bridge.layout import Arena

CHUNK_BYTES = 32 << 20
HOST = torch.device("cpu")


class PartWriter:
    """Has room for `regions` twice: for the version that arrives in `buffer`, and for the one before."""

    def __init__(self, versions: Versions, regions: Sequence[Region], *, keeps_last: bool) -> None:
        arena = Arena(0)
        self.held = [arena.hold(region) for region in regions]
        require_memory(arena.size * (1 + keeps_last), HOST, "this rank's part of the store")
        self.buffer = arena.allocate(HOST).zero_()
        self._last = arena.allocate(HOST) if keeps_last else None
        self._versions = versions
        self._regions: Blob | None = None

    def write(self, prefix: str, pulse: Pulse, *, is_whole: bool) -> Part:
        """Unless it `is_whole`, the part builds on the one that was last written. Its keys start with `prefix`."""
        if is_whole or self._regions is None:
            listed = msgspec.json.encode([StoredRegion.of(held) for held in self.held])
            self._regions = self._versions.put(f"{prefix}regions.json", listed)

        def write_chunk(start: int) -> Chunk:
            key = f"{prefix}{start // CHUNK_BYTES}"
            new = self.buffer[start : start + CHUNK_BYTES]
            if self._last is None:
                return self._whole(key, new)
            old = self._last[start : start + CHUNK_BYTES]
            chunk = self._whole(key, new) if is_whole else self._changed(key, old, new)
            old.copy_(new)
            return chunk

        return Part(
            self._regions, side_by_side(write_chunk, range(0, len(self.buffer), CHUNK_BYTES), lambda _: pulse())
        )

    def _whole(self, key: str, new: torch.Tensor) -> Chunk:
        blob = self._versions.put(f"{key}.bin", new.numpy().data)
        return Chunk(blob.size, blob.sha256, whole=blob)

    def _changed(self, key: str, old: torch.Tensor, new: torch.Tensor) -> Chunk:
        if torch.equal(old.view(torch.int64), new.view(torch.int64)):
            return Chunk(len(new), sha256(new.numpy().data))
        patch = delta.encode(old, new)
        if patch is None:
            return self._whole(key, new)
        return Chunk(len(new), sha256(new.numpy().data), patch=self._versions.put(f"{key}.patch", patch.data))
