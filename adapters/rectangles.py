"""Strided views, and the copies between them, as rectangles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import Box, TensorSpec, matrix

_MOST_RECTANGLES = 4096  # for one copy


class NotInPlace(Exception):
    """Says why a tensor cannot be written where its kernel reads it."""


class View(NamedTuple):
    """The elements of a storage that a tensor shows. Strides and offset count elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        """Without its dimensions of size 1."""
        kept = [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
        return cls(tuple(size for size, _ in kept), tuple(step for _, step in kept), int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Rectangle(NamedTuple):
    """A box of the tensor that is read, and where it is written."""

    box: Box
    offset: int  # of its first element
    stride: int  # between its rows or, if it is transposed, between its columns
    transposed: bool


class _Axis(NamedTuple):
    size: int
    read: int  # the stride in the tensor that is read
    written: int


def rectangles(read: View, written: View, row_length: int, most: int = _MOST_RECTANGLES) -> Iterator[Rectangle]:
    """A strided copy out of a matrix whose rows are `row_length` long. Raises NotInPlace if `most` do not do."""
    if not read.size:
        return
    axes = _joined_axes(read, written)
    along = _Axis(1, 1, 1)
    if axes and axes[-1].read == 1 and row_length > 1:
        along = axes.pop()
    if along.size > row_length and along.size % row_length == 0:  # it runs on over several whole rows
        axes.append(_Axis(along.size // row_length, row_length, along.written * row_length))
        along = along._replace(size=row_length)
    down = _Axis(1, row_length, 1)
    if axes and axes[-1].read == row_length:
        down = axes.pop()
    transposed = along.written != 1
    too_many = math.prod(axis.size for axis in axes) > most
    if too_many or (transposed and down.written != 1):
        raise NotInPlace("scatters")
    for index in itertools.product(*(range(axis.size) for axis in axes)):
        top, left = divmod(read.offset + _dot(index, [axis.read for axis in axes]), row_length)
        if left + along.size > row_length:
            raise NotInPlace("reshapes")
        box = Box(top, left, top + down.size, left + along.size)
        offset = written.offset + _dot(index, [axis.written for axis in axes])
        yield Rectangle(box, offset, along.written if transposed else down.written, transposed)


def rectangles_of(source: TensorSpec, read: View, written: View) -> list[Rectangle]:
    """The `rectangles` of a loader's copy out of `source`."""
    try:
        return list(rectangles(read, written, source.box.cols))
    except NotInPlace as verb:
        raise NotInPlace(f"its loader {verb} {source.name}") from None


def _joined_axes(read: View, written: View) -> list[_Axis]:
    """The copy's axes from the slowest read to the fastest, joined where one continues another on both sides."""
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, read.shape, read.stride, written.stride), key=lambda axis: -axis.read):
        if axes and (axes[-1].read, axes[-1].written) == (axis.size * axis.read, axis.size * axis.written):
            axis = axis._replace(size=axes.pop().size * axis.size)
        axes.append(axis)
    return axes


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def footprint(view: View, shape: tuple[int, ...]) -> list[Box]:
    """The boxes that `view` covers in a contiguous tensor of `shape`."""
    whole = matrix(shape)
    if view.size == whole.rows * whole.cols and 0 not in view.stride:
        return [whole] if view.size else []
    try:
        return [rectangle.box for rectangle in rectangles(view, view, whole.cols)]
    except NotInPlace:
        covered = torch.zeros(whole.rows, whole.cols, dtype=torch.int8, device="cpu")
        covered.as_strided(view.shape, view.stride, view.offset).fill_(1)
        rows, edges = np.nonzero(np.diff(covered.numpy(), prepend=0, append=0))  # each run's start, then its end
        runs = zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True)
        return [Box(row, left, row + 1, right) for row, left, right in runs]


def through_copy(read: View, original: View) -> View | None:
    """`read` is a view of a contiguous copy of `original`: the same elements in the original's storage.

    None if an axis of `read` runs across several of the copy's, which no one stride can express.
    """
    steps = [math.prod(original.shape[axis + 1 :]) for axis in range(len(original.shape))]
    starts = [read.offset // step % size for step, size in zip(steps, original.shape, strict=True)]
    ends = starts.copy()
    strides = []
    for size, stride in zip(read.shape, read.stride, strict=True):
        axis = next((axis for axis, step in enumerate(steps) if stride and stride % step == 0), None)
        if axis is None:
            return None
        ends[axis] += (size - 1) * stride // steps[axis]
        if ends[axis] >= original.shape[axis]:
            return None
        strides.append(stride // steps[axis] * original.stride[axis])
    return View(read.shape, tuple(strides), original.offset + _dot(starts, original.stride))
