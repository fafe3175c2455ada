"""The first trainer rank's session with one engine: connect, then begin and commit each version on all its ranks."""

import contextlib
import enum
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from fp8sync.bridge.errors import Failure, InputError
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.connection import dial
from fp8sync.bridge.sender.handles import EngineCalls, Located
from fp8sync.bridge.sender.leader.offer import Circumstances, Offers, Trainer
from fp8sync.bridge.sender.leader.pausing import Debt, Pause
from fp8sync.bridge.sender.leader.receivers import Receivers
from fp8sync.bridge.sender.leader.staging import StagingChoice
from fp8sync.bridge.sender.records import Committed, Wiring
from fp8sync.transport.site import Site

_PARTING_SECONDS = 1.0


class Phase(enum.Enum):
    CONNECTING = enum.auto()
    IDLE = enum.auto()  # between updates
    UPDATING = enum.auto()


class Session:
    """Takes one engine through its updates. After any error, `abort`; the next session heals it."""

    def __init__(self, engine: EngineCalls, options: Options, debt: Debt, files: Mapping[str, bytes]) -> None:
        self.token = secrets.token_hex(16)
        self.phase = Phase.CONNECTING
        self.config: bytes | None = None  # the one that the engine planned for
        self.forces_link = options.link is not None
        self._engine = engine
        self._options = options
        self._receivers = Receivers(engine)
        self._pausing = Pause(engine, self._receivers, options, debt)
        self._staging = StagingChoice(options.staged)
        self._files = files  # of this call
        self._calls_may_overlap = False

    @property
    def peers(self) -> list[Peer]:
        return self._receivers.peers

    @property
    def debt(self) -> Debt:
        return self._pausing.debt

    @property
    def gpus(self) -> set[str]:
        return {welcome.site.gpu for welcome in self._receivers.welcomes if welcome.site.gpu}

    @property
    def checks_config(self) -> bool:
        return any(welcome.checks_config for welcome in self._receivers.welcomes)

    async def connect(
        self, trainer: Trainer, patience: float | None, circumstances: Callable[[Located], Circumstances], pulse: Pulse
    ) -> Wiring:
        """With `patience`, the engine is known to be silent, and gets only that long to show a sign of life."""
        options, receivers = self._options, self._receivers
        located = await self._locate(trainer.sites, patience)
        self.forces_link |= located.link is not None
        self._calls_may_overlap = located.calls_may_overlap
        self._pausing.spares_idle_engine = located.skips_idle_pause
        dial(located.addresses, located.secret, options, receivers.peers)
        await receivers.greet(self.token, options.timeout, probe=located.is_probed)
        now = circumstances(located)
        self.config = now.config
        offers = Offers(trainer, receivers.welcomes, options, now)
        plans = await receivers.plan(offers.messages)
        wiring = patiently(lambda: offers.wiring(self.token, plans), pulse)
        self._staging.meet(wiring, trainer.sites)
        self.phase = Phase.IDLE
        return replace(wiring, notes=(*wiring.notes, *located.notes), secret=located.secret)

    async def _locate(self, sites: Sequence[Site], patience: float | None) -> Located:
        found = self._engine.start("locate", self._options.timeout, patience, self._options.in_flight)
        parts = [Located(*part) for part in await self._engine.result(found, patience or 0)]
        for rank, part in zip(self._engine.owners, parts, strict=True):
            # The first rank would dial another engine at such an address, or none.
            if far := [each for each in part.addresses if sites[rank].scope_of(each) != sites[0].scope_of(each)]:
                raise InputError(f"it listens on {far[0]}, which the first trainer rank's machine cannot reach")
        addresses = [address for part in parts for address in part.addresses]
        if not addresses or len(set(addresses)) < len(addresses):
            raise InputError(f"its handle must name each of its receivers once, not {addresses}")
        return parts[0]._replace(addresses=addresses, skips_idle_pause=all(part.skips_idle_pause for part in parts))

    def start_call(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._pausing.start_call()

    def anticipate(self) -> None:
        """An update is about to be prepared. If that fails, a call that this has started outlasts the sync."""
        if self._calls_may_overlap and self._staging.wanted == "no":
            self._pausing.anticipate()

    async def begin(self, *, opens_next: bool = False) -> None:
        """Start an update. The engine still serves. With `opens_next`, nothing else comes before it is opened."""
        self.phase = Phase.UPDATING
        self._receivers.ready = []
        await self._receivers.send_files(self._files)
        await self._pausing.update_record()
        self._receivers.staging = self._staging.wanted
        opens_next &= self._staging.wanted == "no"
        await self._receivers.begin(and_open=opens_next and self._pausing.look_ahead())
        if not self._receivers.are_staged and any(ready.staged for ready in self._receivers.ready):
            self._receivers.staging = "no"  # another of its ranks has no room
            await self._receivers.begin()
        self._pausing.read_record()

    async def open(self) -> None:
        """`begin`, if that is still to do. After this, the receivers take data: in place or, if staged, beside it."""
        if self.phase is not Phase.UPDATING:
            await self.begin(opens_next=True)
        if not self._receivers.are_staged:
            await self._pausing.enter()
        self._staging.note_start()

    async def commit(self, weight_version: int, step: int | None) -> Committed:
        """Every route is sealed. No rank commits before all have finished."""
        self._staging.note_arrival()
        if self._receivers.are_staged:
            await self._pausing.enter()
        version = max(ready.version for ready in self._receivers.ready) + 1
        finished = await self._receivers.finish_and_commit(m.Commit(version, weight_version, step))
        resume_failure = await self._return_to_service()
        seconds = time.perf_counter() - self._pausing.entered_at
        with contextlib.suppress(Exception):  # the next update tries again, and says what is wrong
            await self._pausing.update_record()
        self.phase = Phase.IDLE
        errors: dict[str, float] = {}
        for answer in finished:
            for name, error in answer.errors.items():
                errors[name] = max(error, errors.get(name, 0.0))
        rewritten = list(dict.fromkeys(name for answer in finished for name in answer.rewritten))
        return Committed(version, seconds, errors, rewritten, resume_failure)

    async def _return_to_service(self) -> Failure | None:
        """The version is committed, whatever happens here. Returns why the engine is still paused, if it is."""
        # The commit has freed the engine's threads. The answer to `lend` follows a few milliseconds later.
        self._receivers.stop_watching_loan()
        if not self._calls_may_overlap:
            with contextlib.suppress(Exception):
                await self._receivers.threads_returned()
        try:
            await self._pausing.leave(self._options.timeout)
        except Exception as error:
            return Failure.of(error)
        return None

    async def abort(self) -> bool:
        """End the session, and resume the engine if it is known to be whole. Returns whether it answered."""
        patience = min(_PARTING_SECONDS, self._options.timeout)
        try:
            self._pausing.tell_record()
            statuses = await self._receivers.say_goodbye(patience)
            answered = bool(statuses) and all(statuses)
            if self.phase is Phase.UPDATING and self._receivers.are_whole(statuses):
                with contextlib.suppress(Exception):  # the receivers' record makes the next sync resume it
                    await self._pausing.leave(self._options.timeout if answered else patience)
                    if answered:
                        await self._pausing.update_record()
                    self._pausing.tell_record()
            if answered:  # an in-process engine takes no other call before the last has returned
                await self._engine.settle(patience)
            return answered
        finally:
            self.close()

    def watch_for_return(self) -> None:
        """Have the engine probed from now on, so that the next sync knows at once if it is back."""
        self._engine.start("watch", self._options.timeout)

    def close(self) -> None:
        self._receivers.close()
