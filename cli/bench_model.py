"""The model on both sides of `fp8sync bench`. Run as a module, this file is its rollout process."""

import sys
import time
from collections.abc import Sequence

import torch

from fp8sync.adapters.models import families, shapes
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.tensors import require_memory
from fp8sync.bridge import InputError, Receiver, Sink, Source, kernels
from fp8sync.bridge.formats import BF16, Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels import values
from fp8sync.bridge.kernels.amax import AmaxFinder, AmaxJob
from fp8sync.bridge.kernels.quantizer import Job, Quantizer
from fp8sync.bridge.layout import Arena, Layout
from fp8sync.bridge.plan.shared_scales import cell_numbers
from fp8sync.cli.child import answer


class BenchModel:
    """A quantized model, and room for its quantized tensors in BF16. Its other tensors belong to both.

    It is called `fp8` in any format.
    """

    def __init__(
        self, shape: str, device: torch.device, *, pow2: bool, copies: int = 1, choice: Choice | None = None
    ) -> None:
        fp8_arena = Arena(0)
        bf16_arena = Arena(1)
        fp8_model = []
        bf16_model = []
        self.twins: list[Job] = []  # each quantized tensor in BF16, and as it is
        pool_size = 0
        for spec in families.describe(shapes.named(shape).choosing(choice or Choice())).specs:
            held = fp8_arena.hold(Region(spec, spec.box))
            twin = held
            if spec.format.block:
                twin = bf16_arena.hold(Region(TensorSpec(spec.name, spec.shape, BF16), spec.box))
                cells = None
                if spec.format.shared_plane is not None:
                    cells = range(pool_size, pool_size + len(cell_numbers(spec, spec.box)))
                    pool_size = cells.stop
                self.twins.append(Job(twin, held, cells))
            fp8_model.append(held)
            bf16_model.append(twin)
        if not self.twins:
            raise InputError(f"{shape} has no layer that would be quantized: try small-moe with --only experts")
        bf16_arena.size = max(bf16_arena.size, fp8_arena.size)  # for the floor's copy, and for `keep`
        require_memory(copies * (fp8_arena.size + bf16_arena.size), device, f"the benchmark of {shape}")
        self.buffers = [arena.allocate(device).zero_() for arena in (fp8_arena, bf16_arena)]
        self.device = self.buffers[0].device
        self.fp8 = Layout(fp8_model, lambda: self.buffers, self.device)
        self.bf16 = Layout(bf16_model, lambda: self.buffers, self.device)
        self._pool = torch.zeros(pool_size, dtype=torch.float32, device=self.device)
        amax_jobs = [AmaxJob(twin, held.spec.format, cells) for twin, held, cells, *_ in self.twins if cells]
        self._amaxes = AmaxFinder(amax_jobs, self.device, None)
        self._quantizer = Quantizer(self.twins, self.device, pow2, pool=self._pool)
        self.seconds: list[float] = []  # of each conversion

    def randomize(self) -> None:
        torch.manual_seed(0)
        for buffer in self.buffers:
            for part in buffer.view(torch.bfloat16).split(1 << 28):
                part.normal_(0, 0.02)
        self.convert(reverse=False)

    def convert(self, reverse: bool, pulse: Pulse = lambda: None) -> None:
        """Quantize the BF16 twins into the quantized tensors or, with `reverse`, dequantize those. Notes the time."""
        began = time.perf_counter()
        memory = self.fp8.locate()
        if len(self._pool) and not reverse:
            self._amaxes.run(memory, self._pool.zero_(), pulse)
        self._quantizer.run(memory, pulse, reverse=reverse)
        kernels.synchronize(self.device)
        self.seconds.append(time.perf_counter() - began)

    def keep(self) -> None:
        """Copy the quantized model over its BF16 twins, for `count_changes`."""
        quantized, room = self.buffers
        room[: len(quantized)].copy_(quantized)
        kernels.synchronize(self.device)

    def count_changes(self) -> tuple[int, int]:
        """How many quantized values differ from those that `keep` saw, and how many there are."""
        changed = 0
        total = 0
        for _, held, *_ in self.twins:
            for box in values.portions(held, self.device):
                now, kept = (values.decode(held.part(box), [buffer]) for buffer in self.buffers)
                changed += int((now != kept).sum())
                total += now.numel()
        return changed, total


class BenchSource(Source):
    """Offers the model quantized or, for the `round_trip`, dequantizes it before each sync."""

    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model = model
        self._round_trip = round_trip

    def layout(self) -> Layout:
        if self._round_trip:
            self._model.convert(reverse=True)
        return self._model.bf16 if self._round_trip else self._model.fp8


class Bf16Trainer(Source):
    """Offers the model in BF16, as its twins are."""

    def __init__(self, model: BenchModel) -> None:
        self._model = model

    def layout(self) -> Layout:
        return self._model.bf16


class Rollout(Sink):
    """Takes the model quantized or, for the `round_trip`, in BF16, which it quantizes after each sync."""

    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model = model
        self._round_trip = round_trip
        self.device = model.device

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        return self._model.bf16 if self._round_trip else self._model.fp8

    def finish(self, pulse: Pulse) -> None:
        if self._round_trip:
            self._model.convert(reverse=False, pulse=pulse)


def _serve(shape: str, device: str, format: str, only: str) -> None:
    choice = Choice.of(format, only or None)
    # Tools that requantize to blockwise FP8 use amax / 448.
    model = BenchModel(shape, torch.device(device), pow2=False, choice=choice)
    with Receiver(Rollout(model, False)) as direct, Receiver(Rollout(model, True)) as round_trip:
        answer(
            addresses=lambda: (direct.address, round_trip.address),
            seconds=lambda: model.seconds,
            keep=model.keep,
            changes=model.count_changes,
        )


if __name__ == "__main__":
    _serve(*sys.argv[1:])
