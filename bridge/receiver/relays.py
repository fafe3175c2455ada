"""A receiver's places in chains: it takes a route from the receiver before it, and hands it on to the next.

Nothing that a peer does ends the session. Whatever it has failed to bring, the trainer sends itself.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.update import Inflow
from fp8sync.transport import channel
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Dialer, Envelope
from fp8sync.transport.errors import TransportError

log = logging.getLogger("fp8sync")
_TICK = 0.05
_MOST_BYTES = 32 << 20  # on their way to one successor
_MOST_MESSAGES = 512  # likewise; ZeroMQ queues 1,000
_BEATS = 4  # signs of life, within a successor's patience


class _Downstream:
    """The channel to a successor. One that is gone, refuses, or is much slower than this receiver is cut off."""

    def __init__(self, successor: m.Successor, network: Network) -> None:
        self.is_cut = False
        self._channel = Dialer(successor.address, m.Reply, network.with_secret(successor.secret))
        self._unconfirmed: deque[int] = deque()  # the size of each message
        self._credit = successor.patience  # seconds that it may yet hold this receiver up; they grow back
        self._credited_at = time.monotonic()

    def send(self, successor: m.Successor, data: m.Bucket | m.Patch | None, attachment: memoryview | None) -> None:
        try:
            if not self.is_cut:
                self._channel.send(m.Relayed(successor.token, data), attachment)
                self._unconfirmed.append(len(attachment or b""))
        except TransportError as error:
            self._cut(str(error))

    def make_room(self, patience: float, meanwhile: Pulse) -> None:
        """Wait until little enough is on its way."""
        began = time.monotonic()
        self._credit = min(patience, self._credit + began - self._credited_at)
        while self.take_answers() and (sum(self._unconfirmed) > _MOST_BYTES or len(self._unconfirmed) > _MOST_MESSAGES):
            if time.monotonic() - began > self._credit:
                self._cut("it does not keep up")
            else:
                channel.wait([self._channel], _TICK)
                meanwhile()
        self._credited_at = time.monotonic()
        self._credit -= self._credited_at - began

    def take_answers(self) -> bool:
        """Returns whether the successor still takes data."""
        try:
            while not self.is_cut and (answer := self._channel.take()) is not None:
                if answer == m.Matches(True) and self._unconfirmed:
                    self._unconfirmed.popleft()
                else:
                    self._cut("it takes no more")
        except TransportError as error:
            self._cut(str(error))
        return not self.is_cut

    def _cut(self, why: str) -> None:
        log.info("stopped relaying to %s: %s", self._channel.address, why)
        self.close()

    def close(self) -> None:
        self.is_cut = True
        self._channel.close()


@dataclass
class _Intake:
    """What a peer may bring of one route."""

    inflow: Inflow
    heard: float = field(default_factory=time.monotonic)
    peer: bytes | None = None
    nbytes: int = 0
    is_over: bool = False
    waiter: tuple[bytes, float] | None = None  # the trainer rank that has asked to be told, and its patience


@dataclass
class _Handing:
    """Where one route goes on to."""

    successor: m.Successor
    downstream: _Downstream
    sent_at: float = field(default_factory=time.monotonic)


class Relays:
    """Serves one session. `stand_by` is called while a successor holds it up."""

    def __init__(self, network: Network, stand_by: Pulse) -> None:
        self._network = network
        self._stand_by = stand_by
        self._downstreams: dict[tuple[str, str | None], _Downstream] = {}  # by address and secret
        self._intakes: dict[str, _Intake] = {}  # by token
        self._handings: dict[Inflow, _Handing] = {}

    def reset(self) -> None:
        """An update begins. The channels that the last one used are kept."""
        used = [handing.downstream for handing in self._handings.values()]
        for key, downstream in list(self._downstreams.items()):
            if downstream not in used or not downstream.take_answers():
                self._downstreams.pop(key).close()
        self._intakes.clear()
        self._handings.clear()

    def set_up(self, inflow: Inflow, message: m.Relay) -> None:
        if not inflow.link.relays or inflow.arrived:
            raise PeerError("a relay came out of turn")
        if message.token:
            self._intakes[message.token] = _Intake(inflow)
        if successor := message.successor:
            key = successor.address, successor.secret
            try:
                if key not in self._downstreams:
                    self._downstreams[key] = _Downstream(successor, self._network)
                self._handings[inflow] = _Handing(successor, self._downstreams[key])
            except TransportError as error:
                log.warning("cannot relay to %s: %s", successor.address, error)

    def take(self, envelope: Envelope) -> bool:
        """Write what a peer has brought. Returns whether it may bring more."""
        token, data = envelope.message.token, envelope.message.data
        intake = self._intakes.get(token)
        if intake is None:
            return data is None  # a sign of life may overtake the trainer's `Relay`
        if intake.is_over:
            return False
        intake.peer = envelope.peer
        if data:
            inflow, arrived = intake.inflow, intake.inflow.arrived
            inflow.is_from_a_peer = True
            try:
                inflow.take(data, envelope.attachment)
            except PeerError:
                inflow.arrived, intake.is_over = arrived, True
                return False
            is_patch = isinstance(data, m.Patch)
            intake.nbytes += (
                len(envelope.attachment or b"") if is_patch else inflow.tiles.payload(range(arrived, data.stop))
            )
            self.hand_on(inflow, data, envelope.attachment)
        intake.heard = time.monotonic()
        return True

    def hand_on(self, inflow: Inflow, data: m.Bucket | m.Patch, attachment: memoryview | None) -> None:
        """`inflow` has taken this data, from a peer or from the trainer."""
        handing = self._handings.get(inflow)
        if handing and not inflow.is_repeated:
            handing.downstream.send(handing.successor, data, attachment)
            handing.sent_at = time.monotonic()
            handing.downstream.make_room(handing.successor.patience, self._while_held_up)

    def _while_held_up(self) -> None:
        """The peers before this one are held up too, so their silence counts for nothing."""
        for intake in self._intakes.values():
            intake.heard = time.monotonic()
        self._beat()
        self._stand_by()

    def _beat(self) -> None:
        """Tell successors that more will come, so that only the one behind a failure turns to the trainer."""
        now = time.monotonic()
        for inflow, handing in self._handings.items():
            if inflow.arrived < len(inflow.tiles) and now - handing.sent_at > handing.successor.patience / _BEATS:
                handing.downstream.take_answers()
                handing.downstream.send(handing.successor, None, None)
                handing.sent_at = now

    def await_peer(self, inflow: Inflow, trainer_rank: bytes, patience: float) -> None:
        intake = next((each for each in self._intakes.values() if each.inflow is inflow), None)
        if intake is None:
            raise PeerError("no peer brings this route")
        intake.waiter = trainer_rank, patience

    @property
    def is_awaited(self) -> bool:
        return any(intake.waiter for intake in self._intakes.values())

    def due(self, gone: Callable[[Collection[bytes]], list[bytes]]) -> Iterator[tuple[bytes, m.Arrived]]:
        """Call it often. Gives the trainer ranks whose wait is over, with their answers."""
        self._beat()
        awaited = [intake for intake in self._intakes.values() if intake.waiter]
        lost = gone({intake.peer for intake in awaited if intake.peer}) if awaited else []
        for intake in awaited:
            assert intake.waiter is not None
            trainer_rank, patience = intake.waiter
            has_failed = intake.is_over or intake.peer in lost or time.monotonic() - intake.heard > patience
            if has_failed or intake.inflow.arrived == len(intake.inflow.tiles):
                intake.is_over, intake.waiter = True, None
                yield trainer_rank, m.Arrived(intake.inflow.arrived, intake.nbytes)

    def close(self) -> None:
        self._handings.clear()
        self.reset()
