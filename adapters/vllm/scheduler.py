"""The guard: a scheduler for vLLM that runs nothing on dummy or partly written weights, whoever resumes it."""

import logging
import weakref
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from fp8sync.adapters.vllm.cache_salt import VersionSalt
from fp8sync.adapters.vllm.engine_core import Pauses
from fp8sync.adapters.vllm.guard_socket import GuardSocket, name_for
from fp8sync.adapters.vllm.weight_versions import WeightVersions

log = logging.getLogger("fp8sync")


class GuardedScheduler(Scheduler):
    """Requests wait, and run once a sync has filled the engine. Otherwise it is the scheduler that vLLM would pick."""

    def __new__(cls, vllm_config: Any, *_: Any, **__: Any) -> "GuardedScheduler":
        # Once a class is named, vLLM no longer chooses between its two schedulers.
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(_GuardedAsyncScheduler if is_async and cls is GuardedScheduler else cls)

    def __init__(self, vllm_config: Any, *arguments: Any, **keywords: Any) -> None:
        self.guard_name = name_for(vllm_config)
        self.pauses = Pauses()
        socket = GuardSocket(self.guard_name, self.pauses.lift)
        self._close_socket = weakref.finalize(self, socket.close)
        self._close_socket.atexit = False  # a forked child that exits would close it for this process too
        self.marker = socket.marker
        self.marker.unfilled = vllm_config.load_config.load_format == "dummy"
        self.marker.idle = True
        self.weight_versions = WeightVersions(self.marker)
        self._batches_under_way = 0
        self._emptied_sessions: set[Request] = set()  # their blocks are gone, but their tokens still count as computed
        self._has_told_of_waiting = False
        self._multimodal = vllm_config.model_config.is_multimodal_model
        super().__init__(vllm_config, *arguments, **keywords)
        self._salt = VersionSalt(self.kv_cache_manager)

    @property
    def _pause_state(self) -> PauseState:
        """What the scheduler obeys."""
        return PauseState.PAUSED_ALL if self.marker.why_not_serve else self._asked

    @_pause_state.setter
    def _pause_state(self, state: PauseState) -> None:
        self._asked = state
        is_paused = state != PauseState.UNPAUSED
        self.pauses.note(is_paused)
        self.marker.paused = is_paused

    @property
    def pause_state(self) -> PauseState:
        """What it reports: the state that it returns to. vLLM fails if data-parallel replicas differ in this."""
        return PauseState.PAUSED_ALL if self.marker.holds else self._asked

    def add_request(self, request: Request, *arguments: Any, **keywords: Any) -> None:
        self.marker.idle = False
        if self.marker.unfilled and not self._has_told_of_waiting:
            log.warning("fp8sync: requests wait for a sync, because %s", self.marker.why_not_serve)
            self._has_told_of_waiting = True
        self._salt.apply(request)  # vLLM also reads its hashes before the look-up, as when it orders the queue
        super().add_request(request, *arguments, **keywords)

    def schedule(self, *arguments: Any, **keywords: Any) -> Any:
        self._batches_under_way += 1
        if self.marker.take_change():  # here, no resume by someone else can come between the clearing and the write
            self._retire_old_caches()
        self._rewind_emptied_sessions()
        batch = super().schedule(*arguments, **keywords)
        self.weight_versions.note_scheduled(batch)
        if batch.total_num_scheduled_tokens:
            self.marker.count_step()
        return batch

    def _retire_old_caches(self) -> None:
        """See to it that no request which starts from now on uses what the old weights computed."""
        if self.marker.take_demand_to_clear():
            self.reset_prefix_cache(reset_running_requests=True)
            self._salt.drop()
        else:
            self._salt.renew()
        # The workers have dropped the embeddings themselves. vLLM encodes again an image that a request is halfway in.
        if self._multimodal:
            self.reset_encoder_cache()

    def reset_prefix_cache(self, reset_running_requests: bool = False, *arguments: Any, **keywords: Any) -> bool:
        """vLLM's reset frees only the blocks of running requests, and raises if a streaming session holds others."""
        if reset_running_requests:
            self._empty_waiting_sessions()
        return bool(super().reset_prefix_cache(reset_running_requests, *arguments, **keywords))

    def _empty_waiting_sessions(self) -> None:
        """Free the blocks of streaming-input sessions that are between two turns."""
        between_turns = (RequestStatus.WAITING_FOR_STREAMING_REQ, RequestStatus.WAITING)
        for request in self.requests.values():
            if request.resumable and request.status in between_turns and request.num_computed_tokens:
                self._free_request_blocks(request)
                self.encoder_cache_manager.free(request)
                self._emptied_sessions.add(request)

    def _rewind_emptied_sessions(self) -> None:
        """Have each compute its history again, once its next input has come.

        Not sooner: when vLLM takes that input, it may cut the history down to the tokens that count as computed.
        """
        for session in list(self._emptied_sessions):
            if session.status != RequestStatus.WAITING_FOR_STREAMING_REQ:
                session.num_computed_tokens = 0
                self._emptied_sessions.remove(session)

    def update_from_output(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        self.weight_versions.note_output(batch)
        outputs = super().update_from_output(batch, *arguments, **keywords)
        self._batches_under_way -= 1
        self.marker.idle = not (self.requests or self._batches_under_way)
        return outputs

    def shutdown(self) -> None:
        self._close_socket()
        super().shutdown()


class _GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):
    """The same guard on vLLM's scheduler for overlapping batches."""
