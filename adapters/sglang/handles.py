"""The handles on an SGLang engine. Each calls the methods of `front_end.FrontEnd`."""

import abc
import asyncio
import threading
from typing import Any

from fp8sync.adapters.serving.discovery import Announcement
from fp8sync.adapters.serving.handle import Handle, OverHttp
from fp8sync.adapters.serving.routes import Routes
from fp8sync.adapters.sglang.settings import ROUTE
from fp8sync.bridge.errors import InputError, SyncTimeout
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network

_HOW_TO_START = "start it with `fp8sync serve MODEL --engine sglang`"


class SglangHandle(Handle):
    """The scheduler's own thread is lent, so nothing runs during a write. It clears its caches by itself after one."""

    def is_running(self, timeout: float) -> bool:
        return not self._ask("is_paused", timeout)

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        if running and in_flight in ("wait", "abort"):
            self._ask("drain", timeout, abort=in_flight == "abort")

    def resume(self, timeout: float) -> None:
        self._ask("admit", timeout)

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._ask("call_workers", timeout, call=info)

    def _count_workers(self, worker: Announcement, timeout: float) -> int | None:
        return int(self._ask("count_workers", timeout))

    @abc.abstractmethod
    def _ask(self, method: str, timeout: float, **arguments: object) -> Any:
        """Call a method of the front end, and wait for its result."""


class SglangServer(OverHttp, SglangHandle, stock=True):
    """An SGLang server. `api_key` is its `--admin-api-key` if it has one, and else its `--api-key`."""

    def __init__(self, url: str, *, api_key: str | None = None, link: Link | None = None) -> None:
        self.name = url
        self.link = link
        self._routes = Routes(url, api_key, "an SGLang server", _HOW_TO_START)

    def _ask(self, method: str, timeout: float, **arguments: object) -> Any:
        return self._routes.request("POST", ROUTE + method, timeout, arguments).get("result")


class SglangEngine(SglangHandle, stock=True):
    """An `sglang.Engine` in this process. In a coroutine, call `await asyncio.to_thread(bridge.sync)`."""

    in_process = True

    def __init__(self, engine: Any, *, link: Link | None = None) -> None:
        if not hasattr(getattr(engine, "tokenizer_manager", None), "fp8sync"):
            raise InputError("this is no sglang.Engine that takes syncs: start one with SGLang's engine_settings")
        self.name = f"Engine at {id(engine):#x}"
        self.link = link
        self._engine = engine
        self._turning = threading.Lock()  # held by the thread that runs the engine's loop for a call

    def probe(self, network: Network, timeout: float) -> None:
        """It is as alive as this process."""

    def _ask(self, method: str, timeout: float, **arguments: object) -> Any:
        async def ask() -> Any:  # a call that is given up must still take its answer from SGLang's queue
            work = self._engine.tokenizer_manager.fp8sync.run(method, arguments)
            return await asyncio.wait_for(asyncio.shield(work), timeout)

        loop = self._engine.loop
        try:
            with self._turning:
                if not loop.is_running():
                    return loop.run_until_complete(ask())
            return asyncio.run_coroutine_threadsafe(ask(), loop).result(timeout)
        except TimeoutError:
            raise SyncTimeout(
                f"{self.name} timed out: no answer to {method} for {timeout:g} s. "
                "A sync must not block the engine's event loop"
            ) from None
