"""Reading a parameter's real storage, whatever the config claims."""

from typing import Any

import torch

from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.tensors import is_rowwise
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK, DTYPES, E4M3, FP8, Format, blocks, dtype_name

DATA, SCALES = "_rowwise_data", "_rowwise_scale_inv"
_OTHER_CLASSES = {
    "MXFP8": "MXFP8",
    "NVFP4": "NVFP4",
    "MXFP4": "MXFP4",
    "Float8Tensor": "per-tensor FP8",
    "GroupedTensor": "a single grouped weight",
    "DTensor": "a DTensor (Megatron-FSDP), whose local part is not the tensor-parallel shard",
}


def format_of(name: str, parameter: Any) -> Format:
    """`.dtype` of a quantized tensor is only nominal, and most operations on one dequantize it."""
    classes = [kind.__name__ for kind in type(parameter).__mro__]
    for mark, scheme in _OTHER_CLASSES.items():
        if any(mark in kind for kind in classes):
            raise unsupported(name, scheme)
    if hasattr(parameter, "_is_2D_scaled"):
        _check_blockwise(name, parameter)
        return FP8
    if any("Quantized" in kind for kind in classes):
        raise unsupported(name, classes[0])
    dtype = dtype_name(parameter.dtype)
    if dtype not in DTYPES or dtype == E4M3:
        raise unsupported(name, f"{dtype} with no scales")
    if not is_rowwise(parameter):
        raise InputError(f"{name} is stored transposed or strided")
    return Format(dtype)


def _check_blockwise(name: str, parameter: Any) -> None:
    if not parameter._is_2D_scaled:
        raise unsupported(name, f"FP8 in 1x{BLOCK} blocks")
    if "E4M3" not in parameter._fp8_dtype.name:
        raise unsupported(name, parameter._fp8_dtype.name.removeprefix("kFloat8"))
    if (block := getattr(parameter._quantizer, "block_len", BLOCK)) != BLOCK:
        raise unsupported(name, f"FP8 in {block}x{block} blocks")
    data, scales = getattr(parameter, DATA), getattr(parameter, SCALES)
    if data is None or scales is None or not data.numel():
        raise InputError(f"{name} has no rowwise FP8 data: it was freed, or quantized for the backward pass only")
    fits = data.dim() == scales.dim() == 2 and data.shape == parameter.shape and scales.dtype == torch.float32
    if not (fits and scales.shape[0] == blocks(data.shape[0]) and scales.shape[1] >= blocks(data.shape[1])):
        raise InputError(f"{name} has data {list(data.shape)} and scales {list(scales.shape)}, which do not fit")


def stored(parameter: Any) -> Any:
    """The plain tensor that holds a parameter's elements."""
    return getattr(parameter, DATA, parameter)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether an offload has taken the tensor's memory, by shrinking its storage."""
    return tensor.untyped_storage().nbytes() < tensor.numel() * tensor.element_size()


def freed(name: str) -> InputError:
    return InputError(f"the storage of {name} has been freed: load the weights back before syncing")


def check_present(name: str, parameter: Any) -> None:
    """Refuse a parameter that cannot be read or written, because its memory is gone."""
    data = stored(parameter)
    if data is None or not data.numel() or is_freed(data):
        raise freed(name)
