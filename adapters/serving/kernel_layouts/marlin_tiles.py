"""The order in which Marlin keeps values and scales, for a whole stack of matrices at once.

A matrix is cut into tiles of 64 rows. The tiles are stored column by column, and each is shuffled within itself.
The shuffle only reorders the digits of an element's index, so it is a reshape, a permute and a reshape.
"""

import math
from typing import NamedTuple

import torch

TILE_ROWS = 64


class Tiling(NamedTuple):
    """The digits of an element's row and column in its tile, most significant first, and their order when stored."""

    rows: tuple[int, ...]
    cols: tuple[int, ...]
    order: tuple[int, ...]  # indices into `rows + cols`
    bits: int  # of an element

    @property
    def width(self) -> int:
        """The bytes in one row of a tile."""
        return math.prod(self.cols) * self.bits // 8

    def steps(self, tiles: int, *, undo: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the permutation that turn a row of this many tiles into one stored tile after another."""
        shape = (*self.rows, tiles, *self.cols)
        tile_axis = len(self.rows)
        order = (tile_axis, *(digit if digit < tile_axis else digit + 1 for digit in self.order))
        if not undo:
            return shape, order
        return tuple(shape[axis] for axis in order), tuple(order.index(axis) for axis in range(len(order)))


def _tiling(rows: dict[str, int], cols: dict[str, int], order: str, bits: int = 8) -> Tiling:
    digits = [*rows, *cols]
    return Tiling(tuple(rows.values()), tuple(cols.values()), tuple(map(digits.index, order.split())), bits)


# A tile of values is four 16x16 operands of a tensor core. A thread, (`row`, `pair`), reads its values in one piece.
_VALUE_ROWS = {"operand": 4, "row_half": 2, "row": 8}
_VALUE_COLS = {"col_half": 2, "pair": 4, "col": 2}
VALUES = {
    4: _tiling(_VALUE_ROWS, _VALUE_COLS, "row pair operand col row_half col_half", bits=4),
    8: _tiling(_VALUE_ROWS, _VALUE_COLS, "row pair operand row_half col col_half"),
}
"""By the bits of a value."""
SCALES = _tiling({"half": 2, "operand": 2, "row_half": 2, "row": 8}, {}, "row half row_half operand")
"""A tile is one column of one-byte scales."""


def shuffle(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None = None) -> None:
    """Fill `tiled` from `plain`, which is [matrices, rows, bytes]. A `table` replaces each byte on the way.

    Both are contiguous uint8 tensors of whole tiles.
    """
    _move(plain, tiled, tiling, table, undo=False)


def unshuffle(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None = None) -> None:
    """Fill `plain` from `tiled`."""
    _move(plain, tiled, tiling, table, undo=True)


def differs(
    plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None = None
) -> torch.Tensor:
    """Whether `tiled` is not what `shuffle` makes of `plain`. On a GPU this takes one pass, and no memory."""
    _require_tiles(plain, tiled, tiling)
    if plain.is_cuda:
        from fp8sync.adapters.serving.kernel_layouts import marlin_gpu

        return marlin_gpu.differs(plain, tiled, tiling, table)
    found = torch.empty_like(plain)
    unshuffle(found, tiled, tiling)
    return (found != (plain if table is None else table.index_select(0, plain.flatten().int()).view_as(plain))).any()


def _require_tiles(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling) -> None:
    _, rows, width = plain.shape
    is_whole = rows % TILE_ROWS == 0 and width % tiling.width == 0 and plain.numel() == tiled.numel()
    if not (is_whole and plain.is_contiguous() and tiled.is_contiguous()):
        raise ValueError(f"{list(plain.shape)} and {list(tiled.shape)} are not the same contiguous Marlin tiles")


def _move(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None, undo: bool) -> None:
    _require_tiles(plain, tiled, tiling)
    if plain.is_cuda:
        # Torch would take several passes, with a division for each digit of each byte.
        from fp8sync.adapters.serving.kernel_layouts import marlin_gpu

        marlin_gpu.move(plain, tiled, tiling, table, undo)
    else:
        _move_with_torch(plain, tiled, tiling, table, undo)


def _move_with_torch(
    plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None, undo: bool
) -> None:
    matrices, rows, width = plain.shape
    across = width // tiling.width
    # Both as [matrix, row of tiles, ...].
    plain = plain.view(matrices, rows // TILE_ROWS, TILE_ROWS, width)
    tiled = tiled.view(matrices, across, rows // TILE_ROWS, -1).transpose(1, 2)
    elements, target = (tiled, plain) if undo else (plain, tiled)
    if tiling.bits == 4:
        elements = torch.stack([elements & 0xF, elements >> 4], dim=-1)
    shape, order = tiling.steps(across, undo=undo)
    elements = elements.reshape(-1, *shape).permute(0, *(axis + 1 for axis in order)).flatten()
    if tiling.bits == 4:
        elements = elements[::2] | (elements[1::2] << 4)
    if table is not None:
        elements = table.index_select(0, elements.int())
    target.copy_(elements.view(target.shape))
