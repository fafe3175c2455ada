"""The layers that one trainer fills: where their tensors land, and the work that follows each write."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving.layers.activations import ActivationScales
from fp8sync.adapters.serving.layers.catalog import Layers, TriedLayer
from fp8sync.adapters.serving.layers.fillers import Direct, PostProcessed
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target, like, restored
from fp8sync.bridge.errors import SyncError, VerificationError, some
from fp8sync.bridge.interfaces import Pulse


class WrittenLayer:
    """Ties a layer to the `targets` that a trace has for its loaded form."""

    def __init__(self, tried: TriedLayer, targets: Mapping[str, Target], device: torch.device) -> None:
        self.tried = tried
        self.layer = layer = tried.layer
        self.targets = {key: targets[key] for key in layer.loaded}
        self.weights = {weight.keys[0]: weight for weight in layer.weights}  # by the key of the data
        self.filler = tried.filling.filler(layer, device)
        scales = [targets[key] for key in layer.activation_scales]
        self.activation_scales = ActivationScales(layer, scales, tried.activation_scales, device)

    @property
    def has_work(self) -> bool:
        """Whether anything is left to do once its loaded form has landed."""
        is_direct = isinstance(self.filler, Direct) and not self.filler.floor
        return not is_direct or bool(self.tried.constants or self.layer.activation_scales)

    def sources(self, but: Collection[str] = ()) -> list[str]:
        """The trainer's tensors that fill it, unless all the keys that they fill are in `but`."""
        keys = {key: self.weights[key].keys if key in self.weights else [key] for key in self.targets}
        return [name for key, target in self.targets.items() if set(keys[key]) - set(but) for name in target.sources]


class WrittenLayers:
    """Holds the layers that a trace writes to, and brings them into their kernels' forms after each write."""

    def __init__(self, layers: Layers, trace: Trace, device: torch.device, pulse: Pulse) -> None:
        by_module: dict[Any, dict[str, Target]] = defaultdict(dict)
        for target in trace.targets:
            if target.module in layers.by_module and target.key in layers.by_module[target.module].layer.loaded:
                by_module[target.module][target.key] = target
        self.layers: list[WrittenLayer] = []
        self.followers: set[Target] = set()  # the scales, which are accounted for with their weights
        for module, targets in by_module.items():
            layer = layers.by_module[module].layer
            scales = [targets[key] for weight in layer.weights for key in weight.keys[1:]]
            if apart := [name for target in scales for name in target.sources]:
                raise NotInPlace(f"{apart[0]} is offered apart from its weight")
            if any(target.writes for target in targets.values()):
                self.layers.append(WrittenLayer(layers.by_module[module], targets, device))
            self.followers.update(scales, (targets[key] for key in layer.activation_scales))
            pulse()
        self.by_target = {target: layer for layer in self.layers for target in layer.targets.values()}
        self._with_work = [layer for layer in self.layers if layer.has_work]

    @property
    def may_rewrite(self) -> bool:
        """Whether `fill` changes the bytes that a kernel reads as they landed, for some values."""
        return any(isinstance(each.filler, Direct) and each.filler.floor for each in self.layers)

    @property
    def rearranged(self) -> set[str]:
        """The trainer's tensors whose places hold the kernel's form after `fill`."""
        return {name for layer in self.layers if not isinstance(layer.filler, Direct) for name in layer.sources()}

    @property
    def unverified(self) -> set[str]:
        exempt = [[*each.tried.filling.verified, *each.layer.activation_scales] for each in self.layers]
        return {name for layer, keys in zip(self.layers, exempt, strict=True) for name in layer.sources(but=keys)}

    def notes(self) -> list[str]:
        notes = []
        if kernels := {each.layer.kernel.name for each in self.layers if isinstance(each.filler, PostProcessed)}:
            notes.append(
                f"the layers of {some(sorted(kernels))} go through the engine's own post-processing, which is slow, "
                "and verification stops before it"
            )
        if kept := [each.layer.name for each in self.layers if each.activation_scales.stays_as_loaded]:
            notes.append(f"the activation scales of {some(kept, 3)} stay as they were calibrated")
        landings = [list(each.filler.landings.values()) for each in self.layers]
        apart = sum(landing.own.nbytes for each in landings for landing in each if landing.own is not None)
        largest = max((sum(t.nbytes for t in each.layer.loaded.values()) for each in self.layers), default=0)
        if apart > largest:
            notes.append(f"its kernels keep less than they load, so syncs hold another {apart:,} bytes")
        return notes

    def recall(self, pulse: Pulse) -> None:
        for layer in self._with_work:
            layer.filler.recall()
            pulse()

    @functools.cached_property
    def _reshaped(self) -> list[WrittenLayer]:
        return [each for each in self.layers if each.has_work or not each.layer.is_as_loaded]

    @contextlib.contextmanager
    def in_loaded_form(self) -> Iterator[None]:
        """Before `fill`: the layers show what has landed as the parameters that they were built with."""
        with contextlib.ExitStack() as stack:
            for each in self._reshaped:
                module = each.layer.module
                stack.enter_context(restored(module))
                for key, tensor in each.filler.landed().items():
                    vars(module).pop(key, None)
                    module._parameters[key] = like(each.layer.loaded[key], tensor)
            yield

    def fill(self, pulse: Pulse) -> None:
        """Bring each layer from its loaded form, which has been verified, into its kernel's."""
        names = []
        faults = []
        for each in self._with_work:
            layer = each.layer
            for key, constant in each.tried.constants.items():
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
