"""Reading the shared scales of pieces that are sent as they are, for the receiver to compare before it is written."""

from collections.abc import Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import DTYPES, FLOATS, Format, TensorSpec
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Memory, Place, Plane

_COPIES = -1  # a buffer of the reader's own, appended to the others


class ScaleReader:
    """Gathers the shared scales of `regions` with one copy, however many there are."""

    def __init__(self, regions: Sequence[Held], device: torch.device) -> None:
        planes = [held.planes()[held.spec.format.shared_plane or 0] for held in regions]
        counts = np.array([plane.rows * plane.cols for plane in planes], np.int64)
        # Each scale gets four bytes, so that the copies of any type lie at the places of the FP32 results.
        starts = (np.cumsum(counts) - counts) * 4
        copies = [
            plane._replace(place=Place(_COPIES, start, plane.width))
            for plane, start in zip(planes, starts.tolist(), strict=True)
        ]
        self._narrow = [
            (copy, start // 4) for copy, start in zip(copies, starts, strict=True) if copy.dtype != "float32"
        ]
        self._sources = Tiles(list(map(_as_region, planes)), device)
        self._targets = Tiles(list(map(_as_region, copies)), device)
        self._buffer = torch.empty(int(counts.sum()), dtype=torch.float32, device=device)

    def read(self, memory: Memory) -> bytes:
        """The scales in FP32, region by region."""
        if not len(self._buffer):
            return b""
        targets = self._targets.bind(np.array([self._buffer.data_ptr()]))
        kernels.copy(self._sources.bind(memory.addresses), targets)
        scales = self._buffer.to("cpu", copy=True)
        for plane, start in self._narrow:
            count = plane.rows * plane.cols
            scales[start : start + count] = scales[start:].view(DTYPES[plane.dtype])[:count].float()
        return scales.numpy().tobytes()


def _as_region(plane: Plane) -> Held:
    assert plane.dtype in FLOATS
    spec = TensorSpec("scales", (plane.rows, plane.cols), Format(plane.dtype))
    return Held(spec, spec.box, plane.place)
