"""The receiver of one rollout rank: it listens, and hands each message to the session that it belongs to."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Self

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, PeerError, SessionOver, SyncTimeout
from fp8sync.bridge.heartbeat import Heartbeat
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.resuming import OwedResume
from fp8sync.bridge.receiver.steps import RankState, ReceiverSession, Step
from fp8sync.transport import shm, site
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Envelope, Listener
from fp8sync.transport.errors import TransportError

log = logging.getLogger("fp8sync")
_TICK = 0.05
_TRAINER_TIMEOUTS = 1.5  # longer than the trainer's own wait, whose error says more
_MOST_READ_AHEAD = 64  # messages
_AFTER_GOODBYE = "the trainer has ended the session"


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
        self.sink = sink
        self._state = RankState(sink, OwedResume(sink), borrows, progress)
        self._session: ReceiverSession | None = None
        self._last_leader: bytes | None = None  # the first rank of the newest session, ended or not
        self._last_timeout = 0.0  # of that session
        self._read_ahead: deque[Envelope] = deque()  # taken in during a step, and not yet answered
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
        return self._state.status

    @property
    def commits(self) -> int:
        """How many versions this receiver has committed."""
        return self._state.commits

    def lend(self, loan: str) -> None:
        """Park the engine's thread until the step that `loan` names is over. Never raises, and always returns."""
        if self.sink.device.type == "cuda":
            torch.cuda.synchronize(self.sink.device)
        self._state.loan.lend(loan, early=loan.startswith(m.EARLY_LOAN) and self.sink.is_idle())

    def start(self) -> Self:
        self._thread = threading.Thread(target=self.serve, daemon=True, name="fp8sync-receiver")
        self._thread.start()
        return self

    def serve(self, versions: int | None = None) -> None:
        """Answer senders until `close()`, or until this many versions have been committed."""
        self._serving = True
        device = self.sink.device
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        try:
            with torch.no_grad(), kernels.working_on(device, stream):
                while not self._stop.is_set() and (versions is None or self.commits < versions):
                    self._turn()
        finally:
            self._end(PeerError("the receiver has shut down"))
            self._listener.close()

    def close(self) -> None:
        self._stop.set()
        session = self._session
        if self._thread:
            self._thread.join(session.timeout if session else 10)
        elif not self._serving:
            self._listener.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _turn(self) -> None:
        """Answer one message, or check on the trainer."""
        envelope = self._read_ahead.popleft() if self._read_ahead else self._listener.receive(_TICK)
        try:
            if envelope is not None and (reply := self._answer(envelope)) is not None:
                self._listener.send(envelope.peer, reply)
            if self._session and (envelope is None or envelope.peer not in self._session.ranks):
                self._check_on_trainer(self._session)
            if self._state.resume.is_owed and self._state.whole and not self._has_attentive_trainer():
                self._state.resume.pay(self._last_timeout)
        except Exception as error:
            self._end(error)

    def _has_attentive_trainer(self) -> bool:
        session = self._session
        return session is not None and time.monotonic() - session.heard <= session.timeout * _TRAINER_TIMEOUTS

    def _answer(self, envelope: Envelope) -> object:
        peer, message, _ = envelope
        session = self._session
        if isinstance(message, m.Join) and session and message.session == session.token:
            session.ranks[peer] = message.rank
        if session and peer not in session.ranks:
            session = None
        match message:
            case m.Query():
                return self.status
            case m.Hello():
                return self._greet(peer, message)
            case m.Goodbye():
                if session:
                    self._end(SessionOver(_AFTER_GOODBYE), spare=peer)
                return self.status
            case m.Pausing() if peer == self._last_leader:  # a resume may follow the session's end
                self._state.resume.record(message.owed)
                return m.Done(m.Pausing.__name__)
        return self._answer_in_session(session, envelope) if session else _answer_stranger(message)

    def _greet(self, peer: bytes, hello: m.Hello) -> m.Welcome:
        self._end(PeerError("another sender has taken over this receiver"))
        pulse = Heartbeat(lambda: self._tell_all(m.Alive()), hello.timeout)
        self._session = ReceiverSession(self._state, hello, peer, pulse, self._stand_by)
        self._last_leader, self._last_timeout = peer, hello.timeout
        return m.Welcome(site.here(self.sink.device), self.sink.keeps_files, self.sink.checks_config)

    def _answer_in_session(self, session: ReceiverSession, envelope: Envelope) -> object:
        if isinstance(envelope.message, TransportError):
            raise envelope.message
        reply = None
        if not isinstance(envelope.message, m.Alive):
            reply = session.handle(envelope)
            session.pulse()  # other trainer ranks may be waiting their turn
        session.heard = time.monotonic()
        return reply

    def _stand_by(self) -> None:
        """For waits inside a step, which have their own deadlines. Raises if the trainer has gone or given up."""
        assert self._session is not None
        self._session.heard = time.monotonic()
        self._session.pulse()
        self._check_on_trainer(self._session)
        self._look_for_goodbye(self._session)

    def _look_for_goodbye(self, session: ReceiverSession) -> None:
        """Take in the messages that have come, for `_turn` to answer later. Raises if one is the trainer's `Goodbye`.

        Without this, a step whose loan never comes would wait out its timeout, and the trainer with it.
        """
        for _ in range(_MOST_READ_AHEAD - len(self._read_ahead)):
            envelope = self._listener.receive(0)
            if envelope is None:
                break
            if not isinstance(envelope.message, m.Alive):  # a long wait would fill the queue with these
                self._read_ahead.append(envelope)
        if any(isinstance(message, m.Goodbye) and peer in session.ranks for peer, message, _ in self._read_ahead):
            raise SessionOver(_AFTER_GOODBYE)

    def _check_on_trainer(self, session: ReceiverSession) -> None:
        if gone := self._listener.gone(session.ranks):
            raise PeerError(f"trainer rank {session.ranks[gone[0]]} is gone")
        if session.step is not Step.IDLE and not self._has_attentive_trainer():
            raise SyncTimeout(f"the trainer timed out: silent for {session.timeout * _TRAINER_TIMEOUTS:g} s")

    def _tell_all(self, message: object, spare: bytes | None = None) -> None:
        for peer in self._session.ranks if self._session else ():
            if peer != spare:
                self._listener.send(peer, message)

    def _end(self, cause: Exception, spare: bytes | None = None) -> None:
        """End the session, if there is one, and tell its ranks but `spare` why."""
        session, failure = self._session, Failure.of(cause)
        if session is None:
            return
        log.log(logging.INFO if session.step is Step.IDLE else logging.WARNING, "session ended: %s", failure.message)
        self._tell_all(failure, spare)
        self._session = None
        session.close()
        shm.sweep()


def _answer_stranger(message: object) -> Failure | None:
    if isinstance(message, m.Alive):
        return None
    if isinstance(message, TransportError):
        return Failure.of(message)
    return Failure.of(SessionOver("this sender's session is over"))
