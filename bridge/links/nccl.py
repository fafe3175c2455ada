"""The NCCL link: every route moves in the same number of rounds, over one communicator.

In a round, each sender packs a slice of each of its routes and sends them together. Receivers that want the
same bytes form a chain: the first takes them from the senders, and each hands them to the next a round later.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.protocol.messages import Seat
from fp8sync.transport import nccl

K = TypeVar("K", bound=Hashable)


class Demand(NamedTuple):
    inflows: Mapping[int, int]  # packed bytes, by trainer rank
    twins: str


class Schedule(Generic[K]):
    """Who takes part, and in which place. Every trainer rank derives the same one."""

    def __init__(self, unique: bytes, demands: Mapping[K, Demand], staging_bytes: int) -> None:
        chains: dict[str, list[K]] = defaultdict(list)
        for key, demand in demands.items():
            chains[demand.twins].append(key)
        self.unique, self.heads = unique, [chain[0] for chain in chains.values()]
        outflows: Counter[int] = Counter()
        for head in self.heads:
            outflows.update(demands[head].inflows)
        self.senders = {sender: rank for rank, sender in enumerate(sorted(outflows))}
        ranks = {key: rank for rank, key in enumerate(demands, len(self.senders))}
        busiest = max(*outflows.values(), *(sum(demand.inflows.values()) for demand in demands.values()))
        self.size, self.rounds = len(self.senders) + len(ranks), -(-busiest // (staging_bytes // 2))
        self.seats: dict[K, Seat] = {}
        for chain in chains.values():
            line = [None, *(ranks[key] for key in chain), None]
            for key, upstream, downstream in zip(chain, line, line[2:], strict=False):
                senders = {sender: self.senders[sender] for sender in demands[key].inflows}
                self.seats[key] = Seat(unique, ranks[key], self.size, self.rounds, senders, upstream, downstream)


class Rounds:
    """One rank's part. A leg is a NCCL rank and the tiles that go to it or come from it."""

    def __init__(self, communicator: nccl.Communicator, legs: Sequence[tuple[int, Tiles]], rounds: int) -> None:
        self._communicator, self._peers, self._device = communicator, [rank for rank, _ in legs], legs[0][1].device
        turns, sizes = [], np.zeros((rounds, len(legs)), np.int64)
        for leg, (_, tiles) in enumerate(legs):
            turns.append(tiles.positions[:-1] // -(-tiles.stream_bytes // rounds))
            np.add.at(sizes[:, leg], turns[-1], np.diff(tiles.positions))
        turn = np.concatenate(turns)
        self._order = np.argsort(turn, kind="stable")  # by round, then by leg
        self._bounds = np.searchsorted(turn[self._order], np.arange(rounds + 1)).tolist()
        self._sizes, totals = sizes, sizes.sum(1)
        self._starts = (np.cumsum(totals) - totals).tolist()
        packed = np.concatenate([tiles.packed.array for _, tiles in legs])[self._order]
        lengths = np.concatenate([np.diff(tiles.positions) for _, tiles in legs])[self._order]
        packed[:, 0] = np.cumsum(lengths) - lengths
        self._packed = Table(packed, self._device)
        self._buffers = torch.empty((2, int(totals.max())), dtype=torch.uint8, device=self._device)
        self._merged: tuple[Sequence[Table], Table] | None = None
        # Loading a kernel waits for the GPU, with no deadline: do it before anything can be stuck there.
        kernels.copy(self._packed, self._packed, range(1), self._buffer(0), self._buffer(0))

    def send(self, tables: Sequence[Table], pulse: Callable[[], None]) -> None:
        live = self._merge(tables)
        for turn in range(len(self._sizes)):
            kernels.copy(live, self._packed, self._span(turn), target_base=self._buffer(turn) - self._starts[turn])
            self._communicator.wait()
            self._communicator.post(self._transfers(turn, True))
            pulse()
        self._communicator.wait()

    def receive(self, tables: Sequence[Table], seat: Seat, pulse: Callable[[], None]) -> None:
        live, rounds = self._merge(tables), len(self._sizes)
        for turn in range(rounds + 1):
            last, transfers = turn - 1, []
            if turn < rounds:
                transfers += self._transfers(turn, False, seat.upstream)
            if turn and seat.downstream is not None:
                transfers += self._transfers(last, True, seat.downstream)
            self._communicator.post(transfers)
            if turn:
                kernels.copy(self._packed, live, self._span(last), source_base=self._buffer(last) - self._starts[last])
            self._communicator.wait()
            pulse()
        kernels.synchronize(self._device)

    def _transfers(self, turn: int, sending: bool, relay: int | None = None) -> list[nccl.Transfer]:
        sizes = self._sizes[turn]
        peers, sizes = (self._peers, sizes) if relay is None else ([relay], sizes.sum(keepdims=True))
        addresses = self._buffer(turn) + np.cumsum(sizes) - sizes
        parts = zip(peers, addresses.tolist(), sizes.tolist(), strict=True)
        return [nccl.Transfer(sending, peer, address, size) for peer, address, size in parts if size]

    def _merge(self, tables: Sequence[Table]) -> Table:
        if self._merged is None or self._merged[0] != tables:
            self._merged = tables, Table(np.concatenate([table.array for table in tables])[self._order], self._device)
        return self._merged[1]

    def _span(self, turn: int) -> range:
        return range(self._bounds[turn], self._bounds[turn + 1])

    def _buffer(self, turn: int) -> int:
        return self._buffers[turn % 2].data_ptr()

    def close(self) -> None:
        self._communicator.close()
