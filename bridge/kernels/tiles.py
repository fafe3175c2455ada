"""Tables of tiles: what the kernels replay on every sync.

Both ends of a route cut its pieces into the same tiles, from shapes alone. So tile `i` means the same bytes
to both, however each lays them out in memory, and a bucket is only a range of tiles.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import ceil_div, round_up
from fp8sync.bridge.formats.elements import STILL_FINITE, VALID_DATA, VALID_SCALES, Valid
from fp8sync.bridge.kernels.keys import tile_keys
from fp8sync.bridge.layout import ALIGNMENT, Held

TILE_BYTES = 1 << 17

# The columns of `Table.array`.
ADDRESS, STRIDE, ROWS, WIDTH = TABLE_COLUMNS = range(4)
# The columns of `Tiles.tags`: the tile's piece, its row in `CHECK_MASKS`, and its key in the digest.
TAG_PIECE, TAG_CHECK, TAG_KEY = TAG_COLUMNS = range(3)
# The columns of `Tiles.places`, which are the fields of a `Place`.
PLACE_BUFFER, PLACE_OFFSET, PLACE_STRIDE = range(3)


class Masks(NamedTuple):
    """Masks that test all the floats in a 64-bit word at once. Each repeats its pattern for every element.

    `(((word & magnitude) + headroom) & (word | alone) | word & sign) & tops` is nonzero exactly if one is invalid.
    """

    magnitude: int  # all bits but the top one
    headroom: int  # added to a magnitude that is too large, this carries into the top bit
    alone: int  # the top bit; or 0, for a type with no sign in which such a magnitude is invalid only with that bit set
    sign: int  # the top bit if negative values are invalid, else 0
    tops: int  # the top bit


def _masks(valid: Valid) -> Masks:
    in_each_element = sum(1 << shift for shift in range(0, 64, valid.bits))
    top = 1 << (valid.bits - 1)
    magnitude = top - 1
    has_sign_bit = valid.largest < top
    return Masks(
        magnitude=magnitude * in_each_element,
        headroom=(magnitude - (valid.largest & magnitude)) * in_each_element,
        alone=top * in_each_element if has_sign_bit else 0,
        sign=top * in_each_element if has_sign_bit and not valid.signed else 0,
        tops=top * in_each_element,
    )


NO_CHECK = 0  # for types of which every bit pattern is valid
_CHECKS = list(dict.fromkeys([None, *VALID_DATA.values(), *VALID_SCALES.values(), *STILL_FINITE.values()]))
_CHECK_INDEX = {valid: index for index, valid in enumerate(_CHECKS)}
CHECK_MASKS = np.array([_masks(valid) if valid else Masks(0, 0, 0, 0, 0) for valid in _CHECKS], np.uint64)
"""The `Masks` for each check index."""

_PLANE = np.dtype([(name, np.int64) for name in ("buffer", "offset", "stride", "rows", "width", "piece", "check")])


def _describe_planes(pieces: Sequence[Held], finite_as: Mapping[int, str]) -> np.ndarray:
    """A `_PLANE` record for each plane of each piece."""
    records = []
    for index, piece in enumerate(pieces):
        for plane, format in zip(piece.planes(), piece.spec.planes, strict=True):
            is_narrowed = finite_as.get(index, "float32") != "float32"
            valid = STILL_FINITE[plane.dtype, finite_as[index]] if is_narrowed else format.valid
            records.append((*plane.place, plane.rows, plane.width, index, _CHECK_INDEX[valid]))
    return np.array(records, _PLANE)


class Table:
    """Where tiles lie in memory. `array` has a row of int64 for each: `ADDRESS`, `STRIDE`, `ROWS` and `WIDTH`.

    Strides and widths are in bytes.
    """

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array = array
        self.device = device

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
        """`array` on the device, for the GPU kernels."""
        return torch.from_numpy(self.array).to(self.device)


class _Moved(Table):
    """`origin` with a number added to each address. It is worked out where it is needed: on the host or the device.

    `shifts` has one number for all tiles, or one for each of the rows that `owners` names.
    """

    def __init__(self, origin: Table, shifts: np.ndarray, owners: Table | None = None) -> None:
        self.device = origin.device
        self._origin = origin
        self._shifts = shifts
        self._owners = owners

    def __len__(self) -> int:
        return len(self._origin)

    @cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        array = self._origin.array.copy()
        array[:, ADDRESS] += self._shifts if self._owners is None else self._shifts[self._owners.array]
        return array

    @cached_property
    def tensor(self) -> torch.Tensor:
        if self.device.type != "cuda":
            return torch.from_numpy(self.array)
        shifts = torch.from_numpy(self._shifts).to(self.device, non_blocking=True)
        tensor = self._origin.tensor.clone()
        tensor[:, ADDRESS].add_(shifts if self._owners is None else shifts[self._owners.tensor])
        torch.cuda.current_stream(self.device).synchronize()  # another thread may read it on its own stream
        return tensor


class Tiles:
    """The tiles of a list of pieces, in order, and their positions in the packed stream.

    `finite_as` has, by piece, a type in which its values must be finite for a digest's check to pass.
    """

    def __init__(
        self, pieces: Sequence[Held], device: torch.device, finite_as: Mapping[int, str] | None = None
    ) -> None:
        self.device = device
        self.pieces = len(pieces)
        planes = _describe_planes(pieces, finite_as or {})
        self.places = np.column_stack([planes["buffer"], planes["offset"], planes["stride"]])  # by plane
        rows = planes["rows"]
        width = planes["width"]
        self.nbytes = int((rows * width).sum())

        # By plane. A tile is as many whole rows as fit in it, or a part of one row that is too long.
        rows_per_tile = np.maximum(1, TILE_BYTES // width)
        tiles_across = ceil_div(width, TILE_BYTES)
        tile_counts = ceil_div(rows, rows_per_tile) * tiles_across
        first_tiles = np.cumsum(tile_counts) - tile_counts

        # By tile: its plane, its corner there, and its size.
        plane = np.repeat(np.arange(len(planes)), tile_counts)
        number_in_plane = np.arange(len(plane)) - first_tiles[plane]
        down, along = np.divmod(number_in_plane, tiles_across[plane])
        self._plane = plane
        self._row = down * rows_per_tile[plane]
        self._byte = along * TILE_BYTES
        self._rows = np.minimum(rows_per_tile[plane], rows[plane] - self._row)
        self._width = np.minimum(TILE_BYTES, width[plane] - self._byte)
        piece = planes["piece"][plane]
        # Counted within the piece, so that its digest is the same in any list.
        keys = tile_keys(np.arange(len(piece)) - piece.searchsorted(piece))
        self.tags = np.column_stack([piece, planes["check"][plane], keys.view(np.int64)])

        # Where each tile starts in the packed stream, and then where the stream ends.
        packed_sizes = round_up(self._rows * self._width, ALIGNMENT)
        self.positions = np.concatenate([[0], np.cumsum(packed_sizes)])

        # By plane: its piece, its position in that stream, and whether padding comes between its tiles there.
        self._piece_of_plane = planes["piece"]
        self._plane_positions = self.positions[first_tiles]
        packed_bytes = self.positions[first_tiles + tile_counts] - self._plane_positions
        last_tiles = first_tiles + tile_counts - 1
        last_padding = packed_sizes[last_tiles] - self._rows[last_tiles] * self._width[last_tiles]
        self._has_gaps = packed_bytes - last_padding != rows * width

        self._bound_addresses = np.zeros(0, np.int64)
        self._bound_table: Table | None = None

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
        """For each tile, the highest buffer that it or an earlier tile lies in. Those counted from the end are last."""
        buffers = self.places[self._plane, PLACE_BUFFER]
        return np.maximum.accumulate(np.where(buffers < 0, np.iinfo(np.int64).max, buffers))

    def leading(self, buffers: int) -> int:
        """How many tiles, from the first on, lie in the first `buffers` buffers."""
        return int(self._highest_buffer.searchsorted(buffers))

    def first_of(self, pieces: np.ndarray) -> np.ndarray:
        """The first tile of each of these pieces."""
        return self.tags[:, TAG_PIECE].searchsorted(pieces)

    def packed_planes(self, piece: int) -> list[int] | None:
        """The position of each of a piece's planes in the packed stream. None if one has gaps there."""
        planes = slice(*self._piece_of_plane.searchsorted([piece, piece + 1]))
        return None if self._has_gaps[planes].any() else self._plane_positions[planes].tolist()

    def bind(self, addresses: np.ndarray) -> Table:
        """The tiles in buffers that lie at `addresses`. The same table for as long as those are the same."""
        if self._bound_table is None or not np.array_equal(self._bound_addresses, addresses):
            self._bound_table = _Moved(self._unbound, addresses[self.places[:, PLACE_BUFFER]], self._owners)
            self._bound_addresses = addresses
        return self._bound_table

    @cached_property
    def _unbound(self) -> Table:
        """The tiles in buffers that all lie at address 0."""
        _, offset, stride = self.places[self._plane].T
        return self._table(offset + self._row * stride + self._byte, stride)

    @cached_property
    def _owners(self) -> Table:
        return Table(self._plane, self.device)

    def packed_in(self, buffer: torch.Tensor) -> Table:
        """The tiles side by side in `buffer`."""
        return self.packed_at(buffer.data_ptr())

    def packed_at(self, address: int) -> Table:
        return _Moved(self.packed, np.array([address]))

    def _table(self, address: np.ndarray, stride: np.ndarray) -> Table:
        # One row has no gaps, whatever its plane's stride. Saying so lets the kernels take their fast paths.
        stride = np.where(self._rows == 1, self._width, stride)
        return Table(np.stack([address, stride, self._rows, self._width], axis=1), self.device)

    def buckets(self, limit: int, within: range | None = None) -> Iterator[range]:
        """Runs of tiles of at most `limit` packed bytes, or of one tile."""
        within = within or range(len(self))
        start = within.start
        while start < within.stop:
            last_boundary_in_reach = int(self.positions.searchsorted(self.positions[start] + limit, "right")) - 1
            stop = max(start + 1, last_boundary_in_reach)
            yield range(start, min(stop, within.stop))
            start = stop

    def payload(self, span: range) -> int:
        """The size of `span` without the padding between tiles."""
        return int(self._rows[span.start : span.stop] @ self._width[span.start : span.stop])

    def extent(self, span: range) -> tuple[int, int]:
        """The position and size of `span` in the packed stream."""
        start = int(self.positions[span.start])
        return start, int(self.positions[span.stop]) - start
