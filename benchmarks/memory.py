"""How much GPU memory a sync takes."""

import threading
from typing import Self

import torch

from tests.support.stack.engines import Server

_SECONDS_BETWEEN_READINGS = 0.0005


class PeakMemory:
    """How far torch's allocations on each side rise above where they stood."""

    def __init__(self, server: Server) -> None:
        self._server = server
        server.inspect("peak")
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()

    def read(self) -> dict[str, int]:
        trainer = torch.cuda.max_memory_allocated() - self._before
        return {"trainer_peak_bytes": trainer, "engine_peak_bytes": self._server.inspect("peak")[0][0]}


class DriverPeak:
    """How far the GPU's used memory rises inside a `with` block, for all processes together.

    Staging buffers come from the driver, where torch does not count them, and may last for only one sync.
    So a thread keeps reading the driver's figure. That slows the sync: time nothing meanwhile.
    """

    def __enter__(self) -> Self:
        self.rise = 0
        self._free_before = torch.cuda.mem_get_info()[0]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(_SECONDS_BETWEEN_READINGS):
            self.rise = max(self.rise, self._free_before - torch.cuda.mem_get_info()[0])
