"""Tensors under their names, and how a checkpoint stores their planes."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats.base import FP8, Format, PlaneFormat, Role
from fp8sync.bridge.formats.geometry import Box, matrix
from fp8sync.bridge.formats.units import ALIGNED, WHOLE, Grid, ceil_div

# Shapes come from peers too. These bounds keep every byte offset within 64 bits.
_MAX_DIMENSIONS = 8
_MAX_ELEMENTS = 1 << 48


class Spelled(msgspec.Struct, frozen=True, array_like=True):
    """How one checkpoint names and shapes a plane. Its name is the weight's with `suffix` added."""

    suffix: str
    shape: tuple[int, ...]
    dtype: str


class FileTensor(NamedTuple):
    """A tensor as a checkpoint lists it. A quantized weight is one of these for each plane."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


class TensorSpec(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A whole tensor under its Hugging Face name. `shape` counts values, however they are packed.

    `spelling` has an entry for each plane if a checkpoint does not store them the usual way.
    """

    name: str
    shape: tuple[int, ...]
    format: Format
    spelling: tuple[Spelled, ...] = ()

    def __post_init__(self) -> None:
        shape = self.shape
        if not _is_possible(shape):
            raise InputError(f"{self.name}: impossible shape {list(shape[: _MAX_DIMENSIONS + 1])}")
        if not fits(shape, self.format):
            rows, cols = self.format.unit
            raise InputError(f"{self.name}: shape {list(shape)} cannot be cut into {rows}x{cols} blocks")
        if self.spelling and not self._is_well_spelled():
            raise InputError(f"{self.name}: its stored tensors do not fit {list(shape)} in {self.format}")

    def _is_well_spelled(self) -> bool:
        """Whether each plane has the usual number of elements. Powers of two may have a type of their own."""
        usual = _usual_spelling(self.format, self.shape)
        if len(self.spelling) != len(usual):
            return False
        for plane, given, due in zip(self.planes, self.spelling, usual, strict=True):
            types = (due.dtype, self.format.scale) if plane.role is Role.SCALE else (due.dtype,)
            if given.dtype not in types or not _is_possible(given.shape):
                return False
            if math.prod(given.shape) != math.prod(due.shape):
                return False
        return True

    @property
    def box(self) -> Box:
        return matrix(self.shape)

    @property
    def planes(self) -> tuple[PlaneFormat, ...]:
        """The format's planes, with this tensor's lengths in place of `WHOLE`."""
        return _planes_of(self.format, self.shape[-2:])

    def cells(self, box: Box, grid: Grid = ALIGNED) -> tuple[Box, ...]:
        """For each plane, the rectangle of its elements that `box` touches."""
        return _cells_of(self.format, self.shape[-2:], box, grid)

    def by_matrix(self, box: Box) -> Iterator[Box]:
        """`box`, cut where one matrix of a stack ends and the next begins."""
        height = self.shape[-2] if len(self.shape) > 1 else 1
        for top in range(box.top - box.top % height, box.bottom, height):
            yield Box(max(top, box.top), box.left, min(top + height, box.bottom), box.right)

    @property
    def file_tensors(self) -> list[FileTensor]:
        """Each plane as a checkpoint lists it. There, the matrices of a columnwise format lie transposed."""
        spelling = self.spelling or _usual_spelling(self.format, self.shape)
        return [FileTensor(self.name + each.suffix, each.shape, each.dtype) for each in spelling]

    def reshaped(self, name: str, shape: tuple[int, ...]) -> "TensorSpec":
        """Another tensor in this format, whose planes have the same suffixes and types as this one's."""
        usual = _usual_spelling(self.format, shape) if self.spelling else ()
        pairs = zip(self.spelling, usual, strict=True)
        return TensorSpec(
            name, shape, self.format, tuple(Spelled(own.suffix, due.shape, own.dtype) for own, due in pairs)
        )

    @property
    def scale_name(self) -> str:
        """The name of the blocks' scales in a checkpoint."""
        return self.file_tensors[1].name

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the blocks' scales in a checkpoint."""
        return (self if self.format.block else TensorSpec(self.name, self.shape, FP8)).file_tensors[1].shape

    @property
    def nbytes(self) -> int:
        return self.bytes_of(self.box)

    def bytes_of(self, box: Box, grid: Grid = ALIGNED) -> int:
        """The size of all planes of a rectangle."""
        pairs = zip(self.cells(box, grid), self.planes, strict=True)
        return sum(cells.rows * cells.cols * plane.itemsize for cells, plane in pairs)


def _is_possible(shape: tuple[int, ...]) -> bool:
    elements = math.prod(max(length, 1) for length in shape)  # an empty dimension must not hide a huge one
    return len(shape) <= _MAX_DIMENSIONS and min(shape, default=0) >= 0 and elements < _MAX_ELEMENTS


def fits(shape: tuple[int, ...], format: Format) -> bool:
    """Whether a tensor of this shape can be stored in `format`."""
    if format.block is None:
        return True
    if len(shape) < 2:
        return False
    rows, cols = format.unit
    if format.scheme.has_partial_blocks:
        # A stack of matrices is seen as one tall matrix, in which no block may span two of them.
        return len(shape) == 2 or shape[-2] % rows == 0
    return shape[-2] % rows == 0 and shape[-1] % cols == 0 and 0 not in shape[-2:]


# A large model has tens of thousands of tensors, and few different shapes.
_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def _usual_spelling(format: Format, shape: tuple[int, ...]) -> tuple[Spelled, ...]:
    if format.block is None:
        return (Spelled("", shape, format.dtype),)
    spelling = []
    for general, plane in zip(format.planes, _planes_of(format, shape[-2:]), strict=True):
        rows, cols = map(ceil_div, shape[-2:], plane.block)
        sides = (cols, rows) if format.columnwise else (rows, cols)
        kept = len(sides) - general.block.count(WHOLE)  # a scale for a whole row or matrix has no dimension for that
        spelling.append(Spelled(plane.suffix, (*shape[:-2], *sides[:kept]), plane.dtype))
    return tuple(spelling)


@_remembered
def _cells_of(format: Format, sides: tuple[int, ...], box: Box, grid: Grid) -> tuple[Box, ...]:
    # Only the blocks of a format with partial ones can lie on another grid.
    planes = _planes_of(format, sides)
    return tuple(box.cells(plane.block, grid if plane.role is Role.SCALE else ALIGNED) for plane in planes)


@_remembered
def _planes_of(format: Format, sides: tuple[int, ...]) -> tuple[PlaneFormat, ...]:
    if format.shared_plane is None:
        return format.planes
    height, width = sides
    return tuple(plane._replace(block=(plane.block[0] or height, plane.block[1] or width)) for plane in format.planes)


class Region(msgspec.Struct, frozen=True, array_like=True):
    """The rectangle of a tensor that one rank holds."""

    spec: TensorSpec
    box: Box
    grid: Grid = ALIGNED

    @property
    def nbytes(self) -> int:
        return self.spec.bytes_of(self.box, self.grid)

    @property
    def splits_a_block(self) -> bool:
        """Whether an edge falls inside a block, in a format whose blocks cannot be partial."""
        format = self.spec.format
        if format.block is None or format.scheme.has_partial_blocks:
            return False
        top, left, bottom, right = self.box
        return any(grid != ALIGNED for grid in (self.grid, format.grid_at(top, left), format.grid_at(bottom, right)))
