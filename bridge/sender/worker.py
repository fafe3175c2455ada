"""The one thread on which a bridge does its work.

Python raises KeyboardInterrupt and runs signal handlers on the main thread, at any line. That thread only waits
here, so neither can leave a session, a lock or a message half done.
"""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fp8sync.bridge.errors import InputError

_IDLE_SECONDS = 0.1
_EXIT_SECONDS = 1.0
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Task:
    """Work for the worker. Waiting for it takes no lock that an interrupt could leave held."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.future: Future = Future()  # for other threads than the one that may be interrupted
        self.future.set_running_or_notify_cancel()
        self.is_done = False
        self.is_released = False  # the caller may go on
        self._work = work
        self._result: Any = None
        self._error: BaseException | None = None
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
            self.future.set_exception(error)
        else:
            self.future.set_result(self._result)
        self._work = lambda: None  # it holds the source's layout
        self.is_done = True
        self.release()

    def release(self) -> None:
        self.is_released = True
        self._news.put(None)

    def sleep(self) -> None:
        """Until there is news, or for a moment."""
        try:
            self._news.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._result


class Worker:
    """Runs tasks in order, and `when_idle` ten times a second between them."""

    def __init__(self, when_idle: Callable[[], None]) -> None:
        self._when_idle = when_idle
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, daemon=True, name="fp8sync-bridge")
        self._thread.start()
        _workers.add(self)

    @property
    def is_this_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def submit(self, task: Task) -> None:
        self._tasks.put(task)

    def stop(self) -> None:
        """After the tasks that were submitted before."""
        self._tasks.put(None)

    def wait(self, task: Task, *, until_released: bool = False) -> None:
        while not (task.is_released if until_released else task.is_done):
            if self._stopped and not task.is_done:
                raise InputError("the bridge is closed")
            task.sleep()

    def _serve(self) -> None:
        try:
            while task := self._next_task():
                task.run()
                del task  # an idle bridge must not keep its report or its error alive
        finally:
            self._stopped = True

    def _next_task(self) -> Task | None:
        while True:
            try:
                return self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                pass
            self._when_idle()


@atexit.register
def _stop_workers() -> None:
    """A daemon thread that is inside torch while the interpreter ends, if only to free a tensor, aborts the process."""
    for worker in list(_workers):
        worker.stop()
        worker._thread.join(_EXIT_SECONDS)
