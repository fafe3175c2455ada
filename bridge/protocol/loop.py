"""Many conversations on one thread, each written as straight-line code and each wait with a deadline.

A talk is a generator. It yields a `Peer` to get its next message, a `Future` to get its result, or a list of
talks to run them side by side and get their results. Unlike asyncio, this may be called from inside an event loop.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from fp8sync.bridge.errors import Failure, PeerError, SyncTimeout
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport import channel
from fp8sync.transport.address import Network
from fp8sync.transport.errors import TransportError

T = TypeVar("T")
Talk = Generator[Any, Any, T]
_TICK = 0.1
_HURRY_SECONDS = 0.05


def background(function: Callable[..., T], *arguments: object) -> "Future[T]":
    """Call on a daemon thread, so that a call that never returns cannot keep the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True, name="fp8sync").start()
    return future


def patiently(work: Callable[[], object], pulse: Pulse) -> None:
    """For work that cannot call `pulse` itself and may outlast a peer's timeout, such as a disk's."""
    future = background(work)
    while not wait([future], _TICK).done:
        pulse()
    future.result()


class Heartbeat:
    """A `Pulse` that calls `beat` at most four times per timeout."""

    def __init__(self, beat: Callable[[], None], timeout: float) -> None:
        self._beat, self._interval, self._last = beat, min(timeout / 4, 1.0), time.monotonic()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last >= self._interval:
            self._last = now
            self._beat()


class Peer:
    """A sender's channel to one receiver."""

    def __init__(self, address: str, network: Network, timeout: float) -> None:
        self.channel, self.timeout = channel.Dialer(address, m.Reply, network), timeout
        self.guard: Future | None = None  # if this call fails, there is no point in waiting on
        self.hurry_until = 0.0

    def hurry(self) -> None:
        """For a moment, poll for answers instead of sleeping, which saves some 0.2 ms on each but takes a core."""
        self.hurry_until = time.monotonic() + _HURRY_SECONDS

    def ask(self, request: m.Message, kind: type[T]) -> Talk[T]:
        self.channel.send(request)
        return (yield from self.expect(kind))

    def do(self, request: m.Message) -> Talk[None]:
        self.channel.send(request)
        yield from self.confirmation(type(request))

    def confirmation(self, request: type) -> Talk[None]:
        done = yield from self.expect(m.Done)
        if done.request != request.__name__:
            raise PeerError(f"{self.channel.address} confirmed {done.request} instead of {request.__name__}")

    def expect(self, kind: type[T]) -> Talk[T]:
        reply = yield self
        if isinstance(reply, Failure):
            raise reply.error()
        if not isinstance(reply, kind):
            raise PeerError(f"{self.channel.address} answered {type(reply).__name__} instead of {kind.__name__}")
        return reply

    def tell(self, message: m.Message) -> None:
        with contextlib.suppress(TransportError):
            self.channel.send(message)

    def require_quiet(self, but: m.Message | None = None) -> bool:
        """Raise if the receiver is gone, or has spoken out of turn. Returns whether it said `but`."""
        while (news := self.channel.take()) is not None:
            if news == but:
                return True
            if isinstance(news, Failure):
                raise news.error()
            if not isinstance(news, m.Alive):
                raise PeerError(f"{self.channel.address} sent {type(news).__name__} out of turn")
        return False


class _Task:
    def __init__(self, talk: Talk[Any], parent: "_Task | None") -> None:
        self.talk, self.parent = talk, parent
        self.children: list[_Task] = []
        self.unfinished = 0
        self.since = 0.0
        self.result: Any = None


class Switchboard:
    """Runs talks. `pulse` is called all along, since every wait here ends by itself."""

    def __init__(self, timeout: float, pulse: Pulse) -> None:
        self._timeout, self._pulse = timeout, pulse
        self._waiting: dict[_Task, Peer | Future] = {}
        self._bell, self._clapper = socket.socketpair()
        self._bell.setblocking(False)

    def run(self, talks: Sequence[Talk[T]]) -> list[T | Exception]:
        """Each talk's result, or the error that ended it. One that fails does not disturb the others."""
        tasks = [_Task(talk, None) for talk in talks]
        try:
            for task in tasks:
                self._advance(task, None)
            while self._waiting:
                self._poll()
                self._pulse()
        finally:
            self._waiting.clear()
        return [task.result for task in tasks]

    def _poll(self) -> None:
        peers = [subject for subject in self._waiting.values() if isinstance(subject, Peer)]
        hurried = max((peer.hurry_until for peer in peers), default=0.0) > time.monotonic()
        seconds = 0 if hurried else min(_TICK, self._timeout / 4)
        ready = channel.wait([peer.channel for peer in peers], seconds, [self._bell.fileno()])
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)
        now = time.monotonic()
        for task, subject in list(self._waiting.items()):
            if task not in self._waiting:
                continue
            if isinstance(subject, Peer):
                self._listen(task, subject, subject.channel in ready, now)
            elif subject.done():
                self._advance(task, subject.exception() or subject.result())
            elif now - task.since > self._timeout + 1:  # the call's own timeout, if it has one, says more
                self._advance(task, SyncTimeout(f"the engine timed out: no answer for {self._timeout:g} s"))

    def _listen(self, task: _Task, peer: Peer, ready: bool, now: float) -> None:
        try:
            message = peer.channel.take() if ready else None
        except TransportError as error:
            message = error
        if isinstance(message, m.Alive):
            task.since = now
        elif message is not None:
            self._advance(task, message)
        elif peer.guard and peer.guard.done() and peer.guard.exception():
            self._advance(task, peer.guard.exception())
        elif now - task.since > peer.timeout:
            self._advance(task, peer.channel.silence(peer.timeout))

    def _advance(self, task: _Task, value: object) -> None:
        self._waiting.pop(task, None)
        try:
            subject = task.talk.throw(value) if isinstance(value, BaseException) else task.talk.send(value)
        except StopIteration as stop:
            return self._end(task, stop.value)
        except Exception as error:
            return self._end(task, error)
        if isinstance(subject, list):
            return self._fork(task, subject)
        task.since, self._waiting[task] = time.monotonic(), subject
        if isinstance(subject, Future):
            subject.add_done_callback(self._ring)

    def _fork(self, task: _Task, talks: list[Talk[Any]]) -> None:
        children = task.children = [_Task(talk, task) for talk in talks]
        task.unfinished = len(children)
        if not children:
            self._advance(task, [])
        for child in children:
            if task.children is children:  # else a sibling has failed already
                self._advance(child, None)

    def _end(self, task: _Task, result: object) -> None:
        task.result = result
        if (parent := task.parent) is None:
            return
        parent.unfinished -= 1
        if isinstance(result, Exception) or not parent.unfinished:
            results = [child.result for child in parent.children]
            self._cancel_children(parent)
            self._advance(parent, result if isinstance(result, Exception) else results)

    def _cancel_children(self, task: _Task) -> None:
        children, task.children = task.children, []
        for child in children:
            self._cancel_children(child)
            self._waiting.pop(child, None)
            child.talk.close()

    def _ring(self, _: Future) -> None:
        with contextlib.suppress(OSError):
            self._clapper.send(b"\0")

    def close(self) -> None:
        self._bell.close()
        self._clapper.close()
