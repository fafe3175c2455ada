"""Formats, tensors and rectangles: the vocabulary that both sides share.

Every tensor is seen as a matrix whose columns are its last dimension.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from fp8sync.bridge.errors import InputError

BLOCK = 128
E4M3 = "float8_e4m3fn"
FLOATS = ("bfloat16", "float16", "float32")
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (
        *FLOATS,
        E4M3,
        "float64",
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
    )
}

Grid = tuple[int, int]
"""Where block boundaries fall: at the rows and columns congruent to these, modulo the block size."""
ALIGNED: Grid = (0, 0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def blocks(length: int) -> int:
    return -(-length // BLOCK)


class Format(msgspec.Struct, frozen=True, array_like=True):
    """An element type and, if quantized, the block shape and scale type. A value is its element times its scale."""

    dtype: str
    block: tuple[int, int] | None = None
    scale: str | None = None

    def __post_init__(self) -> None:
        if self.block is None:
            known = self.dtype in DTYPES and self.dtype != E4M3 and self.scale is None
        else:
            known = (self.dtype, self.block) == (E4M3, (BLOCK, BLOCK)) and self.scale in FLOATS
        if not known:
            raise InputError(f"unsupported format: {self}")

    def __str__(self) -> str:
        if self.block is None:
            return self.dtype
        return f"{self.dtype} in {self.block[0]}x{self.block[1]} blocks with {self.scale} scales"

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def scale_size(self) -> int:
        return DTYPES[self.scale].itemsize if self.scale else 0


FP8 = Format(E4M3, (BLOCK, BLOCK), "float32")
BF16 = Format("bfloat16")
FP32 = Format("float32")


class Recipe(NamedTuple):
    """How fp8sync quantizes a trainer's weights."""

    power_of_two: bool = True
    compute_dtype: str | None = None  # None: the trainer's is not known


def forward_dtype(stored: str, compute_dtype: str | None) -> str:
    """The type in which the trainer's forward pass sees a weight that is stored as `stored`.

    FP32 masters that were loaded from BF16 often lie exactly between two FP8 values. Quantized as they are, the
    smallest step would tip each of them to one side, while the forward pass still saw the old value.
    """
    if compute_dtype is None:
        return "bfloat16" if stored == "float32" else stored
    return stored if compute_dtype == "float32" else compute_dtype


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

    def nbytes(self, format: Format, grid: Grid = ALIGNED) -> int:
        data = self.rows * self.cols * format.itemsize
        if format.block is None:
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


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    """A whole tensor under its Hugging Face name. A checkpoint keeps its scales under `name + scale_suffix`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    scale_suffix: str = "_scale_inv"

    def __post_init__(self) -> None:
        shape = self.shape
        if len(shape) > 8 or min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) >= 1 << 48:
            raise InputError(f"{self.name}: impossible shape {list(shape[:9])}")
        if self.format.block and (len(shape) < 2 or (len(shape) > 2 and shape[-2] % BLOCK)):
            raise InputError(f"{self.name}: shape {list(shape)} cannot be cut into {BLOCK}x{BLOCK} blocks")

    @property
    def box(self) -> Box:
        return matrix(self.shape)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *map(blocks, self.shape[-2:]))

    @property
    def nbytes(self) -> int:
        return self.box.nbytes(self.format)


class Region(msgspec.Struct, frozen=True, array_like=True):
    """The rectangle of a tensor that one rank holds."""

    spec: TensorSpec
    box: Box
    grid: Grid = ALIGNED
