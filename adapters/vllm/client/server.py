"""The handle on a `vllm serve` process, through its HTTP routes."""

from dataclasses import replace
from typing import Any

from fp8sync.adapters.serving.access import api_key_from_environment
from fp8sync.adapters.serving.discovery import Announcement, WorkerCall
from fp8sync.adapters.serving.handle import OverHttp
from fp8sync.adapters.serving.routes import RouteFailed, Routes
from fp8sync.adapters.vllm.client.base import RPC, VllmEngine
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.protocol.messages import Link

_HOW_TO_START = (
    "start it with `fp8sync serve MODEL`, for SGLang with `--engine sglang`, or "
    """start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":"fp8sync"}'"""
)


class VllmServer(OverHttp, VllmEngine, stock=True):
    """A `vllm serve` process. `api_key` is by default `VLLM_API_KEY`."""

    def __init__(self, url: str, *, api_key: str | None = None, link: Link | None = None, reload: bool = False) -> None:
        super().__init__(url, link, reload)
        self._routes = Routes(url, api_key or api_key_from_environment(), "a vLLM server", _HOW_TO_START)

    def is_running(self, timeout: float) -> bool:
        return not self._routes.request("GET", "/is_paused", timeout).get("is_paused")

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        # Sleep level 0 only pauses the scheduler. Unlike /pause it has no fixed delay, and queues new requests.
        if running:
            mode = "keep" if in_flight == "continue" else in_flight
            self._routes.request("POST", f"/sleep?level=0&mode={mode}", timeout)
        super().pause(running, in_flight, timeout)

    def resume(self, timeout: float) -> None:
        self._routes.request("POST", "/wake_up?tags=scheduling", timeout)

    def _first_call(self, timeout: float) -> WorkerCall:
        return replace(super()._first_call(timeout), pauses_by_sleep=not self._overrides("pause"))

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        try:
            self._routes.request("POST", f"/{RPC}", timeout, {"init_info": info})
        except RouteFailed as error:
            if info["loan"]:
                raise
            # The plug-in never raises. So either the engine is dead, and this fails too, or it lacks the plug-in.
            self._routes.request("GET", "/is_paused", timeout)
            raise InputError(f"{self.name} does not take weights: {_HOW_TO_START}. {error}") from None

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        if worker.balanced_outside:  # the count would include other servers' replicas
            return None
        return int(self._routes.request("GET", "/get_world_size", timeout)["world_size"])

    def _reset_prefix_cache(self, timeout: float) -> object:
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        return self._routes.request("POST", route, timeout).get("success")

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._routes.request("POST", "/reset_encoder_cache", timeout)
