"""File descriptors: locks that a forked child does not keep, and the limit on their number."""

import fcntl
import os
import resource
import weakref
from typing import IO

from fp8sync.transport.errors import AddressError

PER_CONNECTION = 4  # ZeroMQ's socket, the two ends of its monitor, and the connection itself
_SPARE = 64
_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def lock(path: str | os.PathLike[str]) -> IO[str]:
    """Lock `path` until the result is closed or this process ends. Raises BlockingIOError if it is taken."""
    file = open(path, "a")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    _locks.add(file)
    return file


def _close_inherited_locks() -> None:
    """A lock lasts for as long as any process has its descriptor. Closing the child's copy leaves the parent's."""
    for file in list(_locks):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def require_room_for(connections: int) -> None:
    """Raise the limit on open files if need be and allowed, or say that `connections` more do not fit under it."""
    needed = len(os.listdir("/proc/self/fd")) + connections * PER_CONNECTION + _SPARE
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    if hard == resource.RLIM_INFINITY:
        hard = 4 * needed
    if needed > hard:
        raise AddressError(
            f"this process may open {hard:,} files, and {connections} more connections need at least {needed:,}: "
            f"raise `ulimit -n` by {PER_CONNECTION} for each rank of each engine"
        )
    if needed > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * needed)), limits[1]))
