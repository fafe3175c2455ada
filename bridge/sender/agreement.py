"""The trainer's ranks agreeing over ZeroMQ: each votes, the first decides, and all hear the same verdict.

A call, such as one sync, starts with an arrival. The first rank pairs its call with each other rank's newest, so
ranks fall into step again after one has missed a call. Within a call, agreements under different labels go on side
by side. An error that concerns the whole call halts it on all ranks.
"""

import abc
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from fp8sync.bridge.errors import Failure, InputError, PeerError, SyncTimeout, some
from fp8sync.bridge.protocol.loop import Async, Wait, next_turn
from fp8sync.transport.address import Network, any_port, facing
from fp8sync.transport.channel import Dialer, Listener
from fp8sync.transport.errors import TransportError

V = TypeVar("V")
T = TypeVar("T")
Serve = Callable[[Any], Future]
"""Starts the work that the first rank has asked of this one."""
_ARRIVAL = "arrival"
_NO_CALL = -1
_INVITATION_BYTES = 1024
_FOLLOWER_TIMEOUTS = 1.25  # longer than the first rank's wait, whose error names the culprit


class _Message(msgspec.Struct, tag=True):
    call: int  # as the other rank counts its calls; the first rank's count is never sent


class _Vote(_Message):
    token: str
    rank: int
    topic: str
    body: msgspec.Raw


class _Verdict(_Message):
    topic: str
    body: msgspec.Raw


class _Beat(_Message):
    """The rank is at work. It is not at work on what it has `sent`, so a lost message still ends in a timeout."""

    sent: set[str]


class _Halt(_Message):
    failure: Failure


class _Over(_Message):
    """The first rank has left the call, and the engines are as they will stay."""

    failure: Failure | None


class _Request(_Message):
    number: int
    body: Any


class _Reply(_Message):
    number: int
    body: Any
    failure: Failure | None


class _Invitation(msgspec.Struct):
    address: str = ""
    token: str = ""
    failure: Failure | None = None


