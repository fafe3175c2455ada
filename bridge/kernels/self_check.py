"""Before the kernels of `gpu_formats` see any weight, they must give the bytes of the CPU's arithmetic."""

import functools
import logging

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import DTYPES, FLOATS, Format, Region, TensorSpec, round_up
from fp8sync.bridge.kernels import values
from fp8sync.bridge.kernels.jobs import PROGRAM_WIDTH, JobTable, Launch, Row, Variant
from fp8sync.bridge.layout import Arena
from fp8sync.bridge.low_rank import Factor, LowRank
from fp8sync.bridge.plan.shared_scales import cell_numbers

log = logging.getLogger("fp8sync")
_CPU = torch.device("cpu")
_FILLER = 0x5A  # shows a byte that a kernel has left out, or has written by mistake
_SHIFTS = (0, 4)  # of the buffers, in bytes: a kernel is compiled once for aligned jobs, and once for the others
_RANK = 24  # more than one step of the kernel's, and no whole number of them
_NOT_FINITE = (torch.nan, -torch.inf)


def can_use(variant: Variant, device: torch.device, *, reverse: bool = False) -> bool:
    """Whether `gpu_formats` can find the amaxes of such jobs and convert them or, with `reverse`, dequantize them.

    The first call for a variant compiles its kernels and checks them.
    """
    if not kernels.uses_triton(device) or variant.format.columnwise or variant.dtype not in FLOATS:
        return False
    return _passes(variant, device, reverse)


@functools.cache
def _passes(variant: Variant, device: torch.device, reverse: bool) -> bool:
    try:
        fault = Trial(variant).fault(device, reverse)
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if fault:
        message = "the fused kernels between %s and %s failed their check on %s (%s); slower torch code does their work"
        log.warning(message, variant.dtype, variant.format, device, fault)
    return not fault


def _samples(variant: Variant) -> list[torch.Tensor]:
    """Random, zero and extreme matrices, and then one for each of `_NOT_FINITE`."""
    generator = torch.Generator(_CPU).manual_seed(0)
    height, width = variant.height, PROGRAM_WIDTH
    unit = 1 if not variant.format.block or variant.format.scheme.has_partial_blocks else variant.format.unit[1]
    narrowest = min((torch.finfo(DTYPES[name]) for name in (variant.dtype, variant.rounded)), key=lambda info: info.max)
    largest = narrowest.max * (1 - 2**-8)  # finite in both types, also after rounding to BF16

    def random(rows: int, cols: int = 64) -> torch.Tensor:
        return torch.rand(rows, cols, generator=generator, dtype=torch.float64) * 2 - 1

    # A row for every few powers of two, from the largest down to the subnormal ones and beyond.
    exponents = torch.linspace(np.log2(largest), np.log2(narrowest.tiny) - 16, height, dtype=torch.float64)
    magnitudes = random(height) * 2 ** exponents[:, None]
    magnitudes[0, 0] = -largest
    # The first column makes each scale a power of two, so the others fall on values of the type and between them.
    eighths = torch.arange(-512, 512).view(-1, 16) / 8
    ties = torch.cat([eighths, eighths / 512, (eighths / 2).clamp(-6, 6)])
    ties[:, 0] = ties.abs().amax(1).gt(6) * 442 + 6
    ties[0, :2] = torch.tensor([448, -0.0])
    several_blocks = random(height + 3, width + 32) * 2 ** (6 * random(height + 3, 1))
    samples = [several_blocks, random(3, round_up(37, unit)), 0 * random(2), magnitudes, magnitudes[-8:]]
    samples.append(ties.view(-1, 64))
    samples += [random(2).index_fill(1, torch.tensor([37]), value) for value in _NOT_FINITE]
    return [sample.to(DTYPES[variant.dtype]) for sample in samples]


def _update_for(shape: torch.Size, dtype: str, start: int) -> tuple[LowRank, torch.Tensor]:
    """An update whose factors lie in buffer 2 from the element `start` on, and those factors.

    They are small multiples of a power of two, so that their products add up exactly in any order.
    """
    generator = torch.Generator(_CPU).manual_seed(start)
    rows, cols = shape
    size = DTYPES[dtype].itemsize
    factors = torch.randint(-15, 16, ((rows + cols) * _RANK,), generator=generator, device=_CPU) / 64
    left = Factor(2, 0, start * size, 0, _RANK * size, size)
    right = Factor(2, 0, (start + rows * _RANK) * size, 0, size, cols * size)
    if rows == 3:  # one pair lies column by column
        left, right = (
            left._replace(stride=size, rank_stride=rows * size),
            right._replace(stride=_RANK * size, rank_stride=size),
        )
    return LowRank(left, right, _RANK, dtype, 1.3), factors.to(DTYPES[dtype])


