"""A worker's end of the calls that a handle makes through the engine."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall, announce
from fp8sync.bridge.errors import Failure
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.receiver.server import Receiver
from fp8sync.transport.address import Network, any_port, facing


class WorkerEnd:
    """Runs a receiver for `sink` on a thread of its own, from the first call on. `describe` takes a call's token."""

    def __init__(self, sink: Sink, describe: Callable[[str], Announcement]) -> None:
        self._sink = sink
        self._describe = describe
        self._receiver: Receiver | None = None
        self._given_secret: str | None = None  # the receiver's, if it came with a call

    def answer(self, call: WorkerCall) -> None:
        """Call back, or lend this thread."""
        if not call.loan:
            self._call_back(call)
        elif self._receiver:
            self._receiver.lend(call.loan)

    def _call_back(self, call: WorkerCall) -> None:
        """Tell the trainer where this worker's receiver listens, or why it has none."""
        own_network = Network()
        network = call.protecting(own_network)
        announcement = Announcement(token=call.token, rank=0, ranks=1)
        try:
            announcement = self._describe(call.token)
            if self._receiver is None:
                host = os.environ.get("FP8SYNC_WORKER_HOST") or facing(call.rendezvous)
                self._receiver = Receiver(self._sink, any_port(host), network=network, borrows=True).start()
                self._given_secret = None if own_network.secret else network.secret
            announcement = replace(announcement, address=self._receiver.address, secret=self._given_secret)
        except Exception as error:
            announcement = replace(announcement, failure=Failure.of(error))
        announce(call, announcement, network)

    def close(self) -> None:
        if self._receiver and self._receiver.status.whole:  # one that is not must go on saying so
            self._receiver.close()
            self._receiver = None
