"""Pairing the weights and scales of a flat dict or checkpoint, and telling their format by types and shapes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import (
    DTYPES,
    E4M3,
    E8M0,
    FLOATS,
    FP8,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    SCHEMES,
    Format,
    Spelled,
    TensorSpec,
    blocks,
    fits,
)

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_TENSOR_SCALES = {"_scale_2": "factor", "_global_scale": "divisor"}  # ModelOpt's and Quark's; compressed-tensors'
_PACKED = "_packed"  # ends the name of 4-bit data in compressed-tensors
_GPT_OSS_DATA, _GPT_OSS_SCALES = "_blocks", "_scales"
_POWERS_OF_TWO = ("uint8", E8M0)
_STRAY_SCALES = ("_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale")


class Stored(NamedTuple):
    """A tensor as a checkpoint's header describes it."""

    shape: tuple[int, ...]
    dtype: str


def unsupported(name: str, scheme: str) -> InputError:
    """The error for a tensor or model that is quantized in another way."""
    return InputError(f"{name} is stored as {scheme}; fp8sync takes {', '.join(SCHEMES)}, or unquantized")


def pair(stored: Mapping[str, Stored]) -> list[TensorSpec]:
    """One spec per weight, its scales included. Raises for a scale that is missing, stray or of another scheme."""
    specs: dict[str, TensorSpec] = {}  # by the name of the data
    for name, (_, dtype) in stored.items():
        if dtype == E4M3 and not name.endswith(_SCALE_SUFFIXES):
            specs[name] = _eight_bit(name, stored)
        elif dtype == "uint8" and (spec := _four_bit(name, stored)):
            specs[name] = spec

    taken = {tensor.name for spec in specs.values() for tensor in spec.file_tensors}
    rest = {name: entry for name, entry in stored.items() if name not in taken}
    # Unknown types come first: a weight of such a type also leaves its scale stray, which would explain less.
    for name, (_, dtype) in rest.items():
        if dtype not in DTYPES and dtype != E8M0:
            raise unsupported(name, "E5M2" if "e5m2" in dtype else dtype)
        if name.endswith(_PACKED) and name.removesuffix(_PACKED) + "_scale" in stored:
            raise unsupported(name, f"integers packed into {dtype}")
    for name, (shape, dtype) in rest.items():
        if name.endswith(_STRAY_SCALES) or dtype in (E4M3, E8M0):
            raise InputError(f"the scale {name} has no FP8 weight of its name, nor a 4-bit one")
        specs[name] = TensorSpec(name, shape, Format(dtype))
    return [specs[name] for name in stored if name in specs]


def _eight_bit(name: str, stored: Mapping[str, Stored]) -> TensorSpec:
    """The spec of an E4M3 weight."""
    suffix = next((suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
    if suffix is None:
        raise InputError(f"{name} is FP8, but its scale {name}_scale_inv is missing")
    shape = stored[name].shape
    scale = stored[name + suffix]
    if len(shape) < 2:
        raise unsupported(name, "an FP8 vector")
    stack, (rows, cols) = shape[:-2], shape[-2:]
    if scale.dtype in _POWERS_OF_TWO and _has_blocks_of(MXFP8, shape, scale):
        return _spelled(name, shape, MXFP8, ["", suffix], stored)
    if scale.dtype not in FLOATS:
        raise unsupported(name, f"FP8 with {scale.dtype} scales of the shape {list(scale.shape)}")
    as_in_modelopt = (*stack, blocks(rows), 1, blocks(cols), 1)
    if scale.shape in ((*stack, blocks(rows), blocks(cols)), as_in_modelopt):
        return _spelled(name, shape, replace(FP8, scale=scale.dtype), ["", suffix], stored)
    if scale.shape in (stack, (*stack, 1), (*stack, 1, 1)):
        return _spelled(name, shape, replace(FP8_TENSOR, scale=scale.dtype), ["", suffix], stored)
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        return _spelled(name, shape, replace(FP8_CHANNEL, scale=scale.dtype), ["", suffix], stored)
    if scale.shape == (*stack, rows, blocks(cols)):
        raise unsupported(name, f"FP8 in 1x{FP8.unit[1]} blocks")
    due = [blocks(rows), blocks(cols)]
    raise unsupported(name, f"FP8 whose {name + suffix} is {list(scale.shape)}, where {due} is due for blocks")


def _four_bit(data_name: str, stored: Mapping[str, Stored]) -> TensorSpec | None:
    """The spec of a tensor of raw bytes, if it has scales, which shows that it packs quantized values."""
    packed = stored[data_name].shape
    stem = data_name.removesuffix(_GPT_OSS_DATA)
    if stem != data_name and stem + _GPT_OSS_SCALES in stored:
        return _gpt_oss(stem, stored)
    name = data_name.removesuffix(_PACKED)
    suffix = next((suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None)
    if suffix is None:
        return None
    scale = stored[name + suffix]
    suffixes = [data_name.removeprefix(name), suffix]
    shape = (*packed[:-1], 2 * math.prod(packed[-1:]))
    if scale.dtype in _POWERS_OF_TWO and _has_blocks_of(MXFP4, shape, scale):
        return _spelled(name, shape, MXFP4, suffixes, stored)
    if scale.dtype == E4M3 and _has_blocks_of(NVFP4, shape, scale):
        second = [each for each in _TENSOR_SCALES if name + each in stored]
        if len(second) != 1:
            raise InputError(f"{data_name} is NVFP4, and needs one of {' and '.join(name + s for s in _TENSOR_SCALES)}")
        format = replace(NVFP4, tensor_scale=_TENSOR_SCALES[second[0]])
        return _spelled(name, shape, format, suffixes + second, stored)
    described = f"raw bytes with {scale.dtype} scales of the shape {list(scale.shape)}"
    raise unsupported(data_name, f"{described} (view FP8 data as torch.float8_e4m3fn)")


def _gpt_oss(name: str, stored: Mapping[str, Stored]) -> TensorSpec:
    """Its unquantized stacks are [experts, in, out], and its packed ones [experts, out, groups, bytes of a group]."""
    packed = stored[name + _GPT_OSS_DATA].shape
    scale = stored[name + _GPT_OSS_SCALES]
    _, group = MXFP4.unit
    if len(packed) < 3 or packed != (*scale.shape, group // 2) or scale.dtype not in _POWERS_OF_TWO:
        raise unsupported(name + _GPT_OSS_DATA, f"blocks {list(packed)} with {scale.dtype} scales {list(scale.shape)}")
    *stack, outputs, groups = scale.shape
    shape = (*stack, groups * group, outputs)
    return _spelled(name, shape, MXFP4.transposed(), [_GPT_OSS_DATA, _GPT_OSS_SCALES], stored)


def _has_blocks_of(format: Format, shape: tuple[int, ...], scale: Stored) -> bool:
    return fits(shape, format) and scale.shape == TensorSpec("", shape, format).scale_shape


def _spelled(
    name: str, shape: tuple[int, ...], format: Format, suffixes: list[str], stored: Mapping[str, Stored]
) -> TensorSpec:
    """The spec of a weight whose planes are stored under its name with these suffixes."""
    usual = TensorSpec(name, shape, format)
    found = [(name + suffix, *stored[name + suffix]) for suffix in suffixes]
    if found == usual.file_tensors:
        return usual
    return TensorSpec(
        name, shape, format, spelling=tuple(Spelled(suffix, *stored[name + suffix]) for suffix in suffixes)
    )
