"""Finding an engine's layers when it starts, and what a sync must know of each."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fp8sync.adapters.serving.layers import activations
from fp8sync.adapters.serving.layers.fillers import PostProcessed
from fp8sync.adapters.serving.layers.loaded import Layer
from fp8sync.adapters.serving.layers.trial import Filling, try_out
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.bridge.errors import RefusedError


@dataclass
class TriedLayer:
    """A layer, with copies in host memory of what no trainer has. A sleep may discard the originals."""

    layer: Layer
    filling: Filling
    activation_scales: dict[str, torch.Tensor] | None  # None on dummy weights
    constants: dict[str, torch.Tensor]


class Layers:
    """Tries out the layers of a worker's models. An error must not keep the engine from starting, so it waits.

    `advice` ends the refusal of a kernel.
    """

    def __init__(self, device: torch.device, advice: str) -> None:
        self.by_module: dict[Any, TriedLayer] = {}
        self._device = device
        self._advice = advice
        self._fillings: dict[object, Filling] = {}  # by kind of layer
        self._refusals: dict[EngineModel, str] = {}

    def add(self, model: EngineModel, on_dummy_weights: bool) -> None:
        try:
            for layer in layers_of(model):
                if layer.module not in self.by_module:  # a draft shares some with its target
                    self.by_module[layer.module] = self._try(layer, on_dummy_weights)
        except RefusedError as error:
            self._refusals[model] = str(error)
        except Exception as error:
            self._refusals[model] = f"cannot read the engine's layers: {error!r}"

    def require_writable(self, model: EngineModel) -> None:
        """Raises RefusedError if a layer of `model` cannot be written in place."""
        if model in self._refusals:
            raise RefusedError(self._refusals[model])

    def describe(self) -> dict[str, str]:
        """For a probe: the layers' formats, and their kernels with the way in which each is filled."""
        formats: Counter[str] = Counter()
        kernels: Counter[str] = Counter()
        for tried in self.by_module.values():
            layer = tried.layer
            formats[layer.weights[0].spec.format.scheme.name if layer.weights else "unquantized"] += 1
            way = "post-processed in each sync" if tried.filling.filler is PostProcessed else "in place"
            kernels[f"{layer.kernel.name}, {way}"] += 1
        about = {
            key: "; ".join(f"{name} ({count} layers)" for name, count in counts.items()) or "unquantized"
            for key, counts in (("format", formats), ("kernels", kernels))
        }
        return about | ({"refused": "; ".join(self._refusals.values())} if self._refusals else {})

    def _try(self, layer: Layer, on_dummy_weights: bool) -> TriedLayer:
        try:
            kind = layer.kind
            if kind not in self._fillings:
                with torch.no_grad():
                    self._fillings[kind] = try_out(layer, self._device)
            filling = self._fillings[kind]
            scales = None if on_dummy_weights else activations.recover(layer, filling.keepers)
        except Exception as error:
            raise RefusedError(
                f"{layer.name} cannot be written in place for {layer.kernel.name}: {error}. {self._advice}"
            ) from error
        constants = {key: getattr(layer.module, key).data.to("cpu", copy=True) for key in filling.constants}
        return TriedLayer(layer, filling, scales, constants)


def layers_of(model: EngineModel) -> Iterator[Layer]:
    """The layers whose live tensors may differ from what their loaders write."""
    for name, module in model.root.named_modules():
        if kernel := model.kernel_of(module):
            layer = Layer.of(model, name, module, kernel)
            if not (kernel.is_plain and layer.is_as_loaded):
                yield layer
