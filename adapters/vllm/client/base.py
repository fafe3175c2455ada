"""The trainer's handles on a vLLM engine: a server, an in-process `LLM`, or a Ray actor."""

import abc
import dataclasses
import http.client
import json
import time
from typing import Any
from urllib.parse import urlsplit

from fp8sync.adapters.vllm.discovery import Announcement, Call, roll_call, unreached
from fp8sync.bridge.errors import InputError, PeerError, RefusedError, SyncError, SyncTimeout
from fp8sync.bridge.interfaces import Engine, InFlight
from fp8sync.bridge.protocol.messages import MAX_TIMEOUT, Link
from fp8sync.transport.address import Network

_RPC = "init_weight_transfer_engine"  # unlike update_weights, it opens no session that a dead trainer could leave
_KEEP_ALIVE_SECONDS = 1.0
_HOW_TO_START = """start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":"fp8sync"}'"""


class _Vllm(Engine):
    """`reload` takes vLLM's own reload even where writing in place is known to be right.

    A subclass from elsewhere is paused even when idle, since its `pause` may do more than vLLM's.
    """

    def __init__(self, name: str, link: Link | None, reload: bool) -> None:
        self.name, self.link, self._reload = name, link, reload
        self._workers: list[Announcement] = []

    @abc.abstractmethod
    def _rpc(self, info: dict[str, Any], timeout: float) -> None: ...

    def locate(self, network: Network, timeout: float) -> list[str]:
        workers = roll_call(lambda call: self._rpc(dataclasses.asdict(call), timeout), network, timeout, self._reload)
        self._require_all(workers, timeout)
        self._workers = workers
        one_replica, own_pause = len(workers) == workers[0].ranks, type(self).__module__ != __name__
        self.skips_idle_pause = one_replica and not own_pause and all(worker.holds_idle for worker in workers)
        return [worker.address for worker in workers]

    def _require_all(self, workers: list[Announcement], timeout: float) -> None:
        """A worker that was not found would go on serving the old weights."""
        first = workers[0]
        expected = self._count_workers(first, timeout)
        if expected is not None and len(workers) < expected:
            raise unreached(f"only {len(workers)} of the engine's {expected} workers reached the trainer")
        if len(workers) < first.ranks * first.coupled_replicas:
            raise RefusedError(
                f"{self.name} reaches {len(workers) // first.ranks} of {first.coupled_replicas} data-parallel replicas "
                "that share their experts, so two versions would serve together: "
                "put them all behind one front end, with vLLM's internal load balancer"
            )

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        """vLLM's own count of the workers behind this handle, where that may be more than one replica's."""
        return None

    @abc.abstractmethod
    def _reset_prefix_cache(self, timeout: float) -> object: ...

    @abc.abstractmethod
    def _reset_encoder_cache(self, timeout: float) -> None: ...

    def _clear_caches(self, timeout: float) -> None:
        """Drop all that was computed from the old weights: KV blocks, here and in a connector, and embeddings."""
        if not all(worker.clears_cache for worker in self._workers) and self._reset_prefix_cache(timeout) is False:
            raise SyncError("vLLM could not clear its prefix cache, because requests still hold blocks of it")
        if any(worker.multimodal for worker in self._workers):
            self._reset_encoder_cache(timeout)

    def lend(self, loan: str) -> None:
        self._rpc(dataclasses.asdict(Call(loan=loan)), MAX_TIMEOUT)


class VllmServer(_Vllm):
    """A `vllm serve` process."""

    def __init__(self, url: str, *, api_key: str | None = None, link: Link | None = None, reload: bool = False) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https"):
            raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
        super().__init__(url, link, reload)
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def _take_connection(self, timeout: float) -> http.client.HTTPConnection:
        """One from an earlier request, unless the server may be about to close it."""
        while self._idle:
            connection, since = self._idle.pop()
            if connection.sock and time.monotonic() - since < _KEEP_ALIVE_SECONDS:
                connection.sock.settimeout(timeout)
                return connection
            connection.close()
        return self._connection(self._host, self._port, timeout=timeout)

    def _request(self, method: str, route: str, timeout: float, body: object = None) -> dict[str, Any]:
        connection = self._take_connection(timeout)
        try:
            connection.request(method, self._root + route, json.dumps(body).encode() if body else None, self._headers)
            response = connection.getresponse()
            text = response.read(1 << 16).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise SyncTimeout(f"{self.name} timed out: no answer to {route} for {timeout:g} s") from None
            raise PeerError(f"cannot reach {self.name}: {error}") from error
        if response.status == 200 and response.isclosed():
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()
        if response.status == 404 or (response.status != 200 and "weight_transfer_config" in text):
            raise InputError(f"{self.name} does not take weights: {_HOW_TO_START}")
        if response.status != 200:
            raise PeerError(f"{self.name} answered {route} with {response.status}: {text[:500]}")
        try:
            return dict(json.loads(text or "{}"))
        except (ValueError, TypeError):
            raise PeerError(f"{self.name} is not a vLLM server: it answered {route} with {text[:80]!r}") from None

    def locate(self, network: Network, timeout: float) -> list[str]:
        deadline = time.monotonic() + timeout
        while True:  # a server that is still starting refuses connections
            try:
                return super().locate(network, max(deadline - time.monotonic(), timeout / 4))
            except PeerError as error:
                if not isinstance(error.__cause__, ConnectionRefusedError) or time.monotonic() + 0.2 > deadline:
                    raise
            time.sleep(0.2)

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._request("POST", f"/{_RPC}", timeout, {"init_info": info})

    def is_running(self, timeout: float) -> bool:
        return not self._request("GET", "/is_paused", timeout).get("is_paused")

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        # Sleep level 0 only pauses the scheduler. Unlike /pause it has no fixed delay, and queues new requests.
        if running:
            self._request("POST", f"/sleep?level=0&mode={in_flight}", timeout)
        self._clear_caches(timeout)

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        if worker.balanced_outside:  # the count would include other servers' replicas
            return None
        return int(self._request("GET", "/get_world_size", timeout)["world_size"])

    def _reset_prefix_cache(self, timeout: float) -> object:
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        return self._request("POST", route, timeout).get("success")

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._request("POST", "/reset_encoder_cache", timeout)

    def resume(self, timeout: float) -> None:
        self._request("POST", "/wake_up?tags=scheduling", timeout)


