"""A sender's channel to one receiver: requests, their answers, and the deadline on each."""

import contextlib
import time
from collections import deque
from concurrent.futures import Future
from typing import Any

from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import TICK, Wait, next_turn
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Dialer
from fp8sync.transport.errors import TransportError

_HURRY_SECONDS = 0.05


class Peer:
    """The receiver answers in order. A wait ends after `timeout` seconds in which it has said nothing."""

    def __init__(self, address: str, network: Network, timeout: float) -> None:
        self.channel = Dialer(address, m.Reply, network)
        self.timeout = timeout
        self.guard: Future | None = None  # if this call fails, there is no point in waiting on
        self._unanswered: deque[type[m.Message]] = deque()
        self._hurry_until = 0.0
        self._missed_an_answer = False

    def hurry(self) -> None:
        """For a moment, poll for answers instead of sleeping, which saves some 0.2 ms on each but takes a core."""
        self._hurry_until = time.monotonic() + _HURRY_SECONDS

    def stop_hurrying(self) -> None:
        """Polling keeps other threads from the GIL, which slows a call on an engine's handle by milliseconds."""
        self._hurry_until = 0.0

    def post(self, request: m.Message, attachment: object = None) -> None:
        """Send a request, and go on."""
        self.channel.send(request, attachment)
        self._unanswered.append(type(request))

    async def confirm(self, but_last: int = 0) -> list[Any]:
        """Wait for the answers to what was posted."""
        answers = []
        try:
            while len(self._unanswered) > but_last:
                answers.append(self._as_answer(await self.receive()))
        except Exception:
            self._missed_an_answer = True
            raise
        return answers

    async def ask(self, request: m.Message) -> Any:
        """Send a request, and return its answer."""
        self.post(request)
        return (await self.confirm())[-1]

    async def pipeline(self, *requests: m.Message) -> list[Any]:
        """`ask` several things in one round trip. If one fails, the session ends and the rest are not done."""
        for request in requests:
            self.post(request)
        return (await self.confirm())[-len(requests) :]

    def tell(self, message: m.Message) -> None:
        """Send a message that has no answer, and whose loss is noticed elsewhere."""
        with contextlib.suppress(TransportError):
            self.channel.send(message)

    async def receive(self) -> object:
        """The next message other than a heartbeat."""
        heard = time.monotonic()
        while True:
            seconds = 0 if time.monotonic() < self._hurry_until else TICK
            news = await next_turn(Wait([self.channel], [self.guard] if self.guard else (), seconds))
            is_late = time.monotonic() - heard > self.timeout
            # If late, look once more: another coroutine may have taken long since this turn's poll.
            while (is_late or self.channel in news) and (message := self.channel.take()) is not None:
                if not isinstance(message, m.Alive):
                    return message
                heard, is_late = time.monotonic(), False
            if self.guard and self.guard.done():
                self.guard.result()
            if is_late:
                raise self.channel.silence(self.timeout)

    def require_quiet(self) -> None:
        """Take the confirmations that have come. Raises if the receiver is gone, or has said anything else."""
        if self._missed_an_answer:  # later answers could no longer be matched with their requests
            raise PeerError(f"an answer from {self.channel.address} was lost")
        while (message := self.channel.take()) is not None:
            if not isinstance(message, m.Alive):
                self._as_answer(message)

    def forget_requests(self) -> None:
        """The session is over, and its requests will not be confirmed."""
        self._unanswered.clear()
        self.guard = None

    def _as_answer(self, message: object) -> object:
        """`message`, if it answers the oldest request."""
        if isinstance(message, Failure):
            raise message.error()
        request = self._unanswered.popleft() if self._unanswered else m.Message
        due = m.ANSWERS[request].__name__ if request in m.ANSWERS else request.__name__
        came = message.request if isinstance(message, m.Done) else type(message).__name__
        if came != due or isinstance(message, m.Done) == (request in m.ANSWERS):
            raise PeerError(f"{self.channel.address} answered {came} instead of {due}")
        return message


def query(address: str, network: Network, timeout: float) -> m.Status:
    """Ask a receiver for its status, on a connection of its own. This blocks, and disturbs no session."""
    with contextlib.closing(Dialer(address, m.Status | Failure, network)) as channel:
        channel.send(m.Query())
        reply: m.Status | Failure = channel.receive(timeout)
    if isinstance(reply, Failure):
        raise reply.error()
    return reply
