"""Turning a trace into the layout of an engine's live memory."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving.by_loader import ByLoader
from fp8sync.adapters.serving.layers.catalog import Layers
from fp8sync.adapters.serving.layers.padded_experts import note_padding
from fp8sync.adapters.serving.layers.regions import PlainRegions, WeightRegions, in_other_half
from fp8sync.adapters.serving.layers.scale_check import require_loaders_agree
from fp8sync.adapters.serving.layers.written import WrittenLayer, WrittenLayers
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.padding import Padding
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target, has_form_of
from fp8sync.bridge.formats import FP8, TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Held, Layout


class SideBuffer(Protocol):
    """Takes the trainer's tensors for some `targets`, which the engine's adapter then hands on itself."""

    targets: Collection[Target]
    live: torch.Tensor

    def regions(self, buffer: int) -> Iterator[Held]:
        """Their places, where `live` is a layout's buffer number `buffer`."""


class _Places(NamedTuple):
    """What is written to one target, where its kernel reads it."""

    regions: PlainRegions | WeightRegions
    held: list[Held]
    constants: list[tuple[Held, float]]


class Binding:
    """Says where a sync writes, and finishes the model after it. Raises NotInPlace if a tensor cannot be filled so."""

    def __init__(
        self,
        trace: Trace,
        offered: Sequence[TensorSpec],
        layers: Layers,
        side: SideBuffer,
        device: torch.device,
        pulse: Pulse,
    ) -> None:
        if trace.rebound:
            raise NotInPlace(f"its loader sets {trace.rebound[0]}")
        self.layers = WrittenLayers(layers, trace, device, pulse)
        self._trace = trace
        self._buffers: list[Any] = [side]  # each has its tensor as `live`
        self._halves: dict[int, int] = {}  # as for `in_other_half`
        self._by_loader = {*trace.computed, *(name for each in trace.targets if each.computed for name in each.sources)}

        skipped = {*side.targets, *self.layers.followers}
        targets = [target for target in trace.targets if (target.writes or target.fills) and target not in skipped]
        places = self._places_of(targets)
        self._weights = [each.regions for each in places if isinstance(each.regions, WeightRegions)]
        self._padding = Padding([constant for each in places for constant in each.constants], device)
        self.by_loader = ByLoader(self._by_loader, trace, offered, self.layers, device, pulse)

        held = [held for each in places for held in each.held if held.spec.name not in self._by_loader]
        held += side.regions(0)
        for layer in self.layers.layers:
            if regions := list(layer.activation_scales.regions(len(self._buffers))):
                held += regions
                self._buffers.append(layer.activation_scales)
        held += self.by_loader.regions(len(self._buffers))
        fused = dict.fromkeys(group for regions in self._weights for group in regions.fused())
        self.layout = Layout(held, self._live_buffers, device, fused=fused)

    def _live_buffers(self) -> list[torch.Tensor]:
        return [*(each.live for each in self._buffers), *self.by_loader.buffers]

    def _places_of(self, targets: Sequence[Target]) -> list[_Places]:
        """A target whose loader does more than cut and copy is left to that loader."""
        found: dict[Target, PlainRegions | WeightRegions] = {}
        for target in targets:
            with self._else_by_loader(target):
                found[target] = self._regions_of(target)
        for layer in self.layers.layers:
            weights = [
                each for target in layer.targets.values() if isinstance(each := found.get(target), WeightRegions)
            ]
            note_padding(layer.layer.module, weights, [t for t in layer.targets.values() if t.key.endswith("_bias")])
        places = {}
        for target, regions in found.items():
            with self._else_by_loader(target):
                held = [part for each in regions.held for part in in_other_half(each, self._halves)]
                fills = [
                    (part, value) for each, value in regions.constants() for part in in_other_half(each, self._halves)
                ]
                places[target] = _Places(regions, held, fills)
        # A loader fills a layer's tensor whole, so the others of the trainer's that go there must take that way too.
        in_layers = [target for target in places if target in self.layers.by_target]
        while mixed := [each for each in in_layers if each in places and not self._by_loader.isdisjoint(each.sources)]:
            for target in mixed:
                self._by_loader.update(places.pop(target).regions.target.sources)
        return list(places.values())

    @contextlib.contextmanager
    def _else_by_loader(self, target: Target) -> Iterator[None]:
        try:
            yield
        except NotInPlace:
            layer = self.layers.by_target.get(target)
            if not target.writes or (layer and any(weight.spec.format != FP8 for weight in layer.layer.weights)):
                raise
            self._by_loader.update(target.sources)

    def _regions_of(self, target: Target) -> PlainRegions | WeightRegions:
        layer = self.layers.by_target.get(target)
        buffer = len(self._buffers)
        if layer is None:
            if not has_form_of(target.live, target.twin):
                raise NotInPlace(f"the engine rearranges {target.name}")
            self._buffers.append(target)
            return PlainRegions(target, buffer, but=self._by_loader)
        if computed := self._by_loader.intersection(target.sources):
            raise NotInPlace(f"its loader computes on {min(computed)}")
        weight = layer.weights.get(target.key)
        for key in weight.keys if weight else [target.key]:
            self._add_landing(layer, key)
        if weight:
            return WeightRegions(weight, layer.layer.kernel, target, self._trace.packings, buffer)
        return PlainRegions(target, buffer, but=())

    def _add_landing(self, layer: WrittenLayer, key: str) -> None:
        if key in layer.filler.swapped:
            record = layer.layer.loaded[key]
            self._halves[len(self._buffers)] = record.nbytes // len(record) // 2
        self._buffers.append(layer.filler.landings[key])

    def check_scales(self, pulse: Pulse) -> None:
        """Hold the places of the scales against the engine's loaders."""
        by_model: dict[EngineModel, list[WeightRegions]] = defaultdict(list)
        for regions in self._weights:
            by_model[regions.target.model].append(regions)
        for model, weights in by_model.items():
            require_loaders_agree(model, weights, pulse)

    def complete(self, pulse: Pulse) -> None:
        """All has landed and is verified: add what the loaders would. `layers.fill` comes next."""
        self.by_loader.load(pulse)
        self._padding.write(self.layout.addresses)
