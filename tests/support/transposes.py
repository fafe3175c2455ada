"""Syncs of matrices that lie transposed on either side, on any device."""

import itertools

import torch

from fp8sync.adapters.tensors import named_tensors
from fp8sync.bridge import Bridge, Receiver, Remote, Sink, Source
from fp8sync.bridge.formats import BF16, FP8, Box, TensorSpec
from fp8sync.bridge.layout import Held, Layout, Place
from tests.support import oracle

EXPERTS, ROWS, COLS = 3, 256, 328


def experts(format):
    """The data and, for FP8, the scales."""
    generator = torch.Generator().manual_seed(0)
    matrices = [oracle.blocky(ROWS, COLS, generator) for _ in range(EXPERTS)]
    if format == BF16:
        return [torch.stack(matrices)]
    return [torch.stack(plane) for plane in zip(*map(oracle.quantize, matrices), strict=True)]


class Stack(Source, Sink):
    def __init__(self, planes, transposed, device):
        self.stored = [(plane.mT if transposed else plane).contiguous().to(device) for plane in planes]
        self.device, self._transposed = self.stored[0].device, transposed
        spec = TensorSpec("w", (EXPERTS, ROWS, COLS), FP8 if len(planes) > 1 else BF16)
        held = []
        for expert in range(EXPERTS):
            places = [
                Place(buffer, expert * plane[0].nbytes, plane[0, 0].nbytes) for buffer, plane in enumerate(self.stored)
            ]
            box = Box(expert * ROWS, 0, (expert + 1) * ROWS, COLS)
            held.append(Held(spec, box, *places, transposed=transposed))
        self._layout = Layout(held, lambda: self.stored, self.device)

    def layout(self, *_):
        return self._layout

    def planes(self):
        return [plane.mT if self._transposed else plane for plane in self.stored]


def check_transposes(have, want, device):
    expected = experts(want)
    if (have, want) == (FP8, BF16):
        expected = [oracle.dequantize(*experts(FP8)).bfloat16()]
    for in_trainer, in_engine in itertools.product([False, True], repeat=2):
        source = Stack(experts(have), in_trainer, device)
        sink = Stack([torch.zeros_like(plane) for plane in expected], in_engine, device)
        with Receiver(sink) as receiver, Bridge(source, [Remote(receiver.address)], link="tcp") as bridge:
            bridge.sync()
        assert all(map(oracle.same_bits, sink.planes(), expected)), (in_trainer, in_engine)
        assert all(map(oracle.same_bits, dict(named_tensors(source.layout())).values(), experts(have)))
