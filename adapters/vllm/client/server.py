"""The handle on a `vllm serve` process, through its HTTP routes."""

import json
import time
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import urllib3

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall
from fp8sync.adapters.vllm.access import api_key_from_environment, credentials, proof_of
from fp8sync.adapters.vllm.client.base import RPC, VllmEngine
from fp8sync.bridge.errors import InputError, PeerError, RefusedError, SyncTimeout
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network

_KEEP_ALIVE_SECONDS = 1.0
_KEPT_CONNECTIONS = 4
_MAX_ANSWER_BYTES = 1 << 16
_REDIAL_SECONDS = 0.2
_MORE_ROLL_CALLS = 7  # each on a new connection, which a load balancer may give to another engine
_HOW_TO_START = (
    "start it with `fp8sync serve MODEL`, or "
    """start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":"fp8sync"}'"""
)


class _NotListening(PeerError):
    """The connection was refused, as it is while a server starts."""


class _RouteFailed(PeerError):
    """vLLM raised an error while it served a route."""


class VllmServer(VllmEngine, stock=True):
    """A `vllm serve` process. `api_key` is by default `VLLM_API_KEY`."""

    calls_may_overlap = True

    def __init__(self, url: str, *, api_key: str | None = None, link: Link | None = None, reload: bool = False) -> None:
        if not _is_server_url(url):
            raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
        super().__init__(url, link, reload)
        self._url = url
        self._root = urlsplit(url).path.rstrip("/").removesuffix("/v1")
        self._api_key = api_key or api_key_from_environment()
        self._offered_secret = proof_of(self._api_key) if self._api_key else ""
        self._network: Network | None = None
        self._present(Network())
        self._pool: urllib3.HTTPConnectionPool | None = None
        self._pool_used_at = 0.0

    def locate(self, network: Network, timeout: float) -> list[str]:
        """Also waits for a server that is still starting."""
        self._present(network)
        deadline = time.monotonic() + timeout
        while True:
            try:
                return super().locate(network, max(deadline - time.monotonic(), timeout / 4))
            except _NotListening:
                if time.monotonic() + _REDIAL_SECONDS > deadline:
                    raise
            time.sleep(_REDIAL_SECONDS)

    def probe(self, network: Network, timeout: float) -> None:
        self._present(network)
        self._request("GET", "/is_paused", timeout)

    def is_running(self, timeout: float) -> bool:
        return not self._request("GET", "/is_paused", timeout).get("is_paused")

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        # Sleep level 0 only pauses the scheduler. Unlike /pause it has no fixed delay, and queues new requests.
        if running:
            mode = "keep" if in_flight == "continue" else in_flight
            self._request("POST", f"/sleep?level=0&mode={mode}", timeout)
        super().pause(running, in_flight, timeout)

    def resume(self, timeout: float) -> None:
        self._request("POST", "/wake_up?tags=scheduling", timeout)

    def _present(self, network: Network) -> None:
        """From now on, show the server the API key and this network's secret."""
        if network != self._network:
            self._headers = {"Content-Type": "application/json"} | credentials(self._api_key, network)
            self._network = network

    def _first_call(self, timeout: float) -> WorkerCall:
        has_stock_pause = not self._overrides("pause")
        return replace(super()._first_call(timeout), pauses_by_sleep=has_stock_pause, secret=self._offered_secret)

    def _roll_call(self, network: Network, timeout: float) -> list[Announcement]:
        """Raises if the URL leads to several engines in turn, of which a sync would reach only one."""
        workers = super()._roll_call(network, timeout)
        addresses = {worker.address for worker in workers}
        for _ in range(_MORE_ROLL_CALLS):
            self._pool = None
            if addresses.isdisjoint(worker.address for worker in super()._roll_call(network, timeout)):
                raise RefusedError(
                    f"{self.name} leads to several engines in turn, as a load balancer does, "
                    "and a sync would reach only one: give each engine's own URL"
                )
        return workers

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        try:
            self._request("POST", f"/{RPC}", timeout, {"init_info": info})
        except _RouteFailed as error:
            if info["loan"]:
                raise
            # The plug-in never raises. So either the engine is dead, and this fails too, or it lacks the plug-in.
            self._request("GET", "/is_paused", timeout)
            raise InputError(f"{self.name} does not take weights: {_HOW_TO_START}. {error}") from None

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        if worker.balanced_outside:  # the count would include other servers' replicas
            return None
        return int(self._request("GET", "/get_world_size", timeout)["world_size"])

    def _reset_prefix_cache(self, timeout: float) -> object:
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        return self._request("POST", route, timeout).get("success")

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._request("POST", "/reset_encoder_cache", timeout)

    def _request(self, method: str, route: str, timeout: float, body: object = None) -> dict[str, Any]:
        """Call a route, and return the JSON object that it answers with."""
        status, text = self._send(method, route, timeout, body)
        if status != 200:
            self._pool = None  # after an error, vLLM may close the connection without notice
            if status == 401:
                raise InputError(
                    f"{self.name} answered 401: give its API key (api_key=, --api-key or VLLM_API_KEY), "
                    "or set its FP8SYNC_SECRET"
                )
            if status == 404:
                raise InputError(f"{self.name} does not take weights: {_HOW_TO_START}")
            kind = _RouteFailed if status in (400, 500) else PeerError
            raise kind(f"{self.name} answered {route} with {status}: {text[:500]}")
        try:
            return dict(json.loads(text or "{}"))
        except (ValueError, TypeError):
            raise PeerError(f"{self.name} is not a vLLM server: it answered {route} with {text[:80]!r}") from None

    def _send(self, method: str, route: str, timeout: float, body: object) -> tuple[int, str]:
        """Send one request, once: a pause that is repeated could land after its resume. Returns status and text."""
        try:
            with self._fresh_pool().urlopen(
                method,
                self._root + route,
                body=json.dumps(body).encode() if body else None,
                headers=self._headers,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            ) as response:
                return response.status, response.read(_MAX_ANSWER_BYTES).decode(errors="replace")
        except urllib3.exceptions.NewConnectionError as error:  # first, since urllib3 counts it as a timeout
            kind = _NotListening if isinstance(error.__cause__, ConnectionRefusedError) else PeerError
            raise kind(f"cannot reach {self.name}: {error.__cause__ or error}") from error
        except urllib3.exceptions.TimeoutError:
            raise SyncTimeout(f"{self.name} timed out: no answer to {route} for {timeout:g} s") from None
        except urllib3.exceptions.HTTPError as error:
            raise PeerError(f"cannot reach {self.name}: {error}") from error

    def _fresh_pool(self) -> urllib3.HTTPConnectionPool:
        """Connections that have lain idle are given up: the server might close one just as a request goes out."""
        now = time.monotonic()
        pool = self._pool  # read once, since calls come from several threads
        if pool is None or now - self._pool_used_at > _KEEP_ALIVE_SECONDS:
            pool = urllib3.connection_from_url(self._url, maxsize=_KEPT_CONNECTIONS)
            self._pool = pool
        self._pool_used_at = now
        return pool


def _is_server_url(url: str) -> bool:
    try:
        parts = urllib3.util.parse_url(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.host)
