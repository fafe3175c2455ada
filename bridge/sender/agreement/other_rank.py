"""The side of every rank but the first: it votes, and waits for the verdict."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from fp8sync.bridge.errors import Failure, PeerError, SyncTimeout
from fp8sync.bridge.protocol.loop import Async, Wait, next_turn
from fp8sync.bridge.sender.agreement import messages
from fp8sync.bridge.sender.agreement.team import Halted, Patience, Serve, T, Team, V, absence
from fp8sync.transport.address import facing
from fp8sync.transport.channel import Dialer
from fp8sync.transport.errors import TransportError

_FOLLOWER_TIMEOUTS = 1.25  # longer than the first rank's wait, whose error names the culprit
_WITHDRAWAL_SECONDS = 1.0  # between calls, the first rank listens ten times a second


class OtherRank(Team):
    def __init__(self, dialer: Dialer, token: str, rank: int, size: int, patience: Patience, serve: Serve) -> None:
        super().__init__(patience)
        self.rank = rank
        self.size = size
        self.host = facing(dialer.address)
        self._dialer = dialer
        self._token = token
        self._serve = serve
        self._call = 0
        self._admitted = False  # the first rank has answered its arrival
        self._arrival_is_pending = False  # the first rank holds it, and would pair its next call with it
        self._verdicts: dict[str, msgspec.Raw] = {}
        self._beat: tuple[float, set[str]] = 0.0, set()
        self._busy = 0.0  # when the first rank last said so
        self._is_awaited = False  # the first rank has begun a call that this one has not
        self._over: messages.Over | None = None
        self._missed: Failure | None = None  # how a call ended to which this rank did not come
        self._serving: dict[int, Future] = {}
        self._served = 0

    def begin(self) -> None:
        self.listen()
        super().begin()
        self._call += 1
        self._admitted = False
        self._arrival_is_pending = False
        self._verdicts.clear()
        self._over = None
        self._beat = 0.0, set()
        self._busy = 0.0

    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        self._send(messages.Vote(self._call, self._token, self.rank, topic, messages.raw(vote)))
        self._sent.add(topic)
        self._arrival_is_pending = topic == messages.ARRIVAL
        await self._wait_for(lambda: topic in self._verdicts, topic)
        if topic not in self._verdicts:
            raise Halted(Failure.of(PeerError(f"trainer rank {self.rank} has missed a message of the first rank's")))
        self._missed = None
        self._admitted = True
        return msgspec.msgpack.decode(self._verdicts.pop(topic), type=result)  # type: ignore[no-any-return]

    async def _wait_for(self, has_come: Callable[[], bool], topic: str | None) -> None:
        """Until `has_come`, or the call is over. Raises if the first rank falls silent."""
        began = heard = time.monotonic()
        while not (has_come() or self._over):
            when, sent = self._beat
            if topic not in sent:
                heard = max(heard, when)
            if not self._missed:  # else the first rank has given up on this call, and will not come to it
                heard = max(heard, self._busy)
            if time.monotonic() - heard > self._patience.silent * _FOLLOWER_TIMEOUTS:
                silence = SyncTimeout(f"trainer rank 0 timed out: silent for {self._patience.silent:g} s")
                self._give_up(self._missed or Failure.of(silence))
            elif self._busy - began > self._patience.busy:
                self._give_up(self._missed or Failure.of(absence("0", self._patience)))
            else:
                await next_turn(Wait())
                self.listen()
        if not has_come():
            self.check()

    def _give_up(self, failure: Failure) -> None:
        """Leave the call without the first rank's word."""
        self._send(messages.Halt(self._call, failure))
        self._over = messages.Over(self._call, failure)
        self._halt = self._halt or failure

    def waits_for(self) -> Wait:
        return Wait([self._dialer], list(self._serving.values()))

    def listen(self) -> None:
        try:
            while (message := self._dialer.take()) is not None:
                self._take(message)
        except TransportError as error:
            self._arrival_is_pending = False
            if self._over is None:  # else the first rank has closed its bridge after a whole call
                self._give_up(Failure.of(error).at("trainer rank 0"))
        for number in [number for number, future in self._serving.items() if future.done()]:
            future = self._serving.pop(number)
            if raised := future.exception():
                self._send(messages.Reply(self._call, number, None, Failure.of(raised)))
            else:
                self._send(messages.Reply(self._call, number, future.result(), None))

    def _take(self, message: messages.RankMessage) -> None:
        if isinstance(message, messages.Over) and message.call == messages.NO_CALL:
            self._missed = message.failure
        if isinstance(message, messages.Beat) and message.call == messages.NO_CALL:
            self._is_awaited = True
        if message.call != self._call:
            return
        match message:
            case messages.Verdict():
                self._arrival_is_pending = False
                self._verdicts[message.topic] = message.body
            case messages.Beat():
                self._beat = time.monotonic(), message.sent
            case messages.Busy():
                self._busy = time.monotonic()
            case messages.Request() if message.number > self._served:
                self._served = message.number
                self._serving[message.number] = self._serve(message.body)
            case messages.Over():
                self._arrival_is_pending = False
                self._over = message
                self._halt = message.failure

    def stand_by(self) -> None:
        self.listen()
        if self._is_awaited:
            self._is_awaited = False
            self._send(messages.Busy(self._call))

    def beat(self) -> None:
        self._send(messages.Beat(self._call, self._sent))

    async def end(self, failure: Failure | None) -> Failure | None:
        if failure is None:
            return None
        if not self._over:
            self._send(messages.Halt(self._call, failure))
            if self._admitted:  # the first rank may need this one's handles to clean up
                with contextlib.suppress(Halted):
                    await self._wait_for(lambda: False, None)
        await self._wait_for_withdrawal()
        return self._halt or failure

    async def _wait_for_withdrawal(self) -> None:
        """Give the first rank a moment to drop this call's arrival, or a retry at once would fail with this call."""
        deadline = time.monotonic() + _WITHDRAWAL_SECONDS
        while self._arrival_is_pending and time.monotonic() < deadline:
            await next_turn(Wait())
            self.listen()

    def _send(self, message: messages.RankMessage) -> None:
        with contextlib.suppress(TransportError):  # `listen` finds a lost connection
            self._dialer.send(message)

    def close(self) -> None:
        self._dialer.close()
