"""The handle on one of verl's rollout replicas."""

from typing import Any

import ray

from fp8sync.adapters.serving.discovery import Announcement
from fp8sync.adapters.vllm import VllmActor


class Replica(VllmActor):
    """`server` is the replica's first server actor. verl itself stops its requests, sleeps it and resumes it."""

    calls_may_overlap = True  # the server is an async actor
    _required_methods = ("collective_rpc", "clear_kv_cache")

    def __init__(self, server: Any, workers: int) -> None:
        super().__init__(server)
        self._worker_count = workers
        self._waking: ray.ObjectRef | None = None  # the last call of `wake_up`

    def start_waking_weights(self) -> None:
        """Ask the server to wake its weights, and return at once, so that a sync can be prepared meanwhile."""
        self._waking = self._actor.wake_up.remote(tags=["weights"])

    def set_step(self, step: int) -> ray.ObjectRef:
        """Start telling the server which step it is to label its answers with."""
        return self._actor.set_global_steps.remote(step)

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        """Wait for the wake, then call the workers. Each write needs such a call, so none reaches sleeping weights."""
        if self._waking is not None:
            with self._explaining_errors("wake_up", timeout):
                ray.get(self._waking, timeout=timeout)
        super()._rpc(info, timeout)

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        return self._worker_count

    def _reset_prefix_cache(self, timeout: float) -> object:
        return self._call("clear_kv_cache", timeout)

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._call("clear_kv_cache", timeout)

    def _require_method(self, method: str, purpose: str) -> None:
        """`clear_kv_cache` does all that other actors need more methods for."""
