"""A receiver's session: which message may come from whom and when, and what it then does."""

import enum
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError, SyncTimeout
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.engine_thread import Loan
from fp8sync.bridge.receiver.files import Files
from fp8sync.bridge.receiver.relays import Relays
from fp8sync.bridge.receiver.resuming import OwedResume
from fp8sync.bridge.receiver.update import Inflow, Update
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Envelope

log = logging.getLogger("fp8sync")
_TICK = 0.05


class Step(enum.Enum):
    GREETED = enum.auto()  # it waits for the offer
    IDLE = enum.auto()  # between updates
    BEGUN = enum.auto()  # the old version still serves; a staged update's data arrives
    OPEN = enum.auto()  # the sink is being written
    FINISHED = enum.auto()  # only the commit is left

    @property
    def is_writing(self) -> bool:
        return self in (Step.OPEN, Step.FINISHED)


@dataclass
class RankState:
    """What outlasts a session."""

    sink: Sink
    resume: OwedResume
    network: Network
    borrows: bool = False
    progress: Callable[[int, int], None] | None = None
    loan: Loan = field(default_factory=Loan)
    whole: bool = True
    trainer_step: int | None = None
    commits: int = 0

    @property
    def status(self) -> m.Status:
        dummy = self.sink.starts_on_dummy_weights and not self.sink.version
        return m.Status(self.sink.version, self.whole, dummy, self.trainer_step)


