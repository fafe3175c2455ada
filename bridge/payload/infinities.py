"""Telling an infinity that belongs to a model, as in a mask or an open bound, from that of a diverged trainer."""

import math
from collections.abc import Collection, Sequence

import torch

from fp8sync.bridge.formats import DTYPES, Box
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.payload.feeding import Pass, in_passes

FirstReads = dict[tuple[str, Box], bool]
"""By tensor and region: whether it held an infinity when a sync first read it. It outlives routes and sessions."""


class Infinities:
    """Finds those of the tensors `names` that are untrained, and have held an infinity since they were first read."""

    def __init__(self, names: Collection[str], layout: Layout, first_reads: FirstReads) -> None:
        self._first_reads = first_reads
        self._has_nan: dict[tuple[str, Box], bool] = {}  # at its last read
        regions = [
            held
            for held in layout.held
            if held.spec.name in names and layout.may_be_infinite(held.spec.name) and _holds_floats(held)
        ]
        self._passes = in_passes(layout, ((held, None) for held in regions))
        self._watched = {held.spec.name for held in regions}

    def read(self, which: Pass, buffers: Sequence[torch.Tensor]) -> None:
        if not self._watched:
            return
        for held, _ in self._passes.get(which, ()):
            key = held.spec.name, held.box
            if key in self._first_reads and held.spec.name not in self._watched:
                continue
            (values,) = held.views(buffers)
            extremes = torch.stack(values.aminmax()).tolist()
            self._has_nan[key] = any(map(math.isnan, extremes))
            if not self._has_nan[key]:
                self._first_reads.setdefault(key, any(map(math.isinf, extremes)))

    def excused(self) -> set[str]:
        """After all reads of a sync: the tensors whose only fault can be an infinity that belongs there."""
        if not self._watched:
            return set()
        with_nan = {name for (name, _), has_nan in self._has_nan.items() if has_nan}
        with_infinity = {name for (name, _), has_one in self._first_reads.items() if has_one} & self._watched
        self._watched = with_infinity | with_nan  # the digest's check is all that the others need from now on
        return with_infinity - with_nan


def _holds_floats(held: Held) -> bool:
    format = held.spec.format
    return not format.block and DTYPES[format.dtype].is_floating_point and bool(held.box.rows and held.box.cols)
