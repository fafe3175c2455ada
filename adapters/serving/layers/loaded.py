"""A layer's loaded form: the tensors that the engine's loaders fill, before any post-processing."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.serving.kernel_layouts import KernelLayout
from fp8sync.adapters.serving.model import EngineModel, Kernel
from fp8sync.adapters.serving.twins import has_form_of
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import (
    DTYPES,
    FP8,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    TensorSpec,
    fits,
)

_DATA = re.compile(r"((?:w13_|w2_)?weight)(_packed)?")
_ACTIVATION_SCALE = re.compile(r"(w13_|w2_)?input_(global_scale|scale|scale_2)")
_FORMATS = (FP8_TENSOR, FP8_CHANNEL, MXFP8, MXFP4, NVFP4, replace(NVFP4, tensor_scale="divisor"), FP8)


class QuantizedWeight(NamedTuple):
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

    model: EngineModel
    name: str
    module: Any
    kernel: Kernel
    loaded: dict[str, torch.Tensor]  # meta tensors
    weights: list[QuantizedWeight]

    @classmethod
    def of(cls, model: EngineModel, name: str, module: Any, kernel: Kernel) -> "Layer":
        """Raises RefusedError if its format is not one of fp8sync's."""
        loaded = {key: each for key, each in model.as_built(module).parameters.items() if key not in model.routing_keys}
        weights = [_weight(name, key, loaded) for key in loaded if kernel.is_quantized and _DATA.fullmatch(key)]
        return cls(model, name, module, kernel, loaded, weights)

    @property
    def layout(self) -> type[KernelLayout] | None:
        """The one that its kernel is expected to have."""
        return self.kernel.layouts.get(self.weights[0].spec.format.scheme.name) if self.weights else None

    @property
    def is_as_loaded(self) -> bool:
        """Whether post-processing has left each tensor its shape, type and strides."""
        return all(has_form_of(getattr(self.module, key, None), each) for key, each in self.loaded.items())

    @property
    def needs_activation_scales(self) -> bool:
        """Some weight-only kernels have parameters for them all the same."""
        return bool(self.activation_scales) and self.kernel.is_calibrated

    @functools.cached_property
    def activation_scales(self) -> list[str]:
        return [key for key in self.loaded if _ACTIVATION_SCALE.fullmatch(key)]

    @functools.cached_property
    def tensor_scales(self) -> dict[str, int]:
        """The keys of the scales that span a matrix, each with the number of matrices."""
        last_planes = ((weight, weight.spec.format.planes[-1]) for weight in self.weights)
        return {weight.keys[-1]: weight.matrices for weight, plane in last_planes if plane.spans_a_matrix}

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for layers that the engine post-processes alike."""
        tensors = (*self.loaded.items(), *self.module.named_parameters(recurse=False))
        forms = tuple((key, tensor.shape, tensor.stride(), tensor.dtype) for key, tensor in tensors)
        widths = tuple(getattr(self.module, "logical_widths", ()))
        kernel = self.kernel.method, self.kernel.name, self.layout, self.needs_activation_scales
        return type(self.module), kernel, widths, forms, frozenset(vars(self.module))


def _weight(layer: str, key: str, loaded: dict[str, torch.Tensor]) -> QuantizedWeight:
    """Tell the format by the types and shapes of the planes."""
    stem = key.removesuffix("_packed")
    *rows, stored = loaded[key].shape
    for format in _FORMATS:
        shape = (*rows, stored * format.planes[0].block[1])
        keys = [key, *(stem + plane.suffix for plane in format.planes[1:])]
        if format is FP8 and keys[1] not in loaded:
            keys[1] = f"{stem}_scale"
        if fits(shape, format) and all(key in loaded for key in keys):
            weight = QuantizedWeight(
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
    if plane.spans_a_matrix:  # The engine has one for each fused part, of which there are few
        stack = spec.shape[:-2]
        parts = tensor.shape[len(stack) :]
        return tensor.shape[: len(stack)] == stack and len(parts) <= 1 and math.prod(parts) < spec.shape[-2]
    return _without_ones(tensor.shape) == _without_ones(spec.file_tensors[index].shape)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
