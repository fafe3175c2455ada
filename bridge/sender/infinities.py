"""Telling an infinity that belongs to a model, as in a mask or an open bound, from that of a diverged trainer."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from fp8sync.bridge.formats import DTYPES, Box
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.sender import fed

FirstReads = dict[tuple[str, Box], bool]
"""By tensor and region: whether it held an infinity when a sync first read it. It outlives routes and sessions."""


class Infinities:
    """Finds those of the tensors `names` that are untrained, and have held an infinity since they were first read."""

    def __init__(self, names: Collection[str], layout: Layout, first_reads: FirstReads) -> None:
        self._first_reads = first_reads
        self._regions: dict[int | None, list[Held]] = defaultdict(list)  # by fed buffer
        self._has_nan: dict[tuple[str, Box], bool] = {}  # at its last read
        for held in layout.held:
            spec = held.spec
            if spec.name not in names or spec.format.block or not layout.may_be_infinite(spec.name):
                continue
            if DTYPES[spec.format.dtype].is_floating_point and held.box.rows and held.box.cols:
                if layout.fed_buffers(held):
                    self._regions[held.data.buffer].append(fed.alone(held))
                else:
                    self._regions[None].append(held)
        self._watched = {held.spec.name for regions in self._regions.values() for held in regions}

    def read(self, fed_buffer: int | None, buffers: Sequence[torch.Tensor]) -> None:
        """Look at the regions in one fed buffer or, with None, at those that are not fed."""
        if not self._watched:
            return
        for held in self._regions.get(fed_buffer, ()):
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
