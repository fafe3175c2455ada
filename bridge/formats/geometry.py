"""Rectangles of tensors. Every tensor is seen as a matrix whose columns are its last dimension."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

BLOCK = 128

Count = TypeVar("Count", int, np.ndarray)

Grid = tuple[int, int]
"""Where block boundaries fall: at the rows and columns congruent to these, modulo the block size."""
ALIGNED: Grid = (0, 0)


class Sizes(Protocol):
    """The bytes of one element, and of one block's scale, which are 0 if there are no scales."""

    @property
    def itemsize(self) -> int: ...

    @property
    def scale_size(self) -> int: ...


def ceil_div(count: Count, unit: Count | int) -> Count:
    """`count / unit`, rounded up. Takes integers, or arrays of them."""
    return -(-count // unit)


def round_up(count: Count, unit: int) -> Count:
    """The least multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit


def blocks(length: int) -> int:
    """How many blocks cover `length` elements. The last may be partial."""
    return ceil_div(length, BLOCK)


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

    @property
    def starts_on_a_block(self) -> bool:
        """Whether the corner is that of a block, on the aligned grid."""
        return self.top % BLOCK == 0 and self.left % BLOCK == 0

    def overlap(self, other: "Box") -> "Box | None":
        """The rectangle that lies in both boxes, or None if that is empty."""
        top = max(self.top, other.top)
        left = max(self.left, other.left)
        bottom = min(self.bottom, other.bottom)
        right = min(self.right, other.right)
        return Box(top, left, bottom, right) if top < bottom and left < right else None

    def scales(self, grid: Grid = ALIGNED) -> "Box":
        """The blocks that this box touches, as a rectangle of the matrix of scales."""
        grid_row, grid_col = grid
        top = (self.top - grid_row) // BLOCK
        left = (self.left - grid_col) // BLOCK
        return Box(top, left, blocks(self.bottom - grid_row), blocks(self.right - grid_col))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        top = self.top - outer.top
        left = self.left - outer.left
        return slice(top, top + self.rows), slice(left, left + self.cols)

    def nbytes(self, format: Sizes, grid: Grid = ALIGNED) -> int:
        """The size of this box's data and scales."""
        data = self.rows * self.cols * format.itemsize
        if not format.scale_size:
            return data
        scales = self.scales(grid)
        return data + scales.rows * scales.cols * format.scale_size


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