class Halted(BaseException):
    """Another rank's failure ends this call. It is no Exception, so that no engine's error handling takes it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Team(abc.ABC):
    """One rank's view of the trainer. The loop calls `listen` and `check` in each turn of a call."""

    rank = 0
    size = 1
    host: str | None = None  # this rank's address as the first rank sees it, if it is another

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._agreements: Counter[str] = Counter()
        self._sent: set[str] = set()
        self._halt: Failure | None = None

    def begin(self) -> None:
        """Start a call. Its first agreement is `arrive`."""
        self._agreements.clear()
        self._sent = set()
        self._halt = None

    async def arrive(self, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        return await self._agree(_ARRIVAL, vote, kind, decide, result)

    async def agree(self, label: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        """`decide` runs on the first rank, with the votes in rank order. `kind` and `result` are their types."""
        self._agreements[label] += 1
        return await self._agree(f"{label} #{self._agreements[label]}", vote, kind, decide, result)

    @abc.abstractmethod
    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T: ...

    def check(self) -> None:
        if self._halt:
            raise Halted(self._halt)

    async def end(self, failure: Failure | None) -> Failure | None:
        """Leave the call, perhaps with a failure. Returns the one that all ranks raise."""
        return failure

    def waits_for(self) -> Wait:
        return Wait()

    def listen(self) -> None:  # noqa: B027
        """Take the messages that have come."""

    def beat(self) -> None:  # noqa: B027
        """Tell the other side that this rank is at work."""

    def request(self, rank: int, body: object) -> Future:
        """On the first rank: have `rank` serve `body`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        pass


class _Alone(Team):
    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        return await decide([vote])


class _FirstRank(Team):
    def __init__(self, listener: Listener, token: str, size: int, timeout: float) -> None:
        super().__init__(timeout)
        self.size = size
        self._listener = listener
        self._token = token
        self._peers: dict[int, bytes] = {}  # by rank
        self._ranks: dict[bytes, int] = {}
        self._newest: Counter[int] = Counter()  # each rank's newest call
        self._arrivals: dict[int, _Vote] = {}  # those that no call has taken yet
        self._calls: dict[int, int] = {}  # the call of each rank that takes part in this one
        self._votes: dict[tuple[int, str], msgspec.Raw] = {}
        self._beats: dict[int, tuple[float, set[str]]] = {}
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
        body = _raw(verdict)
        for rank, call in self._calls.items():
            self._listener.send(self._peers[rank], _Verdict(call, topic, body))
        self._sent.add(topic)
        return verdict

    async def _collect(self, topic: str) -> list[msgspec.Raw]:
        others = range(1, self.size)
        heard = dict.fromkeys(others, time.monotonic())
        self.listen()
        while missing := [rank for rank in others if not self._has_voted(rank, topic)]:
            for rank in missing:
                when, sent = self._beats.get(rank, (0.0, set()))
                if topic != _ARRIVAL and topic not in sent:
                    heard[rank] = max(heard[rank], when)
            self._require_present(missing, [r for r in missing if time.monotonic() - heard[r] > self._timeout], topic)
            await next_turn(Wait())
            self.listen()  # another coroutine may have taken long since the turn began
        if topic == _ARRIVAL:
            return self._admit()
        return [self._votes.pop((rank, topic)) for rank in others]

    def _has_voted(self, rank: int, topic: str) -> bool:
        return rank in self._arrivals if topic == _ARRIVAL else (rank, topic) in self._votes

    def _require_present(self, missing: list[int], late: list[int], topic: str) -> None:
        self.check()  # a rank that has left may have said why
        if gone := [str(rank) for rank in missing if rank in self._gone]:
            raise Halted(Failure.of(PeerError(f"trainer rank {some(gone)} is gone")))
        if late and topic == _ARRIVAL and self._withdrawn:
            raise Halted(self._withdrawn)
        if late:
            ranks = some([str(rank) for rank in late])
            raise Halted(Failure.of(SyncTimeout(f"trainer rank {ranks} timed out: silent for {self._timeout:g} s")))

    def _admit(self) -> list[msgspec.Raw]:
        arrivals = [self._arrivals.pop(rank) for rank in sorted(self._arrivals)]
        self._calls = {arrival.rank: arrival.call for arrival in arrivals}
        return [arrival.body for arrival in arrivals]

    def waits_for(self) -> Wait:
        return Wait([self._listener])

    def listen(self) -> None:
        while (envelope := self._listener.receive(0)) is not None:
            peer, message, _ = envelope
            if isinstance(message, _Vote) and message.token == self._token and 0 < message.rank < self.size:
                self._peers[message.rank] = peer
                self._ranks[peer] = message.rank
            if isinstance(message, _Message) and peer in self._ranks:
                self._take(self._ranks[peer], message)
        self._gone.update(self._ranks[peer] for peer in self._listener.gone(self._ranks))

    def _take(self, rank: int, message: _Message) -> None:
        takes_part = self._calls.get(rank) == message.call
        match message:
            case _Vote() if message.topic == _ARRIVAL and message.call > self._newest[rank]:
                self._newest[rank] = message.call
                self._arrivals[rank] = message
            case _Vote() if takes_part:
                self._votes[rank, message.topic] = message.body
            case _Beat() if takes_part:
                self._beats[rank] = time.monotonic(), message.sent
            case _Halt() if takes_part:
                self._halt = self._halt or message.failure
            case _Halt() if rank in self._arrivals and self._arrivals[rank].call == message.call:
                del self._arrivals[rank]
                self._withdrawn = message.failure
                self._listener.send(self._peers[rank], _Over(message.call, message.failure))
            case _Reply() if message.number in self._requests:
                future = self._requests.pop(message.number)
                if message.failure:
                    future.set_exception(message.failure.error())
                else:
                    future.set_result(message.body)

    def beat(self) -> None:
        calls = self._calls or {rank: arrival.call for rank, arrival in self._arrivals.items()}
        for rank, call in calls.items():
            self._listener.send(self._peers[rank], _Beat(call, self._sent))

    def request(self, rank: int, body: object) -> Future:
        self._request_count += 1
        future = self._requests[self._request_count] = Future()
        self._listener.send(self._peers[rank], _Request(self._calls[rank], self._request_count, body))
        return future

    async def end(self, failure: Failure | None) -> Failure | None:
        if not self._calls:  # the arrival failed, for those who came
            self._admit()
        for rank, peer in self._peers.items():
            self._listener.send(peer, _Over(self._calls.get(rank, _NO_CALL), failure))
        self._calls = {}
        self._withdrawn = None
        while self._requests:
            self._requests.popitem()[1].set_exception(PeerError("the call ended before the other rank had answered"))
        return failure

    def close(self) -> None:
        self._listener.close()


class _OtherRank(Team):
    def __init__(self, dialer: Dialer, token: str, rank: int, size: int, timeout: float, serve: Serve) -> None:
        super().__init__(timeout)
        self.rank = rank
        self.size = size
        self.host = facing(dialer.address)
        self._dialer = dialer
        self._token = token
        self._serve = serve
        self._call = 0
        self._admitted = False  # the first rank has answered its arrival
        self._verdicts: dict[str, msgspec.Raw] = {}
        self._beat: tuple[float, set[str]] = 0.0, set()
        self._over: _Over | None = None
        self._missed: Failure | None = None  # how a call ended to which this rank did not come
        self._serving: dict[int, Future] = {}
        self._served = 0

    def begin(self) -> None:
        self.listen()
        super().begin()
        self._call += 1
        self._admitted = False
        self._verdicts.clear()
        self._over = None
        self._beat = 0.0, set()

    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        self._send(_Vote(self._call, self._token, self.rank, topic, _raw(vote)))
        self._sent.add(topic)
        await self._wait_for(lambda: topic in self._verdicts, topic)
        if topic not in self._verdicts:
            raise Halted(Failure.of(PeerError(f"trainer rank {self.rank} has missed a message of the first rank's")))
        self._missed = None
        self._admitted = True
        return msgspec.msgpack.decode(self._verdicts.pop(topic), type=result)  # type: ignore[no-any-return]

    async def _wait_for(self, has_come: Callable[[], bool], topic: str | None) -> None:
        """Until `has_come`, or the call is over. Raises if the first rank falls silent."""
        heard = time.monotonic()
        while not (has_come() or self._over):
            when, sent = self._beat
            if topic not in sent:
                heard = max(heard, when)
            if time.monotonic() - heard > self._timeout * _FOLLOWER_TIMEOUTS:
                silence = SyncTimeout(f"trainer rank 0 timed out: silent for {self._timeout:g} s")
                self._give_up(self._missed or Failure.of(silence))
            else:
                await next_turn(Wait())
                self.listen()
        if not has_come():
            self.check()

    def _give_up(self, failure: Failure) -> None:
        """Leave the call without the first rank's word."""
        self._send(_Halt(self._call, failure))
        self._over = _Over(self._call, failure)
        self._halt = self._halt or failure

    def waits_for(self) -> Wait:
        return Wait([self._dialer], list(self._serving.values()))

    def listen(self) -> None:
        try:
            while (message := self._dialer.take()) is not None:
                self._take(message)
        except TransportError as error:
            if self._over is None:  # else the first rank has closed its bridge after a whole call
                self._give_up(Failure.of(error).at("trainer rank 0"))
        for number in [number for number, future in self._serving.items() if future.done()]:
            future = self._serving.pop(number)
            if raised := future.exception():
                self._send(_Reply(self._call, number, None, Failure.of(raised)))
            else:
                self._send(_Reply(self._call, number, future.result(), None))

    def _take(self, message: _Message) -> None:
        if isinstance(message, _Over) and message.call == _NO_CALL:
            self._missed = message.failure
        if message.call != self._call:
            return
        match message:
            case _Verdict():
                self._verdicts[message.topic] = message.body
            case _Beat():
                self._beat = time.monotonic(), message.sent
            case _Request() if message.number > self._served:
                self._served = message.number
                self._serving[message.number] = self._serve(message.body)
            case _Over():
                self._over = message
                self._halt = message.failure

    def beat(self) -> None:
        self._send(_Beat(self._call, self._sent))

    async def end(self, failure: Failure | None) -> Failure | None:
        if failure is None or self._over:
            return failure and (self._halt or failure)
        self._send(_Halt(self._call, failure))
        if self._admitted:  # the first rank may need this one's handles to clean up
            with contextlib.suppress(Halted):
                await self._wait_for(lambda: False, None)
        return self._halt or failure

    def _send(self, message: _Message) -> None:
        with contextlib.suppress(TransportError):  # `listen` finds a lost connection
            self._dialer.send(message)

    def close(self) -> None:
        self._dialer.close()


def make_team(group: "dist.ProcessGroup | None", network: Network, timeout: float, serve: Serve) -> Team:
    """If `group` has several ranks, this is a collective call on it: the first rank broadcasts its address."""
    if group is None or group.size() == 1:
        return _Alone(timeout)
    invitation = _Invitation(token=secrets.token_hex(16))
    listener = None
    if group.rank() == 0:
        try:
            listener = Listener(any_port(network.host), _Vote | _Beat | _Halt | _Reply, network)
            invitation.address = listener.address
        except TransportError as error:
            invitation.failure = Failure.of(error)
    invitation = _broadcast(invitation, group)
    if invitation.failure:
        raise invitation.failure.error()
    if listener:
        return _FirstRank(listener, invitation.token, group.size(), timeout)
    try:
        dialer = Dialer(invitation.address, _Verdict | _Beat | _Over | _Request, network)
    except TransportError as error:
        raise InputError(f"trainer rank {group.rank()} cannot reach the first: {error}") from None
    return _OtherRank(dialer, invitation.token, group.rank(), group.size(), timeout, serve)


def _broadcast(invitation: _Invitation, group: "dist.ProcessGroup") -> _Invitation:
    text = bytearray(msgspec.json.encode(invitation).ljust(_INVITATION_BYTES))
    on_gpu = "gloo" not in group.name() and torch.cuda.is_available()
    buffer = torch.frombuffer(text, dtype=torch.uint8).to("cuda" if on_gpu else "cpu")
    group.broadcast(buffer, 0).wait()
    return msgspec.json.decode(buffer.cpu().numpy().tobytes(), type=_Invitation)


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))
