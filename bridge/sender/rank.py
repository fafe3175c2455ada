"""What every trainer rank does in a sync: keep its connections, prepare its routes, and move their bytes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from fp8sync.bridge.errors import Failure, RefusedError
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.nccl import Demand, Rounds, Schedule
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Peer, Switchboard, Talk
from fp8sync.bridge.sender.connection import Connection, Outlet
from fp8sync.bridge.sender.coordinator import Failures, Roster, Tally
from fp8sync.bridge.sender.route import Route
from fp8sync.transport import nccl

T = TypeVar("T")
Progress = Callable[[int, int], None]
_Receiver = tuple[int, int]  # an engine's key, and the index of one of its ranks


class Dispatch:
    def __init__(self, rank: int, options: Options, board: Switchboard, pulse: Pulse, recipe: Recipe) -> None:
        self.connections: dict[int, Connection] = {}
        self._rank, self._options, self._board, self._pulse = rank, options, board, pulse
        self._recipe = recipe
        self._routes: weakref.WeakValueDictionary[tuple[m.Piece, ...], Route] = weakref.WeakValueDictionary()
        self._prepared: set[Route] = set()
        self._training_goes_on = False
        self._schedule: Schedule[_Receiver] | None = None
        self._rounds: Rounds | None = None
        self._exchanging: list[int] = []
        self._confirmed: set[Peer] = set()

    def outlets(self, keys: Sequence[int] | None = None) -> Iterator[Outlet]:
        for key in list(self.connections) if keys is None else keys:
            yield from self.connections[key].outlets.values()

    def follow(self, roster: Roster, layout: Layout, peers: Callable[[int], Sequence[Peer]]) -> Failures:
        """Close the connections that are over, and join the new ones."""

        def route_for(pieces: list[m.Piece]) -> Route:
            key = tuple(pieces)
            return self._routes.get(key) or self._routes.setdefault(key, Route(key, layout, *self._recipe))

        self.drop([key for key in self.connections if key not in roster.kept])
        if not roster.kept and not self._prepared:
            self._routes.clear()
        self.connections |= {key: Connection(wiring, self._rank, peers(key)) for key, wiring in roster.wirings.items()}
        return self._each({key: self.connections[key].join(self._options, route_for) for key in roster.wirings})[1]

    def prepare(self, keys: Sequence[int], layout: Layout, snapshot: bool) -> Failures:
        def digest_early(addresses: np.ndarray, count: int) -> None:
            for route in self._prepared if self._options.verify else ():
                route.digest_early(layout, addresses, count, self._pulse)

        self._prepared = {outlet.route for outlet in self.outlets(keys)}
        self._training_goes_on = snapshot
        memory = layout.locate(digest_early)
        for route in self._prepared:
            route.prepare(layout, memory, verify=self._options.verify, snapshot=snapshot, pulse=self._pulse)
        for outlet in self.outlets(keys):
            outlet.prepare()
        if self._options.delta:
            for route in {outlet.route for outlet in self.outlets(keys) if outlet.link in ("tcp", "shm")}:
                route.find_changes(self._options.delta_base_on_host, self._pulse)
        return self.check_ties(keys, layout, memory)

    def check_ties(self, keys: Sequence[int], layout: Layout, memory: Memory | None = None) -> Failures:
        failures = {}
        for key in keys:
            try:
                if self.connections[key].wiring.ties:
                    self.connections[key].check_ties(layout, memory or layout.locate())
            except RefusedError as error:
                failures[key] = Failure.of(error)
        return failures

    def rejoin(self, keys: Sequence[int]) -> Failures:
        """Put engines that were connected anew during a sync on its routes. Those that now want other pieces fail."""
        failure = Failure("PeerError", "it changed its layout during the sync")
        changed = [key for key in keys if any(outlet.route not in self._prepared for outlet in self.outlets([key]))]
        for outlet in self.outlets([key for key in keys if key not in changed]):
            outlet.prepare()
        return dict.fromkeys(changed, failure)

    def release(self) -> None:
        """Stop holding the trainer's storage."""
        while self._prepared:
            self._prepared.pop().release()

    def copy(self, keys: Sequence[int], nccl_id: bytes | None, progress: Progress | None) -> Tally:
        failures, left = self._exchange(keys, nccl_id) if nccl_id else ({}, 0)
        keys = [key for key in keys if key not in failures]
        others = [outlet for outlet in self.outlets(keys) if outlet.link != "nccl"]
        share = self._options.staging_bytes // max(1, len(others))
        done, total = 0, sum(outlet.route.tiles.stream_bytes for outlet in others)
        for outlet in others:
            if outlet.link == "cuda_ipc" and not self._training_goes_on:
                outlet.peer.hurry()

        def advance(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(done, total)

        def deliver(key: int) -> Talk[tuple[int, int]]:
            outlets = list(self.outlets([key]))
            sizes = yield [outlet.send(share, advance) for outlet in outlets if outlet.link != "nccl"]
            return sum(sizes), sum(outlet.route.tiles.nbytes for outlet in outlets if outlet.link == "nccl")

        sizes, lost = self._each({key: deliver(key) for key in keys})
        left += sum(direct for direct, _ in sizes.values())
        return Tally(failures | lost, {key: sum(pair) for key, pair in sizes.items()}, left)

    def seal(self, keys: Sequence[int]) -> Failures:
        return self._each({key: _all([outlet.seal() for outlet in self.outlets([key])]) for key in keys})[1]

    def unmap(self, device: torch.device | None = None) -> None:
        """Have receivers let go of this rank's memory: all of it or, given its `device`, only where some was freed."""
        due = [o for o in self.outlets() if o.exporter.mapped and (device is None or o.exporter.stale(device))]
        self._board.run([outlet.unmap() for outlet in due])

    def shares_nccl(self, keys: Sequence[int]) -> list[int]:
        """Those of `keys` that take part in the NCCL exchange, and so fail together."""
        return list(dict.fromkeys(key for key, _ in self._demands(keys)))

    def _demands(self, keys: Sequence[int]) -> dict[_Receiver, Demand]:
        demands = {}
        for key in keys:
            for index, endpoint in enumerate(self.connections[key].wiring.endpoints):
                if inflows := {rank: size for rank, size in endpoint.inflows.items() if endpoint.links[rank] == "nccl"}:
                    demands[key, index] = Demand(inflows, endpoint.twins)
        return demands

    def _exchange(self, keys: Sequence[int], unique: bytes) -> tuple[Failures, int]:
        """The NCCL link. Returns the bytes that left this rank."""
        if self._schedule is None or self._schedule.unique != unique:
            self._close_rounds()
            self._schedule = Schedule(unique, self._demands(keys), self._options.staging_bytes)
        schedule, left = self._schedule, 0
        self._exchanging = list(dict.fromkeys(key for key, _ in schedule.seats))
        leading = {seat: self.connections[seat[0]].peers[seat[1]] for seat in schedule.seats} if not self._rank else {}
        self._confirmed.clear()
        try:
            for seat, peer in leading.items():
                peer.channel.send(m.Exchange(schedule.seats[seat]))
            if self._rank in schedule.senders:
                left = self._send_rounds(schedule)
            waits = _all([peer.confirmation(m.Exchange) for peer in leading.values() if peer not in self._confirmed])
            if isinstance(result := self._board.run([waits])[0], Exception):
                raise result
        except Exception as error:
            self._close_rounds()
            return dict.fromkeys(self._exchanging, Failure.of(error)), left
        return {}, left

    def _send_rounds(self, schedule: Schedule[_Receiver]) -> int:
        heads = {(key, index): self.connections[key].outlets.get(index) for key, index in schedule.heads}
        legs = [(schedule.seats[head].rank, out.route) for head, out in heads.items() if out and out.link == "nccl"]
        if self._rounds is None:
            rank, timeout = schedule.senders[self._rank], self._options.timeout
            communicator = nccl.Communicator(schedule.unique, rank, schedule.size, timeout, self._watch_exchange)
            self._rounds = Rounds(communicator, [(peer, route.tiles) for peer, route in legs], schedule.rounds)
        self._rounds.send([route.table for _, route in legs], self._pulse)
        return sum(route.tiles.nbytes for _, route in legs)

    def _watch_exchange(self) -> None:
        """NCCL does not notice a peer that has failed or died; its channel does."""
        self._pulse()
        for peer in (peer for key in self._exchanging for peer in self.connections[key].peers.values()):
            if peer.require_quiet(but=m.Done(m.Exchange.__name__)):
                self._confirmed.add(peer)

    def _each(self, talks: Mapping[int, Talk[T]]) -> tuple[dict[int, T], Failures]:
        results = dict(zip(talks, self._board.run(list(talks.values())), strict=True))
        failures = {key: Failure.of(result) for key, result in results.items() if isinstance(result, Exception)}
        return {key: result for key, result in results.items() if not isinstance(result, Exception)}, failures

    def beat(self) -> None:
        for connection in self.connections.values():
            for peer in connection.peers.values():
                peer.tell(m.Alive())

    def drop(self, keys: Sequence[int]) -> None:
        for key in keys:
            with contextlib.suppress(KeyError):
                self.connections.pop(key).close()
        if any(key in self._exchanging for key in keys):
            self._close_rounds()

    def _close_rounds(self) -> None:
        if self._rounds:
            self._rounds.close()
        self._schedule = self._rounds = None


def _all(talks: list[Talk[T]]) -> Talk[list[T]]:
    return (yield talks)
