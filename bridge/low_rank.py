"""A low-rank update, such as LoRA's, whose factors lie in a layout's buffers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge.formats import DTYPES


class Factor(NamedTuple):
    """Where the elements of a factor lie in a buffer of `nbytes` bytes. Offsets and strides are in bytes."""

    buffer: int
    nbytes: int
    offset: int
    matrix_stride: int  # to the factor of the next matrix of a stack
    stride: int  # to the next row of the weight, or the next column
    rank_stride: int

    def at(self, matrix: int, line: int) -> "Factor":
        """Its part from this row, or column, of one matrix on."""
        return self._replace(offset=self.offset + matrix * self.matrix_stride + line * self.stride)


class LowRank(NamedTuple):
    """`scaling * left @ right`, in FP32. The sum with a weight is rounded once, to the weight's type."""

    left: Factor
    right: Factor
    rank: int
    dtype: str  # of both factors
    scaling: float

    def at(self, matrix: int, row: int, col: int) -> "LowRank":
        """Its part from this corner of one matrix on."""
        return self._replace(left=self.left.at(matrix, row), right=self.right.at(matrix, col))

    def added_to(self, values: torch.Tensor, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """A new matrix, from `values` that start at its corner."""
        rows, cols = values.shape
        with torch.autocast(values.device.type, enabled=False):
            product = self._read(self.left, rows, buffers) @ self._read(self.right, cols, buffers).T
        return product.mul_(self.scaling).add_(values).to(values.dtype)

    def _read(self, factor: Factor, lines: int, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        size = DTYPES[self.dtype].itemsize
        buffer = buffers[factor.buffer]
        strides = factor.stride // size, factor.rank_stride // size
        return buffer.as_strided((lines, self.rank), strides, buffer.storage_offset() + factor.offset // size).float()
