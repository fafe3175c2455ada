"""What the links with buffers share: tiles are packed into a few reused slots, one bucket to a slot.

A slot is filled again only after the receiver has confirmed its bucket.
"""

import abc
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import ceil_div
from fp8sync.bridge.kernels import delta
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import TILE_BYTES, Table, Tiles
from fp8sync.bridge.links.base import Accept, Budget, ReceiveEnd, SendEnd, Sent
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer

LARGEST_HOST_SLOT = 4 << 20  # host buckets are small enough to stay in cache
_READ_AHEAD_BYTES = 8 << 20
_HostSlot = ctypes.c_ubyte * LARGEST_HOST_SLOT


class Slots(NamedTuple):
    number: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.number * self.size

    def within(self, budget: int, stream_bytes: int) -> "Slots":
        """As many of these as fit `budget` and are of use. Two slots of one tile are allowed whatever the budget."""
        size = max(TILE_BYTES, min(self.size, budget // self.number // 256 * 256))
        size = min(size, stream_bytes)
        buckets = ceil_div(stream_bytes, size)
        return Slots(min(self.number, buckets, max(2, budget // size)), size)


class Packer(SendEnd):
    """The sender's end of a link with slots."""

    most: ClassVar[Slots]

    def __init__(self, peer: Peer, tiles: Tiles, budget: Budget) -> None:
        super().__init__(peer, tiles, budget)
        self.slots: Slots | None = None
        self._untold: bytes | None = None  # the name of the slots' memory, until the receiver has it

    @abc.abstractmethod
    def allocate(self) -> tuple[Slots, bytes | None]:
        """Make the slots. Also returns the name by which the receiver maps them, if it does."""

    @abc.abstractmethod
    def pack(self, payload: Payload, span: range, offset: int) -> object:
        """Fill the slot at `offset` with the tiles in `span`. Returns the message's attachment, if it has one."""

    async def attach(self, payload: Payload | None) -> None:
        if self.slots is None:
            self.slots, self._untold = self.allocate()
        if self._untold is not None:
            await self.peer.ask(m.Attach(segment=self._untold))
            self._untold = None

    async def send(self, payload: Payload, changes: Sequence[Change], sent: Sent) -> int:
        assert self.slots is not None
        size = min(self.slots.size, self.largest_bucket or self.slots.size)
        payload_bytes = 0
        for index, (span, patch) in enumerate(_buckets(payload, changes, size)):
            await self.peer.confirm(but_last=self.slots.number - 1)
            if patch is None:
                offset = index % self.slots.number * self.slots.size
                attachment = self.pack(payload, span, offset)
                self.peer.post(m.Bucket(span.start, span.stop, offset), attachment)
                payload_bytes += payload.tiles.payload(span)
            else:
                self.peer.post(m.Patch(span.start, span.stop), patch)
                payload_bytes += len(patch)
            sent(payload.tiles.extent(span)[1])
        return payload_bytes


def _buckets(payload: Payload, changes: Sequence[Change], slot_size: int) -> Iterator[Change]:
    """`changes`, with the tiles that go whole cut to fit a slot."""
    for change in changes:
        if change.patch is None:
            yield from (Change(span, None) for span in payload.buckets(slot_size, change.span))
        else:
            yield change


class HostPacker(Packer):
    """The sender's end of a link whose slots lie in host memory.

    Tiles on a GPU are packed there first, several buckets at a time: a launch takes about as long as sending a bucket.
    """

    def use(self, memory: torch.Tensor, slots: Slots) -> None:
        """`allocate` has made the slots in `memory`."""
        device = self.tiles.device
        self._memory = memory
        self._buckets_ahead = min(slots.number, _READ_AHEAD_BYTES // slots.size)
        size = self._buckets_ahead * slots.size if device.type == "cuda" else 0
        self._on_gpu = torch.empty(size, dtype=torch.uint8, device=device)

    async def send(self, payload: Payload, changes: Sequence[Change], sent: Sent) -> int:
        self._tiles_on_gpu = range(0)
        return await super().send(payload, changes, sent)

    def fill_slot(self, payload: Payload, span: range, offset: int) -> torch.Tensor:
        """As `pack`. Returns the part of the slot that it filled."""
        position, size = self.tiles.extent(span)
        bucket = self._memory[offset : offset + size]
        if not len(self._on_gpu):
            payload.write(span, bucket.data_ptr())
            return bucket
        if span.start not in self._tiles_on_gpu or span.stop > self._tiles_on_gpu.stop:
            self._read_ahead(payload, span.start)
        start = position - self.tiles.extent(self._tiles_on_gpu)[0]
        return bucket.copy_(self._on_gpu[start : start + size])

    def _read_ahead(self, payload: Payload, start: int) -> None:
        assert self.slots is not None
        buckets = self.tiles.buckets(self.slots.size, range(start, len(self.tiles)))
        *_, last = itertools.islice(buckets, self._buckets_ahead)
        self._tiles_on_gpu = range(start, last.stop)
        payload.write(self._tiles_on_gpu, self._on_gpu.data_ptr())


class Unpacker(ReceiveEnd):
    """The receiver's end of a link whose buckets lie in host memory."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles)
        self._uploader = Uploader.for_this_thread(tiles.device) if tiles.device.type == "cuda" else None

    @abc.abstractmethod
    def find(self, bucket: m.Bucket, attachment: memoryview | None) -> tuple[int, int]:
        """The bucket's address, and the number of bytes that may be read there."""

    def take(self, message: m.Bucket | m.Patch, attachment: memoryview | None, accept: Accept) -> None:
        span = range(message.start, message.stop)
        table = accept(span)
        if isinstance(message, m.Patch):
            delta.apply(attachment or memoryview(b""), span, self.tiles, table)
            return
        address, available = self.find(message, attachment)
        size = require_room(self.tiles, span, min(available, LARGEST_HOST_SLOT))
        if self._uploader:
            address = self._uploader.upload(address, size)
        unpack_from(self.tiles, span, address, table)


def require_room(tiles: Tiles, span: range, available: int) -> int:
    """The packed size of `span`, if a peer's bucket of `available` bytes can hold it."""
    _, size = tiles.extent(span)
    if size > available:
        raise PeerError(f"a bucket of {max(available, 0):,} bytes cannot hold its {size:,} bytes of tiles")
    return size


def unpack_from(tiles: Tiles, span: range, address: int, table: Table) -> None:
    position, _ = tiles.extent(span)
    kernels.copy(tiles.packed, table, span, source_base=address - position)


class Uploader:
    """Brings host buckets to the GPU. The driver's own staging is faster here than a copy into pinned memory."""

    _by_thread: ClassVar["weakref.WeakValueDictionary[int, Uploader]"] = weakref.WeakValueDictionary()

    @classmethod
    def for_this_thread(cls, device: torch.device) -> "Uploader":
        """A receiver has one thread, and all its senders' buckets take turns."""
        uploader = cls._by_thread.get(threading.get_ident())
        if uploader is None or uploader._on_gpu.device != device:
            uploader = cls._by_thread[threading.get_ident()] = cls(device)
        return uploader

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = torch.empty(LARGEST_HOST_SLOT, dtype=torch.uint8, device=device)

    def upload(self, address: int, size: int) -> int:
        """The GPU address at which the current stream will find these bytes. On return, the bucket has been read."""
        bucket = torch.frombuffer(_HostSlot.from_address(address), dtype=torch.uint8, count=size)
        self._on_gpu[:size].copy_(bucket, non_blocking=True)
        return self._on_gpu.data_ptr()
