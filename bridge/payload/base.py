"""The payload: all that a link knows of the bytes that it carries."""

import weakref
from collections.abc import Iterable, Iterator

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.transport import cuda_ipc


class Payload:
    """One version of a route's bytes. Holding it keeps `memory`, which its tiles lie in, alive."""

    is_for_one_call = False  # its memory is freed when the call ends, so no receiver may keep that mapped

    def __init__(self, tiles: Tiles, table: Table | None, memory: object, digest: kernels.Digest | None) -> None:
        self.tiles = tiles
        self.table = table  # None if the tiles are made as they are read
        self._keepalive = memory
        self._digest = digest

    def digest(self) -> kernels.Digest | None:
        """The digest of each piece, unless verification is off. It costs nothing after the last `write`."""
        return self._digest

    def buckets(self, limit: int, within: range) -> Iterable[range]:
        """The tiles `within`, in runs of at most `limit` bytes that are quick to `write`."""
        return self.tiles.buckets(limit, within)

    def write(self, span: range, address: int) -> None:
        """Put the tiles in `span` side by side at `address`, on the tiles' device."""
        position, _ = self.tiles.extent(span)
        self.copy_to(self.tiles.packed, span, address - position)

    def copy_to(self, target: Table, span: range, base: int = 0) -> None:
        """Copy the tiles in `span` to their places in `target`, whose addresses `base` is added to."""
        for table, part in self.parts(span):
            kernels.copy(table, target, part, target_base=base)

    def parts(self, span: range) -> Iterator[tuple[Table, range]]:
        """Where the tiles in `span` lie, in parts. Queue the reading of each before asking for the next."""
        assert self.table is not None
        yield self.table, span


class _Borrowed:
    """GPU memory from the driver, which goes back with the last reference to this.

    Torch would keep a freed block in its cache, where a colocated engine cannot get at it.
    """

    def __init__(self, nbytes: int) -> None:
        block = cuda_ipc.allocate(nbytes)
        weakref.finalize(self, cuda_ipc.free, block)
        self.address = block.base


class Snapshot:
    """Room for a copy of a payload, after which the trainer's weights may change. Any number of links can read it."""

    def __init__(self, tiles: Tiles, *, is_for_one_call: bool = False) -> None:
        self.is_for_one_call = is_for_one_call
        self._memory: torch.Tensor | _Borrowed
        if is_for_one_call and tiles.device.type == "cuda":
            self._memory = _Borrowed(tiles.stream_bytes)
            self._table = tiles.packed_at(self._memory.address)
        else:
            self._memory = torch.empty(tiles.stream_bytes, dtype=torch.uint8, device=tiles.device)
            self._table = tiles.packed_in(self._memory)

    def take(self, payload: Payload, pulse: Pulse) -> Payload:
        for table, span in payload.parts(range(len(payload.tiles))):
            kernels.copy(table, self._table, span)
            pulse()
        copy = Payload(payload.tiles, self._table, self._memory, payload.digest())
        copy.is_for_one_call = self.is_for_one_call
        return copy
