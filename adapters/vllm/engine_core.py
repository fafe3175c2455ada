"""All that the guard needs from vLLM's `EngineCore`, which a scheduler is not given: lifting a pause, and readiness."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore, EngineCoreProc

log = logging.getLogger("fp8sync")


class Pauses:
    """An engine's pauses, so that a trainer's can be lifted, and no other."""

    def __init__(self) -> None:
        self.core: Callable[[], Any] = lambda: None  # a weak reference, from the first pause on
        self.sleep_level: int | None = None  # of the call of `sleep` that is under way
        self._standing: list[int | None] = []  # the sleep level of each pause since the last resume
        _extend_core()

    def note(self, is_paused: bool) -> None:
        """The scheduler was paused or resumed. Each change makes a new list, by which `lift` sees it."""
        self._standing = [*self._standing, self.sleep_level] if is_paused else []

    def hand_over(self) -> bool:
        """End a sleep at level 0, such as a sync's, if a pause stands beside it. Returns whether one does."""
        if not {0, None} <= set(self._standing):
            return False
        self._standing = [level for level in self._standing if level != 0]
        return True

    def lift(self, only_sleep: bool) -> None:
        """Have the engine's thread resume once the pause is complete, unless someone else has paused it too."""
        core = self.core()
        standing = self._standing
        is_the_trainers = standing == [0] or (standing == [None] and not only_sleep)
        if not (is_the_trainers and hasattr(core, "input_queue")):  # a core in its caller's process has no loop
            return

        def resume(core: Any) -> None:
            if self._standing is standing:
                log.warning("fp8sync: the trainer that paused this engine is gone, so it resumes")
                core.resume_scheduler()
                _wake(core)  # the loop waits for input before it looks for work

        core._idle_state_callbacks.insert(0, resume)  # the last to run, behind the one that completes the pause
        _wake(core)


def _wake(core: Any) -> None:
    core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))


def _why_not_ready(core: Any) -> str | None:
    return core.scheduler.marker.why_not_serve or ("the engine is asleep" if core.model_executor.is_sleeping else None)


def _introducing_core(pause: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pause)
    def introduce_and_pause(core: Any, *arguments: Any, **keywords: Any) -> Any:
        if hasattr(core.scheduler, "pauses"):
            core.scheduler.pauses.core = weakref.ref(core)
        return pause(core, *arguments, **keywords)

    return introduce_and_pause


@functools.cache
def _extend_core() -> None:
    """Front ends call the new methods by name."""
    EngineCore.fp8sync_guard_name = lambda core: core.scheduler.guard_name
    EngineCore.fp8sync_why_not_ready = _why_not_ready
    sleep, wake_up = EngineCore.sleep, EngineCore.wake_up

    @functools.wraps(sleep)
    def noting_level(core: Any, level: int = 1, *arguments: Any, **keywords: Any) -> Any:
        pauses = getattr(core.scheduler, "pauses", None)
        if pauses is None:  # another engine of this process
            return sleep(core, level, *arguments, **keywords)
        pauses.sleep_level = level
        try:
            return sleep(core, level, *arguments, **keywords)
        finally:
            pauses.sleep_level = None

    @functools.wraps(wake_up)
    def sparing_pauses(core: Any, tags: list[str] | None = None) -> Any:
        if tags == ["scheduling"] and hasattr(core.scheduler, "pauses") and core.scheduler.pauses.hand_over():
            return not core.model_executor.is_sleeping
        return wake_up(core, tags)

    for kind in (EngineCore, EngineCoreProc):
        kind.pause_scheduler = _introducing_core(kind.pause_scheduler)
    EngineCore.sleep = noting_level
    EngineCore.wake_up = sparing_pauses
