"""The payload: all that a link knows of the bytes that it carries."""

import weakref
from collections.abc import Iterable, Iterator

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.transport import cuda_ipc

_BYTES_PER_PULSE = {"cpu": 64 << 20, "cuda": 8 << 30}


class Payload:
    """One version of a route's bytes. Holding it keeps `memory`, which its tiles lie in, alive."""

    borrowed_at: int | None = None
    """Set if the packed stream lies there, in an allocation of its own that is freed when the call ends."""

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
        self.block = cuda_ipc.allocate(nbytes)
        weakref.finalize(self, cuda_ipc.free, self.block)


class Snapshot:
    """Room for all of a payload, after which the trainer's weights may change. Any number of links can read it."""

    def __init__(self, tiles: Tiles, *, is_for_one_call: bool = False) -> None:
        self._is_for_one_call = is_for_one_call
        self._memory: torch.Tensor | _Borrowed
        if is_for_one_call and tiles.device.type == "cuda":
            self._memory = _Borrowed(tiles.stream_bytes)
            self._address = self._memory.block.base
        else:
            self._memory = torch.empty(tiles.stream_bytes, dtype=torch.uint8, device=tiles.device)
            self._address = self._memory.data_ptr()
        self._table = tiles.packed_at(self._address)

    def take(self, payload: Payload, pulse: Pulse) -> Payload:
        tiles = payload.tiles
        for span in payload.buckets(_BYTES_PER_PULSE[tiles.device.type], range(len(tiles))):
            payload.write(span, self._address + tiles.extent(span)[0])
            pulse()
        copy = Payload(tiles, self._table, self._memory, payload.digest())
        copy.borrowed_at = self._address if self._is_for_one_call else None
        return copy
