"""A small loop that runs many conversations on one thread, each written as an `async def`.

The loop goes in turns. In each, it sleeps until something that a coroutine waits for has news, then resumes them
all. A coroutine that is cancelled is closed, so its `finally` blocks run and may not await. Unlike asyncio's, this
loop polls ZeroMQ sockets directly, and can spin when a fraction of a millisecond counts.
"""

import contextlib
import socket
import time
import types
import weakref
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from fp8sync.bridge.errors import Failure
from fp8sync.transport import channel

K = TypeVar("K")
T = TypeVar("T")
Async = Coroutine[Any, Any, T]
TICK = 0.05  # the longest turn, and so the precision of deadlines


class Wait(NamedTuple):
    """What ends a turn: news on a channel, a future that completes, or the passing of `seconds`."""

    channels: Sequence[channel.End] = ()
    futures: Sequence[Future] = ()
    seconds: float = TICK


@types.coroutine
def next_turn(wait: Wait) -> Generator[Wait, Collection[channel.End], Collection[channel.End]]:
    """Sleep until the next turn, which may also come for another coroutine's sake. Returns the channels with news."""
    return (yield wait)


async def finishes(future: Future, seconds: float) -> bool:
    """Wait up to `seconds` for `future`."""
    deadline = time.monotonic() + seconds
    while not future.done() and time.monotonic() < deadline:
        await next_turn(Wait(futures=[future]))
    return future.done()


async def gather(coroutines: Iterable[Async[T]], failures: dict[int, Failure] | None = None) -> list[T]:
    """Run `coroutines` side by side. The first error cancels the rest, unless errors go to `failures`, by position."""
    running = dict(enumerate(coroutines))
    results: list[Any] = [None] * len(running)
    news: Collection[channel.End] | None = None
    try:
        while True:
            waits = []
            for index, coroutine in list(running.items()):
                try:
                    waits.append(coroutine.send(news))
                except StopIteration as stop:
                    results[index] = stop.value
                    del running[index]
                except Exception as error:
                    if failures is None:
                        raise
                    failures[index] = Failure.of(error)
                    del running[index]
            if not running:
                return results
            news = await next_turn(waits[0] if len(waits) == 1 else _merge(waits))
    finally:
        for coroutine in running.values():
            coroutine.close()


def _merge(waits: list[Wait]) -> Wait:
    channels = [end for wait in waits for end in wait.channels]
    futures = [future for wait in waits for future in wait.futures]
    return Wait(channels, futures, min(wait.seconds for wait in waits))


async def each(coroutines: Mapping[K, Async[T]]) -> tuple[dict[K, T], dict[K, Failure]]:
    """Run `coroutines` side by side. Returns the results and the failures; an error disturbs no other."""
    failed: dict[int, Failure] = {}
    results = await gather(coroutines.values(), failed)
    keys = list(coroutines)
    succeeded = {key: results[index] for index, key in enumerate(keys) if index not in failed}
    return succeeded, {keys[index]: failure for index, failure in failed.items()}


class Loop:
    """Runs one coroutine at a time. `always` is asked in each turn what else to wait for."""

    def __init__(self, always: Callable[[], Wait] = Wait) -> None:
        self._always = always
        self._watched: weakref.WeakSet[Future] = weakref.WeakSet()
        self._bell, self._bell_pull = socket.socketpair()  # through which a future's thread ends a turn
        self._bell.setblocking(False)
        self._bell_pull.setblocking(False)
        self._has_rung = False  # spares most turns a system call

    def run(self, coroutine: Async[T], each_turn: Callable[[], None] = lambda: None) -> T:
        """Run `coroutine` to its end. An error from `each_turn` cancels it."""
        news: Collection[channel.End] | None = None
        with contextlib.closing(coroutine):
            while True:
                try:
                    wait = coroutine.send(news)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                news = self._sleep(_merge([wait, self._always()]))
                each_turn()

    def _sleep(self, wait: Wait) -> Collection[channel.End]:
        for future in wait.futures:
            if future not in self._watched:
                self._watched.add(future)
                future.add_done_callback(self._ring)
        news = channel.wait(wait.channels, wait.seconds, [self._bell.fileno()])
        if self._has_rung:
            self._has_rung = False
            with contextlib.suppress(BlockingIOError):
                self._bell.recv(4096)
        return news

    def _ring(self, _: Future) -> None:
        with contextlib.suppress(OSError):
            self._bell_pull.send(b"\0")
        self._has_rung = True

    def close(self) -> None:
        self._bell.close()
        self._bell_pull.close()
