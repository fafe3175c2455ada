"""fp8sync beside SGLang's tokenizer manager: it passes calls to the schedulers, and drains requests."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import DestroyWeightsUpdateGroupReqInput

from fp8sync.adapters.sglang.messages import PREFIX, State

METHODS = ("call_workers", "count_workers", "is_paused", "why_not_ready", "drain", "admit")
_ABORT_SECONDS = 0.02  # between two rounds; a request that was being tokenized misses the first


class FrontEnd:
    """It leaves nothing open that a dead trainer would have to close."""

    def __init__(self, tokenizer_manager: Any) -> None:
        self._manager = tokenizer_manager
        self._asking = asyncio.Lock()
        self._admitting = asyncio.Event()
        self._holders: set[asyncio.Task[None]] = set()
        self._trainers_timeout = 0.0

    async def run(self, method: str, arguments: Mapping[str, Any]) -> Any:
        """Call one of `METHODS`."""
        return await getattr(self, method)(**arguments)

    async def call_workers(self, call: dict[str, Any]) -> None:
        """Pass a `WorkerCall` to each scheduler. After a write, answers get the new version."""
        if not call["loan"]:
            self._trainers_timeout = call["timeout"]
        states = await self._ask(call)
        if any(state.was_written for state in states):
            if not any(state.why_not_serve for state in states):
                self._manager._update_weight_version_if_provided(str(states[0].weight_version))
            await self.admit()

    async def count_workers(self) -> int:
        return len({rank for state in await self._ask(None) for rank in state.ranks})

    async def is_paused(self) -> bool:
        return bool(self._manager.is_pause)

    async def why_not_ready(self) -> str | None:
        """A pause does not count."""
        states = await self._ask(None)
        reasons = [state.why_not_serve or ("the engine is asleep" if state.is_asleep else None) for state in states]
        return next(filter(None, reasons), None)

    async def drain(self, abort: bool) -> None:
        """Hold new requests, and return once the others have ended."""
        await self.admit()
        if await self.why_not_ready():  # its requests wait for this very sync
            return
        self._admitting, drained = asyncio.Event(), asyncio.Event()
        holder = asyncio.create_task(self._hold(drained, self._admitting))
        self._holders.add(holder)
        holder.add_done_callback(self._holders.discard)
        while abort and not drained.is_set():
            self._manager.abort_request(abort_all=True)
            await asyncio.wait([asyncio.ensure_future(drained.wait())], timeout=_ABORT_SECONDS)
        await drained.wait()

    async def admit(self) -> None:
        """Let held requests in."""
        self._admitting.set()

    async def _hold(self, drained: asyncio.Event, admitting: asyncio.Event) -> None:
        async with self._manager.model_update_lock.writer_lock:
            drained.set()
            with contextlib.suppress(TimeoutError):  # the trainer is gone
                await asyncio.wait_for(admitting.wait(), self._trainers_timeout)

    async def _ask(self, call: dict[str, Any] | None) -> list[State]:
        """The state of each data-parallel replica, after it has answered `call`, if there is one."""
        self._manager.auto_create_handle_loop()
        request = DestroyWeightsUpdateGroupReqInput(group_name=PREFIX + msgspec.json.encode(call).decode())
        async with self._asking:
            replies = await self._manager.destroy_weights_update_group_communicator(request)
        return [msgspec.json.decode(reply.message, type=State) for reply in replies]
