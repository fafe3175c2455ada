"""The types of stored elements: which bit patterns are valid, and how the narrow ones are encoded."""

import functools
from typing import NamedTuple

import torch

E4M3 = "float8_e4m3fn"
E8M0 = "float8_e8m0fnu"  # a power of two: 2 ** (byte - 127)
E2M1 = "float4_e2m1fn"  # two in a byte, the even column in the low half
FLOATS = ("bfloat16", "float16", "float32")
INDICES = ("int32", "int64")  # as of a table of experts
FLOAT_SCALES = ("float32", "bfloat16", "float16")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*FLOATS, E4M3, "float64", "bool", *_INTEGERS)}

E4M3_MAX = 448.0
E2M1_MAX = 6.0
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8
# Halfway between two values, the even code wins.
E2M1_TIES_DOWN = (0.25, 1.25, 2.5, 5.0)
E2M1_TIES_UP = (0.75, 1.75, 3.5)
E8M0_BIAS = 127
E8M0_LARGEST = 0xFE
MANTISSA_BITS = 23  # of an FP32


class Valid(NamedTuple):
    """The valid bit patterns of a type: those up to `largest` and, if it is `signed`, the same with the top bit set."""

    bits: int
    largest: int
    signed: bool


# Data ends just below infinity, above which lie the NaNs. E4M3 has no infinity, and ends at 448.
# Every pattern of the other types is valid.
VALID_DATA = {
    E4M3: Valid(8, 0x7E, signed=True),
    "bfloat16": Valid(16, 0x7F7F, signed=True),
    "float16": Valid(16, 0x7BFF, signed=True),
    "float32": Valid(32, 0x7F7F_FFFF, signed=True),
    "float64": Valid(64, 0x7FEF_FFFF_FFFF_FFFF, signed=True),
}
# Scales are also not negative.
VALID_SCALES = {
    E4M3: Valid(8, 0x7E, signed=False),
    E8M0: Valid(8, E8M0_LARGEST, signed=False),
    "bfloat16": Valid(16, 0x7F7F, signed=False),
    "float16": Valid(16, 0x7BFF, signed=False),
    "float32": Valid(32, 0x7F7F_FFFF, signed=False),
}
# By the type that is stored and the one that it is rounded to: the values that are still finite after that.
STILL_FINITE = {
    ("bfloat16", "bfloat16"): Valid(16, 0x7F7F, signed=True),
    ("bfloat16", "float16"): Valid(16, 0x477F, signed=True),
    ("float16", "bfloat16"): Valid(16, 0x7BFF, signed=True),
    ("float16", "float16"): Valid(16, 0x7BFF, signed=True),
    ("float32", "bfloat16"): Valid(32, 0x7F7F_7FFF, signed=True),
    ("float32", "float16"): Valid(32, 0x477F_EFFF, signed=True),
    ("float32", "float32"): Valid(32, 0x7F7F_FFFF, signed=True),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored_as(dtype: str) -> str:
    """The key in `DTYPES` of the type whose tensors hold these elements. Torch can do little with the narrowest."""
    return "uint8" if dtype in (E2M1, E8M0) else dtype


def divide(numerator: torch.Tensor | float, denominator: torch.Tensor | float) -> torch.Tensor:
    """A correctly rounded FP32 division. With a plain number on either side, torch may multiply by a reciprocal."""
    if not isinstance(numerator, torch.Tensor):
        assert isinstance(denominator, torch.Tensor)
        numerator = denominator.new_full((), numerator)
    if not isinstance(denominator, torch.Tensor):
        denominator = numerator.new_full((), denominator)
    return numerator / denominator


def in_groups(values: torch.Tensor, size: int) -> torch.Tensor:
    """A matrix in FP32, as [rows, groups, `size`]."""
    return values.float().unflatten(1, (-1, size))


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest, and saturate."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def from_e4m3(data: torch.Tensor) -> torch.Tensor:
    if data.is_cuda:
        return data.float()
    # torch converts FP8 one element at a time on the CPU; a table is several times faster.
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return _look_up(table, data.view(torch.uint8))


def to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Round a matrix to the nearest, saturate, and pack it into bytes."""
    sizes = values.abs()
    codes = (values < 0).to(torch.uint8) * _E2M1_SIGN
    for edge in E2M1_TIES_DOWN:
        codes += sizes > edge
    for edge in E2M1_TIES_UP:
        codes += sizes >= edge
    return codes[:, ::2] | (codes[:, 1::2] << 4)


def from_e2m1(packed: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed & 0xF, packed >> 4], dim=2).flatten(1)
    positive = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=packed.device)
    return _look_up(torch.cat([positive, -positive]), codes)


def to_e8m0(values: torch.Tensor) -> torch.Tensor:
    """Round FP32 values that are not negative up to a power of two."""
    bits = values.contiguous().view(torch.int32)
    exponents = (bits + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS
    is_at_most_the_least = bits <= 1 << (MANTISSA_BITS - 1)  # 2 ** -127 is a subnormal FP32
    return exponents.masked_fill(is_at_most_the_least, 0).clamp(max=E8M0_LARGEST).to(torch.uint8)


def from_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return _look_up(_powers_of_two(scales.device), scales)


def reciprocal_of_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return from_e8m0(E8M0_LARGEST - scales)


@functools.cache
def _powers_of_two(device: torch.device) -> torch.Tensor:
    values = [2.0 ** (byte - E8M0_BIAS) for byte in range(E8M0_LARGEST + 1)]
    return torch.tensor([*values, torch.nan], dtype=torch.float32, device=device)


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.int().flatten()).view(codes.shape)
