"""Finding the largest magnitudes under scales that span whole rows or matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge.formats import DTYPES, Format, Recipe, forward_dtype
from fp8sync.bridge.kernels import self_check, values
from fp8sync.bridge.kernels.jobs import JobTable, Row, Variant
from fp8sync.bridge.layout import Held, Memory
from fp8sync.bridge.low_rank import LowRank


class AmaxJob(NamedTuple):
    """A floating-point region within one matrix, which is going to be quantized to `format`."""

    source: Held
    format: Format
    cells: range  # where its magnitudes go in the pool: one, or one for each of its rows or columns
    update: LowRank | None = None  # is added to it first


class AmaxFinder:
    """Raises a pool of FP32 magnitudes to those of a fixed list of regions, rounded as the forward pass sees them."""

    def __init__(self, jobs: Sequence[AmaxJob], device: torch.device, compute_dtype: str | None) -> None:
        self._compute_dtype = compute_dtype
        self._in_torch: list[AmaxJob] = []
        rows = []
        for number, job in enumerate(jobs):
            variant = Variant.of(job.source, job.format, Recipe(compute_dtype=compute_dtype), job.update)
            if self_check.can_use(variant, device):
                rows.append(Row(variant, number, job.source, None, job.cells, job.update))
            else:
                self._in_torch.append(job)
        self._in_kernels = JobTable(rows, device)

    def run(self, memory: Memory, pool: torch.Tensor, pulse: Callable[[], None]) -> None:
        """A NaN counts as infinity."""
        for launch in self._in_kernels.launches(memory.addresses):
            from fp8sync.bridge.kernels import gpu_formats

            gpu_formats.find_amaxes(launch, pool)
        for source, format, cells, update in self._in_torch:
            view = values.floats(source, source.box, update, memory.buffers)
            # Rounding keeps the order of values, so it can come after the search.
            rounded = DTYPES[forward_dtype(source.spec.format.dtype, self._compute_dtype)]
            found = values.largest_magnitudes(view, format).to(rounded)
            pool[cells.start : cells.stop].clamp_(min=found.float())
            pulse()
