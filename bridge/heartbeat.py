"""Showing a peer that work goes on. Its timeout counts from the last sign of progress."""

import gc
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fp8sync.bridge.threads import background

T = TypeVar("T")
Pulse = Callable[[], None]
"""Call it during long work, as often as you like: it keeps the other side from timing out."""
_LOOK_SECONDS = 0.05


class Heartbeat:
    """A `Pulse` that calls `beat` at most four times per timeout. Any thread may call it."""

    def __init__(self, beat: Callable[[], None], timeout: float) -> None:
        self._beat = beat
        self._interval = min(timeout / 4, 1.0)
        self._last = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self) -> None:
        if time.monotonic() - self._last >= self._interval:
            with self._lock:
                self._last = time.monotonic()
                self._beat()


def patiently(work: Callable[[], T], pulse: Pulse) -> T:
    """Run `work`, which cannot call `pulse` itself, and pulse for it while it uses the processor.

    Work that is stuck in a system call, as on a disk that hangs, gives no pulse.
    Such work is planning, whose many small objects all live on, so garbage is not collected meanwhile.
    """
    clock = time.pthread_getcpuclockid(threading.get_ident())
    done = threading.Event()

    def watch(used: float) -> None:
        while not done.wait(_LOOK_SECONDS):
            before, used = used, time.clock_gettime(clock)
            if used > before:
                pulse()

    watcher = background(watch, time.clock_gettime(clock))
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return work()
    finally:
        if was_collecting:
            gc.enable()
        done.set()
        watcher.result()
