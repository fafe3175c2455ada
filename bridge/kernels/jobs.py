"""Tables of jobs: what the fused kernels replay. A launch has one program for each block of each of its jobs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import FP8, Block, Format, ceil_div, forward_dtype
from fp8sync.bridge.layout import ALIGNMENT, Held, Place

# The columns of a table, which has a row for each job. Addresses and strides are in bytes.
SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, SCALES, SCALES_STRIDE = PLACE_COLUMNS = range(6)
ROWS, COLS, NUMBER, FIRST_BLOCK, TENSOR_SCALE, FIRST_CELL, COLUMNS = OTHER_COLUMNS = range(6, 13)
_ADDRESSES = [SOURCE, DATA, SCALES, TENSOR_SCALE]
_MUST_BE_ALIGNED = [SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, COLS]  # for a kernel to move 16 bytes at a time
_MOST_PLANES = 3

PROGRAM_BLOCK: Block = (64, 128)
"""The values that one program works on, in the formats whose own blocks are too small or too large for that."""


class Job(NamedTuple):
    """A floating-point region that starts at a block's corner, and the quantized region to fill from it.

    If the format has a shared scale, the region lies within one matrix, and `cells` is where the pool has its amax.
    """

    source: Held
    target: Held
    cells: range | None = None


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    format: Format  # as it lies in memory
    dtype: str  # of the floating-point side
    rounded: str  # the type that those values are rounded to first

    @classmethod
    def of(cls, source: Held, format: Format, compute_dtype: str | None) -> "Variant":
        dtype = source.spec.format.dtype
        return cls(format.transposed() if source.transposed else format, dtype, forward_dtype(dtype, compute_dtype))


class Row(NamedTuple):
    """One job of a table."""

    variant: Variant
    number: int  # of its flag
    source: Held
    target: Held | None  # None if it only reads
    cells: range | None


class Launch(NamedTuple):
    table: torch.Tensor
    owners: torch.Tensor  # for each block, its row in the table
    variant: Variant
    aligned: bool  # sources, data and columns are all multiples of 16


class _Unbound(NamedTuple):
    """The jobs of one variant, wherever their buffers may lie."""

    table: np.ndarray  # with offsets in place of addresses
    buffers: np.ndarray  # for each of those, its buffer


class JobTable:
    """A fixed list of jobs, as one launch for each variant and alignment."""

    def __init__(self, rows: Iterable[Row], device: torch.device) -> None:
        self._device = device
        tables = defaultdict(list)
        buffers = defaultdict(list)
        for variant, number, source, target, cells in rows:
            (floats,) = source.planes()
            planes: list[Place] = target.places if target else []
            # The columns of the planes that a job lacks repeat the source's, and are not read.
            data, scales, overall = planes + [floats.place] * (_MOST_PLANES - len(planes))
            places = [amount for place in (floats.place, data, scales) for amount in (place.offset, place.stride)]
            first_cell = cells.start if cells else 0
            tables[variant].append([*places, floats.rows, floats.cols, number, 0, overall.offset, first_cell])
            buffers[variant].append([place.buffer for place in (floats.place, data, scales, overall)])
        self._unbound = {each: _Unbound(np.array(tables[each], np.int64), np.array(buffers[each])) for each in tables}
        self._addresses = np.zeros(0, np.int64)
        self._launches: list[Launch] = []

    def launches(self, addresses: np.ndarray) -> list[Launch]:
        """For buffers that lie at `addresses`. An offload moves them in every step, so this loops over no job."""
        if self._unbound and not np.array_equal(self._addresses, addresses):
            launches = []
            for variant, unbound in self._unbound.items():
                table = unbound.table.copy()
                table[:, _ADDRESSES] += addresses[unbound.buffers]
                is_aligned = (table[:, _MUST_BE_ALIGNED] % ALIGNMENT == 0).all(1)
                for aligned in np.unique(is_aligned).tolist():
                    launches.append(self._launch_for(table[is_aligned == aligned], variant, aligned))
            self._launches = launches
            self._addresses = addresses
        return self._launches

    def _launch_for(self, table: np.ndarray, variant: Variant, aligned: bool) -> Launch:
        rows, cols = FP8.unit if variant.format == FP8 else PROGRAM_BLOCK
        counts = ceil_div(table[:, ROWS], rows) * ceil_div(table[:, COLS], cols)
        table[:, FIRST_BLOCK] = np.cumsum(counts) - counts
        owners = np.repeat(np.arange(len(table), dtype=np.int32), counts)
        return Launch(
            torch.from_numpy(table).to(self._device), torch.from_numpy(owners).to(self._device), variant, aligned
        )
