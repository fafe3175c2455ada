"""A few shared bytes through which workers tell their scheduler about the weights, and it tells them of its work."""

import mmap
import os
import struct
from pathlib import Path
from typing import Any

from fp8sync.transport.shm import FOLDER

# The offsets in the file. Each flag is a byte of its own, so that no write needs a lock.
_DIRTY = 0
_MUST_CLEAR = 1
_IDLE = 2
_HOLDS = 3
_SYNCED = 4
_CHANGED = 5
_STEPS = 8
_COUNTER = struct.Struct("Q")
_SIZE = _STEPS + _COUNTER.size


def path_for(vllm_config: Any) -> Path:
    """The file that one scheduler shares with its workers."""
    parallel = vllm_config.parallel_config
    name = f"fp8sync-guard-{vllm_config.instance_id}-{parallel.data_parallel_index}"
    if parallel.distributed_executor_backend == "external_launcher":
        name += f"-{os.getpid()}"  # each rank has a scheduler, and the instance id is only the time of its start
    return FOLDER / name


class Marker:
    """The flags. All ranks are marked before any is written, and none commits before all are, so one speaks for all."""

    def __init__(self, path: Path, *, create: bool) -> None:
        flags = os.O_RDWR | os.O_NOFOLLOW
        if create:
            flags |= os.O_CREAT | os.O_TRUNC
        descriptor = os.open(path, flags, 0o600)
        try:
            os.ftruncate(descriptor, _SIZE)
            self._bytes = mmap.mmap(descriptor, _SIZE)
        finally:
            os.close(descriptor)

    @property
    def dirty(self) -> bool:
        """Whether the weights may be partly written."""
        return bool(self._bytes[_DIRTY])

    def mark(self) -> None:
        """A write begins."""
        self._bytes[_DIRTY] = True
        self._bytes[_CHANGED] = True

    def demand_clearing(self) -> None:
        """No KV block may outlast this write, not even a running request's. No later write takes that back."""
        self._bytes[_MUST_CLEAR] = True

    def clear(self) -> None:
        """The write is committed."""
        self._bytes[_DIRTY] = False
        self._bytes[_HOLDS] = False
        self._bytes[_SYNCED] = True

    @property
    def synced(self) -> bool:
        """Whether a version has ever been committed."""
        return bool(self._bytes[_SYNCED])

    def take_change(self) -> bool:
        """Whether the weights were written since the last call."""
        return self._take(_CHANGED)

    def take_demand_to_clear(self) -> bool:
        """Whether any write since the last call has demanded that."""
        return self._take(_MUST_CLEAR)

    def _take(self, flag: int) -> bool:
        is_set = bool(self._bytes[flag])
        if is_set:
            self._bytes[flag] = False
        return is_set

    @property
    def idle(self) -> bool:
        """No request and no batch. The scheduler's thread waits for each RPC, so this cannot change during one."""
        return bool(self._bytes[_IDLE])

    @idle.setter
    def idle(self, idle: bool) -> None:
        self._bytes[_IDLE] = idle

    @property
    def holds(self) -> bool:
        """Whether the mark stands in for a pause."""
        return self.dirty and bool(self._bytes[_HOLDS])

    def hold(self) -> None:
        """The write that follows has no pause around it."""
        self._bytes[_HOLDS] = True

    @property
    def steps(self) -> int:
        """How many of the scheduler's steps have run tokens."""
        return int(_COUNTER.unpack_from(self._bytes, _STEPS)[0])

    def count_step(self) -> None:
        _COUNTER.pack_into(self._bytes, _STEPS, self.steps + 1)
