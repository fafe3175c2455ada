"""A scheduler, for vLLM's `--scheduler-cls`, that runs nothing on partly written weights, whoever resumes it."""

import logging
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler

from fp8sync.adapters.vllm.guard_flags import Marker, path_for

log = logging.getLogger("fp8sync")


class GuardedScheduler(Scheduler):
    """Requests wait, and run once a sync has healed the engine. Otherwise it is the scheduler that vLLM would pick."""

    def __new__(cls, vllm_config: Any, *_: Any, **__: Any) -> "GuardedScheduler":
        return super().__new__(_GuardedAsyncScheduler if vllm_config.scheduler_config.async_scheduling else cls)

    def __init__(self, vllm_config: Any, *arguments: Any, **keywords: Any) -> None:
        self._marker_path = path_for(vllm_config)
        self._marker = Marker(self._marker_path, create=True)
        self._marker.idle, self._batches_under_way = True, 0
        self._must_warn_of_noise = vllm_config.load_config.load_format == "dummy"
        self._multimodal = vllm_config.model_config.is_multimodal_model
        super().__init__(vllm_config, *arguments, **keywords)

    @property
    def _pause_state(self) -> PauseState:
        """What the scheduler obeys."""
        return PauseState.PAUSED_ALL if self._marker.dirty else self._asked

    @_pause_state.setter
    def _pause_state(self, state: PauseState) -> None:
        self._asked = state

    @property
    def pause_state(self) -> PauseState:
        """What it reports: the state that it returns to. vLLM fails if data-parallel replicas differ in this."""
        return PauseState.PAUSED_ALL if self._marker.holds else self._asked

    def add_request(self, *arguments: Any, **keywords: Any) -> None:
        self._marker.idle = False
        if self._must_warn_of_noise and not (self._marker.synced or self._marker.dirty):
            log.warning("fp8sync: a request has come before the first sync: the dummy weights answer with noise")
            self._must_warn_of_noise = False
        super().add_request(*arguments, **keywords)

    def schedule(self, *arguments: Any, **keywords: Any) -> Any:
        self._batches_under_way += 1
        if self._marker.take_change():  # here, no resume by someone else can come between the clearing and the write
            self.reset_prefix_cache(reset_running_requests=True)
            if self._multimodal:  # the workers have dropped the embeddings themselves
                self.reset_encoder_cache()
        return super().schedule(*arguments, **keywords)

    def update_from_output(self, *arguments: Any, **keywords: Any) -> Any:
        outputs = super().update_from_output(*arguments, **keywords)
        self._batches_under_way -= 1
        self._marker.idle = not (self.requests or self._batches_under_way)
        return outputs

    def shutdown(self) -> None:
        self._marker_path.unlink(missing_ok=True)
        super().shutdown()


class _GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):
    pass
