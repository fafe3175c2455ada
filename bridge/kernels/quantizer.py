"""Quantizing a fixed list of regions on every sync."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import BLOCK, DTYPES, FP8, Box, ceil_div, forward_dtype
from fp8sync.bridge.kernels import values
from fp8sync.bridge.layout import ALIGNMENT, Held, Memory
from fp8sync.bridge.plan.shared_scales import cell_numbers

# The columns of the GPU kernel's table, which has a row for each job. Addresses and strides are in bytes.
SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, SCALES, SCALES_STRIDE = PLACE_COLUMNS = range(6)
ROWS, COLS, NUMBER, FIRST_BLOCK, COLUMNS = OTHER_COLUMNS = range(6, 11)
_ADDRESSES = [SOURCE, DATA, SCALES]
_MUST_BE_ALIGNED = [SOURCE, SOURCE_STRIDE, DATA, DATA_STRIDE, COLS]  # for the kernel to move 16 bytes at a time


class _Jobs(NamedTuple):
    """The jobs of one type, wherever their buffers may lie."""

    table: np.ndarray  # with offsets in place of addresses
    buffers: np.ndarray  # for each of those, its buffer


class _Launch(NamedTuple):
    table: torch.Tensor
    owners: torch.Tensor  # for each block, its row in the table
    dtype: str
    aligned: bool


class Job(NamedTuple):
    """A floating-point region that starts at a block's corner, and the quantized region to fill from it.

    If the format has a shared scale, the region lies within one matrix, and `cells` is where the pool has its amax.
    """

    source: Held
    target: Held
    cells: range | None = None


class Quantizer:
    """Fills quantized regions from floating-point ones, in as few kernel launches as it can.

    Values are rounded to the trainer's compute type first; see `forward_dtype`.
    """

    def __init__(
        self,
        jobs: Sequence[Job | tuple[Held, Held]],
        device: torch.device,
        pow2: bool,
        compute_dtype: str | None = None,
        pool: torch.Tensor | None = None,
    ) -> None:
        self._jobs = [Job(*job) for job in jobs]
        self._device = device
        self._pow2 = pow2
        self._compute_dtype = compute_dtype
        self._pool = pool
        self._infinite = torch.zeros(len(jobs), dtype=torch.int32, device=device)  # a flag for each job
        self._addresses = np.zeros(0, np.int64)
        self._launches: list[_Launch] = []
        fused = [device.type == "cuda" and _has_kernel(job) for job in self._jobs]
        self._in_kernel = [number for number, is_fused in enumerate(fused) if is_fused]
        self._in_torch = [number for number, is_fused in enumerate(fused) if not is_fused]

    def run(self, memory: Memory, pulse: Callable[[], None] = lambda: None, *, reverse: bool = False) -> None:
        """Quantize each job or, with `reverse`, dequantize it."""
        self._infinite.zero_()
        if self._in_kernel:
            self._run_kernel(memory, reverse)
        for number in self._in_torch:
            self._run_in_torch(number, memory, reverse)
            pulse()

    def infinite(self) -> list[str]:
        """The tensors in which the last run met an infinity, or a NaN that the result does not show."""
        return [self._jobs[number].source.spec.name for number in np.flatnonzero(self._infinite.cpu()).tolist()]

    def _run_in_torch(self, number: int, memory: Memory, reverse: bool) -> None:
        source, target, cells = self._jobs[number]
        dtype = DTYPES[forward_dtype(source.spec.format.dtype, self._compute_dtype)]
        (all_values,) = source.views(memory.buffers)
        for box in values.portions(target, self._device):
            portion = all_values[box.within(target.box)]
            if reverse:
                portion[:] = values.decode(target.part(box), memory.buffers)
                continue
            rounded = portion.to(dtype)
            values.encode(rounded, target.part(box), memory.buffers, self._amax(target, box, cells), self._pow2)
            extremes = torch.stack(rounded.aminmax())
            if target.spec.format != FP8:
                self._infinite[number] |= ~extremes.isfinite().all()
            elif not extremes.isfinite().all():  # blockwise FP8 keeps a NaN, for the digest to find
                self._infinite[number] |= rounded.isinf().any()

    def _amax(self, target: Held, box: Box, cells: range | None) -> torch.Tensor | None:
        """The magnitudes for the part `box` of a job."""
        if cells is None:
            return None
        assert self._pool is not None
        skipped = cell_numbers(target.spec, box).start - cell_numbers(target.spec, target.box).start
        return self._pool[cells.start + skipped :][: len(cell_numbers(target.spec, box))]

    def _run_kernel(self, memory: Memory, reverse: bool) -> None:
        from fp8sync.bridge.kernels import gpu_quantize

        if not np.array_equal(self._addresses, memory.addresses):
            self._addresses = memory.addresses
            self._launches = self._plan_launches(memory.addresses)
        for table, owners, dtype, aligned in self._launches:
            rounded = forward_dtype(dtype, self._compute_dtype)
            gpu_quantize.launch(table, owners, self._infinite, dtype, rounded, self._pow2, aligned, reverse)

    @cached_property
    def _jobs_by_type(self) -> dict[str, _Jobs]:
        rows = defaultdict(list)
        buffers = defaultdict(list)
        for number in self._in_kernel:
            source, target, _ = self._jobs[number]
            (floats,) = source.planes()
            places = [plane.place for plane in (floats, *target.planes())]
            offsets_and_strides = [amount for place in places for amount in (place.offset, place.stride)]
            rows[floats.dtype].append([*offsets_and_strides, floats.rows, floats.cols, number, 0])
            buffers[floats.dtype].append([place.buffer for place in places])
        return {dtype: _Jobs(np.array(rows[dtype], np.int64), np.array(buffers[dtype])) for dtype in rows}

    def _plan_launches(self, addresses: np.ndarray) -> list[_Launch]:
        """One launch for each type and alignment. This runs whenever memory has moved, so it loops over no job."""
        launches = []
        for dtype, jobs in self._jobs_by_type.items():
            table = jobs.table.copy()
            table[:, _ADDRESSES] += addresses[jobs.buffers]
            is_aligned = (table[:, _MUST_BE_ALIGNED] % ALIGNMENT == 0).all(1)
            for aligned in np.unique(is_aligned).tolist():
                launches.append(self._launch_for(table[is_aligned == aligned], dtype, aligned))
        return launches

    def _launch_for(self, table: np.ndarray, dtype: str, aligned: bool) -> _Launch:
        counts = ceil_div(table[:, ROWS], BLOCK) * ceil_div(table[:, COLS], BLOCK)
        table[:, FIRST_BLOCK] = np.cumsum(counts) - counts
        owners = np.repeat(np.arange(len(table), dtype=np.int32), counts)
        return _Launch(
            torch.from_numpy(table).to(self._device), torch.from_numpy(owners).to(self._device), dtype, aligned
        )


def _has_kernel(job: Job) -> bool:
    """The kernel does not transpose."""
    return job.target.spec.format == FP8 and job.source.transposed == job.target.transposed
