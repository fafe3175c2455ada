"""Holding what fp8sync reads in Transformer Engine's tensors against that library's own `dequantize`.

A release may give the same attributes another meaning, which no digest would show.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fp8sync.adapters.megatron.naming import Slot
from fp8sync.adapters.megatron.storage import is_freed, storage_of, stored, tensor_scales
from fp8sync.adapters.views import place_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, FP8_TENSOR, NVFP4, SAFE_CUT, Box, Format, Region, TensorSpec
from fp8sync.bridge.kernels.values import decode
from fp8sync.bridge.layout import Held

_TOLERANCE = 2**-7  # a step of BF16, through which the library may round
_BLACKWELL = 10


class Samples:
    """The smallest quantized parameter of each kind among `slots`, until it has been seen to mean what is read."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        quantized = [slot for slot in slots if storage_of(slot.tensor)]
        largest_first = sorted(quantized, key=lambda slot: -slot.tensor.shape.numel())
        self._unchecked = list({_kind_of(slot.tensor): slot for slot in largest_first}.values())

    def check(self) -> None:
        """Raises if one means something else. One that is offloaded, or all zeros, waits for the next call."""
        self._unchecked = [slot for slot in self._unchecked if not _settles(slot.name, slot.tensor)]


def _kind_of(parameter: Any) -> object:
    """A variant shows in a tensor's class, its quantizer's, or a setting of the tensor."""
    settings = {key: value for key, value in vars(parameter).items() if key[0] == "_" and isinstance(value, int)}
    return type(parameter), type(parameter._quantizer), frozenset(settings.items())


def _can_dequantize(format: Format, device: torch.device) -> bool:
    """Transformer Engine does it in torch for blockwise FP8, and else in kernels for the GPUs that have the format."""
    if format == FP8:
        return True
    return device.type == "cuda" and (format == FP8_TENSOR or torch.cuda.get_device_capability(device)[0] >= _BLACKWELL)


def _settles(name: str, parameter: Any) -> bool:
    """Whether there is nothing more to learn from `parameter`."""
    storage = storage_of(parameter)
    if storage is None or stored(parameter) is None:
        return False
    planes = [stored(parameter), getattr(parameter, storage.scales)]
    if not all(plane.numel() and not is_freed(plane) for plane in planes):
        return False
    if not _can_dequantize(storage.format, planes[0].device):
        return True
    if storage.format == NVFP4:
        planes.append(tensor_scales([name], [parameter]))
    spec = TensorSpec(name, tuple(parameter.shape), storage.format)
    whole = Held.at(Region(spec, spec.box), [place_of(plane, index) for index, plane in enumerate(planes)])
    rows = min(spec.box.rows, 2 * SAFE_CUT)
    with torch.no_grad():
        read = decode(whole.part(Box(0, 0, rows, spec.box.cols)), planes)
        meant = parameter.dequantize(dtype=torch.float32)[:rows]
    if not torch.allclose(read, meant, rtol=_TOLERANCE, atol=torch.finfo(torch.float32).tiny, equal_nan=True):
        raise InputError(
            f"{name} is a variant of {storage.format} that fp8sync cannot read: Transformer Engine's own dequantize() "
            "gives other values. Turn off the recipe's option that changes it, or keep the parameters in BF16"
        )
    return bool(meant.nan_to_num().any())
