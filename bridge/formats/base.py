"""Formats and tensors: the vocabulary that both sides share."""

import math
from typing import NamedTuple

import msgspec
import torch

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats.geometry import ALIGNED, BLOCK, Box, Grid, blocks, matrix

E4M3 = "float8_e4m3fn"
FLOATS = ("bfloat16", "float16", "float32")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*FLOATS, E4M3, "float64", "bool", *_INTEGERS)}

# Shapes come from peers too. These bounds keep every byte offset within 64 bits.
_MAX_DIMENSIONS = 8
_MAX_ELEMENTS = 1 << 48


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Format(msgspec.Struct, frozen=True, array_like=True):
    """An element type and, if quantized, the block shape and scale type. A value is its element times its scale."""

    dtype: str
    block: tuple[int, int] | None = None
    scale: str | None = None

    def __post_init__(self) -> None:
        if self.block is None:
            known = self.dtype in DTYPES and self.dtype != E4M3 and self.scale is None
        else:
            known = self.dtype == E4M3 and self.block == (BLOCK, BLOCK) and self.scale in FLOATS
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


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    """A whole tensor under its Hugging Face name. A checkpoint keeps its scales under `name + scale_suffix`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    scale_suffix: str = "_scale_inv"

    def __post_init__(self) -> None:
        shape = self.shape
        elements = math.prod(max(length, 1) for length in shape)  # an empty dimension must not hide a huge one
        if len(shape) > _MAX_DIMENSIONS or min(shape, default=0) < 0 or elements >= _MAX_ELEMENTS:
            raise InputError(f"{self.name}: impossible shape {list(shape[: _MAX_DIMENSIONS + 1])}")
        if self.format.block:
            # A stack of matrices is seen as one tall matrix, in which no block may span two of them.
            is_ragged_stack = len(shape) > 2 and shape[-2] % BLOCK != 0
            if len(shape) < 2 or is_ragged_stack:
                raise InputError(f"{self.name}: shape {list(shape)} cannot be cut into {BLOCK}x{BLOCK} blocks")

    @property
    def box(self) -> Box:
        return matrix(self.shape)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the scales in a checkpoint: one for each block of each matrix."""
        return (*self.shape[:-2], *map(blocks, self.shape[-2:]))

    @property
    def nbytes(self) -> int:
        return self.box.nbytes(self.format)


class Region(msgspec.Struct, frozen=True, array_like=True):
    """The rectangle of a tensor that one rank holds."""

    spec: TensorSpec
    box: Box
    grid: Grid = ALIGNED
