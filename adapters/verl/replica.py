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

    def set_step(self, step: int) -> ray.ObjectRef:
        """Start telling the server which step it is to label its answers with."""
        return self._actor.set_global_steps.remote(step)

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        return self._worker_count

    def _reset_prefix_cache(self, timeout: float) -> object:
        return self._call("clear_kv_cache", timeout)

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._call("clear_kv_cache", timeout)

    def _require_method(self, method: str, purpose: str) -> None:
        """`clear_kv_cache` does all that other actors need more methods for."""
