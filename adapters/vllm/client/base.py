"""What all handles on a vLLM engine share: finding its workers, lending their threads, and clearing its caches."""

import abc
from typing import Any

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall, roll_call, unreached
from fp8sync.bridge.errors import RefusedError, SyncError
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.protocol.messages import MAX_TIMEOUT, Link
from fp8sync.transport.address import Network

RPC = "init_weight_transfer_engine"  # unlike update_weights, it opens no session that a dead trainer could leave


class VllmEngine(Engine):
    """A handle on vLLM. `reload` takes vLLM's own reload even where writing in place is known to be right.

    A subclass with its own way to pause or resume is paused even when idle, since that may do more than vLLM's.
    """

    def __init__(self, name: str, link: Link | None, reload: bool) -> None:
        self.name = name
        self.link = link
        self._reload = reload
        self._workers: list[Announcement] = []

    def locate(self, network: Network, timeout: float) -> list[str]:
        workers = self._roll_call(network, timeout)
        self._require_all(workers, timeout)
        self._require_guards(workers)
        self._workers = workers
        self.secret = workers[0].secret
        pauses_as_vllm = not self._overrides("is_running", "pause", "clear_caches", "lend", "resume")
        is_one_replica = len(workers) == workers[0].ranks
        self.skips_idle_pause = pauses_as_vllm and is_one_replica and all(worker.holds_idle for worker in workers)
        return [worker.address for worker in workers]

    def clear_caches(self, timeout: float) -> None:
        """Drop all that was computed from the old weights: KV blocks, here and in a connector, and embeddings."""
        guard_clears = all(worker.clears_cache for worker in self._workers)
        if not guard_clears and self._reset_prefix_cache(timeout) is False:
            raise SyncError("vLLM could not clear its prefix cache, because requests still hold blocks of it")
        if any(worker.multimodal for worker in self._workers):
            self._reset_encoder_cache(timeout)

    def lend(self, loan: str) -> None:
        self._rpc(WorkerCall(loan=loan).as_dict(), MAX_TIMEOUT)

    def lend_continuing(self, loan: str) -> None:
        self._rpc(WorkerCall(loan=loan, continues=True).as_dict(), MAX_TIMEOUT)

    def why_not_continue(self) -> str | None:
        if not all(worker.guarded for worker in self._workers):
            return "the engine has workers on another machine than its scheduler"
        if any(worker.has_connector for worker in self._workers):
            return "the engine has a KV connector, which could hand old blocks to new requests"
        return super().why_not_continue()

    def _roll_call(self, network: Network, timeout: float) -> list[Announcement]:
        return roll_call(lambda call: self._rpc(call.as_dict(), timeout), network, self._first_call(timeout))

    def _first_call(self, timeout: float) -> WorkerCall:
        """What the workers learn of this handle in a roll call."""
        return WorkerCall(timeout=timeout, reload=self._reload)

    def _require_guards(self, workers: list[Announcement]) -> None:
        """A guard that no worker reaches would never learn of the sync, and hold its requests for ever."""
        if any(worker.misses_guard for worker in workers):
            raise RefusedError(
                f"the first worker of {self.name} cannot reach its scheduler: start the engine with engine_settings, "
                "and run the two on one machine, in one network namespace"
            )

    def _require_all(self, workers: list[Announcement], timeout: float) -> None:
        """Raise unless these are all of the engine's workers. A missing one would go on serving the old weights."""
        first = workers[0]
        replicas, stray_workers = divmod(len(workers), first.ranks)
        if stray_workers:
            raise unreached(f"not all of the engine's workers reached the trainer, only {len(workers)}")
        expected = self._count_workers(first, timeout)
        if expected is not None and len(workers) < expected:
            raise unreached(f"only {len(workers)} of the engine's {expected} workers reached the trainer")
        if replicas < first.coupled_replicas:
            raise RefusedError(
                f"{self.name} reaches {replicas} of {first.coupled_replicas} data-parallel replicas "
                "that share their experts, so two versions would serve together: "
                "put them all behind one front end, with vLLM's internal load balancer"
            )

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        """vLLM's own count of the workers behind this handle, where that may be more than one replica's."""
        return None

    @abc.abstractmethod
    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        """Pass a `WorkerCall`, as a dict, to the plug-in in each worker. Returns when all have returned."""

    @abc.abstractmethod
    def _reset_prefix_cache(self, timeout: float) -> object:
        """Drop the cached KV blocks. Returns False if vLLM could not."""

    @abc.abstractmethod
    def _reset_encoder_cache(self, timeout: float) -> None:
        """Drop the cached embeddings of images and the like."""
