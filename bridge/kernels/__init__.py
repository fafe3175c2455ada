"""Table-driven kernels. `cpu` (NumPy and torch) and `gpu` (Triton) give the same bits.

GPU work is queued on the current stream; results that come back to the host wait for it.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8sync.bridge.tiles import Table, Tiles


class Digest(NamedTuple):
    sums: np.ndarray  # one uint64 per piece
    invalid: np.ndarray  # the indices of pieces that hold a NaN or an invalid scale


def backend(device: torch.device) -> Any:
    return importlib.import_module(f"{__name__}.{'gpu' if device.type == 'cuda' else 'cpu'}")


def copy(source: Table, target: Table, span: range | None = None, source_base: int = 0, target_base: int = 0) -> None:
    """Copy the tiles in `span`, by default all. The bases are added to each table's addresses."""
    span = range(len(source)) if span is None else span
    if span:
        backend(target.device).copy(source, target, span, source_base, target_base)


def digest(tiles: Tiles, table: Table, *, check: bool = False, pulse: Callable[[], None] = lambda: None) -> Digest:
    """Digest each piece as it lies in memory; with `check`, also look for invalid values."""
    sums, flags = backend(table.device).digest(tiles, table, check, pulse)
    return Digest(sums, np.flatnonzero(flags))


def scatter(addresses: torch.Tensor, values: torch.Tensor) -> None:
    """Write each byte of `values` to its address."""
    backend(values.device).scatter(addresses, values)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