class ReceiverSession:
    """One trainer's use of this rank. `stand_by` is called during waits, and raises if the trainer has left."""

    def __init__(self, state: RankState, hello: m.Hello, leader: bytes, pulse: Pulse, stand_by: Pulse) -> None:
        self.token = hello.session
        self.timeout = hello.timeout
        self.ranks = {leader: 0}  # the trainer's ranks, by ZeroMQ peer
        self.step = Step.GREETED
        self.pulse = pulse
        self.heard = time.monotonic()
        self.relays = Relays(state.network, stand_by)
        self._state = state
        self._sink = state.sink
        self._leader = leader
        self._stand_by = stand_by
        self._files = Files()
        self._planned: Update | None = None
        self._update_name = ""
        self._may_open_idle = False  # by the last answer to `Begin`
        state.loan.expect(hello.loan)

    def handle(self, envelope: Envelope) -> m.Message | None:
        """Act on a message, if its rule allows it now. Returns the reply, unless that comes later."""
        name = type(envelope.message).__name__
        rule = RULES.get(type(envelope.message))
        from_leader = envelope.peer == self._leader
        if rule is None or self.step not in rule.during or (rule.sender is Sender.FIRST_RANK and not from_leader):
            raise PeerError(f"{name} came out of turn")
        reply = rule.handler(self, envelope)
        return None if rule.answers_later else reply or m.Done(name)

    def close(self) -> None:
        cleanups = [self.relays.close, self._planned.close] if self._planned else []
        if self.step.is_writing:
            cleanups.append(self._sink.abort)
        for cleanup in cleanups:
            try:
                cleanup()
            except Exception:
                log.exception("could not clean up after the session")
        self._state.loan.release()

    @property
    def _update(self) -> Update:
        assert self._planned is not None
        return self._planned

    def _inflow(self, envelope: Envelope) -> Inflow:
        rank = self.ranks[envelope.peer]
        if rank not in self._update.inflows:
            raise PeerError(f"trainer rank {rank} has no part in the plan")
        return self._update.inflows[rank]

    def _borrow_thread(self) -> None:
        began = time.monotonic()
        while self._state.borrows and not self._state.loan.arrived(_TICK):
            self._stand_by()
            if time.monotonic() - began > self.timeout:
                raise SyncTimeout(f"the engine's thread stayed busy for {self.timeout:g} s")

    def plan(self, envelope: Envelope) -> m.Planned:
        offer: m.Offer = envelope.message
        patiently(lambda: offer.catalog.validate(len(offer.links)), self.pulse)
        notes = patiently(lambda: self._sink.meet(offer.trainer), self.pulse)
        self._sink.see_offer(offer)
        self._borrow_thread()
        offered = [entry.spec for entry in offer.catalog.entries]
        layout = patiently(lambda: self._sink.layout(offered, self.pulse), self.pulse)
        self._state.loan.release()
        self._planned = patiently(lambda: Update(offer, layout, self._sink, self.pulse), self.pulse)
        patiently(lambda: kernels.warm_up(layout.device), self.pulse)
        self._planned.add_group_end(self.timeout, self._stand_by)
        self.step = Step.IDLE
        return self._planned.summary(notes)

    def join(self, envelope: Envelope) -> m.Wanted:
        return m.Wanted(self._inflow(envelope).pieces, self._update.window)

    def attach(self, envelope: Envelope) -> None:
        self._inflow(envelope).attach(envelope.message)

    def unmap(self, envelope: Envelope) -> None:
        self._inflow(envelope).unmap(envelope.message)

    def take_seat(self, envelope: Envelope) -> None:
        self._update.take_seat(envelope.message.seat)

    def take_scales(self, envelope: Envelope) -> None:
        self._inflow(envelope)
        self._update.comparison.take(self.ranks[envelope.peer], envelope.message.values)

    def take_file(self, envelope: Envelope) -> None:
        self._files.take(envelope.message)

    def begin(self, envelope: Envelope) -> m.Ready:
        message: m.Begin = envelope.message
        self._update.comparison.require_equal()
        self._files.select(message)
        self.step = Step.BEGUN
        self.relays.reset()
        self._state.loan.expect(message.loan)
        self._update_name = message.loan
        # One that serves nothing now, or whose writes do not disturb it, gains nothing by a stage.
        is_in_service = self._sink.in_place and self._state.whole and not self._state.status.dummy
        self._update.reset(message.staging if is_in_service or message.staging == "yes" else "no")
        ready = m.Ready(
            version=self._sink.version,
            whole=self._state.whole,
            owes_resume=self._state.resume.is_owed,
            resumed_itself=self._state.resume.is_paid,
            staged=self._update.is_staged,
            idle=self._sink.is_idle(),
            loan_is_over=self._state.loan.is_over(message.loan),
        )
        self._may_open_idle = ready.idle and not ready.loan_is_over
        return ready

    def report_steps(self, envelope: Envelope) -> m.Drained:
        return m.Drained(self._sink.steps())

    def open(self, envelope: Envelope) -> m.Opened:
        if envelope.message.if_idle and not self._hold_if_idle():
            return m.Opened(False)
        self._state.resume.has_pause_landed = True
        self._borrow_thread()
        self._update.require_stage_complete()
        self._sink.update_name = self._update_name
        self._sink.begin(self._files.current, self.pulse)
        self.step = Step.OPEN
        if self._sink.in_place:
            self._state.whole = False
        if self._update.builds_on_last:
            self._sink.recall(self.pulse)
        self._update.open()
        return m.Opened(True)

    def _hold_if_idle(self) -> bool:
        """Only with the engine's thread in hand is it certain that there is no work."""
        if self._may_open_idle:
            self._borrow_thread()
        if not (self._may_open_idle and self._sink.is_idle()):
            self._state.loan.release()
            return False
        self._sink.hold_idle()
        return True

    def take_data(self, envelope: Envelope) -> None:
        inflow = self._inflow(envelope)
        inflow.take(envelope.message, envelope.attachment)
        self.relays.hand_on(inflow, envelope.message, envelope.attachment)
        self._show_progress(envelope.message)

    def take_relayed(self, envelope: Envelope) -> m.Matches:
        """From another receiver, which is no rank of the session."""
        is_taken = self.step in _TAKES_DATA and self.relays.take(envelope)
        if is_taken:
            self._show_progress(envelope.message.data)
        return m.Matches(is_taken)

    def _show_progress(self, data: object) -> None:
        if self._state.progress and isinstance(data, m.Bucket):
            self._state.progress(*self._update.progress)

    def relay(self, envelope: Envelope) -> None:
        self.relays.set_up(self._inflow(envelope), envelope.message)

    def await_relay(self, envelope: Envelope) -> None:
        self.relays.await_peer(self._inflow(envelope), envelope.peer, envelope.message.patience)

    def compare_basis(self, envelope: Envelope) -> m.Matches:
        return m.Matches(self._inflow(envelope).holds(envelope.message.digests))

    def exchange(self, envelope: Envelope) -> None:
        self._update.exchange()

    def seal(self, envelope: Envelope) -> m.Matches:
        return m.Matches(self._inflow(envelope).seal(envelope.message))

    def finish(self, envelope: Envelope) -> m.Finished:
        errors = self._update.convert()
        self._sink.finish(self.pulse)
        kernels.synchronize(self._sink.device)
        rewritten = self._update.find_rewritten()
        self._update.let_go()
        self._update.comparison.forget()
        self.step = Step.FINISHED
        return m.Finished(errors, rewritten)

    def commit(self, envelope: Envelope) -> None:
        message: m.Commit = envelope.message
        if message.version <= self._sink.version:
            raise PeerError(f"version {message.version} cannot follow version {self._sink.version}")
        self._sink.weight_version = message.weight_version
        self._sink.commit(message.version)
        self.step = Step.IDLE
        self._state.trainer_step = message.step
        self._state.whole = True
        self._state.commits += 1
        self._state.loan.release()
        log.info("committed version %d", message.version)


