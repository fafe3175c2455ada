"""What all handles on an engine share: finding its workers, and lending their threads. They import no engine."""

import abc
import functools
from dataclasses import replace
from typing import Any

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall, roll_call, unreached
from fp8sync.adapters.serving.routes import Routes, once_listening
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.protocol.messages import MAX_TIMEOUT
from fp8sync.transport.address import Network

_MORE_ROLL_CALLS = 7  # each on a new connection, which a load balancer may give to another engine


class Handle(Engine):
    """An engine that can pass a call to each of its workers."""

    _workers: list[Announcement]

    def locate(self, network: Network, timeout: float) -> list[str]:
        workers = self._roll_call(network, timeout)
        self._require_all(workers, timeout)
        self._workers = workers
        self.secret = workers[0].secret
        pauses_as_stock = not self._overrides("is_running", "pause", "clear_caches", "lend", "resume")
        is_one_replica = len(workers) == workers[0].ranks
        self.skips_idle_pause = pauses_as_stock and is_one_replica and all(worker.holds_idle for worker in workers)
        return [worker.address for worker in workers]

    def lend(self, loan: str) -> None:
        self._rpc(WorkerCall(loan=loan).as_dict(), MAX_TIMEOUT)

    def lend_continuing(self, loan: str) -> None:
        self._rpc(WorkerCall(loan=loan, continues=True).as_dict(), MAX_TIMEOUT)

    def _roll_call(self, network: Network, timeout: float) -> list[Announcement]:
        return roll_call(lambda call: self._rpc(call.as_dict(), timeout), network, self._first_call(timeout))

    def _first_call(self, timeout: float) -> WorkerCall:
        """What the workers learn of this handle in a roll call."""
        return WorkerCall(timeout=timeout)

    def _require_all(self, workers: list[Announcement], timeout: float) -> None:
        """Raise unless these are all of the engine's workers. A missing one would go on serving the old weights."""
        if len(workers) % workers[0].ranks:
            raise unreached(f"not all of the engine's workers reached the trainer, only {len(workers)}")
        expected = self._count_workers(workers[0], timeout)
        if expected is not None and len(workers) < expected:
            raise unreached(f"only {len(workers)} of the engine's {expected} workers reached the trainer")

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        """The engine's own count of the workers behind this handle, where that may be more than one replica's."""
        return None

    @abc.abstractmethod
    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        """Pass a `WorkerCall`, as a dict, to the plug-in in each worker. Returns when all have returned."""


class OverHttp(Handle):
    """A handle on a server."""

    calls_may_overlap = True
    _routes: Routes

    def locate(self, network: Network, timeout: float) -> list[str]:
        """Also waits for a server that is still starting."""
        self._routes.present(network)
        return once_listening(functools.partial(super().locate, network), timeout)

    def probe(self, network: Network, timeout: float) -> None:
        self._routes.present(network)
        self.is_running(timeout)

    def _first_call(self, timeout: float) -> WorkerCall:
        return replace(super()._first_call(timeout), secret=self._routes.offered_secret)

    def _roll_call(self, network: Network, timeout: float) -> list[Announcement]:
        """Raises if the URL leads to several engines in turn, of which a sync would reach only one."""
        workers = super()._roll_call(network, timeout)
        addresses = {worker.address for worker in workers}
        for _ in range(_MORE_ROLL_CALLS):
            self._routes.disconnect()
            if addresses.isdisjoint(worker.address for worker in super()._roll_call(network, timeout)):
                raise RefusedError(
                    f"{self.name} leads to several engines in turn, as a load balancer does, "
                    "and a sync would reach only one: give each engine's own URL"
                )
        return workers
