"""Who takes an engine out of service for an update, and how. Its pause state is left as it was found."""

import enum
import time
from collections.abc import Sequence
from concurrent.futures import Future

from fp8sync.bridge.errors import SyncTimeout
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import finishes, gather
from fp8sync.bridge.sender.handles import EngineCalls
from fp8sync.bridge.sender.receivers import Receivers

_UNCOUNTED_TIMEOUTS = 10  # how long requests may take to end in an engine that answers, but cannot count its steps
_FRESH_SECONDS = 0.1  # how long an answer of `is_running` is taken to hold


class Debt(enum.Enum):
    """Whether fp8sync owes the engine a resume. The receivers keep a record too, for a later trainer."""

    NONE = enum.auto()
    OWED = enum.auto()
    PAID_UNTOLD = enum.auto()  # the engine was resumed, but its receivers may still have the debt on record


class PausePolicy:
    """One session's way into and out of each write."""

    def __init__(self, engine: EngineCalls, receivers: Receivers, options: Options, debt: Debt) -> None:
        self.debt = debt
        self.entered_at = 0.0  # when the engine went out of service
        self._engine = engine
        self._receivers = receivers
        self._options = options

    def start_call(self) -> None:
        """The caller may have paused or resumed the engine since the last one."""

    def anticipate(self) -> None:
        """An update is about to be prepared. Waits for nothing, and need not be followed by `begin`."""

    def look_ahead(self) -> None:
        """`begin` and `enter` follow with nothing between them."""

    async def begin(self) -> list[m.Ready]:
        """Start an update, while the engine still serves."""
        return await self._receivers.begin()

    async def enter(self, ready: Sequence[m.Ready]) -> None:
        """Take the engine out of service and open its receivers. `ready` is what `begin` returned."""
        raise NotImplementedError

    async def leave(self, timeout: float) -> None:
        """The engine is whole: put it back in service, if it was taken out."""

    async def update_record(self) -> None:
        """After `leave`, tell the receivers."""

    def tell_record(self) -> None:
        """As `update_record`, to receivers that may not answer. They would else lift a pause that is not ours."""
        if self.debt is Debt.PAID_UNTOLD:
            for peer in self._receivers.peers:
                peer.tell(m.Pausing(owed=False))


class External(PausePolicy):
    """The caller pauses, sleeps and resumes."""

    async def enter(self, ready: Sequence[m.Ready]) -> None:
        self.entered_at = time.perf_counter()
        await self._engine.call("clear_caches", self._options.timeout)
        await self._receivers.open()


class Managed(PausePolicy):
    """The bridge pauses a running engine and resumes it. It does not lift a pause that someone else has set."""

    _early_look: Future | None = None  # a call of `is_running`, until `enter` takes its answer
    _looked_at = 0.0

    def start_call(self) -> None:
        self._early_look = None

    def anticipate(self) -> None:
        """The engine answers while the trainer prepares."""
        if not self._options.staged:
            self._look()

    def look_ahead(self) -> None:
        """The engine answers while its receivers do, if it has not been asked yet."""
        self._look()

    def _look(self) -> Future:
        if self._early_look is None or time.monotonic() - self._looked_at > _FRESH_SECONDS:
            self._looked_at = time.monotonic()
            self._early_look = self._engine.start("is_running", self._options.timeout)
        return self._early_look

    async def begin(self) -> list[m.Ready]:
        await self.update_record()
        ready = await self._receivers.begin()
        is_owed = any(answer.owes_resume for answer in ready) and not any(answer.resumed_itself for answer in ready)
        self.debt = Debt.OWED if is_owed else Debt.NONE
        return ready

    async def enter(self, ready: Sequence[m.Ready]) -> None:
        running = await self._is_running()
        if running:
            await self._announce_pause()
        self.entered_at = time.perf_counter()
        in_flight = self._options.in_flight
        drains = running and in_flight == "wait"
        timeout = m.MAX_TIMEOUT if drains else self._options.timeout
        pausing = self._engine.start("pause", running, in_flight, timeout)
        await (self._drain if drains else self._engine.result)(pausing)
        await self._receivers.open()

    async def _is_running(self) -> bool:
        look = self._look()
        self._early_look = None
        return any(await self._engine.result(look))

    async def _announce_pause(self) -> None:
        """The record comes first, so that a trainer which dies at any moment leaves no pause without one."""
        self.debt = Debt.OWED
        await self._receivers.all_do(m.Pausing(owed=True))

    async def _drain(self, pausing: Future) -> None:
        """Running requests may take longer than the timeout. Wait for as long as the engine shows progress."""
        timeout = self._options.timeout
        steps: list[int | None] = []
        moved_at = time.monotonic()
        while not await finishes(pausing, timeout / 2):
            await self._is_running()  # times out if the engine is frozen
            before, steps = steps, await self._count_steps()
            limit = timeout if any(count is not None for count in steps) else timeout * _UNCOUNTED_TIMEOUTS
            if steps != before:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > limit:
                raise SyncTimeout(f"the engine timed out: its requests have shown no progress for {limit:g} s")
        pausing.result()

    async def _count_steps(self) -> list[int | None]:
        answers = await gather(peer.ask(m.Draining(), m.Drained) for peer in self._receivers.peers)
        return [answer.steps for answer in answers]

    async def leave(self, timeout: float) -> None:
        if self.debt is not Debt.OWED:
            return
        await self._engine.call("resume", timeout)
        self.debt = Debt.PAID_UNTOLD

    async def update_record(self) -> None:
        if self.debt is not Debt.PAID_UNTOLD:
            return
        await self._receivers.all_do(m.Pausing(owed=False))
        self.debt = Debt.NONE


class _UnlessIdle(PausePolicy):
    """An engine with no work needs no pause: its own guard holds back the requests that come.

    It goes before another policy, which serves an engine that has work.
    """

    _was_idle: bool | None = None  # in the last update, if there was one

    def anticipate(self) -> None:
        """The call that borrows an engine's thread takes milliseconds, which pass while the trainer prepares."""
        if self._was_idle:
            self.entered_at = time.perf_counter()
            self._receivers.lend_early()
        elif self._was_idle is False:
            super().anticipate()

    def look_ahead(self) -> None:
        """An idle engine is not asked whether it runs."""
        self._receivers.open_behind_begin()

    async def enter(self, ready: Sequence[m.Ready]) -> None:
        if self._receivers.is_lent_early and not all(answer.idle and not answer.loan_is_over for answer in ready):
            ready = await self._receivers.begin()  # the early loan is of no use, and this ends it on all ranks
        self._was_idle = all(answer.idle for answer in ready) and await self._open_without_a_pause()
        if not self._was_idle:
            await super().enter(ready)

    async def _open_without_a_pause(self) -> bool:
        """Returns False, with nothing changed, if work has come since `begin`."""
        if not self._receivers.is_lent_early:
            self.entered_at = time.perf_counter()
        if await self._receivers.open_if_idle():
            return True
        await self._receivers.begin()  # the loan has ended
        return False


class IdleOrManaged(_UnlessIdle, Managed):
    """The bridge pauses an engine only if it has work."""


class IdleOrExternal(_UnlessIdle, External):
    """The caller has paused the engine. If it has no work either, it can lend its threads early."""


def policy_for(options: Options, skips_idle_pause: bool) -> type[PausePolicy]:
    looks_for_idleness = skips_idle_pause and not options.staged
    if options.pause == "caller":
        return IdleOrExternal if looks_for_idleness else External
    return IdleOrManaged if looks_for_idleness else Managed
