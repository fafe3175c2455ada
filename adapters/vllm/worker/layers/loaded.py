"""A quantized layer's loaded form: the tensors that vLLM's loaders fill, before any post-processing."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from vllm.model_executor.model_loader.reload import layerwise

from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.vllm.worker.twins import unpadded_bias
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import (
    DTYPES,
    FP8,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    WHOLE,
    PlaneFormat,
    TensorSpec,
    fits,
)

# The methods and schemes that load plain values and scales. Others may, say, expect weights that are rotated.
_METHODS = {
    *("Fp8LinearMethod", "Fp8MoEMethod", "Mxfp4MoEMethod", "GptOssMxfp4MoEMethod"),
    *("ModelOptLinearMethod", "ModelOptFp8MoEMethod", "ModelOptMxFp8FusedMoE", "ModelOptNvFp4FusedMoE"),
    *(f"ModelOpt{name}LinearMethod" for name in ("Fp8", "Fp8PcPt", "NvFp4", "NvFp4W4A16")),  # in vLLM 0.24
    *(f"CompressedTensors{name}" for name in ("W8A8Fp8", "W8A16Fp8", "W8A8Mxfp8", "W4A4Fp4", "W4A4Mxfp4")),
    *(f"CompressedTensors{name}MoEMethod" for name in ("W8A8Fp8", "W8A8Mxfp8", "W4A4Nvfp4", "W4A4Mxfp4")),
    *(f"Quark{name}" for name in ("W8A8Fp8", "NVFP4", "OCP_MX")),
    *(f"Quark{name}MoEMethod" for name in ("W8A8Fp8", "W8A8Mxfp8", "Nvfp4", "OCP_MX_")),
}
_HAVE_SCHEMES = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
_KERNELS = ("kernel", "fp8_linear", "linear_kernel", "ocp_mx_linear")  # where linear methods keep theirs
_DATA = re.compile(r"((?:w13_|w2_)?weight)(_packed)?")
_ACTIVATION_SCALE = re.compile(r"(w13_|w2_)?input_(global_scale|scale|scale_2)")
_FORMATS = (FP8_TENSOR, FP8_CHANNEL, MXFP8, MXFP4, NVFP4, replace(NVFP4, tensor_scale="divisor"), FP8)


class Weight(NamedTuple):
    """A quantized matrix, or a stack of experts. `spec` has its shape on this rank."""

    spec: TensorSpec
    keys: tuple[str, ...]  # of its planes
    records: tuple[torch.Tensor, ...]  # those planes, as meta tensors

    @property
    def matrices(self) -> int:
        return math.prod(self.spec.shape[:-2])


@dataclass(eq=False)
class Layer:
    """A linear layer, or a set of experts."""

    name: str
    module: Any
    loaded: dict[str, torch.Tensor]  # meta tensors
    weights: list[Weight]

    @classmethod
    def of(cls, name: str, module: Any) -> "Layer":
        """Raises RefusedError if its format is not one of fp8sync's."""
        recorded, _ = layerwise.get_layerwise_info(module).restore_metadata
        loaded = {key: record for key, record in recorded.items() if record is not None}
        if (bias := module._parameters.get("bias")) is not None:
            loaded["bias"] = unpadded_bias(module, bias)
        quantized = [key for key in loaded if _DATA.fullmatch(key) and type(method_of(module)).__name__ in _METHODS]
        return cls(name, module, loaded, [_weight(name, key, loaded) for key in quantized])

    @functools.cached_property
    def activation_scales(self) -> list[str]:
        return [key for key in self.loaded if _ACTIVATION_SCALE.fullmatch(key)]

    @functools.cached_property
    def tensor_scales(self) -> dict[str, int]:
        """The keys of the scales that span a matrix, each with the number of matrices."""
        last_planes = ((weight, weight.spec.format.planes[-1]) for weight in self.weights)
        return {weight.keys[-1]: weight.matrices for weight, plane in last_planes if spans_a_matrix(plane)}

    @property
    def kernel(self) -> str:
        """The name of the class that computes with it."""
        method = method_of(self.module)
        kernel = next(filter(None, (getattr(method, name, None) for name in _KERNELS)), method)
        return str((getattr(method, "experts_cls", None) or type(kernel)).__name__)

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for layers that vLLM post-processes alike."""
        tensors = (*self.loaded.items(), *self.module.named_parameters(recurse=False))
        forms = tuple((key, tensor.shape, tensor.stride(), tensor.dtype) for key, tensor in tensors)
        widths = tuple(getattr(self.module, "logical_widths", ()))
        return type(self.module), type(method_of(self.module)), self.kernel, widths, forms, frozenset(vars(self.module))


def method_of(module: Any) -> Any:
    """The object that makes a layer's parameters, and post-processes them."""
    method = getattr(module, "quant_method", None)
    return module.scheme if type(method).__name__ in _HAVE_SCHEMES else method


def has_another_format(module: Any) -> bool:
    """Whether `module` is quantized by a known method, other than to blockwise FP8 by vLLM's own."""
    method = method_of(module)
    return type(method).__name__ in _METHODS and not (type(method).__name__.startswith("Fp8") and method.block_quant)


def spans_a_matrix(plane: PlaneFormat) -> bool:
    return plane.block == (WHOLE, WHOLE)


def _weight(layer: str, key: str, loaded: dict[str, torch.Tensor]) -> Weight:
    """Tell the format by the types and shapes of the planes."""
    stem = key.removesuffix("_packed")
    *rows, stored = loaded[key].shape
    for format in _FORMATS:
        shape = (*rows, stored * format.planes[0].block[1])
        keys = [key, *(stem + plane.suffix for plane in format.planes[1:])]
        if format is FP8 and keys[1] not in loaded:
            keys[1] = f"{stem}_scale"
        if fits(shape, format) and all(key in loaded for key in keys):
            weight = Weight(
                TensorSpec(f"{layer}.{key}", shape, format), tuple(keys), tuple(loaded[key] for key in keys)
            )
            if all(_is_plane(weight.spec, index, record) for index, record in enumerate(weight.records)):
                return weight
    described = ", ".join(f"{t.dtype} {list(t.shape)}" for name, t in loaded.items() if name.startswith(stem))
    raise RefusedError(f"{unsupported(f'in the engine, {layer}.{key}', described)}: see `fp8sync config`")


def _is_plane(spec: TensorSpec, index: int, tensor: torch.Tensor) -> bool:
    plane = spec.format.planes[index]
    if tensor.dtype != DTYPES[plane.dtype] or not tensor.is_contiguous():
        return False
    if spans_a_matrix(plane):  # vLLM has one for each fused part, of which there are few
        stack = spec.shape[:-2]
        parts = tensor.shape[len(stack) :]
        return tensor.shape[: len(stack)] == stack and len(parts) <= 1 and math.prod(parts) < spec.shape[-2]
    return _without_ones(tensor.shape) == _without_ones(spec.file_tensors[index].shape)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
