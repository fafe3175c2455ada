"""The local link: within one process, the receiver reads the trainer's memory with one kernel."""

import secrets
from collections.abc import Sequence

import numpy as np

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.links.base import Cargo, LinkKind, Pair, ReceiveEnd, SendEnd, Sent, Target
from fp8sync.bridge.protocol import messages as m

_GRANTED: dict[str, Cargo] = {}  # by token, since no address from a message is ever trusted


class _Sender(SendEnd):
    async def send(self, cargo: Cargo, changes: Sequence[Change], sent: Sent) -> int:
        token = secrets.token_hex(16)
        _GRANTED[token] = cargo
        try:
            await self.peer.do(m.Grant(token=token))
        finally:
            del _GRANTED[token]
        sent(cargo.tiles.stream_bytes)
        return cargo.tiles.nbytes


class _Receiver(ReceiveEnd):
    def take(self, message: m.Grant, payload: memoryview | None, target: Target) -> None:
        table = target(range(len(self.tiles)))
        cargo = _GRANTED.get(message.token or "")
        if cargo is None or not np.array_equal(cargo.tiles.packed.array, self.tiles.packed.array):
            raise PeerError("the grant does not match the plan")
        kernels.copy(cargo.table, table)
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
