"""What all handles on a vLLM engine share: which engines they take, and clearing their caches."""

import abc

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall
from fp8sync.adapters.serving.handle import Handle
from fp8sync.bridge.errors import RefusedError, SyncError
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network

RPC = "init_weight_transfer_engine"  # unlike update_weights, it opens no session that a dead trainer could leave


class VllmEngine(Handle):
    """A handle on vLLM. `reload` takes vLLM's own reload even where writing in place is known to be right.

    A subclass with its own way to pause or resume is paused even when idle, since that may do more than vLLM's.
    """

    def __init__(self, name: str, link: Link | None, reload: bool) -> None:
        self.name = name
        self.link = link
        self._reload = reload
        self._workers = []

    def locate(self, network: Network, timeout: float) -> list[str]:
        addresses = super().locate(network, timeout)
        self._require_guards(self._workers)
        return addresses

    def clear_caches(self, timeout: float) -> None:
        """Drop all that was computed from the old weights: KV blocks, here and in a connector, and embeddings."""
        guard_clears = all(worker.clears_cache for worker in self._workers)
        if not guard_clears and self._reset_prefix_cache(timeout) is False:
            raise SyncError("vLLM could not clear its prefix cache, because requests still hold blocks of it")
        if any(worker.multimodal for worker in self._workers):
            self._reset_encoder_cache(timeout)

    def why_not_continue(self) -> str | None:
        if not all(worker.guarded for worker in self._workers):
            return "the engine has workers on another machine than its scheduler"
        if any(worker.has_connector for worker in self._workers):
            return "the engine has a KV connector, which could hand old blocks to new requests"
        return super().why_not_continue()

    def _first_call(self, timeout: float) -> WorkerCall:
        return WorkerCall(timeout=timeout, reload=self._reload)

    def _require_guards(self, workers: list[Announcement]) -> None:
        """A guard that no worker reaches would never learn of the sync, and hold its requests for ever."""
        if any(worker.misses_guard for worker in workers):
            raise RefusedError(
                f"the first worker of {self.name} cannot reach its scheduler: start the engine with engine_settings, "
                "and run the two on one machine, in one network namespace"
            )

    def _require_all(self, workers: list[Announcement], timeout: float) -> None:
        super()._require_all(workers, timeout)
        first = workers[0]
        replicas = len(workers) // first.ranks
        if replicas < first.coupled_replicas:
            raise RefusedError(
                f"{self.name} reaches {replicas} of {first.coupled_replicas} data-parallel replicas "
                "that share their experts, so two versions would serve together: "
                "put them all behind one front end, with vLLM's internal load balancer"
            )

    @abc.abstractmethod
    def _reset_prefix_cache(self, timeout: float) -> object:
        """Drop the cached KV blocks. Returns False if vLLM could not."""

    @abc.abstractmethod
    def _reset_encoder_cache(self, timeout: float) -> None:
        """Drop the cached embeddings of images and the like."""
