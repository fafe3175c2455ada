"""Rectangles of tensors. Every tensor is seen as a matrix whose columns are its last dimension."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fp8sync.bridge.formats.base import FP8, Format
from fp8sync.bridge.formats.units import ALIGNED, WHOLE, Block, Grid, ceil_div


class Box(NamedTuple):
    """Half-open ranges of rows and columns."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def rows(self) -> int:
        return self.bottom - self.top

    @property
    def cols(self) -> int:
        return self.right - self.left

    def __str__(self) -> str:
        return f"[{self.top}:{self.bottom}, {self.left}:{self.right}]"

    def transposed(self) -> "Box":
        return Box(self.left, self.top, self.right, self.bottom)

    def overlap(self, other: "Box") -> "Box | None":
        """The rectangle that lies in both boxes, or None if that is empty."""
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        bottom = min(self.bottom, other.bottom)
        right = min(self.right, other.right)
        return Box(top, left, bottom, right) if top < bottom and left < right else None

    def cells(self, block: Block, grid: Grid = ALIGNED) -> "Box":
        """The blocks that this box touches, as a rectangle of the matrix that has an element for each."""
        if block == (1, 1):
            return self
        rows, cols = block
        grid_row, grid_col = grid
        top = (self.top - grid_row) // rows
        left = (self.left - grid_col) // cols
        return Box(top, left, ceil_div(self.bottom - grid_row, rows), ceil_div(self.right - grid_col, cols))

    def scales(self, grid: Grid = ALIGNED) -> "Box":
        """The `cells` of blockwise FP8's scales."""
        return self.cells(FP8.unit, grid)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        top = self.top - outer.top
        left = self.left - outer.left
        return slice(top, top + self.rows), slice(left, left + self.cols)

    def nbytes(self, format: Format, grid: Grid = ALIGNED) -> int:
        """The size of this box's data and scales, if it lies within one matrix."""
        total = 0
        for plane in format.planes:
            if WHOLE in plane.block:
                count = (self.rows if plane.block[0] else 1) * (self.cols if plane.block[1] else 1)
            else:
                cells = self.cells(plane.block, grid)
                count = cells.rows * cells.cols
            total += count * plane.itemsize
        return total


def cover_once(parts: Iterable[Box], whole: Box) -> bool:
    """Whether `parts` cover each element of `whole` exactly once.

    A box is the signed sum of the four quarter-planes that start at its corners. So the parts add up to the whole
    exactly when their signed corners cancel the whole's.
    """
    corners: Counter[tuple[int, int]] = Counter()

    def count(box: Box, sign: int) -> None:
        corners[box.top, box.left] += sign
        corners[box.bottom, box.right] += sign
        corners[box.top, box.right] -= sign
        corners[box.bottom, box.left] -= sign

    for part in parts:
        count(part, 1)
    count(whole, -1)
    return not any(corners.values())


def uncovered(parts: Iterable[Box], whole: Box) -> list[Box]:
    """What is left of `whole` outside all of `parts`, which lie within it and may overlap."""
    parts = list(parts)
    # All the edges together cut `whole` into cells, and each part covers a cell entirely or not at all.
    rows = sorted({edge for box in (whole, *parts) for edge in (box.top, box.bottom)})
    cols = sorted({edge for box in (whole, *parts) for edge in (box.left, box.right)})
    row_number = {edge: number for number, edge in enumerate(rows)}
    col_number = {edge: number for number, edge in enumerate(cols)}
    is_open = np.ones((len(rows) - 1, len(cols) - 1), bool)
    for top, left, bottom, right in parts:
        is_open[row_number[top] : row_number[bottom], col_number[left] : col_number[right]] = False
    return [Box(rows[row], cols[col], rows[row + 1], cols[col + 1]) for row, col in np.argwhere(is_open).tolist()]


def matrix(shape: tuple[int, ...]) -> Box:
    """All of a tensor of this shape, as a box. A scalar is one row of one column."""
    return Box(0, 0, math.prod(shape[:-1]), shape[-1] if shape else 1)
