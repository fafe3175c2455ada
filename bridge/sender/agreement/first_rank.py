"""The first rank's side: it collects the votes, and sends the verdicts."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from fp8sync.bridge.errors import Failure, PeerError, SyncTimeout, some
from fp8sync.bridge.protocol.loop import Async, Wait, next_turn
from fp8sync.bridge.sender.agreement import messages
from fp8sync.bridge.sender.agreement.team import Halted, Patience, T, Team, V, absence
from fp8sync.transport.channel import Listener


class FirstRank(Team):
    def __init__(self, listener: Listener, token: str, size: int, patience: Patience) -> None:
        super().__init__(patience)
        self.size = size
        self._listener = listener
        self._token = token
        self._peers: dict[int, bytes] = {}  # by rank
        self._ranks: dict[bytes, int] = {}
        self._newest: Counter[int] = Counter()  # each rank's newest call
        self._arrivals: dict[int, messages.Vote] = {}  # those that no call has taken yet
        self._calls: dict[int, int] = {}  # the call of each rank that takes part in this one
        self._votes: dict[tuple[int, str], msgspec.Raw] = {}
        self._beats: dict[int, tuple[float, set[str]]] = {}
        self._busy: dict[int, float] = {}  # when each rank last said so
        self._waiting: set[int] = set()  # the ranks whose beats `stand_by` has yet to answer
        self._withdrawn: Failure | None = None  # why a rank stopped waiting for this one
        self._gone: set[int] = set()
        self._requests: dict[int, Future] = {}
        self._request_count = 0

    def begin(self) -> None:
        super().begin()
        self._votes.clear()

    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        others = await self._collect(topic)
        verdict = await decide([vote, *(msgspec.msgpack.decode(body, type=kind) for body in others)])
        body = messages.raw(verdict)
        for rank, call in self._calls.items():
            self._listener.send(self._peers[rank], messages.Verdict(call, topic, body))
        self._sent.add(topic)
        return verdict

    async def _collect(self, topic: str) -> list[msgspec.Raw]:
        others = range(1, self.size)
        began = time.monotonic()
        self.listen()
        while missing := [rank for rank in others if not self._has_voted(rank, topic)]:
            self._require_present(missing, topic, began)
            await next_turn(Wait())
            self.listen()  # another coroutine may have taken long since the turn began
        if topic == messages.ARRIVAL:
            return self._admit()
        return [self._votes.pop((rank, topic)) for rank in others]

    def _has_voted(self, rank: int, topic: str) -> bool:
        return rank in self._arrivals if topic == messages.ARRIVAL else (rank, topic) in self._votes

    def _require_present(self, missing: list[int], topic: str, began: float) -> None:
        self.check()  # a rank that has left may have said why
        if gone := [str(rank) for rank in missing if rank in self._gone]:
            raise Halted(Failure.of(PeerError(f"trainer rank {some(gone)} is gone")))
        now, patience = time.monotonic(), self._patience
        if silent := [str(rank) for rank in missing if now - max(began, self._heard(rank, topic)) > patience.silent]:
            error = SyncTimeout(f"trainer rank {some(silent)} timed out: silent for {patience.silent:g} s")
            raise Halted((topic == messages.ARRIVAL and self._withdrawn) or Failure.of(error))
        if topic == messages.ARRIVAL and now - began > patience.busy:
            raise Halted(Failure.of(absence(some([str(rank) for rank in missing]), patience)))

    def _heard(self, rank: int, topic: str) -> float:
        """When `rank` last showed that its vote is still to come. One that has given up on this call will not vote."""
        if topic == messages.ARRIVAL:
            return 0.0 if self._withdrawn else self._busy.get(rank, 0.0)
        when, sent = self._beats.get(rank, (0.0, set()))
        return 0.0 if topic in sent else when

    def _admit(self) -> list[msgspec.Raw]:
        arrivals = [self._arrivals.pop(rank) for rank in sorted(self._arrivals)]
        self._calls = {arrival.rank: arrival.call for arrival in arrivals}
        return [arrival.body for arrival in arrivals]

    def waits_for(self) -> Wait:
        return Wait([self._listener])

    def listen(self) -> None:
        while (envelope := self._listener.receive(0)) is not None:
            peer, message, _ = envelope
            if isinstance(message, messages.Vote) and message.token == self._token and 0 < message.rank < self.size:
                self._peers[message.rank] = peer
                self._ranks[peer] = message.rank
            if isinstance(message, messages.RankMessage) and peer in self._ranks:
                self._take(self._ranks[peer], message)
        self._gone.update(self._ranks[peer] for peer in self._listener.gone(self._ranks))

    def _take(self, rank: int, message: messages.RankMessage) -> None:
        takes_part = self._calls.get(rank) == message.call
        match message:
            case messages.Vote() if message.topic == messages.ARRIVAL and message.call > self._newest[rank]:
                self._newest[rank] = message.call
                self._arrivals[rank] = message
            case messages.Vote() if takes_part:
                self._votes[rank, message.topic] = message.body
            case messages.Beat() if takes_part:
                self._beats[rank] = time.monotonic(), message.sent
            case messages.Beat():
                self._waiting.add(rank)
            case messages.Busy():
                self._busy[rank] = time.monotonic()
            case messages.Halt() if takes_part:
                self._halt = self._halt or message.failure
            case messages.Halt() if rank in self._arrivals and self._arrivals[rank].call == message.call:
                del self._arrivals[rank]
                self._withdrawn = message.failure
                self._listener.send(self._peers[rank], messages.Over(message.call, message.failure))
            case messages.Halt() if message.call > self._newest[rank]:  # it has failed before it could arrive
                self._newest[rank] = message.call
                self._withdrawn = message.failure
            case messages.Reply() if message.number in self._requests:
                future = self._requests.pop(message.number)
                if message.failure:
                    future.set_exception(message.failure.error())
                else:
                    future.set_result(message.body)

    def stand_by(self) -> None:
        self.listen()
        for rank in self._waiting & self._arrivals.keys():
            self._listener.send(self._peers[rank], messages.Busy(self._arrivals[rank].call))
        self._waiting.clear()

    def beat(self) -> None:
        calls = self._calls or {rank: arrival.call for rank, arrival in self._arrivals.items()}
        for rank, peer in self._peers.items():
            self._listener.send(peer, messages.Beat(calls.get(rank, messages.NO_CALL), self._sent))

    def request(self, rank: int, body: object) -> Future:
        self._request_count += 1
        future = self._requests[self._request_count] = Future()
        self._listener.send(self._peers[rank], messages.Request(self._calls[rank], self._request_count, body))
        return future

    async def end(self, failure: Failure | None) -> Failure | None:
        if not self._calls:  # the arrival failed, for those who came
            self._admit()
        for rank, peer in self._peers.items():
            self._listener.send(peer, messages.Over(self._calls.get(rank, messages.NO_CALL), failure))
        self._calls = {}
        self._withdrawn = None
        while self._requests:
            self._requests.popitem()[1].set_exception(PeerError("the call ended before the other rank had answered"))
        return failure

    def close(self) -> None:
        self._listener.close()
