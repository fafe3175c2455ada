"""Widening or inverting the last level of a piece's scales. Its other planes are sent from where they lie."""

from collections.abc import Sequence

import torch

from fp8sync.bridge.formats import Format, Region
from fp8sync.bridge.formats.elements import divide
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Arena, Held, Plane
from fp8sync.bridge.plan.planner import can_be_made


def can_rescale(have: Format, want: Format) -> bool:
    """Whether the two formats differ at most in their last plane."""
    return can_be_made(want) and (have.dtype, have.block, have.columnwise) == (want.dtype, want.block, want.columnwise)


class Rescaler:
    """Makes new last planes in `arena`."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._jobs: list[tuple[Plane, Plane, bool]] = []  # a source, its target, and whether that is the reciprocal

    def add(self, source: Held, region: Region) -> Held:
        """`source` in the format of `region`, once `run` has made its last plane."""
        *shared, _ = source.places
        last = self._arena.plane(region, len(shared), source.transposed)
        target = Held.at(region, [*shared, last], source.transposed)
        inverts = source.spec.format.tensor_scale != region.spec.format.tensor_scale
        self._jobs.append((source.planes()[-1], target.planes()[-1], inverts))
        return target

    def run(self, buffers: Sequence[torch.Tensor], pulse: Pulse) -> None:
        for source, target, inverts in self._jobs:
            scales = source.view(buffers)
            target.view(buffers).copy_(_reciprocal(scales) if inverts else scales)
            pulse()


def _reciprocal(scales: torch.Tensor) -> torch.Tensor:
    """A matrix of zeros may have the factor 0, and then any divisor will do. An infinity stays, to be refused."""
    return torch.where(scales == 0, 1.0, torch.where(scales.isinf(), scales, divide(1.0, scales)))
