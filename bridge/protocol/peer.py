"""A sender's channel to one receiver: requests, their answers, and the deadline on each."""

import contextlib
import time
from collections import deque
from concurrent.futures import Future
from typing import TypeVar

from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import TICK, Wait, next_turn
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Dialer
from fp8sync.transport.errors import TransportError

T = TypeVar("T")
U = TypeVar("U")
_HURRY_SECONDS = 0.05


class Peer:
    """The receiver answers in order. A wait ends after `timeout` seconds in which it has said nothing."""

    def __init__(self, address: str, network: Network, timeout: float) -> None:
        self.channel = Dialer(address, m.Reply, network)
        self.timeout = timeout
        self.guard: Future | None = None  # if this call fails, there is no point in waiting on
        self._unconfirmed: deque[str] = deque()
        self._hurry_until = 0.0
        self._missed_an_answer = False

    def hurry(self) -> None:
        """For a moment, poll for answers instead of sleeping, which saves some 0.2 ms on each but takes a core."""
        self._hurry_until = time.monotonic() + _HURRY_SECONDS

    def stop_hurrying(self) -> None:
        """Polling keeps other threads from the GIL, which slows a call on an engine's handle by milliseconds."""
        self._hurry_until = 0.0

    def post(self, request: m.Message, payload: object = None) -> None:
        """Send a request that the receiver will confirm, and go on."""
        self.channel.send(request, payload)
        self._unconfirmed.append(type(request).__name__)

    async def confirm(self, but_last: int = 0) -> None:
        """Wait for the confirmations of what was posted."""
        try:
            while len(self._unconfirmed) > but_last:
                self._take_confirmation(await self.receive())
        except Exception:
            self._missed_an_answer = True
            raise

    async def do(self, request: m.Message) -> None:
        """Send a request, and wait until it is confirmed."""
        self.post(request)
        await self.confirm()

    async def ask(self, request: m.Message, kind: type[T]) -> T:
        """Send a request, and return its answer."""
        self.channel.send(request)
        await self.confirm()
        return self._as(kind, await self.receive())

    async def ask_both(self, first: m.Message, kind: type[T], second: m.Message, second_kind: type[U]) -> tuple[T, U]:
        """Two `ask`s in one round trip. If the first fails, the session ends and the second is not done."""
        await self.confirm()
        self.channel.send(first)
        self.channel.send(second)
        return self._as(kind, await self.receive()), self._as(second_kind, await self.receive())

    async def ask_then_do(self, question: m.Message, kind: type[T], request: m.Message) -> T:
        """`ask` and then `do`, in one round trip. If the first fails, the session ends and the second is not done."""
        await self.confirm()
        self.channel.send(question)
        self.channel.send(request)
        answer = self._as(kind, await self.receive())
        self._unconfirmed.append(type(request).__name__)
        await self.confirm()
        return answer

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
                self._take_confirmation(message)

    def forget_requests(self) -> None:
        """The session is over, and its requests will not be confirmed."""
        self._unconfirmed.clear()
        self.guard = None

    def _take_confirmation(self, message: object) -> None:
        done = self._as(m.Done, message)
        expected = self._unconfirmed.popleft() if self._unconfirmed else "nothing"
        if done.request != expected:
            raise PeerError(f"{self.channel.address} confirmed {done.request} instead of {expected}")

    def _as(self, kind: type[T], message: object) -> T:
        if isinstance(message, Failure):
            raise message.error()
        if not isinstance(message, kind):
            raise PeerError(f"{self.channel.address} answered {type(message).__name__} instead of {kind.__name__}")
        return message


def query(address: str, network: Network, timeout: float) -> m.Status:
    """Ask a receiver for its status, on a connection of its own. This blocks, and disturbs no session."""
    with contextlib.closing(Dialer(address, m.Status | Failure, network)) as channel:
        channel.send(m.Query())
        reply: m.Status | Failure = channel.receive(timeout)
    if isinstance(reply, Failure):
        raise reply.error()
    return reply
