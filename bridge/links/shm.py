"""The shared-memory link: buckets lie in slots that both processes map."""

import torch

from fp8sync.bridge.kernels.tiles import TILE_BYTES
from fp8sync.bridge.links.base import LinkKind, Pair
from fp8sync.bridge.links.slots import LARGEST_HOST_SLOT, HostPacker, Slots, Unpacker
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport import shm
from fp8sync.transport.errors import TransportError

_SHARE_OF_FREE = 8  # a container may have only 64 MB, and other pairs of ranks and the engine need some too


class _Sender(HostPacker):
    most = Slots(3, LARGEST_HOST_SLOT)
    _name: str | None = None

    def allocate(self) -> tuple[Slots, bytes]:
        budget = min(self.budget.nbytes, shm.free_bytes() // _SHARE_OF_FREE)
        while True:
            slots = self.most.within(budget, self.tiles.stream_bytes)
            try:
                self._name, memory = shm.create(slots.nbytes)
                break
            except TransportError:
                if slots.nbytes <= 2 * TILE_BYTES:
                    raise
                budget = slots.nbytes // 2
        self.use(memory, slots)
        return slots, self._name.encode()

    def pack(self, payload: Payload, span: range, offset: int) -> None:
        self.fill_slot(payload, span, offset)

    def close(self) -> None:
        if self._name:
            shm.discard(self._name)


class _Receiver(Unpacker):
    _memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def attach(self, message: m.Attach) -> None:
        self._memory = shm.attach((message.segment or b"").decode(errors="replace"))

    def find(self, bucket: m.Bucket, attachment: memoryview | None) -> tuple[int, int]:
        return self._memory.data_ptr() + bucket.offset, len(self._memory) - bucket.offset

    def close(self) -> None:
        self._memory = _Receiver._memory


class SharedMemory(LinkKind):
    name = "shm"
    why = "both are on one machine, with no way from GPU to GPU"
    messages = (m.Bucket, m.Patch)
    takes_patches = True
    ends = _Sender, _Receiver

    def usable(self, pair: Pair) -> bool:
        return pair.sender.host == pair.receiver.host

    def preference(self, pair: Pair) -> int | None:
        return None if pair.networked else 40
