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
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.layout import Arena, Held, Layout
from fp8sync.cli.child import answer


class BenchModel:
    """A model in FP8, and room for its FP8 tensors in BF16. Its other tensors belong to both."""

    def __init__(self, shape: str, device: torch.device, *, pow2: bool, copies: int = 1) -> None:
        specs = families.describe(shapes.named(shape)).specs
        arenas = Arena(0), Arena(1)
        fp8 = [arenas[0].hold(Region(spec, spec.box)) for spec in specs]
        bf16 = [
            arenas[1].hold(Region(TensorSpec(h.spec.name, h.spec.shape, BF16), h.box)) if h.scale else h for h in fp8
        ]
        arenas[1].size = max(arenas[1].size, arenas[0].size)  # it is also the target of the floor's copy
        require_memory(copies * (arenas[0].size + arenas[1].size), device, f"the benchmark of {shape}")
        self.buffers = [arena.allocate(device).zero_() for arena in arenas]
        self.device = self.buffers[0].device
        self.fp8, self.bf16 = (Layout(held, lambda: self.buffers, self.device) for held in (fp8, bf16))
        self._quantizer = Quantizer([(b, f) for b, f in zip(bf16, fp8, strict=True) if f.scale], self.device, pow2)
        self.seconds: list[float] = []  # of each conversion

    def randomize(self) -> None:
        torch.manual_seed(0)
        for buffer in self.buffers:
            for part in buffer.view(torch.bfloat16).split(1 << 28):
                part.normal_(0, 0.02)
        self.convert(reverse=False)

    def convert(self, reverse: bool, pulse: Pulse = lambda: None) -> None:
        began = time.perf_counter()
        self._quantizer.run(self.fp8.locate(), pulse, reverse=reverse)
        kernels.synchronize(self.device)
        self.seconds.append(time.perf_counter() - began)

    def count_changes(self) -> tuple[int, int]:
        """How many FP8 values differ from their BF16 twins, and how many there are."""

        def views(held: Held) -> list[torch.Tensor]:
            return [plane.view(self.buffers) for plane in held.planes()]

        pairs = [(views(f), views(b)[0]) for f, b in zip(self.fp8.held, self.bf16.held, strict=True) if f.scale]
        changed = sum((dequantize(data, scales) != twin).sum() for (data, scales), twin in pairs)
        return int(changed), sum(twin.numel() for _, twin in pairs)


class Trainer(Source):
    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model, self._round_trip = model, round_trip

    def layout(self) -> Layout:
        if self._round_trip:
            self._model.convert(reverse=True)
        return self._model.bf16 if self._round_trip else self._model.fp8


class Rollout(Sink):
    def __init__(self, model: BenchModel, round_trip: bool) -> None:
        self._model, self._round_trip, self.device = model, round_trip, model.device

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
