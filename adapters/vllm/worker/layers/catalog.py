"""Finding an engine's layers in the other formats when it starts, and what a sync must know of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fp8sync.adapters.vllm.worker.kernel_layouts import Arrangement, arrangement
from fp8sync.adapters.vllm.worker.kernel_layouts.arrangements import require_no_router
from fp8sync.adapters.vllm.worker.layers import activations
from fp8sync.adapters.vllm.worker.layers.loaded import Layer, has_another_format
from fp8sync.adapters.vllm.worker.layers.rehearsal import Way, layout_for, rehearse
from fp8sync.adapters.vllm.worker.twins import twins_installed
from fp8sync.bridge.errors import RefusedError

_ADVICE = "--linear-backend marlin --moe-backend marlin"


@dataclass
class Entry:
    """A layer, with copies in host memory of what no trainer has. Sleep level 2 discards the originals."""

    model: Any
    layer: Layer
    way: Way
    activation_scales: dict[str, torch.Tensor] | None  # None on dummy weights
    constants: dict[str, torch.Tensor]


class Layers:
    """Those layers of a worker's models. An error here must not keep the engine from starting, so it waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[Any, Entry] = {}  # by module
        self._ways: dict[object, Way] = {}  # by kind of layer
        self._refusal: str | None = None

    def add(self, model: Any, on_dummy_weights: bool) -> None:
        try:
            for layer in _layers_of(model):
                if layer.module not in self._entries:  # a draft shares some with its target
                    self._entries[layer.module] = self._entry(model, layer, on_dummy_weights)
        except RefusedError as error:
            self._refusal = self._refusal or str(error)
        except Exception as error:
            self._refusal = self._refusal or f"cannot read the engine's quantized layers: {error!r}"

    def _entry(self, model: Any, layer: Layer, on_dummy_weights: bool) -> Entry:
        try:
            kind = layer.kind, activations.are_needed(layer), layout_for(layer)
            if kind not in self._ways:
                with torch.no_grad():
                    self._ways[kind] = rehearse(layer, self._device)
            way = self._ways[kind]
            scales = None if on_dummy_weights else activations.recover(layer, way.keepers)
        except Exception as error:
            raise RefusedError(
                f"{layer.name} cannot be written in place for {layer.kernel}: {error}. "
                f"Start the engine with another kernel, such as {_ADVICE}"
            ) from error
        constants = {key: getattr(layer.module, key).data.to("cpu", copy=True) for key in way.constants}
        return Entry(model, layer, way, scales, constants)

    @property
    def entries(self) -> dict[Any, Entry]:
        """By module. Raises RefusedError if a layer cannot be synced."""
        if self._refusal:
            raise RefusedError(self._refusal)
        return self._entries

    def example(self) -> str | None:
        """Says which format one of the layers has, if there are any."""
        layer = next((entry.layer for entry in self.entries.values() if entry.layer.weights), None)
        return f"the engine holds {layer.name} in {layer.weights[0].spec.format}" if layer else None


def _layers_of(model: Any) -> Iterator[Layer]:
    modules = {module: name for name, module in model.named_modules() if has_another_format(module)}
    if not modules:
        return
    for name in modules.values():
        require_no_router(name)
    # Such a model cannot go through vLLM's reload, so the layers that would have to are post-processed one by one too.
    with twins_installed(model, []) as targets:
        weights = [target for target in targets if target.key.endswith("weight") and target.module not in modules]
    for target in weights:
        if getattr(target.module, "quant_method", None) and arrangement(target) is Arrangement.OPAQUE:
            modules[target.module] = target.module_name
    for module, name in modules.items():
        yield Layer.of(name, module)
