"""Quantizing a fixed list of regions on every sync."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import BLOCK, DTYPES, blocks, forward_dtype, fp8_block
from fp8sync.bridge.layout import ALIGNMENT, Held, Memory, Plane

_CPU_ELEMENTS = 1 << 18  # quantized at a time, so that the passes over them stay in cache


class _Job(NamedTuple):
    """One row of the GPU kernel's table. Addresses and strides are in bytes."""

    source: int
    source_stride: int
    data: int
    data_stride: int
    scales: int
    scales_stride: int
    rows: int
    cols: int
    number: int  # the job's index in the quantizer's list

    @property
    def aligned(self) -> bool:
        """Whether the kernel can move 16 bytes at a time."""
        numbers = self.source, self.source_stride, self.data, self.data_stride, self.cols
        return all(number % ALIGNMENT == 0 for number in numbers)


class _Launch(NamedTuple):
    table: torch.Tensor  # a `_Job` and the number of its first block, for each job
    owners: torch.Tensor  # for each block, its row in the table
    dtype: str
    aligned: bool


class Quantizer:
    """Fills FP8 regions from floating-point ones, in as few kernel launches as it can.

    Each job is a floating-point region that starts at a block's corner, and the FP8 region to fill from it.
    Values are rounded to the trainer's compute type first; see `forward_dtype`.
    """

    def __init__(
        self, jobs: Sequence[tuple[Held, Held]], device: torch.device, pow2: bool, compute_dtype: str | None = None
    ) -> None:
        self._jobs = jobs
        self._device = device
        self._pow2 = pow2
        self._compute_dtype = compute_dtype
        self._infinite = torch.zeros(len(jobs), dtype=torch.int32, device=device)  # a flag for each job
        self._addresses = np.zeros(0, np.int64)
        self._launches: list[_Launch] = []
        # The kernel does not transpose.
        fused = [device.type == "cuda" and source.transposed == target.transposed for source, target in jobs]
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
        """The tensors in which the last run met an infinity. FP8 has none, so it became 448."""
        flagged = [self._jobs[number] for number in np.flatnonzero(self._infinite.cpu()).tolist()]
        return [source.spec.name for source, _ in flagged]

    def _run_in_torch(self, number: int, memory: Memory, reverse: bool) -> None:
        source, target = self._jobs[number]
        views = source.views(memory.buffers) + target.views(memory.buffers)
        if source.transposed and target.transposed:
            # Blocks are square, so the work can go along the rows in memory.
            views = [view.T for view in views]
        values, data, scales = views
        dtype = DTYPES[forward_dtype(source.spec.format.dtype, self._compute_dtype)]
        # How many rows of blocks go at a time.
        step = max(1, _CPU_ELEMENTS // (BLOCK * values.shape[1])) if values.is_cpu else len(scales)
        bands = zip(values.split(step * BLOCK), data.split(step * BLOCK), scales.split(step), strict=True)
        for band, band_data, band_scales in bands:
            if reverse:
                band[:] = fp8_block.dequantize(band_data, band_scales)
                continue
            rounded = band.to(dtype)
            band_data[:], band_scales[:] = fp8_block.quantize(rounded, self._pow2)
            if (band_scales == 1).any():  # the scale of a block that holds an infinity
                self._infinite[number] |= rounded.isinf().any()

    def _run_kernel(self, memory: Memory, reverse: bool) -> None:
        from fp8sync.bridge.kernels import gpu_quantize

        if not np.array_equal(self._addresses, memory.addresses):
            self._addresses = memory.addresses
            self._launches = self._plan_launches(memory.addresses.tolist())
        for table, owners, dtype, aligned in self._launches:
            rounded = forward_dtype(dtype, self._compute_dtype)
            gpu_quantize.launch(table, owners, self._infinite, dtype, rounded, self._pow2, aligned, reverse)

    def _plan_launches(self, addresses: list[int]) -> list[_Launch]:
        """One launch for each type and alignment."""

        def locate(plane: Plane) -> tuple[int, int]:
            return addresses[plane.place.buffer] + plane.place.offset, plane.place.stride

        groups: dict[tuple[str, bool], list[_Job]] = defaultdict(list)
        for number in self._in_kernel:
            source, target = self._jobs[number]
            (values,) = source.planes()
            data, scales = target.planes()
            job = _Job(*locate(values), *locate(data), *locate(scales), values.rows, values.cols, number)
            groups[source.spec.format.dtype, job.aligned].append(job)
        launches = []
        for (dtype, aligned), jobs in groups.items():
            counts = np.array([blocks(job.rows) * blocks(job.cols) for job in jobs])
            first_blocks = np.cumsum(counts) - counts
            table = torch.from_numpy(np.column_stack([np.array(jobs, np.int64), first_blocks]))
            owners = torch.from_numpy(np.repeat(np.arange(len(jobs), dtype=np.int32), counts))
            launches.append(_Launch(table.to(self._device), owners.to(self._device), dtype, aligned))
        return launches
