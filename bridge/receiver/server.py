"""The receiving side of one rollout rank: sessions, and the steps of an update."""

import enum
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, PeerError, SyncTimeout
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Heartbeat
from fp8sync.bridge.receiver.engine_thread import Loan
from fp8sync.bridge.receiver.update import Inflow, Intake
from fp8sync.transport import site
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Envelope, Listener
from fp8sync.transport.errors import TransportError

log = logging.getLogger("fp8sync")
_TICK = 0.05


class _Step(enum.Enum):
    GREETED = enum.auto()
    IDLE = enum.auto()
    BEGUN = enum.auto()
    OPEN = enum.auto()
    FINISHED = enum.auto()


@dataclass
class _Session:
    hello: m.Hello
    leader: bytes
    ranks: dict[bytes, int]
    pulse: Pulse
    step: _Step = _Step.GREETED
    intake: Intake | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    heard: float = field(default_factory=time.monotonic)


class Receiver:
    """Listens on `address` and fills `sink`. Use `serve()`, or `start()` (or `with`) for a thread of its own.

    One session runs at a time, and the newest wins. Any error ends the session and leaves the receiver ready for
    the next. With `borrows`, the sink is touched only while the engine's thread is parked in `lend`.
    """

    def __init__(
        self,
        sink: Sink,
        address: str = "tcp://127.0.0.1:0",
        *,
        network: Network | None = None,
        borrows: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.sink, self.commits = sink, 0
        self._progress = progress
        self._whole, self._owes_resume = True, False
        self._loan, self._borrows = Loan(), borrows
        self._session: _Session | None = None
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._serving = False
        try:
            self._listener = Listener(address, m.Request, network or Network())
        except TransportError as error:
            raise Failure.of(error).error() from None
        self.address = self._listener.address

    @property
    def status(self) -> m.Status:
        dummy = self.sink.starts_on_dummy_weights and not self.sink.version
        return m.Status(self.sink.version, self._whole, dummy)

    def lend(self, loan: str) -> None:
        """Park the engine's thread until the step that `loan` names is over. Never raises, and always returns."""
        if self.sink.device.type == "cuda":
            torch.cuda.synchronize(self.sink.device)
        self._loan.lend(loan)

    def start(self) -> Self:
        self._thread = threading.Thread(target=self.serve, daemon=True, name="fp8sync-receiver")
        self._thread.start()
        return self

    def serve(self, versions: int | None = None) -> None:
        """Until `close()`, or until this many versions have been committed."""
        device, self._serving = self.sink.device, True
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
                while not self._stop.is_set() and (versions is None or self.commits < versions):
                    self._turn()
        finally:
            self._end(Failure("PeerError", "the receiver has shut down"))
            self._listener.close()

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(self._session.hello.timeout if self._session else 10)
        elif not self._serving:
            self._listener.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _turn(self) -> None:
        envelope = self._listener.receive(_TICK)
        try:
            if envelope is not None:
                self._answer(envelope)
            if self._session and (envelope is None or envelope.peer not in self._session.ranks):
                self._watch()
        except Exception as error:
            self._end(Failure.of(error))

    def _answer(self, envelope: Envelope) -> None:
        peer, message, payload = envelope
        session = self._session
        if isinstance(message, m.Join) and session and message.session == session.hello.session:
            session.ranks[peer] = message.rank
        reply: object
        if isinstance(message, m.Query):
            reply = self.status
        elif isinstance(message, m.Hello):
            reply = self._greet(peer, message)
        elif session and peer in session.ranks:
            if isinstance(message, TransportError):
                raise message
            reply = self._step(session, peer, message, payload)
            session.heard = time.monotonic()
            if not isinstance(message, m.Alive):
                session.pulse()
        elif isinstance(message, m.Goodbye):
            reply = self.status
        elif isinstance(message, TransportError):
            reply = Failure.of(message)
        else:
            reply = None if isinstance(message, m.Alive) else Failure("PeerError", "this sender's session is over")
        if reply is not None:
            self._listener.send(peer, reply)

    def _greet(self, peer: bytes, hello: m.Hello) -> m.Welcome:
        self._end(Failure("PeerError", "another sender has taken over this receiver"))
        self._session = _Session(hello, peer, {peer: 0}, Heartbeat(lambda: self._tell_all(m.Alive()), hello.timeout))
        self._loan.expect(hello.loan)
        return m.Welcome(site.here(self.sink.device), self.sink.keeps_files, m.FEATURES)

    def _step(self, session: _Session, peer: bytes, message: m.Message, payload: memoryview | None) -> object:
        """The reply to one message of a session."""
        leading, step, intake = peer == session.leader, session.step, session.intake
        match message:
            case m.Alive():
                return None
            case m.Goodbye():
                self._end(Failure("PeerError", "the trainer has ended the session"), spare=peer)
                return self.status
            case m.Offer() if leading and step is _Step.GREETED:
                return self._plan(session, message)
            case _ if intake is None:
                raise PeerError(f"{type(message).__name__} came before the offer")
            case m.Join():
                return m.Wanted(_inflow(session, peer).pieces, intake.window)
            case m.Begin() if leading and step in (_Step.IDLE, _Step.BEGUN):
                session.step, session.files = _Step.BEGUN, message.files
                self._owes_resume |= message.pausing
                self._loan.expect(message.loan)
                intake.reset()
                return m.Ready(self.sink.version, self._whole, self._owes_resume, self.sink.is_idle())
            case m.Open() if leading and step is _Step.BEGUN:
                self._open(session, intake)
            case m.OpenIdle() if leading and step is _Step.BEGUN:
                return self._open_idle(session, intake)
            case m.Frame():
                intake.take_frame(_inflow(session, peer), message, payload)
                if self._progress:
                    self._progress(*intake.progress)
            case m.Basis():
                return m.Matches(intake.holds(_inflow(session, peer), message))
            case m.Patch():
                intake.take_patch(_inflow(session, peer), message, payload)
            case m.Grant():
                intake.take_grant(_inflow(session, peer), message)
            case m.Exchange() if leading:
                intake.take_exchange(message.seat, session.hello.timeout, self._stand_by)
            case m.Seal():
                intake.take_seal(_inflow(session, peer), message)
            case m.Finish() if leading and step is _Step.OPEN:
                errors = intake.finish()
                self.sink.finish(session.pulse)
                kernels.synchronize(self.sink.device)
                rewritten = intake.find_rewritten()
                intake.let_go()
                session.step = _Step.FINISHED
                return m.Finished(errors, rewritten)
            case m.Commit() if leading and step is _Step.FINISHED and message.version > self.sink.version:
                self.sink.commit(message.version)
                session.step, self._whole, self.commits = _Step.IDLE, True, self.commits + 1
                self._loan.release()
                log.info("committed version %d", message.version)
            case m.Resumed() if leading:
                self._owes_resume = False
                return None
            case m.Unmap():
                _inflow(session, peer).puller.close()
            case _:
                raise PeerError(f"{type(message).__name__} came out of turn")
        return m.Done(type(message).__name__)

    def _plan(self, session: _Session, offer: m.Offer) -> m.Planned:
        offer.catalog.validate(len(offer.links))
        notes = self.sink.meet(offer.trainer)
        self._borrow(session)
        layout = self.sink.layout([entry.spec for entry in offer.catalog.entries], session.pulse)
        self._loan.release()
        session.intake = Intake(offer, layout, self.sink, notes, session.pulse)
        session.step = _Step.IDLE
        return session.intake.summary

    def _open(self, session: _Session, intake: Intake) -> None:
        self._borrow(session)
        self.sink.begin(session.files, session.pulse)
        session.step, self._whole = _Step.OPEN, self._whole and not self.sink.in_place
        if intake.builds_on_last:
            self.sink.recall(session.pulse)
        intake.locate()
        intake.open()

    def _open_idle(self, session: _Session, intake: Intake) -> m.Opened:
        self._borrow(session)
        if idle := self.sink.is_idle():
            self.sink.hold_idle()
            self._open(session, intake)
        else:
            self._loan.release()
        return m.Opened(idle)

    def _borrow(self, session: _Session) -> None:
        began = time.monotonic()
        while self._borrows and not self._loan.arrived(_TICK):
            self._stand_by()
            if time.monotonic() - began > session.hello.timeout:
                raise SyncTimeout(f"the engine's thread stayed busy for {session.hello.timeout:g} s")

    def _stand_by(self) -> None:
        """For waits inside a step, which have their own deadlines."""
        assert self._session is not None
        self._session.heard = time.monotonic()
        self._session.pulse()
        self._watch()

    def _watch(self) -> None:
        session = self._session
        assert session is not None
        if gone := self._listener.gone(session.ranks):
            raise PeerError(f"trainer rank {session.ranks[gone[0]]} is gone")
        limit = session.hello.timeout * 1.5
        if session.step is not _Step.IDLE and time.monotonic() - session.heard > limit:
            raise SyncTimeout(f"the trainer timed out: silent for {limit:g} s")

    def _tell_all(self, message: object, spare: bytes | None = None) -> None:
        for peer in self._session.ranks if self._session else ():
            if peer != spare:
                self._listener.send(peer, message)

    def _end(self, failure: Failure, spare: bytes | None = None) -> None:
        if (session := self._session) is None:
            return
        log.log(logging.INFO if session.step is _Step.IDLE else logging.WARNING, "session ended: %s", failure.message)
        self._tell_all(failure, spare)
        self._session = None
        cleanups = [session.intake.close] if session.intake else []
        for cleanup in cleanups + [self.sink.abort] * (session.step in (_Step.OPEN, _Step.FINISHED)):
            try:
                cleanup()
            except Exception:
                log.exception("could not clean up after the session")
        self._loan.release()


def _inflow(session: _Session, peer: bytes) -> Inflow:
    assert session.intake is not None
    if (inflow := session.intake.inflows.get(session.ranks[peer])) is None:
        raise PeerError(f"trainer rank {session.ranks[peer]} has no part in the plan")
    return inflow