class Trial:
    """Jobs for one variant, and what torch makes of them on the CPU."""

    def __init__(self, variant: Variant) -> None:
        with _CPU:  # whatever the trainer's default device
            samples = _samples(variant)
        floats, quantized = Arena(0), Arena(1)
        self._rows: list[Row] = []
        cell_count = 0
        factors = torch.empty(0, dtype=DTYPES[variant.factors or "float32"], device=_CPU)
        for number, sample in enumerate(samples):
            source, target = (
                TensorSpec("", tuple(sample.shape), each) for each in (Format(variant.dtype), variant.format)
            )
            cells = None
            if variant.format.shared_plane is not None:
                cells = range(cell_count, cell_count + len(cell_numbers(target, target.box)))
                cell_count = cells.stop
            held = floats.hold(Region(source, source.box)), quantized.hold(Region(target, target.box))
            update = None
            if variant.factors:
                update, own = _update_for(sample.shape, variant.factors, len(factors))
                factors = torch.cat([factors, own])
            self._rows.append(Row(variant, number, *held, cells, update))
        self._buffers = [*(arena.allocate(_CPU).fill_(_FILLER) for arena in (floats, quantized)), factors]
        self._pool = torch.zeros(cell_count, dtype=torch.float32, device=_CPU)
        for row, sample in zip(self._rows, samples, strict=True):
            self._quantize_in_torch(row, sample)

    def _quantize_in_torch(self, row: Row, sample: torch.Tensor) -> None:
        assert row.target is not None
        row.source.views(self._buffers)[0].copy_(sample)
        rounded = values.floats(row.source, row.source.box, row.update, self._buffers).to(DTYPES[row.variant.rounded])
        if not row.variant.format.block:
            row.target.views(self._buffers)[0].copy_(rounded)
            return
        amax = None
        if row.cells:
            amax = self._pool[row.cells.start : row.cells.stop]
            amax.copy_(values.largest_magnitudes(rounded, row.variant.format))
        values.encode(rounded, row.target, self._buffers, amax, row.variant.power_of_two)

    def fault(self, device: torch.device, reverse: bool) -> str | None:
        """What the kernels get wrong on `device`, if anything."""
        attempt = self._dequantize if reverse else self._quantize
        return next(filter(None, (attempt(device, shift) for shift in _SHIFTS)), None)

    def _quantize(self, device: torch.device, shift: int) -> str | None:
        from fp8sync.bridge.kernels import gpu_formats

        floats, expected, factors = self._buffers
        buffers = [_shifted(each, device, shift) for each in (floats, torch.full_like(expected, _FILLER))]
        buffers.append(factors.to(device))
        launches = JobTable(self._rows, device).launches(_addresses(buffers))
        finite = len(self._rows) - len(_NOT_FINITE)
        flagged = self._rows[finite].target  # the bytes of such a matrix are never served
        assert flagged is not None
        if flagged.spec.format.block:
            fault = self._run_quantizer(launches, finite, device)
        else:
            fault = None
            for launch in launches:
                gpu_formats.cast(launch)
        return fault or _difference(buffers[1][: flagged.data.offset], expected[: flagged.data.offset])

    def _run_quantizer(self, launches: list[Launch], finite: int, device: torch.device) -> str | None:
        """Returns what is wrong with its results, the planes apart. The first `finite` jobs have finite values."""
        from fp8sync.bridge.kernels import gpu_formats

        pool = torch.zeros_like(self._pool, device=device)
        infinite = torch.zeros(len(self._rows), dtype=torch.int32, device=device)
        for launch in launches:
            if len(pool):
                gpu_formats.find_amaxes(launch, pool)
            gpu_formats.quantize(launch, pool, infinite)
        if not torch.equal(pool.cpu(), self._pool):
            return "the amaxes differ"
        if infinite.tolist() != [0] * finite + [1] * len(_NOT_FINITE):
            return "the wrong matrices are flagged as not finite"
        return None

    def _dequantize(self, device: torch.device, shift: int) -> str | None:
        from fp8sync.bridge.kernels import gpu_formats

        floats, quantized, _ = self._buffers
        expected = torch.full_like(floats, _FILLER)
        buffers = [_shifted(each, device, shift) for each in (expected, quantized)]
        rows = self._rows[: -len(_NOT_FINITE)]
        for launch in JobTable(rows, device).launches(_addresses(buffers)):
            gpu_formats.dequantize(launch)
        for row in rows:
            assert row.target is not None
            row.source.views([expected])[0].copy_(values.decode(row.target, self._buffers))
        return _difference(buffers[0], expected)


def _shifted(buffer: torch.Tensor, device: torch.device, shift: int) -> torch.Tensor:
    """A copy on `device` that starts `shift` bytes after an aligned address."""
    return buffer.new_empty(shift + len(buffer), device=device)[shift:].copy_(buffer)


def _addresses(buffers: list[torch.Tensor]) -> np.ndarray:
    return np.array([buffer.data_ptr() for buffer in buffers])


def _difference(found: torch.Tensor, expected: torch.Tensor) -> str | None:
    wrong = int((found.cpu() != expected).sum())
    return f"{wrong} of {len(expected)} bytes differ" if wrong else None
