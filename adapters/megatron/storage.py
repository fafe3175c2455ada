"""Reading a parameter's real storage, whatever the config claims."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.views import AbsentError, is_rowwise
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import DTYPES, E4M3, FP8, FP8_TENSOR, MXFP8, NVFP4, Format, TensorSpec, dtype_name
from fp8sync.bridge.formats.elements import E2M1_MAX, E4M3_MAX


class Storage(NamedTuple):
    """One of Transformer Engine's quantized tensors: its format, and the attributes that hold its planes."""

    format: Format
    data: str
    scales: str
    element: str = "_fp8_dtype"


# By the class that all tensors of the kind derive from.
_STORAGES = {
    "Float8BlockwiseQTensorStorage": Storage(FP8, "_rowwise_data", "_rowwise_scale_inv"),
    "Float8TensorStorage": Storage(FP8_TENSOR, "_data", "_scale_inv"),
    "MXFP8TensorStorage": Storage(MXFP8, "_rowwise_data", "_rowwise_scale_inv"),
    "NVFP4TensorStorage": Storage(NVFP4, "_rowwise_data", "_rowwise_scale_inv", "_fp4_dtype"),
}
_OTHER_CLASSES = {
    "GroupedTensor": "a single grouped weight",
    "DTensor": "a DTensor (Megatron-FSDP), whose local part is not the tensor-parallel shard",
}
_ELEMENTS = ("kFloat8E4M3", "kFloat4E2M1")


@functools.cache
def _storage_of_class(kind: type) -> Storage | None:
    # Older versions of Transformer Engine end these names in `Base`.
    names = (each.__name__.replace("TensorBase", "TensorStorage") for each in kind.__mro__)
    return next((_STORAGES[name] for name in names if name in _STORAGES), None)


def storage_of(parameter: Any) -> Storage | None:
    """None unless `parameter` is quantized in a way that can be read."""
    return _storage_of_class(parameter.__class__)


def format_of(name: str, parameter: Any) -> Format:
    """`.dtype` of a quantized tensor is only nominal, and most operations on one dequantize it."""
    classes = [kind.__name__ for kind in type(parameter).__mro__]
    for mark, scheme in _OTHER_CLASSES.items():
        if any(mark in kind for kind in classes):
            raise unsupported(name, scheme)
    if storage := storage_of(parameter):
        _check_kind(name, parameter, storage)
        _check_planes(name, parameter, storage)
        return storage.format
    if any("Quantized" in kind for kind in classes):
        raise unsupported(name, classes[0])
    dtype = dtype_name(parameter.dtype)
    if dtype not in DTYPES or dtype == E4M3:
        raise unsupported(name, f"{dtype} with no scales")
    if not is_rowwise(parameter):
        raise InputError(f"{name} is stored transposed or strided")
    return Format(dtype)


def _check_kind(name: str, parameter: Any, storage: Storage) -> None:
    element = getattr(parameter, storage.element).name
    if element not in _ELEMENTS:
        raise unsupported(name, element.removeprefix("kFloat8"))
    require_unswizzled(name, parameter)
    if storage.format == FP8:
        _, side = FP8.unit
        if not parameter._is_2D_scaled:
            raise unsupported(name, f"FP8 in 1x{side} blocks")
        if (block := getattr(parameter._quantizer, "block_len", side)) != side:
            raise unsupported(name, f"FP8 in {block}x{block} blocks")


def require_unswizzled(name: str, parameter: Any) -> None:
    """Swizzled scales have the shape of plain ones, and another order."""
    if getattr(parameter, "_with_gemm_swizzled_scales", False):
        raise InputError(f"the scales of {name} are swizzled for a GEMM: turn off its quantizer's optimize_for_gemm")


def _check_planes(name: str, parameter: Any, storage: Storage) -> None:
    """Scales may be padded on the right. Those of one byte may be padded at the bottom too."""
    data, scales = getattr(parameter, storage.data), getattr(parameter, storage.scales)
    if data is None or scales is None or not data.numel():
        raise AbsentError(f"{name} has no rowwise data: it was freed, or quantized for the backward pass only")
    spec = TensorSpec(name, tuple(parameter.shape), storage.format)
    due_data, due_scales, *_ = spec.cells(spec.box)
    rows, cols = scales.shape if scales.dim() == 2 else (1, scales.numel())
    fits = (
        tuple(data.shape) == (due_data.rows, due_data.cols)
        and (rows == due_scales.rows or (rows > due_scales.rows and storage.format in (MXFP8, NVFP4)))
        and cols >= due_scales.cols
        and (storage.format != FP8_TENSOR or scales.numel() == 1)
        and scales.dtype == (torch.uint8 if storage.format in (MXFP8, NVFP4) else torch.float32)
        and is_rowwise(data)
        and is_rowwise(scales)
    )
    if not fits:
        raise InputError(f"{name} has data {list(data.shape)} and scales {list(scales.shape)}, which do not fit")


def stored(parameter: Any) -> Any:
    """The plain tensor that holds a parameter's elements."""
    storage = storage_of(parameter)
    return getattr(parameter, storage.data) if storage else parameter


def values_of(parameter: Any) -> torch.Tensor:
    """A parameter's values as a plain tensor."""
    values: torch.Tensor = parameter.dequantize() if storage_of(parameter) else parameter.detach()
    return values


def tensor_scales(names: Sequence[str], parameters: Sequence[Any]) -> torch.Tensor:
    """The tensor scale of each NVFP4 parameter. Transformer Engine keeps only the amax that it follows from.

    The amax is the largest element times the largest block scale, which its "four over six" recipe lowers to 256.
    """
    amaxes = torch.cat([amax_of(name, parameter) for name, parameter in zip(names, parameters, strict=True)])
    ranges = [E2M1_MAX * getattr(parameter, "_nvfp4_e4m3_max", E4M3_MAX) for parameter in parameters]
    return amaxes / torch.tensor(ranges, dtype=torch.float32).to(amaxes.device, non_blocking=True)


def amax_of(name: str, parameter: Any) -> torch.Tensor:
    """The largest magnitude of an NVFP4 parameter, as a vector of one."""
    amax: torch.Tensor | None = getattr(parameter, "_amax_rowwise", None)
    if amax is None or not amax.numel() or is_freed(amax):
        raise freed(f"the amax of {name}")
    if amax.numel() > 1:
        raise unsupported(name, "NVFP4 with an amax for each row")
    return amax.view(1)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether an offload has taken the tensor's memory, by shrinking its storage."""
    return tensor.untyped_storage().nbytes() < tensor.numel() * tensor.element_size()


def freed(name: str) -> InputError:
    return AbsentError(f"the storage of {name} has been freed: load the weights back before syncing")


def check_present(name: str, parameter: Any) -> None:
    """Refuse a parameter that cannot be read or written, because its memory is gone."""
    data = stored(parameter)
    if data is None or not data.numel() or is_freed(data):
        raise freed(name)