class VllmLLM(_Vllm):
    """A `vllm.LLM` in this process. It cannot pause: sync between `generate()` calls."""

    def __init__(self, llm: Any, *, link: Link | None = None, reload: bool = False) -> None:
        super().__init__(f"LLM at {id(llm):#x}", link, reload)
        self._llm = llm

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._llm.collective_rpc(_RPC, kwargs={"init_info": info})

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        self._clear_caches(timeout)

    def _reset_prefix_cache(self, timeout: float) -> object:
        return self._llm.reset_prefix_cache(reset_connector=True)

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._llm.llm_engine.reset_encoder_cache()


class VllmActor(_Vllm):
    """A Ray actor with the methods of `vllm.LLM` or `AsyncLLM`.

    It needs `collective_rpc` and `reset_prefix_cache`. If it also has `is_paused`, `pause_generation` and
    `resume_generation`, it may serve requests all along. A multimodal engine with no guard also needs
    `reset_encoder_cache`, and one with data-parallel replicas `get_world_size`.
    """

    def __init__(self, actor: Any, *, link: Link | None = None, reload: bool = False) -> None:
        if missing := [method for method in ("collective_rpc", "reset_prefix_cache") if not hasattr(actor, method)]:
            raise InputError(f"{actor!r} has no method {' or '.join(missing)}")
        super().__init__(repr(actor), link, reload)
        self._actor = actor
        self._pauses = all(hasattr(actor, m) for m in ("is_paused", "pause_generation", "resume_generation"))

    def _call(self, method: str, timeout: float, *arguments: object, **keywords: object) -> Any:
        import ray

        try:
            return ray.get(getattr(self._actor, method).remote(*arguments, **keywords), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise SyncTimeout(f"{self.name} timed out: no answer to {method} for {timeout:g} s") from None
        except ray.exceptions.RayError as error:
            raise PeerError(f"{self.name} failed in {method}: {error}") from None

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._call("collective_rpc", timeout, _RPC, kwargs={"init_info": info})

    def is_running(self, timeout: float) -> bool:
        return not (self._pauses and self._call("is_paused", timeout))

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        if running and self._pauses:
            self._call("pause_generation", timeout, mode=in_flight, clear_cache=True)
        else:
            self._clear_caches(timeout)

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        if not worker.has_siblings or worker.balanced_outside:
            return None
        self._require_method("get_world_size", "to count the workers of all its data-parallel replicas")
        return int(self._call("get_world_size", timeout))

    def locate(self, network: Network, timeout: float) -> list[str]:
        addresses = super().locate(network, timeout)
        if any(worker.multimodal and not worker.guarded for worker in self._workers):
            self._require_method("reset_encoder_cache", "to drop the embeddings of the old weights")
        return addresses

    def _require_method(self, method: str, purpose: str) -> None:
        if not hasattr(self._actor, method):
            raise InputError(f"{self.name} needs a method {method}, {purpose}")

    def _reset_prefix_cache(self, timeout: float) -> object:
        if any(worker.has_connector for worker in self._workers):
            return self._call("reset_prefix_cache", timeout, reset_connector=True)
        return self._call("reset_prefix_cache", timeout)

    def _reset_encoder_cache(self, timeout: float) -> None:
        if hasattr(self._actor, "reset_encoder_cache"):  # else the guard does it
            self._call("reset_encoder_cache", timeout)

    def resume(self, timeout: float) -> None:
        if self._pauses:
            self._call("resume_generation", timeout)
        else:  # a generate() call may have slipped in between the pause and the write
            self._clear_caches(timeout)
