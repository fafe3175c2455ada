"""The TCP link: each bucket travels attached to its message."""

import ctypes

import numpy as np
import torch

from fp8sync.bridge.links.base import LinkKind, Pair
from fp8sync.bridge.links.slots import HostPacker, Slots, Unpacker
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport.mapped import is_in_a_file

_ANY_SIZE = 1 << 40  # ctypes keeps a type for each length, so one length serves all


class _Sender(HostPacker):
    most = Slots(8, 3 << 19)  # larger buckets fall out of the cache, and smaller ones cost more messages

    def allocate(self) -> tuple[Slots, None]:
        device = self.tiles.device
        slots = self.most.within(self.budget.nbytes, self.tiles.stream_bytes)
        memory = torch.empty(slots.nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self.use(memory, slots)
        return slots, None

    def pack(self, payload: Payload, span: range, offset: int) -> object:
        _, size = payload.tiles.extent(span)
        table = payload.table
        address = table.start_of_run(span, size) if table is not None and table.device.type == "cpu" else None
        if address and not is_in_a_file(address):
            in_place = (ctypes.c_ubyte * _ANY_SIZE).from_address(address)
            in_place.keepalive = payload  # type: ignore[attr-defined]  # ZeroMQ may outlast a failed sync
            return memoryview(in_place)[:size]
        return self.fill_slot(payload, span, offset).numpy()


class _Receiver(Unpacker):
    def find(self, bucket: m.Bucket, attachment: memoryview | None) -> tuple[int, int]:
        data = np.frombuffer(attachment or b"", np.uint8)
        return data.ctypes.data, len(data)


class Tcp(LinkKind):
    name = "tcp"
    why = "no faster link joins the two"
    messages = (m.Bucket, m.Patch)
    takes_patches = True
    may_be_slow = True
    relays = True
    ends = _Sender, _Receiver

    def usable(self, pair: Pair) -> bool:
        return True

    def preference(self, pair: Pair) -> int:
        return 50
