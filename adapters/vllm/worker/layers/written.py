"""The layers in the other formats that one trainer fills: their places, and the work that follows each write."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fp8sync.adapters.vllm.worker.layers.activations import ActivationScales
from fp8sync.adapters.vllm.worker.layers.catalog import Entry, Layers
from fp8sync.adapters.vllm.worker.layers.fillers import Direct, PostProcessed
from fp8sync.adapters.vllm.worker.layers.regions import WeightRegions, note_padding
from fp8sync.adapters.vllm.worker.layers.scale_check import require_loaders_agree
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.adapters.vllm.worker.twins import Target
from fp8sync.bridge.errors import SyncError, VerificationError, some
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Held


class WrittenLayer:
    """One of them. It appends its buffers to `buffers`; each has its tensor as `live`."""

    def __init__(
        self, entry: Entry, targets: Mapping[str, Target], trace: Trace, buffers: list[Any], device: torch.device
    ) -> None:
        layer = entry.layer
        self.entry = entry
        self.targets = {key: targets[key] for key in layer.loaded}
        self.filler = entry.way.filler(layer, device)
        scales = [targets[key] for key in layer.activation_scales]
        self.activation_scales = ActivationScales(layer, scales, entry.activation_scales, device)
        self.held = list(self.activation_scales.regions(len(buffers)))
        buffers.append(self.activation_scales)
        self.weights = []
        for weight in layer.weights:
            self.weights.append(WeightRegions(weight, targets[weight.keys[0]], trace.packings, len(buffers)))
            self.held += self.weights[-1].held
            buffers += [self.filler.landings[key] for key in weight.keys]
            for key in weight.keys[1:]:
                if targets[key].writes:
                    raise NotInPlace(f"{targets[key].writes[0].source.name} is offered apart from its weight")
        planes = {key for weight in layer.weights for key in weight.keys}
        self.plain = [targets[key] for key in self.filler.landings if key not in planes]
        note_padding(layer.module, self.weights, [target for target in self.plain if target.key.endswith("_bias")])

    def sources(self, but: Collection[str] = ()) -> list[str]:
        """The trainer's tensors that fill it, unless all the keys that they fill are in `but`."""
        keys = {regions.target.key: regions.weight.keys for regions in self.weights}
        chosen = [target for key, target in self.targets.items() if not set(keys.get(key, [key])) <= set(but)]
        return [write.source.name for target in chosen for write in target.writes]


class WrittenLayers:
    """Raises NotInPlace if a loader does more to one of them than cut and copy."""

    def __init__(self, layers: Layers, trace: Trace, device: torch.device, pulse: Pulse) -> None:
        by_module: dict[Any, dict[str, Target]] = defaultdict(dict)
        for target in trace.targets:
            if target.module in layers.entries and target.key in layers.entries[target.module].layer.loaded:
                by_module[target.module][target.key] = target
        self.buffers: list[Any] = []  # the first of the layout's
        self.layers: list[WrittenLayer] = []
        self.followers: set[Target] = set()  # the scales, which are accounted for with their weights
        computed = set(trace.computed)
        for module, targets in by_module.items():
            entry = layers.entries[module]
            scales = [key for weight in entry.layer.weights for key in weight.keys[1:]] + entry.layer.activation_scales
            sources = [write.source.name for target in targets.values() for write in target.writes]
            if changed := [*computed.intersection(sources), *(t.name for t in targets.values() if t.computed)]:
                raise NotInPlace(f"its loader computes on {min(changed)}")
            if sources:
                self.layers.append(WrittenLayer(entry, targets, trace, self.buffers, device))
            self.followers.update(targets[key] for key in scales)
            pulse()
        self.targets = {target for layer in self.layers for target in layer.targets.values()}
        weights = [regions for layer in self.layers for regions in layer.weights]
        self.held: list[Held] = [held for layer in self.layers for held in layer.held]
        self.constants = [constant for regions in weights for constant in regions.constants()]
        self.fused = list(dict.fromkeys(group for regions in weights for group in regions.fused()))

    def check_scales(self, pulse: Pulse) -> None:
        by_model: dict[Any, list[WeightRegions]] = defaultdict(list)
        for layer in self.layers:
            by_model[layer.entry.model] += layer.weights
        for model, weights in by_model.items():
            require_loaders_agree(model, weights, pulse)

    @property
    def rearranged(self) -> set[str]:
        """The trainer's tensors whose places hold the kernel's form after `fill`."""
        return {name for layer in self.layers if not isinstance(layer.filler, Direct) for name in layer.sources()}

    @property
    def unverified(self) -> set[str]:
        exempt = [[*each.entry.way.verified, *each.entry.layer.activation_scales] for each in self.layers]
        return {name for layer, keys in zip(self.layers, exempt, strict=True) for name in layer.sources(but=keys)}

    def notes(self) -> list[str]:
        notes = []
        if kernels := {each.entry.layer.kernel for each in self.layers if isinstance(each.filler, PostProcessed)}:
            notes.append(
                f"the layers of {some(sorted(kernels))} go through vLLM's own post-processing, which is slow, "
                "and verification stops before it"
            )
        if kept := [each.entry.layer.name for each in self.layers if each.activation_scales.stays_as_loaded]:
            notes.append(f"the activation scales of {some(kept, 3)} stay as they were calibrated")
        landings = [list(each.filler.landings.values()) for each in self.layers]
        apart = sum(landing.own.nbytes for each in landings for landing in each if landing.own is not None)
        largest = max((sum(t.nbytes for t in each.entry.layer.loaded.values()) for each in self.layers), default=0)
        if apart > largest:
            notes.append(f"its kernels keep less than they load, so syncs hold another {apart:,} bytes")
        return notes

    def recall(self, pulse: Pulse) -> None:
        for layer in self.layers:
            layer.filler.recall()
            pulse()

    def fill(self, pulse: Pulse) -> None:
        """Bring each layer from its loaded form, which has been verified, into its kernel's."""
        names = []
        faults = []
        for each in self.layers:
            layer = each.entry.layer
            for key, constant in each.entry.constants.items():
                getattr(layer.module, key).data.copy_(constant)
            try:
                found = each.filler.fill(each.activation_scales.current())
            except NotInPlace as error:
                raise SyncError(f"{layer.name} cannot be brought up to date: {error}") from None
            faults += found
            names += [layer.name] * len(found)
            pulse()
        flags = torch.stack([fault.to(faults[0].device) for fault in faults]).tolist() if faults else []
        if wrong := list(dict.fromkeys(name for name, flag in zip(names, flags, strict=True) if flag)):
            raise VerificationError(f"what was read back from the kernel's layout of {some(wrong)} is not what arrived")
