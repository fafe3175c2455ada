"""How workers reach their guard: an abstract Unix socket, which leaves no file behind however the engine ends."""

import contextlib
import enum
import os
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from fp8sync.adapters.serving.guard_flags import Marker

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_TIMEOUT = 60.0


class Ask(bytes, enum.Enum):
    FLAGS = b"f"
    LIFT_PAUSE = b"p"
    LIFT_SLEEP = b"s"  # lift the pause only if it is a sleep at level 0


def name_for(vllm_config: Any) -> str:
    """The name of the socket that one scheduler shares with its workers."""
    parallel = vllm_config.parallel_config
    name = f"fp8sync-guard-{vllm_config.instance_id}-{parallel.data_parallel_index}"
    if parallel.distributed_executor_backend == "external_launcher":
        name += f"-{os.getpid()}"  # each rank has a scheduler, and the instance id is only the time of its start
    return name


class GuardSocket:
    """The guard's end. It hands out `marker`, and calls `lift(only_sleep)` on a thread of its own."""

    def __init__(self, name: str, lift: Callable[[bool], None]) -> None:
        self._lift = lift
        self._memory = os.memfd_create(name)
        self.marker = Marker(self._memory)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen()
        threading.Thread(target=self._serve, daemon=True, name="fp8sync-guard").start()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # vLLM may shut down twice
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                with caller, contextlib.suppress(OSError):
                    self._answer(caller)
        os.close(self._memory)

    def _answer(self, caller: socket.socket) -> None:
        _require_same_user(caller)
        caller.settimeout(_TIMEOUT)
        ask = caller.recv(1)
        if ask == Ask.FLAGS:
            socket.send_fds(caller, [ask], [self._memory])
        elif ask:
            self._lift(ask == Ask.LIFT_SLEEP)


def fetch_flags(name: str) -> Marker:
    """Raises ConnectionRefusedError if that guard is not on this machine."""
    with _dial(name, Ask.FLAGS) as guard:
        _, (memory,), _, _ = socket.recv_fds(guard, 1, 1)
    try:
        return Marker(memory)
    finally:
        os.close(memory)


def ask_to_lift_pause(name: str, only_sleep: bool) -> None:
    """Does not wait for the answer."""
    _dial(name, Ask.LIFT_SLEEP if only_sleep else Ask.LIFT_PAUSE).close()


def _dial(name: str, ask: Ask) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        guard = on_error.enter_context(socket.socket(socket.AF_UNIX))
        guard.settimeout(_TIMEOUT)
        guard.connect("\0" + name)
        _require_same_user(guard)
        guard.sendall(ask.value)
        on_error.pop_all()
    return guard


def _require_same_user(peer: socket.socket) -> None:
    """An abstract socket has no permissions of its own."""
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError(f"the other end of the guard's socket belongs to user {user}")
