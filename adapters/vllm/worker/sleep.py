"""Whether vLLM's weights are asleep. Their addresses then have no memory behind them, and a write is fatal."""

from collections.abc import Callable
from typing import Any

WEIGHTS_TAG = "weights"


def watch(can_sleep: bool) -> Callable[[], bool]:
    """Returns the check. Call this before the engine first sleeps."""
    if not can_sleep:
        return lambda: False
    from vllm.device_allocator import cumem

    allocator = cumem.CuMemAllocator.get_instance()
    if not hasattr(cumem.AllocationData, "is_asleep"):
        return _follow_calls(allocator)
    return lambda: any(each.is_asleep and each.tag == WEIGHTS_TAG for each in allocator.pointer_to_data.values())


def _follow_calls(allocator: Any) -> Callable[[], bool]:
    """vLLM 0.24 keeps no record. Each sleep unmaps all memory, and each waking maps that of some tags."""
    sleep, wake_up = allocator.sleep, allocator.wake_up
    is_asleep = False

    def noting_sleep(*arguments: Any, **keywords: Any) -> None:
        nonlocal is_asleep
        is_asleep = True
        sleep(*arguments, **keywords)

    def noting_wake_up(tags: list[str] | None = None) -> None:
        nonlocal is_asleep
        wake_up(tags)
        is_asleep &= tags is not None and WEIGHTS_TAG not in tags

    allocator.sleep = noting_sleep
    allocator.wake_up = noting_wake_up
    return lambda: is_asleep