class Sender(enum.Enum):
    FIRST_RANK = "first rank"
    EACH_RANK = "each rank"


class Rule(NamedTuple):
    sender: Sender
    during: Collection[Step]
    handler: Callable[[ReceiverSession, Envelope], Any]  # returns the reply, or None for `Done`
    answers_later: bool = False


_FIRST, _EACH = Sender.FIRST_RANK, Sender.EACH_RANK
_TAKES_DATA = {Step.BEGUN, Step.OPEN}

# The server itself answers `Query`, `Hello`, `Goodbye`, `Pausing` and `Relayed`, which need no rank in a session.
RULES: dict[type, Rule] = {
    m.Offer: Rule(_FIRST, {Step.GREETED}, ReceiverSession.plan),
    m.Join: Rule(_EACH, {Step.IDLE}, ReceiverSession.join),
    m.Attach: Rule(_EACH, {Step.IDLE}, ReceiverSession.attach),
    m.Scales: Rule(_EACH, {Step.IDLE}, ReceiverSession.take_scales),
    m.Unmap: Rule(_EACH, {Step.IDLE, Step.BEGUN}, ReceiverSession.unmap),
    m.TakeSeat: Rule(_FIRST, {Step.IDLE, *_TAKES_DATA}, ReceiverSession.take_seat),
    m.File: Rule(_FIRST, {Step.IDLE}, ReceiverSession.take_file),
    m.Begin: Rule(_FIRST, {Step.IDLE, Step.BEGUN}, ReceiverSession.begin),
    m.Draining: Rule(_FIRST, {Step.BEGUN}, ReceiverSession.report_steps),
    m.Open: Rule(_FIRST, {Step.BEGUN}, ReceiverSession.open),
    m.Basis: Rule(_EACH, _TAKES_DATA, ReceiverSession.compare_basis),
    m.Grant: Rule(_EACH, _TAKES_DATA, ReceiverSession.take_data),
    m.Bucket: Rule(_EACH, _TAKES_DATA, ReceiverSession.take_data),
    m.Patch: Rule(_EACH, _TAKES_DATA, ReceiverSession.take_data),
    m.Relay: Rule(_EACH, _TAKES_DATA, ReceiverSession.relay),
    m.AwaitRelay: Rule(_EACH, _TAKES_DATA, ReceiverSession.await_relay, answers_later=True),
    m.Exchange: Rule(_FIRST, _TAKES_DATA, ReceiverSession.exchange),
    m.Seal: Rule(_EACH, _TAKES_DATA, ReceiverSession.seal),
    m.Finish: Rule(_FIRST, {Step.OPEN}, ReceiverSession.finish),
    m.Commit: Rule(_FIRST, {Step.FINISHED}, ReceiverSession.commit),
}
