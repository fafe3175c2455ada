"""What an engine tells fp8sync about a model that it serves."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from fp8sync.adapters.serving.kernel_layouts import KernelLayout


class Kernel(NamedTuple):
    """What is known beforehand of the code that computes with a layer. The rest is found by trial."""

    name: str  # for messages
    method: type  # layers with the same method and kernel are post-processed alike
    is_quantized: bool
    is_plain: bool = False  # it is known to keep its values in order, so a tensor of the loaded shape needs no trial
    layouts: Mapping[str, type[KernelLayout]] = {}  # by the format's name
    is_calibrated: bool = True  # it reads the layer's activation scales, if that has any
    padding_scale_byte: int = 0  # what a cold load leaves in one-byte scales beyond the model's own rows and columns
    stack_scale_suffix: str | None = None  # ends the name of a stacked tensor's scales, if checkpoints have those
    flips_stacks: bool = False  # its loader takes a 4-bit stack with each matrix transposed


class Built(NamedTuple):
    """A module's own tensors before any post-processing: meta tensors, with the attributes that loaders use."""

    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


class EngineModel(Protocol):
    """One worker's part of a model."""

    root: torch.nn.Module
    dtype: torch.dtype  # of its unquantized weights
    routing_keys: Collection[str]  # the tensors of a layer that are not its kernel's, such as its map of experts

    def as_built(self, module: Any) -> Built: ...

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Run the engine's own loader on a checkpoint's tensors."""

    def post_process(self, module: Any) -> None:
        """Bring a layer from its loaded form into its kernel's, as the engine does after loading."""

    def kernel_of(self, module: Any) -> Kernel | None:
        """None unless `module` is a layer that is post-processed. Raises RefusedError if no sync can fill it."""
