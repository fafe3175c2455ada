"""The local link: within one process, the receiver reads the trainer's memory with one kernel."""

import secrets
from collections.abc import Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.links.base import Accept, LinkKind, Pair, ReceiveEnd, SendEnd, Sent, SharedBuffer
from fp8sync.bridge.links.slots import require_room, unpack_from
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m

# By token, since no address from a message is ever trusted.
_GRANTED: dict[str, tuple[Payload, range]] = {}
_SHARED: dict[bytes, torch.Tensor] = {}  # the slots of forwarded buckets
_GRANT_BYTES = 1 << 30  # where tiles are quantized as they are read, each answer is a sign of progress


class _Sender(SendEnd):
    async def send(self, payload: Payload, changes: Sequence[Change], sent: Sent) -> int:
        tiles = payload.tiles
        for span in tiles.buckets(_GRANT_BYTES if payload.table is None else tiles.stream_bytes):
            token = secrets.token_hex(16)
            _GRANTED[token] = payload, span
            try:
                await self.peer.ask(m.Grant(token=token))
            finally:
                del _GRANTED[token]
            sent(tiles.extent(span)[1])
        return tiles.nbytes


class _Receiver(ReceiveEnd):
    _slots: torch.Tensor | None = None

    def attach(self, message: m.Attach) -> None:
        self._slots = _SHARED.get(message.segment or b"")
        if self._slots is None:
            raise PeerError("the sender's slots are not in this process")

    def take(self, message: m.Grant | m.Bucket, attachment: memoryview | None, accept: Accept) -> None:
        if isinstance(message, m.Grant):
            self._read_trainer(message, accept)
        else:
            self._read_slot(message, accept)
        kernels.synchronize(self.tiles.device)

    def _read_trainer(self, grant: m.Grant, accept: Accept) -> None:
        granted = _GRANTED.get(grant.token or "")
        if granted is None:
            raise PeerError("the grant does not match the plan")
        payload, span = granted
        table = accept(span)
        if not np.array_equal(payload.tiles.packed.array, self.tiles.packed.array):
            raise PeerError("the grant does not match the plan")
        payload.copy_to(table, span)

    def _read_slot(self, bucket: m.Bucket, accept: Accept) -> None:
        if self._slots is None:
            raise PeerError("the sender's memory is not mapped")
        span = range(bucket.start, bucket.stop)
        table = accept(span)
        require_room(self.tiles, span, len(self._slots) - bucket.offset)
        unpack_from(self.tiles, span, self._slots.data_ptr() + bucket.offset, table)

    def close(self) -> None:
        self._slots = None


class Local(LinkKind):
    name = "local"
    why = "both are one process, on one device"
    messages = (m.Grant, m.Bucket)
    reads_in_place = True
    ends = _Sender, _Receiver

    def usable(self, pair: Pair) -> bool:
        return pair.sender.process == pair.receiver.process and pair.sender.gpu == pair.receiver.gpu

    def preference(self, pair: Pair) -> int:
        return 0

    def share(self, nbytes: int, device: torch.device) -> SharedBuffer:
        name = secrets.token_bytes(16)
        _SHARED[name] = torch.empty(nbytes, dtype=torch.uint8, device=device)
        return SharedBuffer(_SHARED[name].data_ptr(), name, lambda: _SHARED.pop(name))
