"""The handle on a server that is known only by its URL."""

from fp8sync.adapters.serving.routes import Routes, once_listening
from fp8sync.adapters.sglang import SglangServer
from fp8sync.adapters.sglang.settings import ROUTE
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge.interfaces import Engine, InFlight
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network


class Server(Engine, stock=True):
    """Stands for a `VllmServer` or an `SglangServer`, whichever answers each time that it is located."""

    calls_may_overlap = True

    def __init__(self, url: str, *, api_key: str | None = None, link: Link | None = None) -> None:
        self.name = url
        self.link = link
        self._routes = Routes(url, api_key, "a server", "")
        self._vllm, self._sglang = VllmServer(url, api_key=api_key), SglangServer(url, api_key=api_key)
        self._found: Engine = self._vllm

    def locate(self, network: Network, timeout: float) -> list[str]:
        once_listening(lambda seconds: self.probe(network, seconds), timeout)
        addresses = self._found.locate(network, timeout)
        self.secret, self.skips_idle_pause = self._found.secret, self._found.skips_idle_pause
        return addresses

    def probe(self, network: Network, timeout: float) -> None:
        self._routes.present(network)
        status, _ = self._routes.send("POST", f"{ROUTE}is_paused", timeout)
        self._routes.disconnect()
        self._found = self._sglang if status == 200 else self._vllm

    def why_not_continue(self) -> str | None:
        return self._found.why_not_continue()

    def is_running(self, timeout: float) -> bool:
        return self._found.is_running(timeout)

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        self._found.pause(running, in_flight, timeout)

    def clear_caches(self, timeout: float) -> None:
        self._found.clear_caches(timeout)

    def lend(self, loan: str) -> None:
        self._found.lend(loan)

    def lend_continuing(self, loan: str) -> None:
        self._found.lend_continuing(loan)

    def resume(self, timeout: float) -> None:
        self._found.resume(timeout)
