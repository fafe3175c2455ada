"""The NCCL link's schedule: every route moves in the same number of rounds, over one communicator.

In a round, each sender packs a slice of each of its routes and sends them together. Receivers that want the
same bytes form a chain: the first takes them from the senders, and each hands them to the next a round later.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.links.group import Endpoint
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport import nccl

Key = tuple[str, int]  # a receiver: its engine's name, and its index there


class Schedule:
    """Who takes part, and in which place. Every trainer rank derives the same one."""

    def __init__(self, unique: bytes, members: Mapping[Key, Endpoint], budget: int) -> None:
        chains: dict[str, list[Key]] = defaultdict(list)
        for key, member in members.items():
            chains[member.twins].append(key)
        self.heads = {chain[0]: members[chain[0]].inflows for chain in chains.values()}
        outflows: Counter[int] = Counter()
        for inflows in self.heads.values():
            outflows.update(inflows)
        self.senders = {sender: rank for rank, sender in enumerate(sorted(outflows))}  # NCCL ranks, by trainer rank
        ranks = {key: rank for rank, key in enumerate(members, len(self.senders))}
        self.size = len(self.senders) + len(ranks)
        busiest = max(*outflows.values(), *(sum(member.inflows.values()) for member in members.values()))
        self.rounds = math.ceil(busiest / (budget // 2))  # each rank has two buffers
        self.seats: dict[Key, m.Seat] = {}
        for chain in chains.values():
            line = [None, *(ranks[key] for key in chain), None]
            for key, upstream, downstream in zip(chain, line, line[2:], strict=False):
                senders = {sender: self.senders[sender] for sender in members[key].inflows}
                self.seats[key] = m.Seat(unique, ranks[key], self.size, self.rounds, senders, upstream, downstream)


class Rounds:
    """One rank's part. A leg is a NCCL rank and the tiles that go to it or come from it."""

    def __init__(self, communicator: nccl.Communicator, legs: Sequence[tuple[int, Tiles]], rounds: int) -> None:
        self._communicator = communicator
        self._peers = [rank for rank, _ in legs]
        self._device = legs[0][1].device
        self._sizes = np.zeros((rounds, len(legs)), np.int64)  # packed bytes, by round and leg
        self._round_by_tile: list[np.ndarray] = []  # by leg
        for leg, (_, tiles) in enumerate(legs):
            self._round_by_tile.append(tiles.positions[:-1] // math.ceil(tiles.stream_bytes / rounds))
            np.add.at(self._sizes[:, leg], self._round_by_tile[-1], np.diff(tiles.positions))
        # One table holds the tiles of all legs, by round and then by leg, so that a round is one copy.
        all_rounds = np.concatenate(self._round_by_tile)
        self._order = np.argsort(all_rounds, kind="stable")
        self._first_tiles = np.searchsorted(all_rounds[self._order], np.arange(rounds + 1)).tolist()
        totals = self._sizes.sum(1)
        self._first_bytes = (np.cumsum(totals) - totals).tolist()
        packed = np.concatenate([tiles.packed.array for _, tiles in legs])[self._order]
        lengths = np.concatenate([np.diff(tiles.positions) for _, tiles in legs])[self._order]
        packed[:, 0] = np.cumsum(lengths) - lengths
        self._packed = Table(packed, self._device)
        self._buffers = torch.empty((2, int(totals.max())), dtype=torch.uint8, device=self._device)
        self._merged: tuple[Sequence[Table], Table] | None = None
        # Loading a kernel waits for the GPU, with no deadline: do it before anything can be stuck there.
        kernels.copy(self._packed, self._packed, range(1), self._buffer(0), self._buffer(0))

    def greet(self, seat: m.Seat | None) -> None:
        """Pass a few bytes along each leg. NCCL opens a connection, and may fail to, only when it is first used."""
        if seat is None:
            ways = [(True, peer) for peer in self._peers]
        else:
            ways = [(False, peer) for peer in (self._peers if seat.upstream is None else [seat.upstream])]
            ways += [] if seat.downstream is None else [(True, seat.downstream)]
        words = torch.zeros((len(ways), 16), dtype=torch.uint8, device=self._device)
        self._communicator.post(
            [nccl.Transfer(*way, word.data_ptr(), 16) for way, word in zip(ways, words, strict=True)]
        )
        self._communicator.wait()

    def send(self, payloads: Sequence[Payload]) -> None:
        tables = [leg.table for leg in payloads if leg.table is not None]
        live = self._merge(tables) if len(tables) == len(payloads) else None
        for turn in range(len(self._sizes)):
            if live is None:
                self._pack_each_leg(payloads, turn)
            else:
                kernels.copy(live, self._packed, self._span(turn), target_base=self._origin(turn))
            self._communicator.wait()
            self._communicator.post(self._transfers(turn, sending=True))
        self._communicator.wait()

    def _pack_each_leg(self, payloads: Sequence[Payload], turn: int) -> None:
        """For tiles that are made as they are read, and so are in no one table."""
        address = self._buffer(turn)
        for leg, rounds, size in zip(payloads, self._round_by_tile, self._sizes[turn].tolist(), strict=True):
            leg.write(range(*rounds.searchsorted([turn, turn + 1]).tolist()), address)
            address += size

    def receive(self, tables: Sequence[Table], seat: m.Seat, pulse: Pulse) -> None:
        """In each turn, one round arrives while the one before is handed on and unpacked."""
        live = self._merge(tables)
        rounds = len(self._sizes)
        for turn in range(rounds + 1):
            transfers = []
            if turn < rounds:
                transfers += self._transfers(turn, sending=False, relay=seat.upstream)
            if turn and seat.downstream is not None:
                transfers += self._transfers(turn - 1, sending=True, relay=seat.downstream)
            self._communicator.post(transfers)
            if turn:
                kernels.copy(self._packed, live, self._span(turn - 1), source_base=self._origin(turn - 1))
            self._communicator.wait()
            pulse()
        kernels.synchronize(self._device)

    def _transfers(self, turn: int, *, sending: bool, relay: int | None = None) -> list[nccl.Transfer]:
        """One for each leg or, with a `relay`, one for all."""
        peers = self._peers if relay is None else [relay]
        sizes = self._sizes[turn] if relay is None else self._sizes[turn].sum(keepdims=True)
        addresses = self._buffer(turn) + np.cumsum(sizes) - sizes
        parts = zip(peers, addresses.tolist(), sizes.tolist(), strict=True)
        return [nccl.Transfer(sending, peer, address, size) for peer, address, size in parts if size]

    def _merge(self, tables: Sequence[Table]) -> Table:
        if self._merged is None or self._merged[0] != tables:
            self._merged = tables, Table(np.concatenate([table.array for table in tables])[self._order], self._device)
        return self._merged[1]

    def _span(self, turn: int) -> range:
        return range(self._first_tiles[turn], self._first_tiles[turn + 1])

    def _buffer(self, turn: int) -> int:
        return self._buffers[turn % 2].data_ptr()

    def _origin(self, turn: int) -> int:
        """Where the packed stream would start, for this round to lie in its buffer."""
        return int(self._buffer(turn) - self._first_bytes[turn])
