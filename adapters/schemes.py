"""Pairing the weights and scales of a flat dict or checkpoint, and naming the formats that are not 128x128 blocks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK, DTYPES, E4M3, FLOATS, Format, TensorSpec, blocks, ceil_div

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # the second is compressed-tensors'
_EXPONENT_ONLY = ("uint8", "float8_e8m0fnu")  # the types in which MX formats keep their scales
_MX_BLOCK = 32  # elements of a row that share such a scale


class Stored(NamedTuple):
    """A tensor as a checkpoint's header describes it."""

    shape: tuple[int, ...]
    dtype: str


def unsupported(name: str, scheme: str) -> InputError:
    """The error for a tensor or model that is quantized in another way."""
    return InputError(f"{name} is stored as {scheme}; fp8sync takes E4M3 in {BLOCK}x{BLOCK} blocks, or unquantized")


def pair(stored: Mapping[str, Stored]) -> list[TensorSpec]:
    """One spec per weight, its scales included. Raises for a scale that is missing, stray or of another scheme."""
    specs: dict[str, TensorSpec] = {}
    for name, (_, dtype) in stored.items():
        if dtype == "uint8" or dtype.startswith("float4"):
            _refuse_four_bits(name, stored)
        if dtype == E4M3 and not name.endswith(_SCALE_SUFFIXES):
            specs[name] = _with_its_scale(name, stored)

    scale_names = {spec.name + spec.scale_suffix for spec in specs.values()}
    rest = {name: entry for name, entry in stored.items() if name not in specs and name not in scale_names}
    # Unknown types come first: a weight of such a type also leaves its scale stray, which would explain less.
    for name, (_, dtype) in rest.items():
        if dtype not in DTYPES:
            raise unsupported(name, "E5M2" if "e5m2" in dtype else dtype)
    for name, (shape, dtype) in rest.items():
        if name.endswith(("_scale_inv", "weight_scale")) or dtype == E4M3:
            raise InputError(f"the scale {name} has no FP8 weight of its name")
        specs[name] = TensorSpec(name, shape, Format(dtype))
    return [specs[name] for name in stored if name in specs]


def _with_its_scale(name: str, stored: Mapping[str, Stored]) -> TensorSpec:
    """The spec of an E4M3 weight. Raises unless it has one floating-point scale for each block."""
    suffix = next((suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
    if suffix is None:
        raise InputError(f"{name} is FP8, but its scale {name}_scale_inv is missing")
    shape = stored[name].shape
    scale = stored[name + suffix]
    one_per_block = (*shape[:-2], *map(blocks, shape[-2:]))
    if len(shape) < 2 or scale.shape != one_per_block or scale.dtype not in FLOATS:
        raise unsupported(name, _scheme(shape, scale, name + suffix))
    return TensorSpec(name, shape, Format(E4M3, (BLOCK, BLOCK), scale.dtype), suffix)


def _refuse_four_bits(name: str, stored: Mapping[str, Stored]) -> None:
    """Raise if a tensor of raw bytes has scales, which shows that it packs quantized values."""
    stem = name.removesuffix("_packed").removesuffix("_blocks")
    for suffix in (*_SCALE_SUFFIXES, "_scales"):
        scale = stored.get(stem + suffix)
        if scale is None:
            continue
        if scale.dtype == E4M3:
            raise unsupported(name, "NVFP4")
        if scale.dtype in _EXPONENT_ONLY:
            raise unsupported(name, "MXFP4")
        raise unsupported(name, "raw bytes with scales (view FP8 data as torch.float8_e4m3fn)")


def _scheme(shape: tuple[int, ...], scale: Stored, scale_name: str) -> str:
    """The name of the scheme that an E4M3 weight of this `shape` is in, to judge by its scale."""
    rows, cols = (1, 1, *shape)[-2:]  # a vector is one row
    experts = math.prod(shape[:-2])
    count = math.prod(scale.shape)
    if scale.shape[-2:] == (rows, ceil_div(cols, _MX_BLOCK)) and scale.dtype in _EXPONENT_ONLY:
        return "MXFP8"
    if scale.dtype not in FLOATS:
        return f"FP8 with {scale.dtype} scales"
    if (count == experts and len(scale.shape) < len(shape)) or count == 1:
        return f"per-tensor FP8 ({scale_name} holds one value)"
    if count == experts * rows:
        return f"per-channel FP8 ({scale_name} holds one value a row)"
    if count == experts * rows * blocks(cols):
        return f"FP8 in 1x{BLOCK} blocks"
    return f"FP8 whose {scale_name} is {list(scale.shape)}, where {[blocks(rows), blocks(cols)]} is due"
