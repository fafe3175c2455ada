"""Tables of tiles: what the kernels replay on every sync.

Both ends of a route cut its pieces into the same tiles, from shapes alone. So tile `i` means the same bytes
to both, however each lays them out in memory, and a frame is only a range of tiles.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from fp8sync.bridge.formats import E4M3
from fp8sync.bridge.layout import Held

TILE_BYTES = 1 << 17


def _lanes(bits: int, magnitude: int, largest: int, signed: bool) -> tuple[int, int, int, int]:
    """Masks for which ((word & a) + b | word & c) & d is nonzero where an element of `word` is over `largest`,
    or negative without being `signed`."""
    ones, sign = sum(1 << shift for shift in range(0, 64, bits)), 1 << bits - 1
    return magnitude * ones, (magnitude - largest) * ones, 0 if signed else sign * ones, sign * ones


_INFINITY = {"bfloat16": (16, 0x7F80), "float16": (16, 0x7C00), "float32": (32, 0x7F800000)}
_CHECKS = {
    ("data", E4M3): _lanes(8, 0x7F, 0x7E, True),
    **{("data", name): _lanes(n, (1 << n - 1) - 1, inf, True) for name, (n, inf) in _INFINITY.items()},
    ("data", "float64"): _lanes(64, (1 << 63) - 1, 0x7FF << 52, True),
    **{("scale", name): _lanes(n, (1 << n - 1) - 1, inf - 1, False) for name, (n, inf) in _INFINITY.items()},
}
_CHECK_INDEX = {key: index for index, key in enumerate(_CHECKS, 1)}
CHECK_MASKS = np.array([(0, 0, 0, 0), *_CHECKS.values()], np.uint64)
"""By a tile's check index: no NaN among data, and only finite scales that are not negative."""


class Table:
    """One row per tile: address, stride, rows and width, in bytes."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device

    def __len__(self) -> int:
        return len(self.array)

    def start_of_run(self, span: range, size: int) -> int | None:
        """The address of the tiles in `span`, if they already lie there packed in `size` bytes with no gap."""
        address, stride, rows, width = self.array[span.start : span.stop].T
        ends = address + rows * width
        if ends[-1] - address[0] == size and (stride == width).all() and (address[1:] == ends[:-1]).all():
            return int(address[0])
        return None

    @cached_property
    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array).to(self.device)


class Tiles:
    """The tiles of a list of pieces, in order, and their positions in the packed stream."""

    def __init__(self, pieces: Sequence[Held], device: torch.device) -> None:
        self.device, self.pieces = device, len(pieces)
        planes = np.array(
            [
                (*plane.place, plane.rows, plane.width, index, _CHECK_INDEX.get((role, plane.dtype), 0))
                for index, piece in enumerate(pieces)
                for role, plane in zip(("data", "scale"), piece.planes(), strict=False)
            ],
            np.int64,
        ).reshape(-1, 7)
        self.places = planes[:, :3].copy()  # by plane: buffer, offset, stride
        rows, width = planes[:, 3], planes[:, 4]
        self.nbytes = int((rows * width).sum())

        tall, across = np.maximum(1, TILE_BYTES // width), -(-width // TILE_BYTES)
        counts = -(-rows // tall) * across
        self._plane = plane = np.repeat(np.arange(len(planes)), counts)
        down, along = np.divmod(np.arange(len(plane)) - (np.cumsum(counts) - counts)[plane], across[plane])
        self._row, self._byte = down * tall[plane], along * TILE_BYTES
        self._rows = np.minimum(tall[plane], rows[plane] - self._row)
        self._width = np.minimum(TILE_BYTES, width[plane] - self._byte)
        self.tags = planes[plane, 5:].astype(np.int32)  # by tile: piece, check index
        self.positions = np.concatenate([[0], np.cumsum(-(-self._rows * self._width // 16) * 16)])
        self._bound: tuple[np.ndarray, Table] | None = None

    def __len__(self) -> int:
        return len(self._plane)

    @property
    def stream_bytes(self) -> int:
        return int(self.positions[-1])

    @cached_property
    def tags_tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.tags).to(self.device)

    @cached_property
    def packed(self) -> Table:
        """The tiles side by side, from address 0."""
        return self._table(self.positions[:-1], self._width)

    @cached_property
    def _highest_buffer(self) -> np.ndarray:
        return np.maximum.accumulate(self.places[self._plane, 0])

    def leading(self, buffers: int) -> int:
        """How many tiles, from the first on, lie in the first `buffers` buffers."""
        return int(self._highest_buffer.searchsorted(buffers))

    def bind(self, addresses: np.ndarray) -> Table:
        """The tiles in buffers that lie at `addresses`. The same table for as long as those are the same."""
        if self._bound is None or not np.array_equal(self._bound[0], addresses):
            self._bound = addresses, self.at(addresses[self.places[:, 0]] + self.places[:, 1], self.places[:, 2])
        return self._bound[1]

    def at(self, starts: np.ndarray, strides: np.ndarray) -> Table:
        """The tiles, given each plane's address and stride."""
        stride = strides[self._plane]
        return self._table(starts[self._plane] + self._row * stride + self._byte, stride)

    def packed_in(self, buffer: torch.Tensor) -> Table:
        return self._table(self.positions[:-1] + buffer.data_ptr(), self._width)

    def _table(self, address: np.ndarray, stride: np.ndarray) -> Table:
        stride = np.where(self._rows == 1, self._width, stride)
        return Table(np.stack([address, stride, self._rows, self._width], axis=1), self.device)

    def frames(self, limit: int, within: range | None = None) -> Iterator[range]:
        """Runs of tiles of at most `limit` packed bytes, or of one tile."""
        start, end = (within.start, within.stop) if within else (0, len(self))
        while start < end:
            stop = max(start + 1, int(self.positions.searchsorted(self.positions[start] + limit, "right")) - 1)
            yield range(start, min(stop, end))
            start = stop

    def payload(self, span: range) -> int:
        """The size of `span` without the padding between tiles."""
        return int(self._rows[span.start : span.stop] @ self._width[span.start : span.stop])

    def extent(self, span: range) -> tuple[int, int]:
        """The position and size of `span` in the packed stream."""
        start = int(self.positions[span.start])
        return start, int(self.positions[span.stop]) - start
