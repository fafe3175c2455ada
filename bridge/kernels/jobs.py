"""Tables of jobs: what the fused kernels replay. A launch has one program for each block of each of its jobs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import BLOCK, DTYPES, FP8, Format, Recipe, ceil_div, forward_dtype
from fp8sync.bridge.layout import ALIGNMENT, Held, Place
from fp8sync.bridge.low_rank import LowRank

# The columns of a table, which has a row for each job. Addresses and strides are in bytes.
SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, SCALES, SCALES_STRIDE = PLACE_COLUMNS = range(6)
ROWS, COLS, NUMBER, FIRST_BLOCK, TENSOR_SCALE, FIRST_CELL = OTHER_COLUMNS = range(6, 12)
# Each factor of an update has its address, its stride and its stride along the rank. The scaling is an FP32's bits.
UPDATE_COLUMNS = range(12, 20)
LEFT, LEFT_STRIDE, LEFT_RANK_STRIDE, RIGHT, RIGHT_STRIDE, RIGHT_RANK_STRIDE, RANK, SCALING = UPDATE_COLUMNS
COLUMNS = UPDATE_COLUMNS.stop
_TARGETS = [DATA, SCALES, TENSOR_SCALE]
_ADDRESSES = [SOURCE, *_TARGETS, LEFT, RIGHT]
_MUST_BE_ALIGNED = [SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, COLS]  # for a kernel to move 16 bytes at a time
_MOST_PLANES = 3

PROGRAM_WIDTH = BLOCK  # the columns that one program of a kernel works on
_PROGRAM_HEIGHT = 64


class Job(NamedTuple):
    """A region, and the region to fill from it.

    A quantized target starts at a block's corner, and its source is floating-point. If its format has a shared scale,
    it lies within one matrix, and `cells` is where the pool has its amax.
    """

    source: Held
    target: Held
    cells: range | None = None
    inverts: bool = False  # both are scales, and the target gets the reciprocals
    update: LowRank | None = None  # is added to the source first


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    format: Format  # as it lies in memory
    dtype: str  # of the floating-point side, or of the source of a cast
    rounded: str  # the type that those values are rounded to first
    power_of_two: bool = True  # only blockwise FP8 has a choice
    factors: str | None = None  # the type of an update's factors, if the jobs have updates

    @classmethod
    def of(cls, source: Held, format: Format, recipe: Recipe, update: LowRank | None = None) -> "Variant":
        dtype = source.spec.format.dtype
        rounded = forward_dtype(dtype, recipe.compute_dtype) if format.block else format.dtype
        stored = format.transposed() if source.transposed else format
        return cls(stored, dtype, rounded, recipe.power_of_two or format != FP8, update.dtype if update else None)

    @property
    def height(self) -> int:
        """The rows that one program works on. A block of blockwise FP8 needs one program for its amax."""
        return BLOCK if self.format == FP8 else _PROGRAM_HEIGHT


class Row(NamedTuple):
    """One job of a table."""

    variant: Variant
    number: int  # of its flag
    source: Held
    target: Held | None  # None if it only reads
    cells: range | None
    update: LowRank | None = None


class Launch(NamedTuple):
    table: torch.Tensor
    owners: torch.Tensor  # for each block, its row in the table
    variant: Variant
    aligned: bool  # sources, data, columns and factors are all multiples of 16


class _Unbound(NamedTuple):
    """The jobs of one variant, wherever their buffers may lie."""

    table: np.ndarray  # with offsets in place of addresses
    buffers: np.ndarray  # for each of those, its buffer


class _Group(NamedTuple):
    """The jobs of one launch, in what does not depend on their addresses."""

    rows: np.ndarray  # of their variant's table
    numbers: np.ndarray
    edges: np.ndarray  # each job's first block, and then the end
    owners: torch.Tensor


def _columns_of(update: LowRank | None) -> list[int]:
    if update is None:
        return [0] * len(UPDATE_COLUMNS)
    factors = [(each.offset, each.stride, each.rank_stride) for each in (update.left, update.right)]
    return [*factors[0], *factors[1], update.rank, int(np.float32(update.scaling).view(np.int32))]


def _has_aligned_factors(table: np.ndarray, itemsize: int) -> np.ndarray:
    """For each job, whether both factors lie row by row, in multiples of 16 bytes."""
    amounts = np.column_stack([table[:, [LEFT, LEFT_STRIDE, RIGHT, RIGHT_RANK_STRIDE]], table[:, RANK] * itemsize])
    return (amounts % ALIGNMENT == 0).all(1) & (table[:, [LEFT_RANK_STRIDE, RIGHT_STRIDE]] == itemsize).all(1)


class JobTable:
    """A fixed list of jobs, as one launch for each variant and alignment."""

    def __init__(self, rows: Iterable[Row], device: torch.device) -> None:
        self._device = device
        tables = defaultdict(list)
        buffers = defaultdict(list)
        for variant, number, source, target, cells, update in rows:
            (floats,) = source.planes()
            planes: list[Place] = target.places if target else []
            # The columns of the planes that a job lacks repeat the source's, and are not read.
            data, scales, overall = planes + [floats.place] * (_MOST_PLANES - len(planes))
            places = [amount for place in (floats.place, data, scales) for amount in (place.offset, place.stride)]
            first_cell = cells.start if cells else 0
            others = [floats.rows, floats.cols, number, 0, overall.offset, first_cell]
            tables[variant].append([*places, *others, *_columns_of(update)])
            factors = (update.left, update.right) if update else (floats.place, floats.place)
            buffers[variant].append([place.buffer for place in (floats.place, data, scales, overall, *factors)])
        self._unbound = {each: _Unbound(np.array(tables[each], np.int64), np.array(buffers[each])) for each in tables}
        self._addresses = np.zeros(0, np.int64)
        self._launches: list[Launch] = []
        self._groups: dict[tuple[Variant, bool], _Group] = {}  # by variant and alignment

    def launches(self, addresses: np.ndarray) -> list[Launch]:
        """For buffers that lie at `addresses`. An offload moves them in every step, so this loops over no job."""
        if self._unbound and not np.array_equal(self._addresses, addresses):
            launches = []
            for variant, unbound in self._unbound.items():
                table = unbound.table.copy()
                table[:, _ADDRESSES] += addresses[unbound.buffers]
                is_aligned = (table[:, _MUST_BE_ALIGNED] % ALIGNMENT == 0).all(1)
                if variant.factors:
                    is_aligned &= _has_aligned_factors(table, DTYPES[variant.factors].itemsize)
                for aligned in np.unique(is_aligned).tolist():
                    launches.append(self._launch_for(table, np.flatnonzero(is_aligned == aligned), variant, aligned))
            self._launches = launches
            self._addresses = addresses
        return self._launches

    def part(self, numbers: range, target_base: int) -> Iterator[Launch]:
        """Of the last `launches`, only the jobs with these `numbers`, and with `target_base` added to their targets."""
        for launch in self._launches:
            group = self._groups[launch.variant, launch.aligned]
            first_block, stop_block = group.edges[group.numbers.searchsorted([numbers.start, numbers.stop])].tolist()
            if first_block == stop_block:
                continue
            # This is worked out on the device: a copy from the host would wait for the stream.
            table = launch.table.add(self._is_target, alpha=target_base)
            table[:, FIRST_BLOCK].sub_(first_block)
            # A slice may start at an odd address, for which Triton would compile the kernel again.
            yield launch._replace(table=table, owners=launch.owners[first_block:stop_block].clone())

    @cached_property
    def _is_target(self) -> torch.Tensor:
        """A row of a table with 1 for each address that a job writes to, and else 0."""
        return torch.tensor([int(column in _TARGETS) for column in range(COLUMNS)], device=self._device)

    def _launch_for(self, whole_table: np.ndarray, rows: np.ndarray, variant: Variant, aligned: bool) -> Launch:
        table = whole_table[rows]
        group = self._groups.get((variant, aligned))
        if group is None or not np.array_equal(group.rows, rows):
            group = self._groups[variant, aligned] = self._group_of(table, rows, variant)
        table[:, FIRST_BLOCK] = group.edges[:-1]
        # The driver has taken a copy when this returns, and the stream need not have caught up.
        return Launch(torch.from_numpy(table).to(self._device, non_blocking=True), group.owners, variant, aligned)

    def _group_of(self, table: np.ndarray, rows: np.ndarray, variant: Variant) -> _Group:
        counts = ceil_div(table[:, ROWS], variant.height) * ceil_div(table[:, COLS], PROGRAM_WIDTH)
        edges = np.concatenate([[0], np.cumsum(counts)])
        owners = np.repeat(np.arange(len(table), dtype=np.int32), counts)
        return _Group(rows, table[:, NUMBER].copy(), edges, torch.from_numpy(owners).to(self._device))
