"""Bringing a fixed list of regions into other formats on every sync."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import DTYPES, Box, Recipe, forward_dtype
from fp8sync.bridge.formats.elements import INDICES, divide
from fp8sync.bridge.kernels import self_check, values
from fp8sync.bridge.kernels.jobs import Job, JobTable, Launch, Row, Variant
from fp8sync.bridge.layout import Held, Memory
from fp8sync.bridge.plan.shared_scales import cell_numbers

__all__ = ["Job", "Quantizer", "fused_variant"]


def fused_variant(job: Job, device: torch.device, recipe: Recipe, reverse: bool = False) -> Variant | None:
    """The kernel for `job`, or None if it is left to torch. The first call for a kernel can take seconds."""
    have, want = job.source.spec.format, job.target.spec.format
    if job.source.transposed != job.target.transposed or have.block or (have == want and not job.update):
        return None
    if have.dtype in INDICES:
        return None
    variant = Variant.of(job.source, want, recipe, job.update)
    if not (want.block or job.update):
        return variant if kernels.uses_triton(device) else None
    return variant if self_check.can_use(variant, device, reverse=reverse) else None


class Quantizer:
    """Fills quantized regions from floating-point ones, in as few kernel launches as it can.

    Values are rounded to the trainer's compute type first; see `forward_dtype`.
    A job whose target is not quantized copies, casts or dequantizes. It has no reverse.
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
        self._recipe = Recipe(pow2, compute_dtype)
        self._pool = pool
        self._infinite = torch.zeros(len(jobs), dtype=torch.int32, device=device)  # a flag for each job
        self._forward = self._divide(reverse=False)

    @cached_property
    def _reverse(self) -> tuple[JobTable, list[int]]:
        return self._divide(reverse=True)

    def _divide(self, reverse: bool) -> tuple[JobTable, list[int]]:
        """The jobs that kernels do, and the numbers of the others."""
        rows = []
        in_torch = []
        for number, job in enumerate(self._jobs):
            if variant := fused_variant(job, self._device, self._recipe, reverse):
                rows.append(Row(variant, number, job.source, job.target, job.cells, job.update))
            else:
                in_torch.append(number)
        return JobTable(rows, self._device), in_torch

    def run(self, memory: Memory, pulse: Callable[[], None] = lambda: None, *, reverse: bool = False) -> None:
        """Quantize each job or, with `reverse`, dequantize it."""
        self._infinite.zero_()
        in_kernels, in_torch = self._reverse if reverse else self._forward
        for launch in in_kernels.launches(memory.addresses):
            self._launch(launch, reverse)
        for number in in_torch:
            if self._jobs[number].target.spec.format.block:
                self._run_in_torch(number, memory, reverse)
            else:
                self._decode_in_torch(number, memory)
            pulse()

    def bind(self, addresses: np.ndarray) -> None:
        """Before `run_part`: the buffers lie at `addresses`."""
        self._infinite.zero_()
        in_kernels, _ = self._forward
        in_kernels.launches(addresses)

    def run_part(self, numbers: range, target_base: int) -> None:
        """Quantize these jobs, with `target_base` added to their targets' addresses. Each must have a fused kernel."""
        in_kernels, in_torch = self._forward
        assert not in_torch
        for launch in in_kernels.part(numbers, target_base):
            self._launch(launch, reverse=False)

    def infinite(self) -> list[str]:
        """The tensors in whose quantizing the last run met an infinity or a NaN, or whose indices overflowed."""
        return [self._jobs[number].source.spec.name for number in np.flatnonzero(self._infinite.cpu()).tolist()]

    def _decode_in_torch(self, number: int, memory: Memory) -> None:
        source, target, _, inverts, update = self._jobs[number]
        (written,) = target.views(memory.buffers)
        if update:
            written[:] = values.floats(source, source.box, update, memory.buffers)
            return
        for box in values.portions(source, self._device) if source.spec.format.block else [source.box]:
            found = values.decode(source.part(box), memory.buffers)
            written[box.within(target.box)] = _reciprocal(found) if inverts else found
            if source.spec.format.dtype in INDICES:
                self._infinite[number] |= (written != found).any()

    def _run_in_torch(self, number: int, memory: Memory, reverse: bool) -> None:
        source, target, cells, _, update = self._jobs[number]
        dtype = DTYPES[forward_dtype(source.spec.format.dtype, self._recipe.compute_dtype)]
        for box in values.portions(target, self._device):
            portion = values.floats(source, box, update, memory.buffers)
            if reverse:
                portion[:] = values.decode(target.part(box), memory.buffers)
                continue
            rounded = portion.to(dtype)
            amax = self._amax(target, box, cells)
            values.encode(rounded, target.part(box), memory.buffers, amax, self._recipe.power_of_two)
            self._infinite[number] |= ~torch.stack(rounded.aminmax()).isfinite().all()

    def _amax(self, target: Held, box: Box, cells: range | None) -> torch.Tensor | None:
        """The magnitudes for the part `box` of a job."""
        if cells is None:
            return None
        assert self._pool is not None
        skipped = cell_numbers(target.spec, box).start - cell_numbers(target.spec, target.box).start
        return self._pool[cells.start + skipped :][: len(cell_numbers(target.spec, box))]

    def _launch(self, launch: Launch, reverse: bool) -> None:
        from fp8sync.bridge.kernels import gpu_formats

        if not launch.variant.format.block:
            gpu_formats.cast(launch)
        elif reverse:
            gpu_formats.dequantize(launch)
        else:
            gpu_formats.quantize(launch, self._pool, self._infinite)


def _reciprocal(scales: torch.Tensor) -> torch.Tensor:
    """A matrix of zeros may have the factor 0, and then any divisor will do. An infinity stays, to be refused."""
    return torch.where(scales == 0, 1.0, torch.where(scales.isinf(), scales, divide(1.0, scales)))
