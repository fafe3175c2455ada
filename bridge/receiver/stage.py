"""The second copy into which a staged update arrives, while the old version serves."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import ADDRESS, Table, Tiles
from fp8sync.transport import cuda_ipc
from fp8sync.transport.errors import TransportError

_BLOCK_BYTES = 256 << 20  # pinning a block holds up the engine's own calls to the driver
_SHARE_LEFT_FREE = 4  # a quarter of the GPU stays free for the batches that run meanwhile


class Stage:
    """Room for the `routes`, which are by sender. Each update calls `take`, and then `give_back`.

    A GPU with much to spare lends it for one update. Otherwise it lies in pinned host memory, which the GPU's kernels
    reach at the same addresses, and stays until `close`. So does one that `keeps_last`, for a delta to build on.
    """

    def __init__(self, routes: Mapping[int, Tiles], device: torch.device, *, keeps_last: bool) -> None:
        self.tables: dict[int, Table] = {}  # by sender; empty while it has no memory
        self._routes = routes
        self._device = device
        self._keeps_last = keeps_last
        self._nbytes = sum(tiles.stream_bytes for tiles in routes.values())
        self._is_borrowed = False
        self._blocks = contextlib.ExitStack()

    def take(self, pulse: Pulse) -> None:
        """Fill `tables`, or raise RefusedError."""
        if self.tables:
            return
        self._is_borrowed = not self._keeps_last and self._fits_on_gpu()
        need = f"staged=True needs {self._nbytes:,} bytes for a second copy of the weights"
        if not self._is_borrowed and self._nbytes > (available := available_host_bytes()):
            raise RefusedError(f"{need}, and the engine's host has {available:,} to spare: sync without it")
        try:
            self.tables = {sender: self._place(tiles, pulse) for sender, tiles in self._routes.items()}
        except (TransportError, RuntimeError) as error:
            self.close()
            raise RefusedError(f"{need}, which the engine could not get: {error}") from None

    def give_back(self) -> None:
        if self._is_borrowed:
            self.close()

    def close(self) -> None:
        self.tables = {}
        self._blocks.close()

    def _fits_on_gpu(self) -> bool:
        if self._device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info(self._device)
        return free - self._nbytes >= total // _SHARE_LEFT_FREE

    def _place(self, tiles: Tiles, pulse: Pulse) -> Table:
        """The tiles side by side, in as many blocks as they need."""
        array: np.ndarray = tiles.packed.array.copy()
        for span in tiles.buckets(_BLOCK_BYTES):
            position, size = tiles.extent(span)
            array[span.start : span.stop, ADDRESS] += self._allocate(size) - position
            pulse()
        return Table(array, self._device)

    def _allocate(self, size: int) -> int:
        """A new block's address. It comes from the driver, since torch would keep a freed one in its cache."""
        if self._device.type != "cuda":
            buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._blocks.callback(lambda: buffer)  # keeps it until `close`
            return buffer.data_ptr()
        if self._is_borrowed:
            allocate, free = cuda_ipc.allocate, cuda_ipc.free
        else:
            allocate, free = cuda_ipc.allocate_pinned, cuda_ipc.free_pinned
        block = allocate(size)
        self._blocks.callback(free, block)
        return block.base


def available_host_bytes() -> int:
    """What the system could give without swapping."""
    (kibibytes,) = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return int(kibibytes) << 10
