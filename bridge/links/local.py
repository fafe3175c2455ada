"""The local link: within one process, the receiver reads the trainer's memory with one kernel."""

import secrets
from collections.abc import Sequence

import numpy as np

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.links.base import Cargo, LinkKind, Pair, ReceiveEnd, SendEnd, Sent, Target
from fp8sync.bridge.protocol import messages as m

# By token, since no address from a message is ever trusted.
_GRANTED: dict[str, tuple[Cargo, range]] = {}
_GRANT_BYTES = 1 << 30  # where tiles are quantized as they are read, each answer is a sign of progress


class _Sender(SendEnd):
    async def send(self, cargo: Cargo, changes: Sequence[Change], sent: Sent) -> int:
        tiles = cargo.tiles
        for span in tiles.frames(_GRANT_BYTES if cargo.table is None else tiles.stream_bytes):
            token = secrets.token_hex(16)
            _GRANTED[token] = cargo, span
            try:
                await self.peer.do(m.Grant(token=token))
            finally:
                del _GRANTED[token]
            sent(tiles.extent(span)[1])
        return tiles.nbytes


class _Receiver(ReceiveEnd):
    def take(self, message: m.Grant, payload: memoryview | None, target: Target) -> None:
        granted = _GRANTED.get(message.token or "")
        if granted is None:
            raise PeerError("the grant does not match the plan")
        cargo, span = granted
        table = target(span)
        if not np.array_equal(cargo.tiles.packed.array, self.tiles.packed.array):
            raise PeerError("the grant does not match the plan")
        cargo.copy_to(table, span)
        kernels.synchronize(table.device)


class Local(LinkKind):
    name = "local"
    messages = (m.Grant,)
    reads_in_place = True
    ends = _Sender, _Receiver

    def usable(self, pair: Pair) -> bool:
        return pair.sender.process == pair.receiver.process and pair.sender.gpu == pair.receiver.gpu

    def preference(self, pair: Pair) -> int:
        return 0
