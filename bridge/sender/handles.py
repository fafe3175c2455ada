"""Calling the user's engine handles. Each is called by the rank that was given it, at the first rank's request."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from fp8sync.bridge import links
from fp8sync.bridge.errors import Failure, InputError, PeerError, SyncTimeout
from fp8sync.bridge.interfaces import Engine, InFlight
from fp8sync.bridge.protocol.loop import finishes, gather
from fp8sync.bridge.sender.records import Listing
from fp8sync.bridge.threads import background
from fp8sync.transport.address import Network

_PROBE_TIMEOUT = 5.0
_PROBE_INTERVAL = 0.5
_LATE_RESUME_TIMEOUT = 60.0


class Located(NamedTuple):
    """An engine's receivers, and the settings that its handle has once they are found."""

    addresses: list[str]
    link: str | None
    networked: bool
    skips_idle_pause: bool
    calls_may_overlap: bool
    secret: str | None = None
    notes: Sequence[str] = ()
    is_probed: bool = False
    wants_patches: bool = False  # in the syncs that the probe stands for


class Handle:
    """One handle on the rank that owns it. Its methods block."""

    def __init__(self, engine: Engine, listing: Listing, network: Network) -> None:
        self.engine = engine
        self.listing = listing
        self._network = network
        self._probe: Future | None = None
        self._probe_now = threading.Event()
        self._probe_error = "no answer"
        self._closed = False
        self._continues = False  # `in_flight="continue"` was asked for, and the engine has agreed
        self._pauses_under_way = 0
        self._is_resumed = True  # the last of `pause` and `resume` to be called was `resume`
        self._late_resume = threading.Lock()  # held while a pause that landed late is undone

    def locate(self, timeout: float, patience: float | None, in_flight: InFlight = "keep") -> Located:
        """With `patience`, the engine is known to be silent: wait only that long for a sign of life."""
        engine = self.engine
        if patience is not None:
            self.watch(timeout)
            self._probe_now.set()
            if self._probe and not wait([self._probe], patience).done:
                raise SyncTimeout(f"timed out waiting for it to come back: {self._probe_error}")
            self._probe = None
        addresses = list(engine.locate(self._network, timeout))
        obstacle = engine.why_not_continue() if in_flight == "continue" else None
        self._continues = in_flight == "continue" and obstacle is None
        notes = [f'in_flight="continue" acts as "keep", so running requests are recomputed: {obstacle}']
        return Located(
            addresses,
            engine.link,
            bool(engine.networked),
            bool(engine.skips_idle_pause),
            bool(engine.calls_may_overlap),
            engine.secret,
            notes if obstacle else [],
            engine._probing is not None,
            engine._probing is not None and engine._probing.wants_patches,
        )

    def is_running(self, timeout: float) -> bool:
        """An engine counts as running while a late pause is under way, since that will be undone."""
        with self._late_resume:
            is_late = self._pauses_under_way > 0 and self._is_resumed
        return is_late or bool(self.engine.is_running(timeout))

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        if in_flight == "continue" and not self._continues:
            in_flight = "keep"
        with self._late_resume:
            self._pauses_under_way += running
            self._is_resumed &= not running
        try:
            self.engine.pause(running, in_flight, timeout)
        finally:
            with self._late_resume:
                self._pauses_under_way -= running
                if running and self._is_resumed:  # the sync gave up, and its resume has overtaken this pause
                    self.engine.resume(min(timeout, _LATE_RESUME_TIMEOUT))

    def clear_caches(self, timeout: float) -> None:
        if not self._continues:
            self.engine.clear_caches(timeout)

    def lend(self, loan: str) -> None:
        if self._continues:
            self.engine.lend_continuing(loan)
        else:
            self.engine.lend(loan)

    def resume(self, timeout: float) -> None:
        self._is_resumed = True
        self.engine.resume(timeout)

    def watch(self, timeout: float) -> None:
        """Probe the engine until it answers. An in-process one is not, since it takes no call between syncs."""
        if self._probe is None and not self.engine.in_process:
            self._probe = background(self._probe_until_answered, min(timeout, _PROBE_TIMEOUT))

    def _probe_until_answered(self, timeout: float) -> None:
        """Goes on between syncs, so that none has to wait for it."""
        while not self._closed:
            self._probe_now.clear()
            try:
                return self.engine.probe(self._network, timeout)
            except Exception as error:
                failure = Failure.of(error)
            if not isinstance(failure.error(), PeerError):  # it has answered, and connecting will say what
                return None
            self._probe_error = failure.message
            self._probe_now.wait(_PROBE_INTERVAL)
        return None

    def close(self) -> None:
        self._closed = True
        self._probe_now.set()


