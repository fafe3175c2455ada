"""Two shared bytes through which workers tell their scheduler about the weights."""

import mmap
import os
from pathlib import Path
from typing import Any

from fp8sync.transport.shm import FOLDER


def path_for(vllm_config: Any) -> Path:
    return FOLDER / f"fp8sync-guard-{vllm_config.instance_id}-{vllm_config.parallel_config.data_parallel_index}"


class Marker:
    """All ranks are marked before any is written, and none commits before all are, so one rank speaks for all."""

    def __init__(self, path: Path, *, create: bool) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_TRUNC if create else 0), 0o600)
        try:
            os.ftruncate(descriptor, 2)
            self._bytes = mmap.mmap(descriptor, 2)
        finally:
            os.close(descriptor)

    @property
    def dirty(self) -> bool:
        return bool(self._bytes[0])

    def mark(self) -> None:
        self._bytes[:] = b"\1\1"

    def clear(self) -> None:
        self._bytes[0] = 0

    def take_change(self) -> bool:
        """Whether the weights were written since the last call."""
        changed, self._bytes[1] = self._bytes[1], 0
        return bool(changed)
