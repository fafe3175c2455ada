"""The second copy into which a staged update arrives, while the old version serves."""

import contextlib
import logging
from collections.abc import Callable, Mapping

import numpy as np
import torch

from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import ADDRESS, Table, Tiles
from fp8sync.bridge.memory import room_on
from fp8sync.transport import cuda_ipc
from fp8sync.transport.errors import TransportError

log = logging.getLogger("fp8sync")
_BLOCK_BYTES = 256 << 20  # pinning a block holds up the engine's own calls to the driver
_HOST = torch.device("cpu")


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
        self._take(pulse, lambda: room_on(_HOST).free)

    def take_if_spare(self, pulse: Pulse) -> None:
        """Fill `tables` only from memory that others can do without."""
        try:
            self._take(pulse, lambda: room_on(_HOST).spare)
        except RefusedError as error:
            log.info("the update is written in place: %s", error)

    def _take(self, pulse: Pulse, host_bytes: Callable[[], int]) -> None:
        if self.tables:
            return
        is_on_gpu = self._device.type == "cuda"
        self._is_borrowed = not self._keeps_last and is_on_gpu and self._nbytes <= room_on(self._device).spare
        need = f"staged=True needs {self._nbytes:,} bytes for a second copy of the weights"
        missing = self._nbytes

        def allocate(size: int) -> int:
            nonlocal missing
            # The engine's other ranks take from the same host meanwhile, so it looks again before each block.
            if not self._is_borrowed and missing > (left := host_bytes()):
                spare = max(0, left + self._nbytes - missing)
                raise RefusedError(f"{need}, and the engine's host has {spare:,} to spare: sync without it")
            missing -= size
            pulse()
            return self._allocate(size)

        try:
            self.tables = {sender: self._place(tiles, allocate) for sender, tiles in self._routes.items()}
        except (TransportError, RuntimeError) as error:
            raise RefusedError(f"{need}, which the engine could not get: {error}") from None
        finally:
            if not self.tables:
                self.close()

    def give_back(self) -> None:
        if self._is_borrowed or (self._device.type != "cuda" and not self._keeps_last):
            self.close()

    def close(self) -> None:
        self.tables = {}
        self._blocks.close()

    def _place(self, tiles: Tiles, allocate: Callable[[int], int]) -> Table:
        """The tiles side by side, in as many blocks as they need."""
        array: np.ndarray = tiles.packed.array.copy()
        for span in tiles.buckets(_BLOCK_BYTES):
            position, size = tiles.extent(span)
            array[span.start : span.stop, ADDRESS] += allocate(size) - position
        return Table(array, self._device)

    def _allocate(self, size: int) -> int:
        """A new block's address. It comes from the driver, since torch would keep a freed one in its cache."""
        if self._device.type != "cuda":
            buffer = torch.zeros(size, dtype=torch.uint8, device=self._device)
            self._blocks.callback(lambda: buffer)  # keeps it until `close`
            return buffer.data_ptr()
        if self._is_borrowed:
            allocate, free = cuda_ipc.allocate, cuda_ipc.free
        else:
            allocate, free = cuda_ipc.allocate_pinned, cuda_ipc.free_pinned
        block = allocate(size)
        self._blocks.callback(free, block)
        return block.base
