"""The forwarding link's schedule.

NCCL allows one rank per GPU, so the communicator holds only trainer ranks, and each may both send and forward.
The routes are dealt into rounds, in each of which a rank sends at most one and forwards at most one. All ranks go
through the rounds and their buckets in the same order, so none can wait for another in a circle.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import ceil_div
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import TILE_BYTES, Tiles
from fp8sync.bridge.payload.base import Payload
from fp8sync.transport import nccl

SLOTS = 2  # a rank has this many to send from, and as many to hand over from


class Flow(NamedTuple):
    """One forwarded route. Its sender and its forwarder, both trainer ranks, know it by the same value."""

    session: str
    receiver: int
    sender: int
    forwarder: int
    nbytes: int  # packed

    @property
    def ends(self) -> tuple[int, int]:
        return self.sender, self.forwarder


class FlowBucket(NamedTuple):
    """The tiles of a flow that go through a slot at one time."""

    flow: Flow
    span: range
    nbytes: int


class Turn(NamedTuple):
    """What one rank sends and receives at the same time."""

    leaving: FlowBucket | None
    arriving: FlowBucket | None


def slot_bytes(budget: int) -> int:
    """The size of each slot. The least budget gives two tiles."""
    return budget // (2 * SLOTS) // 256 * 256


def deal(flows: Iterable[Flow], ranks: int) -> dict[Flow, int]:
    """The round of each flow, among `ranks` trainer ranks. Every rank derives the same.

    A round lasts as long as its largest flow, so the largest go first, each into the first round that has room.
    """
    sending: dict[int, int] = defaultdict(int)  # by rank, with a bit for each round in which it does
    forwarding: dict[int, int] = defaultdict(int)
    rounds = {}
    # Flows that reach equally many ranks ahead never get in each other's way.
    for flow in sorted(flows, key=lambda flow: (-flow.nbytes, (flow.forwarder - flow.sender) % ranks, flow)):
        taken = sending[flow.sender] | forwarding[flow.forwarder]
        lowest_free_bit = ~taken & (taken + 1)
        sending[flow.sender] |= lowest_free_bit
        forwarding[flow.forwarder] |= lowest_free_bit
        rounds[flow] = lowest_free_bit.bit_length() - 1
    return rounds


class FlowRounds:
    """One trainer rank's part in carrying `flows`. Its calls wait for other ranks, and call `watch` meanwhile."""

    def __init__(
        self,
        rendezvous: bytes,
        flows: Sequence[Flow],
        rank: int,
        device: torch.device,
        slot_size: int,
        timeout: float,
        watch: Pulse,
    ) -> None:
        ranks = sorted({end for flow in flows for end in flow.ends})
        self._rounds = {flow: number for flow, number in deal(flows, ranks[-1] + 1).items() if rank in flow.ends}
        self._seats = {trainer_rank: seat for seat, trainer_rank in enumerate(ranks)}  # NCCL's ranks
        self._rank = rank
        self._device = device
        self._slots = torch.empty((SLOTS, slot_size), dtype=torch.uint8, device=device)
        # A bucket has the tiles that start within one stretch of the packed stream. The last may reach beyond it.
        self._stretch = slot_size - TILE_BYTES
        self._buckets: dict[Flow, list[FlowBucket]] = {}
        # Loading a kernel waits for the GPU, with no deadline: do it before anything can be stuck there.
        kernels.warm_up(device)
        self._communicator = nccl.Communicator(rendezvous, self._seats[rank], len(ranks), timeout, watch)

    def greet(self, tiles: Mapping[Flow, Tiles]) -> None:
        """Each sender tells its forwarder where the buckets start. This also makes NCCL open each connection.

        `tiles` has the flows that this rank sends.
        """
        tables = {flow: self._edges(flow, tiles.get(flow)) for flow in sorted(self._rounds)}
        self._communicator.post([self._transfer(flow, t.data_ptr(), t.nbytes) for flow, t in tables.items()])
        self._communicator.wait()
        for flow, table in tables.items():
            self._buckets[flow] = [
                FlowBucket(flow, range(start, stop), end - position)
                for (start, position), (stop, end) in pairwise(table.tolist())
                if start < stop
            ]

    def _edges(self, flow: Flow, tiles: Tiles | None) -> torch.Tensor:
        """The first tile and packed position of each bucket, then the flow's end. Without `tiles`, room for that."""
        count = ceil_div(flow.nbytes, self._stretch)
        if tiles is None:
            return torch.zeros((count + 1, 2), dtype=torch.int64, device=self._device)
        first_tiles = tiles.positions[:-1].searchsorted(np.arange(count + 1) * self._stretch)
        return torch.from_numpy(np.column_stack([first_tiles, tiles.positions[first_tiles]])).to(self._device)

    def turns(self, flows: Iterable[Flow]) -> list[Turn]:
        """This rank's turns, for those of its flows that are still wanted."""
        leaving: dict[int, list[FlowBucket]] = defaultdict(list)
        arriving: dict[int, list[FlowBucket]] = defaultdict(list)
        for flow in flows:
            side = leaving if flow.sender == self._rank else arriving
            side[self._rounds[flow]] = self._buckets[flow]
        return [
            Turn(*buckets)
            for number in sorted({*leaving, *arriving})
            for buckets in zip_longest(leaving[number], arriving[number])
        ]

    def take_turn(self, turns: Sequence[Turn], number: int, payloads: Mapping[Flow, Payload], address: int) -> None:
        """Send one bucket and receive one, at `address`. The next turn's bucket is packed while they travel."""
        if number == 0:
            self._pack(turns, 0, payloads)
        leaving, arriving = turns[number]
        transfers = []
        if leaving:
            transfers.append(self._transfer(leaving.flow, self._slot(number), leaving.nbytes))
        if arriving:
            transfers.append(self._transfer(arriving.flow, address, arriving.nbytes))
        self._communicator.post(transfers)
        if number + 1 < len(turns):
            self._pack(turns, number + 1, payloads)
        self._communicator.wait()

    def _pack(self, turns: Sequence[Turn], number: int, payloads: Mapping[Flow, Payload]) -> None:
        if bucket := turns[number].leaving:
            payloads[bucket.flow].write(bucket.span, self._slot(number))

    def _slot(self, number: int) -> int:
        return self._slots[number % SLOTS].data_ptr()

    def _transfer(self, flow: Flow, address: int, nbytes: int) -> nccl.Transfer:
        is_sending = flow.sender == self._rank
        peer = flow.forwarder if is_sending else flow.sender
        return nccl.Transfer(is_sending, self._seats[peer], address, nbytes)

    def close(self) -> None:
        self._communicator.close()
