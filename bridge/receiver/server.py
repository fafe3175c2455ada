"""The receiver of one rollout rank: it listens for syncs into its sink, and for probes."""

import threading
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Self

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.resuming import OwedResume
from fp8sync.bridge.receiver.scratch import ScratchSink
from fp8sync.bridge.receiver.sessions import Sessions
from fp8sync.bridge.receiver.steps import RankState
from fp8sync.transport.address import Network
from fp8sync.transport.channel import Envelope, Listener
from fp8sync.transport.errors import TransportError

_TICK = 0.05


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
        network = network or Network()
        self._state = RankState(sink, OwedResume(sink), network, borrows, progress)
        self._read_ahead: deque[Envelope] = deque()  # taken in during a step, and not yet answered
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._serving = False
        try:
            self._listener = Listener(address, m.Request, network)
        except TransportError as error:
            raise Failure.of(error).error() from None
        self.address = self._listener.address
        self._syncs = Sessions(self._state, self._listener, self._read_ahead)
        scratch = ScratchSink(sink)
        self._probes = Sessions(RankState(scratch, OwedResume(scratch), network), self._listener, self._read_ahead)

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
            for sessions in self._syncs, self._probes:
                sessions.end(PeerError("the receiver has shut down"))
            self._listener.close()

    def stop(self) -> None:
        """Have `serve` end, without waiting for it."""
        self._stop.set()

    def close(self) -> None:
        self.stop()
        session = self._syncs.session
        if self._thread:
            self._thread.join(session.timeout if session else 10)
        elif not self._serving:
            self._listener.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _turn(self) -> None:
        envelope = self._read_ahead.popleft() if self._read_ahead else self._listener.receive(_TICK)
        if envelope is None:
            self._syncs.turn(None)
            self._probes.turn(None)
        elif self._probes.owns(envelope) or (isinstance(envelope.message, m.Hello) and envelope.message.probe):
            self._probes.turn(envelope)
        else:
            self._syncs.turn(envelope)
