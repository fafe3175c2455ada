"""A known way in which a kernel keeps a quantized layer, other than as it was loaded."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.kernel_layouts.comparing import differ
from fp8sync.bridge.formats import Format


class ReadBack(NamedTuple):
    """The result of comparing one tensor of the loaded form, or a part of it, with what the live tensors hold."""

    key: str
    differs: torch.Tensor  # a flag on the device


class KernelLayout(abc.ABC):
    """Packs and reads back one quantized layer: a linear layer, or a set of experts.

    The loaded form of a layer is its parameters by key, such as `weight`, `weight_scale` and `bias`, in the
    shapes and types that `create_weights` gave them. It includes the activation scales.

    A sync lands and verifies the loaded form, in the layer's own storage where it fits. It then copies that to
    scratch memory, calls `pack`, and checks the flags of `read_back`. Once for each kind of layer, it holds the live
    bytes against the engine's own post-processing, and uses that from then on if they differ.
    """

    def __init__(self, module: Any, format: Format, loaded: Mapping[str, torch.Tensor]) -> None:
        """`loaded` holds meta tensors."""
        self.module = module
        self.format = format
        self.loaded = loaded

    @abc.abstractmethod
    def pack(self, loaded: Mapping[str, torch.Tensor]) -> None:
        """Fill all of the layer's live tensors, padding included, at their addresses. `loaded` must stay as it is.

        On entry the live tensors have the kernel's shapes and types, and their bytes mean nothing.
        """

    @abc.abstractmethod
    def unpack(self) -> dict[str, torch.Tensor]:
        """The loaded form, read back from the live tensors. A key that is left out counts as not verified."""

    def read_back(self, loaded: Mapping[str, torch.Tensor]) -> Iterator[ReadBack]:
        """After `pack(loaded)`: compare with what `unpack` gives. A layout may go in parts, to need less memory."""
        for key, found in self.unpack().items():
            yield ReadBack(key, differ(found, loaded[key]))
