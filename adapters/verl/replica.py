"""The handles on verl's rollout replicas. verl itself stops their requests, sleeps them and resumes them."""

from typing import Any

import ray

from fp8sync.adapters.serving.actors import result_of
from fp8sync.adapters.serving.discovery import Announcement
from fp8sync.adapters.sglang.handles import SglangHandle
from fp8sync.adapters.vllm import VllmActor
from fp8sync.bridge import Engine


class VllmReplica(VllmActor):
    """`server` is the replica's first server actor."""

    calls_may_overlap = True  # the server is an async actor
    _required_methods = ("collective_rpc", "clear_kv_cache")

    def __init__(self, server: Any, workers: int) -> None:
        super().__init__(server)
        self._worker_count = workers

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        return self._worker_count

    def _reset_prefix_cache(self, timeout: float) -> object:
        return self._call("clear_kv_cache", timeout)

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._call("clear_kv_cache", timeout)

    def _require_method(self, method: str, purpose: str) -> None:
        """`clear_kv_cache` does all that other actors need more methods for."""


class SglangReplica(SglangHandle, stock=True):
    """`server` is the replica's first server actor."""

    calls_may_overlap = True

    def __init__(self, server: Any) -> None:
        self.name = repr(server)
        self._server = server

    def _ask(self, method: str, timeout: float, **arguments: object) -> Any:
        return result_of(self._server.fp8sync.remote(method, arguments), self.name, method, timeout)


def servers_of(adapter: Any) -> list[Any]:
    """The server of a worker's adapter, if that worker is the first of its replica."""
    if adapter.config.name == "sglang":
        return [ray.get_actor(f"sglang_server_{adapter.replica_rank}_0")] if adapter.rollout_rank == 0 else []
    return [adapter.server_handle] if adapter._ensure_server_handle() else []


def replica_of(server: Any, config: Any) -> Engine:
    """`config` is verl's of the rollout."""
    if config.name == "sglang":
        return SglangReplica(server)
    workers = config.tensor_model_parallel_size * config.pipeline_model_parallel_size * config.data_parallel_size
    return VllmReplica(server, workers)
