"""Calls on other threads."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]

# The standard pool does not fit: it joins its threads at exit, so a call that never returns would keep the
# process alive, and it takes no work once the main thread has ended, when a sync may still be under way.
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def background(function: Callable[..., T], *arguments: object) -> "Future[T]":
    """Call `function` on a daemon thread that has no other work."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _start_thread()

    def work() -> None:
        try:
            result = function(*arguments)
        except BaseException as error:
            _idle.append(inbox)
            future.set_exception(error)
        else:
            _idle.append(inbox)
            future.set_result(result)

    inbox.put(work)
    return future


def keep_ready(count: int) -> None:
    """Start threads until `count` are idle. Python 3.12 starts none after the main thread has ended."""
    while len(_idle) < count:
        _idle.append(_start_thread())


def _start_thread() -> _Inbox:
    inbox = _Inbox()

    def serve() -> None:
        while True:
            inbox.get()()

    threading.Thread(target=serve, daemon=True, name="fp8sync").start()
    return inbox
