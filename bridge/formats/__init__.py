"""Formats, tensors and rectangles. Each quantized format has a file of its own."""

from fp8sync.bridge.formats.base import (
    BF16,
    DTYPES,
    E4M3,
    FLOATS,
    FP8,
    FP32,
    Format,
    Recipe,
    Region,
    TensorSpec,
    dtype_name,
    forward_dtype,
)
from fp8sync.bridge.formats.geometry import ALIGNED, BLOCK, Box, Grid, blocks, cover_once, matrix, uncovered

__all__ = [
    "ALIGNED",
    "BF16",
    "BLOCK",
    "DTYPES",
    "E4M3",
    "FLOATS",
    "FP8",
    "FP32",
    "Box",
    "Format",
    "Grid",
    "Recipe",
    "Region",
    "TensorSpec",
    "blocks",
    "cover_once",
    "dtype_name",
    "forward_dtype",
    "matrix",
    "uncovered",
]
