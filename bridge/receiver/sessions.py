"""The sessions that write to one sink: one at a time, and the newest wins."""

import logging
import time
from collections import deque

from fp8sync.bridge.errors import Failure, PeerError, SessionOver, SyncTimeout
from fp8sync.bridge.heartbeat import Heartbeat
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.steps import RankState, ReceiverSession, Step
from fp8sync.transport import shm, site
from fp8sync.transport.channel import Envelope, Listener
from fp8sync.transport.errors import TransportError

log = logging.getLogger("fp8sync")
_TRAINER_TIMEOUTS = 1.5  # longer than the trainer's own wait, whose error says more
_MOST_READ_AHEAD = 64  # messages
_AFTER_GOODBYE = "the trainer has ended the session"


class Sessions:
    """Hands each message to the session that it belongs to. Any error ends that, and leaves all ready for the next.

    Messages that a long step takes in from `listener` go to `read_ahead`, to be answered later.
    """

    def __init__(self, state: RankState, listener: Listener, read_ahead: deque[Envelope]) -> None:
        self.session: ReceiverSession | None = None
        self._state = state
        self._listener = listener
        self._read_ahead = read_ahead
        self._last_leader: bytes | None = None  # the first rank of the newest session, ended or not
        self._last_timeout = 0.0  # of that session

    def owns(self, envelope: Envelope) -> bool:
        """Whether this comes from a rank of the session, or from one that joins it."""
        peer, message, _ = envelope
        if self.session is None:
            return False
        return peer in self.session.ranks or (isinstance(message, m.Join) and message.session == self.session.token)

    def turn(self, envelope: Envelope | None) -> None:
        """Answer a message, if there is one, and check on the trainer."""
        try:
            if envelope is not None and (reply := self._answer(envelope)) is not None:
                self._listener.send(envelope.peer, reply)
            if self.session and (envelope is None or envelope.peer not in self.session.ranks):
                self._check_on_trainer(self.session)
            if self.session:
                self._answer_waiting_ranks(self.session)
            if self._state.resume.is_owed and self._state.whole and not self._has_attentive_trainer():
                self._state.resume.pay(self._last_timeout)
        except Exception as error:
            self.end(error)

    def _answer_waiting_ranks(self, session: ReceiverSession) -> None:
        for peer, arrived in session.relays.due(self._listener.gone):
            self._listener.send(peer, arrived)
        if session.relays.is_awaited:
            session.pulse()

    def _has_attentive_trainer(self) -> bool:
        session = self.session
        return session is not None and time.monotonic() - session.heard <= session.timeout * _TRAINER_TIMEOUTS

    def _answer(self, envelope: Envelope) -> object:
        peer, message, _ = envelope
        session = self.session
        if isinstance(message, m.Join) and session and message.session == session.token:
            session.ranks[peer] = message.rank
        if isinstance(message, m.Relayed):
            return session.take_relayed(envelope) if session else m.Matches(False)
        if session and peer not in session.ranks:
            session = None
        match message:
            case m.Query():
                return self._state.status
            case m.Hello():
                return self._greet(peer, message)
            case m.Goodbye():
                if session:
                    self.end(SessionOver(_AFTER_GOODBYE), spare=peer)
                return self._state.status
            case m.Pausing() if peer == self._last_leader:  # a resume may follow the session's end
                self._state.resume.record(message.owed)
                return m.Done(m.Pausing.__name__)
        return self._answer_in_session(session, envelope) if session else _answer_stranger(message)

    def _greet(self, peer: bytes, hello: m.Hello) -> m.Welcome:
        self.end(PeerError("another sender has taken over this receiver"))
        pulse = Heartbeat(lambda: self._tell_all(m.Alive()), hello.timeout)
        self.session = ReceiverSession(self._state, hello, peer, pulse, self._stand_by)
        self._last_leader, self._last_timeout = peer, hello.timeout
        sink = self._state.sink
        return m.Welcome(
            site.here(sink.device), sink.keeps_files, sink.checks_config, sink.describe() if hello.probe else {}
        )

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
        assert self.session is not None
        self.session.heard = time.monotonic()
        self.session.pulse()
        self._check_on_trainer(self.session)
        self._look_for_goodbye(self.session)

    def _look_for_goodbye(self, session: ReceiverSession) -> None:
        """Take in the messages that have come, to be answered later. Raises if one is the trainer's `Goodbye`.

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
        for peer in self.session.ranks if self.session else ():
            if peer != spare:
                self._listener.send(peer, message)

    def end(self, cause: Exception, spare: bytes | None = None) -> None:
        """End the session, if there is one, and tell its ranks but `spare` why."""
        session, failure = self.session, Failure.of(cause)
        if session is None:
            return
        log.log(logging.INFO if session.step is Step.IDLE else logging.WARNING, "session ended: %s", failure.message)
        self._tell_all(failure, spare)
        self.session = None
        session.close()
        shm.sweep()


def _answer_stranger(message: object) -> Failure | None:
    if isinstance(message, m.Alive):
        return None
    if isinstance(message, TransportError):
        return Failure.of(message)
    return Failure.of(SessionOver("this sender's session is over"))
