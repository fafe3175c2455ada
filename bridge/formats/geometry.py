"""Rectangles of tensors. Every tensor is seen as a matrix whose columns are its last dimension."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

BLOCK = 128

Grid = tuple[int, int]
"""Where block boundaries fall: at the rows and columns congruent to these, modulo the block size."""
ALIGNED: Grid = (0, 0)


class Sizes(Protocol):
    """The bytes of one element, and of one block's scale, which are 0 if there are no scales."""

    @property
    def itemsize(self) -> int: ...

    @property
    def scale_size(self) -> int: ...


def blocks(length: int) -> int:
    return -(-length // BLOCK)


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
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, bottom, right) if top < bottom and left < right else None

    def scales(self, grid: Grid = ALIGNED) -> "Box":
        """The blocks that this box touches."""
        row, col = grid
        top, left = (self.top - row) // BLOCK, (self.left - col) // BLOCK
        return Box(top, left, blocks(self.bottom - row), blocks(self.right - col))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.rows), slice(left, left + self.cols)

    def nbytes(self, format: Sizes, grid: Grid = ALIGNED) -> int:
        data = self.rows * self.cols * format.itemsize
        if not format.scale_size:
            return data
        scales = self.scales(grid)
        return data + scales.rows * scales.cols * format.scale_size


def cover_once(parts: Iterable[Box], whole: Box) -> bool:
    """Whether `parts` cover each element of `whole` exactly once: then their signed corners cancel."""
    corners: Counter[tuple[int, int]] = Counter()
    for (top, left, bottom, right), sign in (*((part, 1) for part in parts), (whole, -1)):
        corners[top, left] += sign
        corners[bottom, right] += sign
        corners[top, right] -= sign
        corners[bottom, left] -= sign
    return not any(corners.values())


def uncovered(parts: Iterable[Box], whole: Box) -> list[Box]:
    """What is left of `whole` outside all of `parts`, which lie within it and may overlap."""
    parts = list(parts)
    rows = sorted({whole.top, whole.bottom}.union(*((part.top, part.bottom) for part in parts)))
    cols = sorted({whole.left, whole.right}.union(*((part.left, part.right) for part in parts)))
    row_number = {edge: number for number, edge in enumerate(rows)}
    col_number = {edge: number for number, edge in enumerate(cols)}
    is_open = np.ones((len(rows) - 1, len(cols) - 1), bool)  # by cell between those edges
    for top, left, bottom, right in parts:
        is_open[row_number[top] : row_number[bottom], col_number[left] : col_number[right]] = False
    return [Box(rows[row], cols[col], rows[row + 1], cols[col + 1]) for row, col in np.argwhere(is_open).tolist()]


def matrix(shape: tuple[int, ...]) -> Box:
    return Box(0, 0, math.prod(shape[:-1]), shape[-1] if shape else 1)
