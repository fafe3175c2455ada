"""Counting in blocks."""

from typing import TypeVar

import numpy as np

Count = TypeVar("Count", int, np.ndarray)

Block = tuple[int, int]
"""The rows and columns of the values that one stored element stands for, such as those that share a scale."""
WHOLE = 0
"""As a side of a block: the whole height or width of the matrix."""

Grid = tuple[int, int]
"""Where block boundaries fall: at the rows and columns congruent to these, modulo the block's sides."""
ALIGNED: Grid = (0, 0)


def ceil_div(count: Count, unit: Count | int) -> Count:
    """`count / unit`, rounded up. Takes integers, or arrays of them."""
    return -(-count // unit)


def round_up(count: Count, unit: int) -> Count:
    """The least multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit
