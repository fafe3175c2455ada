"""Who takes an engine out of service for an update, and how. Its pause state is left as it was found."""

import enum
import time
from concurrent.futures import Future

from fp8sync.bridge.errors import SyncTimeout
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import finishes
from fp8sync.bridge.sender.handles import EngineCalls
from fp8sync.bridge.sender.leader.receivers import Receivers

_UNCOUNTED_TIMEOUTS = 10  # how long requests may take to end in an engine that answers, but cannot count its steps
_FRESH_SECONDS = 0.1  # how long an answer of `is_running` is taken to hold


class Debt(enum.Enum):
    """Whether fp8sync owes the engine a resume. The receivers keep a record too, for a later trainer."""

    NONE = enum.auto()
    OWED = enum.auto()
    PAID_UNTOLD = enum.auto()  # the engine was resumed, but its receivers may still have the debt on record


class Pause:
    """Takes an engine out of service for each write, and puts it back. It lifts no pause that someone else has set.

    With `pause="caller"`, it only has the caches cleared.
    """

    def __init__(self, engine: EngineCalls, receivers: Receivers, options: Options, debt: Debt) -> None:
        self.debt = debt
        self.entered_at = 0.0  # when the engine went out of service
        self.spares_idle_engine = False  # whether the engine's own guard can hold requests back, in place of a pause
        self._engine = engine
        self._receivers = receivers
        self._options = options
        self._is_ours = options.pause == "bridge"
        self._was_idle: bool | None = None  # in the last update, if there was one
        self._look: Future | None = None  # a call of `is_running`, until its answer is taken
        self._looked_at = 0.0

    def start_call(self) -> None:
        """The caller may have paused or resumed the engine since the last one."""
        self._look = None

    def anticipate(self) -> None:
        """Start the call that `enter` is likely to need. Its milliseconds pass while the trainer prepares."""
        if self._was_idle:
            self._receivers.lend_early()
        elif self._is_ours and (self._was_idle is False or not self.spares_idle_engine):
            self._ask_whether_running()

    def look_ahead(self) -> bool:
        """`enter` follows right after the `Begin`. Returns whether it will first try to do without a pause."""
        if self._is_ours and not self.spares_idle_engine:
            self._ask_whether_running()  # the engine answers while its receivers do
        return self.spares_idle_engine

    async def enter(self) -> None:
        """Take the engine out of service, and open its receivers."""
        if self._receivers.are_staged:  # to decline an `Open` is to begin again, which would lose what has arrived
            self._was_idle = None
        elif self.spares_idle_engine:
            self._receivers.staging = "no"
            self._was_idle = await self._receivers.open_if_idle()
        if self._was_idle:
            self.entered_at = self._receivers.lent_at
        else:
            await self._pause()
            await self._receivers.open()

    async def leave(self, timeout: float) -> None:
        """The engine is whole: put it back in service, if that is owed."""
        if self.debt is Debt.OWED:
            await self._engine.call("resume", timeout)
            self.debt = Debt.PAID_UNTOLD

    async def _pause(self) -> None:
        if not self._is_ours:
            self.entered_at = time.perf_counter()
            await self._engine.call("clear_caches", self._options.timeout)
            return
        running = await self._is_running()
        if running:  # the record comes first, so that a trainer which dies at any moment leaves no pause without one
            self.debt = Debt.OWED
            await self._receivers.ask_all(m.Pausing(owed=True))
        self.entered_at = time.perf_counter()
        in_flight = self._options.in_flight
        drains = running and in_flight == "wait"
        pausing = self._engine.start("pause", running, in_flight, m.MAX_TIMEOUT if drains else self._options.timeout)
        await (self._drain if drains else self._engine.result)(pausing)

    def _ask_whether_running(self) -> Future:
        if self._look is None or time.monotonic() - self._looked_at > _FRESH_SECONDS:
            self._looked_at = time.monotonic()
            self._look = self._engine.start("is_running", self._options.timeout)
        return self._look

    async def _is_running(self) -> bool:
        look = self._ask_whether_running()
        self._look = None
        return any(await self._engine.result(look))

    async def _drain(self, pausing: Future) -> None:
        """Running requests may take longer than the timeout. Wait for as long as the engine shows progress."""
        timeout = self._options.timeout
        steps: list[int | None] = []
        moved_at = time.monotonic()
        while not await finishes(pausing, timeout / 2):
            await self._is_running()  # times out if the engine is frozen
            before, steps = steps, [answer.steps for answer in await self._receivers.ask_all(m.Draining())]
            limit = timeout if any(count is not None for count in steps) else timeout * _UNCOUNTED_TIMEOUTS
            if steps != before:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > limit:
                raise SyncTimeout(f"the engine timed out: its requests have shown no progress for {limit:g} s")
        pausing.result()

    def read_record(self) -> None:
        """After `Begin`: take over the debt that the receivers have on record."""
        ready = self._receivers.ready
        is_owed = any(answer.owes_resume for answer in ready) and not any(answer.resumed_itself for answer in ready)
        self.debt = Debt.OWED if is_owed and self._is_ours else Debt.NONE

    async def update_record(self) -> None:
        """After `leave`, tell the receivers."""
        if self.debt is Debt.PAID_UNTOLD:
            await self._receivers.ask_all(m.Pausing(owed=False))
            self.debt = Debt.NONE

    def tell_record(self) -> None:
        """As `update_record`, to receivers that may not answer. They would else lift a pause that is not ours."""
        if self.debt is Debt.PAID_UNTOLD:
            for peer in self._receivers.peers:
                peer.tell(m.Pausing(owed=False))
