"""The CUDA IPC link: the receiver maps the trainer's own GPU memory, and reads it with one kernel.

A payload that was made whole for one call is mapped as one full slot. Two slots that are filled in turns serve for
memory that cannot be shared, such as `expandable_segments`, for tiles that are made on the way, and for memory that
has moved since the last sync: mapping a model anew takes longer than copying it twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.links.base import Accept, Budget, LinkKind, Pair, ReceiveEnd, Sent, SharedBuffer
from fp8sync.bridge.links.slots import Packer, Slots, require_room, unpack_from
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.transport import cuda_ipc
from fp8sync.transport.cuda_ipc import Allocation
from fp8sync.transport.errors import TransportError

LARGEST_SLOTS = Slots(2, 1 << 30)
_GRANT_ROW_BYTES = 3 * 8  # a tile's allocation, its offset there, and its stride
_LARGEST_OFFSET = 1 << 44  # so that no sum of a peer's numbers can overflow
_SHARE_OF_FREE = 2  # the engine, and other ranks on this GPU, may need memory during the sync too


class _Export:
    """The allocations that hold one table, as handles. Raises TransportError if they cannot be shared."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._frees = cuda_ipc.frees(table.device)
        addresses, strides = table.array[:, 0], table.array[:, 1]
        bases = _allocations(np.sort(addresses))
        handles = [cuda_ipc.export(base) for base in bases]
        self._identities = {base: cuda_ipc.identity(base) for base in bases}
        allocation = np.searchsorted(bases, addresses, "right") - 1
        rows = np.stack([allocation, addresses - np.array(bases)[allocation], strides], 1)
        self.untold: m.Attach | None = m.Attach(handles=handles, table=rows.tobytes())

    def is_stale(self) -> bool:
        """Whether the trainer has freed any of them."""
        if (frees := cuda_ipc.frees(self.table.device)) == self._frees:
            return False
        if any(cuda_ipc.identity(base) != identity for base, identity in self._identities.items()):
            return True
        self._frees = frees
        return False


def _allocations(addresses: np.ndarray) -> list[int]:
    """The base of each allocation in which one of the sorted `addresses` lies."""
    bases: list[int] = []
    at = 0
    while at < len(addresses):
        base, size = cuda_ipc.allocation_of(int(addresses[at]))
        bases.append(base)
        at = max(at + 1, int(np.searchsorted(addresses, base + size)))
    return bases


class _Seen(NamedTuple):
    """How the trainer's memory was found in one sync."""

    table: Table
    frees: int


