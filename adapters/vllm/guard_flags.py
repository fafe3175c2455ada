"""A few shared bytes through which workers tell their scheduler about the weights, and it tells them of its work."""

import mmap
import os
from pathlib import Path
from typing import Any

from fp8sync.transport.shm import FOLDER

_DIRTY, _CHANGED, _IDLE, _HOLDS, _SYNCED, _SIZE = range(6)


def path_for(vllm_config: Any) -> Path:
    return FOLDER / f"fp8sync-guard-{vllm_config.instance_id}-{vllm_config.parallel_config.data_parallel_index}"


class Marker:
    """All ranks are marked before any is written, and none commits before all are, so one rank speaks for all."""

    def __init__(self, path: Path, *, create: bool) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_TRUNC if create else 0), 0o600)
        try:
            os.ftruncate(descriptor, _SIZE)
            self._bytes = mmap.mmap(descriptor, _SIZE)
        finally:
            os.close(descriptor)

    @property
    def dirty(self) -> bool:
        return bool(self._bytes[_DIRTY])

    def mark(self) -> None:
        self._bytes[_DIRTY] = self._bytes[_CHANGED] = 1

    def clear(self) -> None:
        self._bytes[_DIRTY] = self._bytes[_HOLDS] = 0
        self._bytes[_SYNCED] = 1

    @property
    def synced(self) -> bool:
        """Whether a version has ever been committed."""
        return bool(self._bytes[_SYNCED])

    def take_change(self) -> bool:
        """Whether the weights were written since the last call."""
        changed, self._bytes[_CHANGED] = self._bytes[_CHANGED], 0
        return bool(changed)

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
        self._bytes[_HOLDS] = 1
