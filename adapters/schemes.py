"""Pairing the weights and scales of a flat dict or checkpoint, and naming the formats that are not 128x128 blocks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK, DTYPES, E4M3, FLOATS, Format, TensorSpec, blocks

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # the second is compressed-tensors'
_EXPONENT_ONLY = ("uint8", "float8_e8m0fnu")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def unsupported(name: str, scheme: str) -> InputError:
    return InputError(f"{name} is stored as {scheme}; fp8sync takes E4M3 in {BLOCK}x{BLOCK} blocks, or unquantized")


def pair(stored: Mapping[str, Stored]) -> list[TensorSpec]:
    """One spec per weight, its scales included. Raises for a scale that is missing, stray or of another scheme."""
    specs, paired = [], set()
    for name, (shape, dtype) in stored.items():
        if dtype == "uint8" or dtype.startswith("float4"):
            _refuse_four_bits(name, stored)
        if dtype != E4M3 or name.endswith(_SCALE_SUFFIXES):
            continue
        suffix = next((suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
        if suffix is None:
            raise InputError(f"{name} is FP8, but its scale {name}_scale_inv is missing")
        scale = stored[name + suffix]
        if len(shape) < 2 or scale.shape != (*shape[:-2], *map(blocks, shape[-2:])) or scale.dtype not in FLOATS:
            raise unsupported(name, _scheme(shape, scale, name + suffix))
        specs.append(TensorSpec(name, shape, Format(E4M3, (BLOCK, BLOCK), scale.dtype), suffix))
        paired |= {name, name + suffix}
    rest = {name: entry for name, entry in stored.items() if name not in paired}
    for name, (_, dtype) in rest.items():
        if dtype not in DTYPES:
            raise unsupported(name, "E5M2" if "e5m2" in dtype else dtype)
    for name, (shape, dtype) in rest.items():
        if name.endswith(("_scale_inv", "weight_scale")) or dtype == E4M3:
            raise InputError(f"the scale {name} has no FP8 weight of its name")
        specs.append(TensorSpec(name, shape, Format(dtype)))
    order = {name: index for index, name in enumerate(stored)}
    return sorted(specs, key=lambda spec: order[spec.name])


def _refuse_four_bits(name: str, stored: Mapping[str, Stored]) -> None:
    stem = name.removesuffix("_packed").removesuffix("_blocks")
    for suffix in (*_SCALE_SUFFIXES, "_scales"):
        if scale := stored.get(stem + suffix):
            if scale.dtype in (E4M3, *_EXPONENT_ONLY):
                raise unsupported(name, "NVFP4" if scale.dtype == E4M3 else "MXFP4")
            raise unsupported(name, "raw bytes with scales (view FP8 data as torch.float8_e4m3fn)")


def _scheme(shape: tuple[int, ...], scale: Stored, scale_name: str) -> str:
    rows, cols = (1, 1, *shape)[-2:]
    experts = math.prod(shape[:-2])
    count = math.prod(scale.shape)
    if scale.shape[-2:] == (rows, -(-cols // 32)) and scale.dtype in _EXPONENT_ONLY:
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