class _Sender(Packer):
    most = LARGEST_SLOTS

    def __init__(self, peer: Peer, tiles: Tiles, budget: Budget) -> None:
        super().__init__(peer, tiles, budget)
        self._export: _Export | None = None
        self._last_seen: _Seen | None = None
        self._unshareable: Table | None = None
        self._slot_memory: Allocation | None = None
        self._has_lent_whole = False  # the receiver has mapped this call's payload as its slot
        self._sharers = budget.shares_free_memory_with

    async def attach(self, payload: Payload | None) -> None:
        if payload is None:
            return
        if payload.borrowed_at is not None:
            return await self._lend_whole(payload.borrowed_at)
        self._has_lent_whole = False
        self._choose_export(payload.table)
        if self._export is None:
            await super().attach(payload)
            assert self.slots is not None
            payload.buckets(self.slots.size, range(len(self.tiles)))  # the first call builds tables
        elif self._export.untold:
            await self.peer.ask(self._export.untold)
            self._export.untold = None

    async def _lend_whole(self, address: int) -> None:
        self.unmap(only_if_freed=False)
        self._has_lent_whole = True
        await self.peer.ask(m.Attach(segment=cuda_ipc.export(address)))
        self.close()  # it has taken the place of any slots

    def _choose_export(self, table: Table | None) -> None:
        """Keep the export while it holds. Make a new one only of memory that looks as if it will stay."""
        if table is None:
            self.unmap(only_if_freed=False)
            return
        seen = _Seen(table, cuda_ipc.frees(table.device))
        is_settled = self._last_seen in (None, seen)
        self._last_seen = seen
        if self._export and self._export.table is table and not self._export.is_stale():
            return
        self.unmap(only_if_freed=False)
        if is_settled and table is not self._unshareable:
            try:
                self._export = _Export(table)
            except TransportError:
                self._unshareable = table

    async def send(self, payload: Payload, changes: Sequence[Change], sent: Sent) -> int:
        if self._export is None and not self._has_lent_whole:
            return await super().send(payload, changes, sent)
        self.peer.post(m.Grant() if self._export else m.Bucket(0, len(self.tiles)))
        sent(payload.tiles.stream_bytes)
        return payload.tiles.nbytes

    def allocate(self) -> tuple[Slots, bytes]:
        budget = self.budget.nbytes
        if self._sharers is not None:
            budget = min(self.most.nbytes, cuda_ipc.free_bytes() // _SHARE_OF_FREE) // self._sharers
        slots = self.most.within(budget, self.tiles.stream_bytes)
        self._slot_memory = cuda_ipc.allocate(slots.nbytes)
        return slots, cuda_ipc.export(self._slot_memory.base)

    def pack(self, payload: Payload, span: range, offset: int) -> None:
        assert self._slot_memory is not None
        payload.write(span, self._slot_memory.base + offset)
        kernels.synchronize(self.tiles.device)

    async def give_back(self) -> None:
        if self._has_lent_whole or (self._slot_memory and self._sharers is not None):
            self._has_lent_whole = False
            try:
                await self.peer.ask(m.Unmap(slots=True))
            finally:
                self.close()

    def unmap(self, only_if_freed: bool) -> None:
        if self._export and (not only_if_freed or self._export.is_stale()):
            self._export = None
            self.peer.post(m.Unmap())

    def close(self) -> None:
        if self._slot_memory:
            cuda_ipc.free(self._slot_memory)
        self._slot_memory = None
        self.slots = None


class _Receiver(ReceiveEnd):
    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles)
        self._mapped: list[Allocation] = []
        self._source: Table | None = None  # the tiles in those allocations
        self._slot_memory: Allocation | None = None

    def attach(self, message: m.Attach) -> None:
        if message.segment is not None:
            self._detach_slots()
            self._slot_memory = cuda_ipc.attach(message.segment)
        if message.table is not None:
            self._detach_trainer()
            if len(message.table) != len(self.tiles) * _GRANT_ROW_BYTES:
                raise PeerError("the grant does not match the plan")
            for handle in message.handles:
                self._mapped.append(cuda_ipc.attach(handle))
            rows = np.frombuffer(message.table, np.int64).reshape(-1, 3)
            self._source = granted_table(rows, self._mapped, self.tiles)

    def take(self, message: m.Grant | m.Bucket, attachment: memoryview | None, accept: Accept) -> None:
        if isinstance(message, m.Grant):
            self._read_trainer(accept(range(len(self.tiles))))
        else:
            self._read_slot(message, accept(range(message.start, message.stop)))
        kernels.synchronize(self.tiles.device)

    def _read_trainer(self, table: Table) -> None:
        if self._source is None:
            raise PeerError("the sender's memory is not mapped")
        kernels.copy(self._source, table)

    def _read_slot(self, bucket: m.Bucket, table: Table) -> None:
        span = range(bucket.start, bucket.stop)
        base, size = self._slot_memory or Allocation(0, 0)
        require_room(self.tiles, span, size - bucket.offset)
        unpack_from(self.tiles, span, base + bucket.offset, table)

    def unmap(self, message: m.Unmap) -> None:
        if message.slots:
            self._detach_slots()
        else:
            self._detach_trainer()

    def _detach_trainer(self) -> None:
        self._source = None
        while self._mapped:
            cuda_ipc.detach(self._mapped.pop())

    def _detach_slots(self) -> None:
        if self._slot_memory:
            cuda_ipc.detach(self._slot_memory)
            self._slot_memory = None

    def close(self) -> None:
        self._detach_trainer()
        self._detach_slots()


def granted_table(rows: np.ndarray, allocations: list[Allocation], tiles: Tiles) -> Table:
    """The table that a grant describes, if every tile of it lies inside the allocations that it named."""
    allocation, offset, stride = rows.T
    _, _, height, width = tiles.packed.array.T
    if (rows < 0).any() or (rows >= _LARGEST_OFFSET).any() or (allocation >= len(allocations)).any():
        raise PeerError("the grant points outside the memory that it shares")
    base, size = np.array(allocations, np.int64)[allocation].T
    if (offset + (height - 1) * stride + width > size).any():
        raise PeerError("the grant points outside the memory that it shares")
    return Table(np.stack([base + offset, stride, height, width], 1), tiles.device)


class CudaIpc(LinkKind):
    name = "cuda_ipc"
    why = "the engine's GPU can read the trainer's memory"
    messages = (m.Grant, m.Bucket)
    reads_in_place = True
    is_worth_polling = True
    ends = _Sender, _Receiver

    def usable(self, pair: Pair) -> bool:
        sender, receiver = pair.sender, pair.receiver
        return sender.host == receiver.host and sender.process != receiver.process and sender.gpu in receiver.reach

    def preference(self, pair: Pair) -> int:
        return 10 if pair.sender.gpu == pair.receiver.gpu else 30  # between two GPUs, NCCL comes first

    def share(self, nbytes: int, device: torch.device) -> SharedBuffer:
        memory = cuda_ipc.allocate(nbytes)
        try:
            return SharedBuffer(memory.base, cuda_ipc.export(memory.base), lambda: cuda_ipc.free(memory))
        except TransportError:
            cuda_ipc.free(memory)
            raise
