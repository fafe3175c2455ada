"""Formats: how a tensor's values are stored, as a list of planes."""

import enum
import functools
import math
from typing import Literal, NamedTuple

import msgspec

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import fp8_block, fp8_channel, fp8_tensor, mxfp4, mxfp8, nvfp4
from fp8sync.bridge.formats.elements import DTYPES, E2M1, E4M3, VALID_DATA, VALID_SCALES, Valid, stored_as
from fp8sync.bridge.formats.scheme import Scheme
from fp8sync.bridge.formats.units import WHOLE, Block, Grid

SCHEMES = {each.SCHEME.name: each.SCHEME for each in (fp8_block, fp8_tensor, fp8_channel, mxfp8, nvfp4, mxfp4)}
_BY_ELEMENT_AND_BLOCK = {(scheme.element, scheme.block): scheme for scheme in SCHEMES.values()}
SAFE_CUT = math.lcm(*(side for scheme in SCHEMES.values() for side in scheme.block if side != WHOLE))
"""A cut at a multiple of this many rows or columns splits no block of a fixed size, in any format."""


class Role(enum.Enum):
    DATA = "data"
    SCALE = "scales"
    TENSOR_SCALE = "tensor scale"


class PlaneFormat(NamedTuple):
    """One of the matrices that a format stores for a matrix of values."""

    role: Role
    dtype: str  # a key of `DTYPES`
    block: Block  # the values that one element stands for: (1, 2) for packed 4-bit data
    valid: Valid | None  # None if every bit pattern is
    suffix: str  # that a checkpoint adds to the weight's name, unless the tensor is spelled otherwise

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def spans_a_matrix(self) -> bool:
        return self.block == (WHOLE, WHOLE)


class Format(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True):
    """An element type and, if quantized, the block shape and scale type. A value is its element times its scales.

    `tensor_scale` says how a second level of scale is stored. A `columnwise` format is that of a matrix which was
    quantized as its transpose: its blocks, and its pairs of 4-bit values, run down the columns.
    """

    dtype: str
    block: Block | None = None
    scale: str | None = None
    tensor_scale: Literal["factor", "divisor"] | None = None
    columnwise: bool = False

    def __post_init__(self) -> None:
        if self.block is None:
            is_plain = self.scale is None and self.tensor_scale is None and not self.columnwise
            known = is_plain and self.dtype in DTYPES and self.dtype != E4M3
        else:
            scheme = _BY_ELEMENT_AND_BLOCK.get((self.dtype, self.block))
            known = (
                scheme is not None
                and self.scale in scheme.scale_types
                and scheme.has_tensor_scale == (self.tensor_scale is not None)
                and not (self.columnwise and _is_square(self.block))
            )
        if not known:
            raise InputError(f"unsupported format: {self._spelled_out()}")

    def __str__(self) -> str:
        if self.block is None or self.scheme is fp8_block.SCHEME:
            return self._spelled_out()
        words = [self.scheme.name]
        if self.scale != self.scheme.scale_types[0]:
            words.append(f"with {self.scale} scales")
        if self.tensor_scale == "divisor":
            words.append("with its tensor scale inverted")
        if self.columnwise:
            words.append("down the columns")
        return " ".join(words)

    def _spelled_out(self) -> str:
        if self.block is None:
            return self.dtype
        return f"{self.dtype} in {self.block[0]}x{self.block[1]} blocks with {self.scale} scales"

    @classmethod
    def named(cls, name: str) -> "Format":
        """The format that fp8sync quantizes to under this name, such as `nvfp4`."""
        if not isinstance(name, str) or name not in SCHEMES:
            raise InputError(f"the format must be one of {', '.join(SCHEMES)}, not {name!r}")
        scheme = SCHEMES[name]
        return cls(scheme.element, scheme.block, scheme.scale_types[0], "factor" if scheme.has_tensor_scale else None)

    @property
    def scheme(self) -> Scheme:
        """Only a quantized format has one."""
        assert self.block is not None
        return _BY_ELEMENT_AND_BLOCK[self.dtype, self.block]

    @property
    def planes(self) -> tuple[PlaneFormat, ...]:
        """The data, and then each level of scales."""
        return _planes_of(self)

    @property
    def shared_plane(self) -> int | None:
        """The index of the plane whose scales span whole rows or matrices, and so are shared by several shards."""
        return next((index for index, plane in enumerate(self.planes) if WHOLE in plane.block), None)

    @property
    def unit(self) -> Block:
        """The smallest rectangle that has its own bytes in every plane but the shared one."""
        return _unit_of(self)

    def grid_at(self, row: int, col: int) -> Grid:
        """The grid of blocks that has a corner at this place."""
        rows, cols = self.unit
        return row % rows, col % cols

    def transposed(self) -> "Format":
        """The format of the transpose of a matrix in this format, in the same bytes."""
        if self.block is None or _is_square(self.block):
            return self
        return msgspec.structs.replace(self, columnwise=not self.columnwise)

    @property
    def itemsize(self) -> int:
        """The bytes of one stored element of the data, which may hold two values."""
        return self.planes[0].itemsize

    @property
    def scale_size(self) -> int:
        return self.planes[1].itemsize if self.scale else 0


def _is_square(block: Block) -> bool:
    return block[0] == block[1]


@functools.cache
def _planes_of(format: Format) -> tuple[PlaneFormat, ...]:
    def oriented(block: Block) -> Block:
        return (block[1], block[0]) if format.columnwise else block

    packing = (1, 2) if format.dtype == E2M1 else (1, 1)
    planes = [PlaneFormat(Role.DATA, stored_as(format.dtype), oriented(packing), VALID_DATA.get(format.dtype), "")]
    if format.block and format.scale:
        suffix = "_scale_inv" if format.scheme is fp8_block.SCHEME else "_scale"
        valid = VALID_SCALES[format.scale]
        planes.append(PlaneFormat(Role.SCALE, stored_as(format.scale), oriented(format.block), valid, suffix))
    if format.tensor_scale:
        suffix = "_global_scale" if format.tensor_scale == "divisor" else "_scale_2"
        planes.append(PlaneFormat(Role.TENSOR_SCALE, "float32", (WHOLE, WHOLE), VALID_SCALES["float32"], suffix))
    return tuple(planes)


@functools.cache
def _unit_of(format: Format) -> Block:
    blocks = [plane.block for plane in format.planes if WHOLE not in plane.block]
    return max(rows for rows, _ in blocks), max(cols for _, cols in blocks)


FP8 = Format.named("fp8-block")
FP8_TENSOR = Format.named("fp8-tensor")
FP8_CHANNEL = Format.named("fp8-channel")
MXFP8 = Format.named("mxfp8")
NVFP4 = Format.named("nvfp4")
MXFP4 = Format.named("mxfp4")
BF16 = Format("bfloat16")
FP32 = Format("float32")


class Recipe(NamedTuple):
    """How fp8sync quantizes a trainer's weights."""

    power_of_two: bool = True  # for blockwise FP8
    compute_dtype: str | None = None  # None: the trainer's is not known


def forward_dtype(stored: str, compute_dtype: str | None) -> str:
    """The type in which the trainer's forward pass sees a weight that is stored as `stored`.

    FP32 masters that were loaded from BF16 often lie exactly between two FP8 values. Quantized as they are, the
    smallest step would tip each of them to one side, while the forward pass still saw the old value.
    """
    if compute_dtype is None:
        return "bfloat16" if stored == "float32" else stored
    return stored if compute_dtype == "float32" else compute_dtype
