"""The handle on a vLLM engine inside a Ray actor."""

from typing import Any

from fp8sync.adapters.serving.actors import result_of
from fp8sync.adapters.serving.discovery import Announcement
from fp8sync.adapters.vllm.client.base import RPC, VllmEngine
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network

_PAUSE_METHODS = ("is_paused", "pause_generation", "resume_generation")


class VllmActor(VllmEngine, stock=True):
    """A Ray actor with the methods of `vllm.LLM` or `AsyncLLM`.

    It needs `collective_rpc` and `reset_prefix_cache`. If it also has `is_paused`, `pause_generation` and
    `resume_generation`, it may serve requests all along. A multimodal engine on several machines also needs
    `reset_encoder_cache`, and one with data-parallel replicas `get_world_size`.
    """

    _required_methods = ("collective_rpc", "reset_prefix_cache")

    def __init__(self, actor: Any, *, link: Link | None = None, reload: bool = False) -> None:
        if missing := [method for method in self._required_methods if not hasattr(actor, method)]:
            raise InputError(f"{actor!r} has no method {' or '.join(missing)}")
        super().__init__(repr(actor), link, reload)
        self._actor = actor
        self._can_pause = all(hasattr(actor, method) for method in _PAUSE_METHODS)

    def locate(self, network: Network, timeout: float) -> list[str]:
        addresses = super().locate(network, timeout)
        if any(worker.multimodal and not worker.guarded for worker in self._workers):
            self._require_method("reset_encoder_cache", "to drop the embeddings of the old weights")
        return addresses

    def probe(self, network: Network, timeout: float) -> None:
        self._call("__ray_ready__", timeout)  # Ray gives every actor this method, which does nothing

    def is_running(self, timeout: float) -> bool:
        return not (self._can_pause and self._call("is_paused", timeout))

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        if not (running and self._can_pause):
            super().pause(running, in_flight, timeout)
        elif in_flight == "continue":
            self._call("pause_generation", timeout, mode="keep", clear_cache=False)
        else:
            self._call("pause_generation", timeout, mode=in_flight, clear_cache=True)

    def resume(self, timeout: float) -> None:
        if self._can_pause:
            self._call("resume_generation", timeout)
        else:  # a generate() call may have slipped in between the pause and the write
            self.clear_caches(timeout)

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._call("collective_rpc", timeout, RPC, kwargs={"init_info": info})

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        if not worker.has_siblings or worker.balanced_outside:
            return None
        self._require_method("get_world_size", "to count the workers of all its data-parallel replicas")
        return int(self._call("get_world_size", timeout))

    def _reset_prefix_cache(self, timeout: float) -> object:
        if any(worker.has_connector for worker in self._workers):
            return self._call("reset_prefix_cache", timeout, reset_connector=True)
        return self._call("reset_prefix_cache", timeout)

    def _reset_encoder_cache(self, timeout: float) -> None:
        if hasattr(self._actor, "reset_encoder_cache"):  # else the guard does it
            self._call("reset_encoder_cache", timeout)

    def _require_method(self, method: str, purpose: str) -> None:
        if not hasattr(self._actor, method):
            raise InputError(f"{self.name} needs a method {method}, {purpose}")

    def _call(self, method: str, timeout: float, *arguments: object, **keywords: object) -> Any:
        """Call a method of the actor, and wait for its result."""
        return result_of(getattr(self._actor, method).remote(*arguments, **keywords), self.name, method, timeout)