class Handles:
    """The handles that this rank was given, by the names that all ranks know them by."""

    def __init__(self, rank: int, ranks: int, network: Network, host: str | None) -> None:
        self._rank = rank
        self._ranks = ranks
        self._network = network if host is None else replace(network, host=host)
        self._handles: dict[str, Handle] = {}
        self._serials = itertools.count()

    @property
    def listings(self) -> list[Listing]:
        return [handle.listing for handle in self._handles.values()]

    @property
    def engines(self) -> list[Engine]:
        return [handle.engine for handle in self._handles.values()]

    def add(self, engine: Engine) -> None:
        require_engine(engine)
        engine.take_place(self._rank, self._ranks)
        name = engine.part_of or engine.name
        if engine.in_process and not engine.part_of and self._ranks > 1:
            name = f"{name} on rank {self._rank}"
        if name in self._handles:
            raise InputError(f"{engine.name} is given twice")
        shares_process = engine.in_process and engine.generates
        listing = Listing(name, next(self._serials), engine.in_process, engine.parts, shares_process)
        self._handles[name] = Handle(engine, listing, self._network)

    def known_name(self, name: str) -> str:
        """The name that all ranks know one of this rank's handles by. Any other name stays as it is."""
        return next((known for known, handle in self._handles.items() if name == handle.engine.name), name)

    def remove(self, name: str) -> str | None:
        """Returns the name that all ranks know it by, if this rank had it."""
        known = self.known_name(name)
        if known not in self._handles:
            return None
        self._handles.pop(known).close()
        return known

    def serve(self, request: Sequence[Any]) -> Future:
        """Start one call: an engine's name, a method of its `Handle`, and the arguments."""
        name, method, *arguments = request
        return background(lambda: getattr(self._handles[name], method)(*arguments))

    def close(self) -> None:
        for handle in self._handles.values():
            handle.close()


def require_engine(engine: object) -> None:
    if not isinstance(engine, Engine):
        raise InputError(f"{engine!r} is not an engine: pass VllmServer(url), Remote(address) or the like")
    if engine.link is not None:
        links.named(engine.link)


class EngineCalls:
    """The first rank's calls on one engine. Each goes to all of its `owners`, which are mostly just one rank."""

    def __init__(
        self, name: str, owners: Sequence[int], request: Callable[[int, Sequence[Any]], Future], timeout: float
    ) -> None:
        self._name = name
        self.owners = owners
        self._request = request
        self._timeout = timeout
        self._started: list[Future] = []

    def start(self, method: str, *arguments: object) -> Future:
        """The future gives each owner's result, or the first error."""
        parts = [self._request(rank, (self._name, method, *arguments)) for rank in self.owners]
        self._started = [*(future for future in self._started if not future.done()), *parts]
        return _all_of(parts)

    async def call(self, method: str, *arguments: object) -> list[Any]:
        return await self.result(self.start(method, *arguments))

    async def result(self, future: Future, more_seconds: float = 0.0) -> list[Any]:
        if not await finishes(future, self._timeout + more_seconds + 1):  # its own timeout, if it has one, says more
            raise SyncTimeout(f"the engine timed out: no answer for {self._timeout:g} s")
        return list(future.result())

    async def settle(self, seconds: float) -> None:
        """Wait up to `seconds` for the calls that are still under way."""
        await gather(finishes(future, seconds) for future in self._started)


def _all_of(parts: list[Future]) -> Future:
    whole: Future = Future()
    lock = threading.Lock()

    def finish(part: Future) -> None:
        with lock:
            if whole.done():
                return
            if error := part.exception():
                whole.set_exception(error)
            elif all(other.done() and not other.exception() for other in parts):
                whole.set_result([other.result() for other in parts])

    for part in parts:
        part.add_done_callback(finish)
    return whole
