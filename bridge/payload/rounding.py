"""Measuring what quantizing costs in precision, on a sample of the weights that is too small to cost time."""

from collections.abc import Iterable, Sequence

import torch

from fp8sync.bridge.formats import DTYPES, Box, Recipe, forward_dtype
from fp8sync.bridge.kernels import values
from fp8sync.bridge.kernels.jobs import Job
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.payload.feeding import Pass, in_passes

_WINDOWS = 8  # each is the corner of another piece
_ROWS, _COLS = 128, 1024


class Rounding:
    """Measures all its windows in the first sync, and one of them again in each later one."""

    def __init__(self, jobs: Iterable[Job], layout: Layout, recipe: Recipe, pool: torch.Tensor | None) -> None:
        quantizing = [job for job in jobs if job.target.spec.format.block and not job.source.spec.format.block]
        count = min(_WINDOWS, len(quantizing))
        chosen = (quantizing[index * len(quantizing) // count] for index in range(count))
        passes = in_passes(layout, ((job.source, job) for job in chosen))
        self._windows = [(which, job._replace(source=held)) for which, work in passes.items() for held, job in work]
        self._recipe = recipe
        self._pool = pool
        self._norms = torch.zeros(count, 2, device=layout.device)  # of the error, and of the values
        self._due: Sequence[int] = range(count)

    @property
    def passes(self) -> set[Pass]:
        return {self._windows[index][0] for index in self._due}

    def read(self, which: Pass, memory: Memory) -> None:
        for index in self._due:
            if self._windows[index][0] == which:
                self._norms[index] = self._measure(self._windows[index][1], memory)

    def _measure(self, job: Job, memory: Memory) -> torch.Tensor:
        whole = next(job.source.spec.by_matrix(job.source.box))
        box = Box(whole.top, whole.left, min(whole.bottom, whole.top + _ROWS), min(whole.right, whole.left + _COLS))
        dtype = DTYPES[forward_dtype(job.source.spec.format.dtype, self._recipe.compute_dtype)]
        exact = values.floats(job.source, box, job.update, memory.buffers).to(self._norms.device, dtype)
        format = job.target.spec.format
        amax = None
        if job.cells is not None and self._pool is not None:
            amax = self._pool[job.cells.start : job.cells.stop][: box.cols if format.columnwise else box.rows]
        rounded = values.round_trip(exact, format, amax, self._recipe.power_of_two)
        return torch.stack([rounded - exact, exact.float()]).norm(dim=(1, 2))

    def conclude(self) -> tuple[float, float]:
        """After a sync's reads: the sums of squares of the error, and of the values."""
        if not self._windows:
            return 0.0, 0.0
        self._due = [(self._due[-1] + 1) % len(self._windows)]
        errors, sizes = zip(*self._norms.tolist(), strict=True)
        return sum(each**2 for each in errors), sum(each**2 for each in sizes)
