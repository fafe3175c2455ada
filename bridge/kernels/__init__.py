"""Table-driven kernels. `cpu` (NumPy and torch) and `gpu` (Triton) give the same bits.

GPU work is queued on the current stream; results that come back to the host wait for it.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import BF16, Region, TensorSpec
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Arena

# The columns of the results that a back end's `digest` adds to, which have a row for each piece.
RESULT_SUM, RESULT_INVALID = RESULT_COLUMNS = range(2)


class Digest(NamedTuple):
    sums: np.ndarray  # one uint64 per piece
    invalid: np.ndarray  # the indices of pieces that hold a NaN, an infinity or an invalid scale


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def backend(device: torch.device) -> Any:
    """The module with the kernels for `device`. It is imported late, since a machine with no GPU may lack Triton."""
    name = "gpu" if uses_triton(device) else "cpu"
    return importlib.import_module(f"{__name__}.{name}")


def copy(source: Table, target: Table, span: range | None = None, source_base: int = 0, target_base: int = 0) -> None:
    """Copy the tiles in `span`, by default all. The bases are added to each table's addresses."""
    span = range(len(source)) if span is None else span
    if span:
        backend(target.device).copy(source, target, span, source_base, target_base)


class Digester:
    """A `digest` that can start on the first tiles before the others are safe to read."""

    def __init__(self, tiles: Tiles, table: Table, check: bool, pulse: Callable[[], None]) -> None:
        self.table = table
        self._tiles = tiles
        self._check = check
        self._pulse = pulse
        self._results = torch.zeros((tiles.pieces, len(RESULT_COLUMNS)), dtype=torch.int64, device=table.device)
        self.done = 0  # tiles

    def advance(self, stop: int, elsewhere: Table | None = None) -> None:
        """Digest the tiles before `stop` that are not yet done. They lie in `table`, unless they lie `elsewhere`."""
        table = self.table if elsewhere is None else elsewhere
        if span := range(self.done, stop):
            backend(table.device).digest(self._tiles, table, span, self._results, self._check, self._pulse)
            self.done = stop

    def finish(self) -> Digest:
        """Digest the remaining tiles, and wait for the result."""
        self.advance(len(self.table))
        sums, flags = self._results.cpu().numpy().T
        return Digest(np.ascontiguousarray(sums).view(np.uint64), np.flatnonzero(flags))


def digest(tiles: Tiles, table: Table, *, check: bool = False, pulse: Callable[[], None] = lambda: None) -> Digest:
    """Digest each piece as it lies in memory; with `check`, also look for invalid values."""
    return Digester(tiles, table, check, pulse).finish()


def compiles(device: torch.device) -> bool:
    """Whether the first use of each kernel on `device` takes long."""
    return device.type == "cuda"


def warm_up(device: torch.device) -> None:
    """Run the copy and the read-back on a few bytes, so that no engine is out of service while they compile."""
    if not compiles(device):
        return
    arena = Arena(0)
    spec = TensorSpec("warm-up", (8,), BF16)
    tiles = Tiles([arena.hold(Region(spec, spec.box))], device)
    buffer = arena.allocate(device)
    table = tiles.packed_in(buffer)
    copy(table, table)
    digest(tiles, table)


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    """Write each byte of `values` to its address."""
    backend(values.device).scatter(addresses, values)


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@contextlib.contextmanager
def working_on(device: torch.device, stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Have this thread queue its work on `stream`. Device and stream are settings of each thread."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_device(device)  # it stays: going back would make a context on the first GPU
    with torch.cuda.stream(stream):
        yield


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
