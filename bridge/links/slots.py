"""Tiles packed into a few reused slots: sent over TCP, or read from shared host or GPU memory.

A slot is filled again only after the receiver has confirmed its frame.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import TILE_BYTES, Table, Tiles
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Peer, Talk
from fp8sync.bridge.sender.route import Route
from fp8sync.transport import cuda_ipc, shm

# By link: the number of slots, and their largest size. Host frames are small enough to stay in cache.
SLOTS: dict[str, tuple[int, int]] = {"tcp": (6, 2 << 20), "shm": (3, 4 << 20), "cuda_ipc": (2, 1 << 30)}
_ANY_SIZE = 1 << 40  # ctypes keeps a type for each length


def frame_limit(link: m.Link, window: int) -> int:
    count, largest = SLOTS[link]
    return max(TILE_BYTES, min(largest, window // count // 256 * 256))


class Packer:
    """The sender's end. `window` bounds its memory."""

    def __init__(self, link: m.Link, tiles: Tiles, window: int) -> None:
        self._link, self._device = link, tiles.device
        self._size = min(frame_limit(link, window), tiles.stream_bytes)
        self._count = min(SLOTS[link][0], -(-tiles.stream_bytes // self._size), max(2, window // self._size))
        self._segment: bytes | None = None  # until the receiver has been told of it
        self._allocation: cuda_ipc.Allocation | None = None
        size, on_gpu = self._count * self._size, tiles.device.type == "cuda"
        if link == "cuda_ipc":
            self._allocation = cuda_ipc.allocate(size)
            self._segment = cuda_ipc.export(self._allocation.base)
        elif link == "shm":
            self._name, self._host = shm.create(size)
            self._segment = self._name.encode()
        else:
            self._host = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)

    @cached_property
    def _bounce(self) -> torch.Tensor:
        return torch.empty(self._size, dtype=torch.uint8, device=self._device)

    def send(self, peer: Peer, route: Route, changes: list[Change], sent: Callable[[int], None]) -> Talk[int]:
        """Returns the size of the payload."""
        unconfirmed: deque[type] = deque()
        payload_bytes = 0
        for index, (span, patch) in enumerate(self._steps(route.tiles, changes)):
            if len(unconfirmed) == self._count:
                yield from peer.confirmation(unconfirmed.popleft())
            if patch is None:
                offset = index % self._count * self._size
                payload = self._pack(route, span, offset)
                peer.channel.send(m.Frame(span.start, span.stop, offset, self._segment), payload)
                self._segment = None
            else:
                peer.channel.send(m.Patch(span.start, span.stop), patch)
            unconfirmed.append(m.Frame if patch is None else m.Patch)
            payload_bytes += route.tiles.payload(span) if patch is None else len(patch)
            sent(route.tiles.extent(span)[1])
        while unconfirmed:
            yield from peer.confirmation(unconfirmed.popleft())
        return payload_bytes

    def _steps(self, tiles: Tiles, changes: list[Change]) -> Iterator[Change]:
        for change in changes:
            if change.patch is None:
                yield from (Change(span, None) for span in tiles.frames(self._size, change.span))
            else:
                yield change

    def _pack(self, route: Route, span: range, offset: int) -> object:
        """Fill the slot at `offset`. Returns the message's payload, if it has one."""
        position, size = route.tiles.extent(span)
        if self._allocation:
            kernels.copy(route.table, route.tiles.packed, span, target_base=self._allocation.base + offset - position)
            kernels.synchronize(self._device)
        elif self._device.type == "cuda":
            kernels.copy(route.table, route.tiles.packed, span, target_base=self._bounce.data_ptr() - position)
            self._host[offset : offset + size].copy_(self._bounce[:size])
        elif self._link == "tcp" and (address := route.table.start_of_run(span, size)):
            view = (ctypes.c_ubyte * _ANY_SIZE).from_address(address)
            view.keepalive = route.keepalive  # type: ignore[attr-defined]  # ZeroMQ may outlast a failed sync
            return memoryview(view)[:size]
        else:
            kernels.copy(route.table, route.tiles.packed, span, target_base=self._host.data_ptr() + offset - position)
        return self._host[offset : offset + size].numpy() if self._link == "tcp" else None

    def close(self) -> None:
        if self._allocation:
            cuda_ipc.free(self._allocation)
            self._allocation = None
        if self._link == "shm":
            shm.discard(self._name)


class Uploader:
    """Brings host frames to the GPU through two pinned buffers, so that one fills while the other is read."""

    def __init__(self, device: torch.device) -> None:
        size = max(SLOTS["tcp"][1], SLOTS["shm"][1])
        self._pinned = [(torch.empty(size, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()) for _ in range(2)]
        self._bounce = torch.empty(size, dtype=torch.uint8, device=device)

    def upload(self, address: int, size: int) -> int:
        """The GPU address at which the current stream will find these bytes."""
        self._pinned.reverse()
        pinned, read = self._pinned[0]
        read.synchronize()
        ctypes.memmove(pinned.data_ptr(), address, size)
        self._bounce[:size].copy_(pinned[:size], non_blocking=True)
        read.record()
        return self._bounce.data_ptr()


class Unpacker:
    """The receiver's end."""

    def __init__(self, link: m.Link, tiles: Tiles, uploader: Callable[[], Uploader]) -> None:
        self._link, self._tiles, self._uploader = link, tiles, uploader
        self._shared = cuda_ipc.Allocation(0, 0)
        self._host: torch.Tensor | None = None

    def unpack(self, frame: m.Frame, payload: memoryview | None, target: Table) -> None:
        """When this returns, the frame's memory is free for the sender to fill again."""
        span = range(frame.start, frame.stop)
        position, size = self._tiles.extent(span)
        if self._link == "tcp":
            address, available = np.frombuffer(payload or b"", np.uint8).ctypes.data, len(payload or b"")
        else:
            if frame.segment is not None:
                self._attach(frame.segment)
            address, available = self._shared.base + frame.offset, self._shared.size - frame.offset
        if not size <= min(available, SLOTS[self._link][1]):
            raise PeerError(f"a frame of {max(available, 0):,} bytes cannot hold its {size:,} bytes of tiles")
        if target.device.type == "cuda" and self._link != "cuda_ipc":
            address = self._uploader().upload(address, size)
        kernels.copy(self._tiles.packed, target, span, source_base=address - position)
        if self._link == "cuda_ipc":
            kernels.synchronize(target.device)

    def _attach(self, segment: bytes) -> None:
        self.close()
        if self._link == "cuda_ipc":
            self._shared = cuda_ipc.attach(segment)
        else:
            self._host = shm.attach(segment.decode(errors="replace"))
            self._shared = cuda_ipc.Allocation(self._host.data_ptr(), self._host.numel())

    def close(self) -> None:
        if self._link == "cuda_ipc" and self._shared.size:
            cuda_ipc.detach(self._shared)
        self._shared, self._host = cuda_ipc.Allocation(0, 0), None
