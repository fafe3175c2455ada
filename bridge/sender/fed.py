"""Filling a route's own buffers from buffers that exist only one at a time; see `Feed`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.quantizer import Job, Quantizer
from fp8sync.bridge.layout import Held, Memory, Plane

# The work on one fed buffer sees that one first, and then the route's own, whose indices count from the end.
_FED = 0


def alone(source: Held) -> Held:
    """A region of one plane in a fed buffer, for work that sees that buffer as the first."""
    return source._replace(data=source.data._replace(buffer=_FED))


def memory_of(fed: torch.Tensor, *own: torch.Tensor) -> Memory:
    """The memory that the work on one fed buffer sees: that buffer, and then the route's `own`."""
    buffers = [fed, *own]
    return Memory(buffers, np.array([buffer.data_ptr() for buffer in buffers]))


class _Copy(NamedTuple):
    source: Plane
    target: Plane
    transposes: bool


class FedPieces:
    """Each job is a region in fed buffers, and the region of a window or shadow that is made from it."""

    def __init__(self, jobs: Sequence[Job], device: torch.device, recipe: Recipe, pool: torch.Tensor | None) -> None:
        conversions: dict[int, list[Job]] = defaultdict(list)
        self._copies: dict[int, list[_Copy]] = defaultdict(list)
        for source, target, cells in jobs:
            if source.spec.format != target.spec.format:
                conversions[source.data.buffer].append(Job(alone(source), target, cells))
                continue
            # Data and scales may lie in different buffers, which come at different times.
            for read, written in zip(source.planes(), target.planes(), strict=True):
                as_fed = read._replace(place=read.place._replace(buffer=_FED))
                self._copies[read.place.buffer].append(_Copy(as_fed, written, source.transposed != target.transposed))
        self._quantizers = {index: Quantizer(each, device, *recipe, pool) for index, each in conversions.items()}
        self.buffers = self._quantizers.keys() | self._copies.keys()

    def take(self, index: int, tensor: torch.Tensor, own: Sequence[torch.Tensor], pulse: Pulse) -> None:
        """Do the jobs of the buffer `index`. Keeps nothing of `tensor`."""
        memory = memory_of(tensor, *own)
        if index in self._quantizers:
            self._quantizers[index].run(memory, pulse)
        for source, target, transposes in self._copies.get(index, ()):
            values = source.view(memory.buffers)
            target.view(memory.buffers).copy_(values.T if transposes else values)

    def infinite(self) -> list[str]:
        """The tensors that were quantized, and held an infinity."""
        return [name for quantizer in self._quantizers.values() for name in quantizer.infinite()]
