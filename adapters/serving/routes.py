"""Calling the HTTP routes of an engine's server."""

import json
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3

from fp8sync.adapters.serving.access import credentials, proof_of
from fp8sync.bridge.errors import InputError, PeerError, SyncTimeout
from fp8sync.transport.address import Network

T = TypeVar("T")

_REDIAL_SECONDS = 0.2
_KEEP_ALIVE_SECONDS = 1.0
_KEPT_CONNECTIONS = 4
_MAX_ANSWER_BYTES = 1 << 16


class NotListening(PeerError):
    """The connection was refused, as it is while a server starts."""


class RouteFailed(PeerError):
    """The engine raised an error while it served a route."""


def once_listening(attempt: Callable[[float], T], timeout: float) -> T:
    """Wait for a server that is still starting. `attempt` takes its own timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return attempt(max(deadline - time.monotonic(), timeout / 4))
        except NotListening:
            if time.monotonic() + _REDIAL_SECONDS > deadline:
                raise
        time.sleep(_REDIAL_SECONDS)


class Routes:
    """The server at `url`. `kind` names what it should be, and `how_to_start` is the advice if it lacks a route."""

    def __init__(self, url: str, api_key: str | None, kind: str, how_to_start: str) -> None:
        if not _is_server_url(url):
            raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
        self.offered_secret = proof_of(api_key) if api_key else ""  # for the receivers, if they have none
        self._url = url
        self._root = urlsplit(url).path.rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        self._kind = kind
        self._how_to_start = how_to_start
        self._pool: urllib3.HTTPConnectionPool | None = None
        self._pool_used_at = 0.0
        self.present(Network())

    def present(self, network: Network) -> None:
        """From now on, show the server the API key and this network's secret."""
        self._headers = {"Content-Type": "application/json"} | credentials(self._api_key, network)

    def disconnect(self) -> None:
        """The next request takes a new connection."""
        self._pool = None

    def request(self, method: str, route: str, timeout: float, body: object = None) -> dict[str, Any]:
        """Call a route, and return the JSON object that it answers with."""
        status, text = self.send(method, route, timeout, body)
        if status != 200:
            self.disconnect()  # after an error, a server may close the connection without notice
            if status == 401:
                raise InputError(
                    f"{self._url} answered 401: give its API key (api_key=, --api-key or, for vLLM, VLLM_API_KEY), "
                    "or set its FP8SYNC_SECRET"
                )
            if status == 404:
                raise InputError(f"{self._url} does not take weights: {self._how_to_start}")
            kind = RouteFailed if status in (400, 500) else PeerError
            raise kind(f"{self._url} answered {route} with {status}: {text[:500]}")
        try:
            return dict(json.loads(text or "{}"))
        except (ValueError, TypeError):
            raise PeerError(f"{self._url} is not {self._kind}: it answered {route} with {text[:80]!r}") from None

    def send(self, method: str, route: str, timeout: float, body: object = None) -> tuple[int, str]:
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
            kind = NotListening if isinstance(error.__cause__, ConnectionRefusedError) else PeerError
            raise kind(f"cannot reach {self._url}: {error.__cause__ or error}") from error
        except urllib3.exceptions.TimeoutError:
            raise SyncTimeout(f"{self._url} timed out: no answer to {route} for {timeout:g} s") from None
        except urllib3.exceptions.HTTPError as error:
            raise PeerError(f"cannot reach {self._url}: {error}") from error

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
