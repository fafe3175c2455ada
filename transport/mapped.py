"""Files mapped for reading, which another process may cut short without killing this one.

`cp` truncates the file that it overwrites. Linux then answers a read of the map with SIGBUS, as it does when a network
file system loses the file. While a map exists, a handler takes that signal, puts zeros in the map's place, and tells
its owner, who must discard what was read. Any other SIGBUS goes to the handler that was there before.
"""

import ctypes
import mmap
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_SA_SIGINFO = 4
_MAP_FIXED = 0x10


class _Action(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Fault(ctypes.Structure):
    """The start of `siginfo_t`."""

    _fields_ = (("signal", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


class _Map(NamedTuple):
    addresses: range
    on_loss: Callable[[], None]


_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
# A process has one handler for each signal, so this state is the process's too.
_maps: dict[int, _Map] = {}  # by first address
_previous = _Action()
_changing = threading.RLock()


def map_file(file: BinaryIO, on_loss: Callable[[], None]) -> mmap.mmap:
    """The whole of `file`. If a part of it is gone when it is read, all reads give zeros, and `on_loss` is called."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = np.frombuffer(mapped, np.uint8).ctypes.data
    with _changing:
        _maps[start] = _Map(range(start, start + len(mapped)), on_loss)
        if not _is_handling():
            _libc.sigaction(signal.SIGBUS, ctypes.byref(_OURS), ctypes.byref(_previous))
    weakref.finalize(mapped, _forget, start)
    return mapped


def is_in_a_file(address: int) -> bool:
    """Whether `address` lies in such a map. A system call that reads a lost page fails, and ZeroMQ then aborts."""
    return _map_at(address) is not None


def _map_at(address: int) -> _Map | None:
    return next((each for each in list(_maps.values()) if address in each.addresses), None)


def _forget(start: int) -> None:
    with _changing:
        del _maps[start]
        if not _maps and _is_handling():
            _libc.sigaction(signal.SIGBUS, ctypes.byref(_previous), None)


def _is_handling() -> bool:
    current = _Action()
    _libc.sigaction(signal.SIGBUS, None, ctypes.byref(current))
    return bool(current.handler == _OURS.handler)


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Fault), ctypes.c_void_p)
def _on_sigbus(number: int, fault: Any, context: int) -> None:
    """Runs on the thread that read, inside a copy or a kernel. When it returns, the read is made again.

    Python's own handlers are of no use here: they run only after the read has succeeded.
    """
    if lost := _map_at(fault.contents.address):
        lost.on_loss()
        start = lost.addresses.start
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if _libc.mmap(start, len(lost.addresses), mmap.PROT_READ, flags, -1, 0) == start:
            return
    _libc.sigaction(number, ctypes.byref(_previous), None)
    _libc["raise"](number)


_OURS = _Action(handler=ctypes.cast(_on_sigbus, ctypes.c_void_p), flags=_SA_SIGINFO)
