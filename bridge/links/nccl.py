"""The NCCL link: every route moves in the same number of rounds, over one communicator.

In a round, each sender packs a slice of each of its routes and sends them together. Receivers that want the
same bytes form a chain: the first takes them from the senders, and each hands them to the next a round later.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.links.base import Cargo, Cohort, CohortEnd, LinkKind, Member, Pair
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import finishes, gather
from fp8sync.bridge.threads import background
from fp8sync.transport import nccl

_WATCH_SECONDS = 0.02


class Schedule:
    """Who takes part, and in which place. Every trainer rank derives the same one."""

    def __init__(self, unique: bytes, members: Mapping[Hashable, Member], budget: int) -> None:
        chains: dict[str, list[Hashable]] = defaultdict(list)
        for key, member in members.items():
            chains[member.twins].append(key)
        self.heads = [chain[0] for chain in chains.values()]
        outflows: Counter[int] = Counter()
        for head in self.heads:
            outflows.update(members[head].inflows)
        self.senders = {sender: rank for rank, sender in enumerate(sorted(outflows))}  # NCCL ranks, by trainer rank
        ranks = {key: rank for rank, key in enumerate(members, len(self.senders))}
        self.size = len(self.senders) + len(ranks)
        busiest = max(*outflows.values(), *(sum(member.inflows.values()) for member in members.values()))
        self.rounds = math.ceil(busiest / (budget // 2))  # each rank has two buffers
        self.seats: dict[Hashable, m.Seat] = {}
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

    def send(self, cargo: Sequence[Cargo]) -> None:
        tables = [leg.table for leg in cargo if leg.table is not None]
        live = self._merge(tables) if len(tables) == len(cargo) else None
        for turn in range(len(self._sizes)):
            if live is None:
                self._pack_each_leg(cargo, turn)
            else:
                kernels.copy(live, self._packed, self._span(turn), target_base=self._origin(turn))
            self._communicator.wait()
            self._communicator.post(self._transfers(turn, sending=True))
        self._communicator.wait()

    def _pack_each_leg(self, cargo: Sequence[Cargo], turn: int) -> None:
        """For tiles that are made as they are read, and so are in no one table."""
        address = self._buffer(turn)
        for leg, rounds, size in zip(cargo, self._round_by_tile, self._sizes[turn].tolist(), strict=True):
            leg.pack_at(range(*rounds.searchsorted([turn, turn + 1]).tolist()), address)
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


class _Senders(Cohort):
    """NCCL's waits poll, so they run on a thread of their own while the loop serves other engines."""

    def __init__(
        self, rendezvous: bytes, members: Mapping[Hashable, Member], rank: int, budget: int, timeout: float
    ) -> None:
        self._rendezvous = rendezvous
        self._members = members
        self._rank = rank
        self._timeout = timeout
        self._schedule = Schedule(rendezvous, members, budget)
        self._legs = {head: tiles for head in self._schedule.heads if (tiles := members[head].tiles)}
        self._communicator: nccl.Communicator | None = None
        self._rounds: Rounds | None = None
        self._cancelled = False

    @staticmethod
    def new_rendezvous() -> bytes:
        return nccl.new_id()

    async def attach(self) -> None:
        await self._together(m.TakeSeat, lambda: self._connect().greet(None))

    async def send(self, cargo: Mapping[Hashable, Cargo]) -> int:
        await self._together(m.Exchange, lambda: self._connect().send([cargo[head] for head in self._legs]))
        return sum(tiles.nbytes for tiles in self._legs.values())

    def _connect(self) -> Rounds:
        if self._rounds is None:
            schedule = self._schedule
            rank = schedule.senders[self._rank]
            self._communicator = nccl.Communicator(self._rendezvous, rank, schedule.size, self._timeout, self._watch)
            legs = [(schedule.seats[head].rank, tiles) for head, tiles in self._legs.items()]
            self._rounds = Rounds(self._communicator, legs, schedule.rounds)
        return self._rounds

    def _watch(self) -> None:
        if self._cancelled:
            raise PeerError("the exchange was cancelled")

    async def _together(self, request: type[m.TakeSeat | m.Exchange], work: Callable[[], None]) -> None:
        """The first rank tells each receiver to do its part, and each sender does its `work`."""
        peers = {key: member.peer for key, member in self._members.items() if member.peer}
        if self._rank == 0:
            for key, peer in peers.items():
                peer.post(request(self._schedule.seats[key]))
        if self._legs:
            working = self._start(work)
            try:
                while not await finishes(working, _WATCH_SECONDS):
                    for peer in peers.values():  # NCCL does not notice a peer that has failed; its channel does
                        peer.require_quiet()
            finally:
                self._cancelled = not working.done()
                wait([working])
            working.result()
        await gather(peer.confirm() for peer in peers.values())

    def _start(self, work: Callable[[], None]) -> Future:
        device = next(iter(self._legs.values())).device
        stream = kernels.current_stream(device)

        def on_this_stream() -> None:
            with kernels.working_on(device, stream):
                work()

        return background(on_this_stream)

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()


class _Receiver(CohortEnd):
    def __init__(self, legs: Mapping[int, Tiles], timeout: float, watch: Pulse) -> None:
        self._legs = legs
        self._timeout = timeout
        self._watch = watch
        self._communicator: nccl.Communicator | None = None
        self._seated: tuple[m.Seat, Rounds] | None = None

    def attach(self, seat: m.Seat) -> None:
        self._connect(seat).greet(seat)

    def take(self, seat: m.Seat, targets: Sequence[Table]) -> None:
        self._connect(seat).receive(targets, seat, self._watch)

    def _connect(self, seat: m.Seat) -> Rounds:
        if seat.senders.keys() != self._legs.keys():
            raise PeerError("the NCCL exchange does not match the plan")
        if self._seated is None or self._seated[0] != seat:
            self.close()
            self._communicator = nccl.Communicator(seat.unique, seat.rank, seat.size, self._timeout, self._watch)
            legs = [(seat.senders[sender], tiles) for sender, tiles in self._legs.items()]
            self._seated = seat, Rounds(self._communicator, legs, seat.rounds)
        return self._seated[1]

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = self._seated = None


class Nccl(LinkKind):
    name = "nccl"
    cohort = _Senders, _Receiver

    def usable(self, pair: Pair) -> bool:
        return bool(pair.sender.gpu and pair.receiver.gpu)

    def preference(self, pair: Pair) -> int | None:
        return None if pair.gpu_is_shared or pair.wants_patches else 20  # NCCL allows one rank per GPU

    def fault(self, pair: Pair) -> str | None:
        ours, theirs = pair.sender, pair.receiver
        if ours.nccl_fault or theirs.nccl_fault:
            return f"in the trainer, {ours.nccl_fault}" if ours.nccl_fault else f"in the engine, {theirs.nccl_fault}"
        if ours.nccl and theirs.nccl and ours.nccl != theirs.nccl:
            return f"the trainer has NCCL {ours.nccl} and the engine {theirs.nccl}"
        if ours.host == theirs.host and ours.nccl_cumem != theirs.nccl_cumem:
            side = "engine" if ours.nccl_cumem else "trainer"
            return f"only the {side} has NCCL_CUMEM_ENABLE=0, and on one machine both need the same"
        return None
