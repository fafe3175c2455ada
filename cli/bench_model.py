"""The model on both sides of `fp8sync bench`. Run as a module, this file is its rollout process."""

import sys
import time
from collections.abc import Sequence

import torch

from fp8sync.adapters.models import families, shapes
from fp8sync.adapters.tensors import require_memory
from fp8sync.bridge import Receiver, Sink, Source, kernels
from fp8sync.bridge.formats import BF16, Region, TensorSpec
from fp8sync.bridge.formats.fp8_block import dequantize
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.layout import Arena, Held, Layout
from fp8sync.cli.child import answer


class BenchModel:
    """A model in FP8, and room for its FP8 tensors in BF16. Its other tensors belong to both."""

    def __init__(self, shape: str, device: torch.device, *, pow2: bool, copies: int = 1) -> None:
        fp8_arena = Arena(0)
        bf16_arena = Arena(1)
        fp8_model = []
        bf16_model = []
        self._twins: list[tuple[Held, Held]] = []  # each FP8 tensor in BF16, and as it is
        for spec in families.describe(shapes.named(shape)).specs:
            held = fp8_arena.hold(Region(spec, spec.box))
            twin = held
            if spec.format.block:
                twin = bf16_arena.hold(Region(TensorSpec(spec.name, spec.shape, BF16), spec.box))
                self._twins.append((twin, held))
            fp8_model.append(held)
            bf16_model.append(twin)
        bf16_arena.size = max(bf16_arena.size, fp8_arena.size)  # it is also the target of the floor's copy
        require_memory(copies * (fp8_arena.size + bf16_arena.size), device, f"the benchmark of {shape}")
        self.buffers = [arena.allocate(device).zero_() for arena in (fp8_arena, bf16_arena)]
        self.device = self.buffers[0].device
        self.fp8 = Layout(fp8_model, lambda: self.buffers, self.device)
        self.bf16 = Layout(bf16_model, lambda: self.buffers, self.device)
        self._quantizer = Quantizer(self._twins, self.device, pow2)
        self.seconds: list[float] = []  # of each conversion

    def randomize(self) -> None:
        torch.manual_seed(0)
        for buffer in self.buffers:
            for part in buffer.view(torch.bfloat16).split(1 << 28):
                part.normal_(0, 0.02)
        self.convert(reverse=False)

    def convert(self, reverse: bool, pulse: Pulse = lambda: None) -> None:
        """Quantize the BF16 twins into the FP8 tensors or, with `reverse`, dequantize those. Notes the time."""
        began = time.perf_counter()
        self._quantizer.run(self.fp8.locate(), pulse, reverse=reverse)
        kernels.synchronize(self.device)
        self.seconds.append(time.perf_counter() - began)

    def count_changes(self) -> tuple[int, int]:
        """How many FP8 values differ from their BF16 twins, and how many there are."""
        changed = 0
        total = 0
        for twin, held in self._twins:
            (values,) = twin.views(self.buffers)
            data, scales = held.views(self.buffers)
            changed += int((dequantize(data, scales) != values).sum())
            total += values.numel()
        return changed, total


class Trainer(Source):
    """Offers the model in FP8 or, for the `round_trip`, dequantizes it before each sync."""

    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model = model
        self._round_trip = round_trip

    def layout(self) -> Layout:
        if self._round_trip:
            self._model.convert(reverse=True)
        return self._model.bf16 if self._round_trip else self._model.fp8


class Rollout(Sink):
    """Takes the model in FP8 or, for the `round_trip`, in BF16, which it quantizes after each sync."""

    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model = model
        self._round_trip = round_trip
        self.device = model.device

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        return self._model.bf16 if self._round_trip else self._model.fp8

    def finish(self, pulse: Pulse) -> None:
        if self._round_trip:
            self._model.convert(reverse=False, pulse=pulse)


def _serve(shape: str, device: str) -> None:
    model = BenchModel(shape, torch.device(device), pow2=False)  # tools that requantize use amax / 448
    with Receiver(Rollout(model, False)) as direct, Receiver(Rollout(model, True)) as round_trip:
        answer(
            addresses=lambda: (direct.address, round_trip.address),
            seconds=lambda: model.seconds,
            changes=model.count_changes,
        )


if __name__ == "__main__":
    _serve(*sys.argv[1:])
