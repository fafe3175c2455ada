"""The tensors on which a loader does more than cut and copy, such as Mamba's `A_log`. The rest still go in place."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving.layers.regions import padding_value, spec_in
from fp8sync.adapters.serving.layers.written import WrittenLayer, WrittenLayers
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target, has_form_of, like, restored
from fp8sync.adapters.tensors import require_memory
from fp8sync.adapters.views import named_tensors
from fp8sync.bridge.errors import some
from fp8sync.bridge.formats import FP8, FP32, Format, Region, TensorSpec, dtype_name
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import ALIGNMENT, Arena, Held, Layout

_CHUNK_BYTES = 1 << 30  # pinned allocations are rounded up to a power of two
_MOST_PADDING = 2 * ALIGNMENT  # that an arena adds to a tensor's data and scales


class _Destination(NamedTuple):
    """What one call of a loader fills: one layer or, with None, tensors that kernels read as they are loaded."""

    model: EngineModel
    layer: WrittenLayer | None


class ByLoader:
    """Has the tensors `names` arrive whole in host memory, and gives them to the engine's loader from there."""

    def __init__(
        self,
        names: Collection[str],
        trace: Trace,
        offered: Sequence[TensorSpec],
        layers: WrittenLayers,
        device: torch.device,
        pulse: Pulse,
    ) -> None:
        self.names = names
        targets = {name: target for target in trace.targets for name in target.sources if name in names}
        specs = [
            _as_loaded(spec, targets.get(spec.name), layers, trace.model) for spec in offered if spec.name in names
        ]
        self._host = host_layout(specs, device, "the tensors that the engine's loader computes on")
        self.buffers = self._host.locate().buffers
        by_destination: dict[_Destination, list[Held]] = defaultdict(list)
        for held in self._host.held:
            target = targets.get(held.spec.name)
            layer = layers.by_target.get(target) if target else None
            by_destination[_Destination(target.model if target else trace.model, layer)].append(held)
        self._loads = [
            (destination, Layout(held, lambda: self.buffers, device), _keys_filled(destination, held, layers, pulse))
            for destination, held in by_destination.items()
        ]

    def regions(self, first_buffer: int) -> Iterator[Held]:
        """Their places, where `buffers` are a layout's from the number `first_buffer` on."""
        for held in self._host.held:
            yield Held.at(held.region, [place._replace(buffer=first_buffer + place.buffer) for place in held.places])

    def load(self, pulse: Pulse) -> None:
        with self._host.device:  # for a parameter that a loader makes
            self._load(pulse)

    def _load(self, pulse: Pulse) -> None:
        for (model, layer), layout, keys in self._loads:
            # Copies, in case the loader changes what it is given: a delta builds on what arrived.
            tensors = ((name, tensor.clone()) for name, tensor in named_tensors(layout))
            if layer is None:
                model.load(tensors)
                continue
            with restored(layer.layer.module):
                landed = _install_landings(layer, keys)
                model.load(tensors)
            layer.filler.land(landed)
            pulse()


def _as_loaded(spec: TensorSpec, target: Target | None, layers: WrittenLayers, model: EngineModel) -> TensorSpec:
    """A loader of unquantized tensors knows nothing of scales, so it gets dequantized values."""
    layer = layers.by_target.get(target) if target else None
    if target and layer and target.key in layer.weights:
        if layer.weights[target.key].spec.format != FP8:
            raise NotInPlace(f"its loader computes on {spec.name}")
        return spec_in(FP8, spec)
    return TensorSpec(spec.name, spec.shape, Format(dtype_name(model.dtype)) if spec.format.block else spec.format)


def _keys_filled(destination: _Destination, held: Sequence[Held], layers: WrittenLayers, pulse: Pulse) -> list[str]:
    """The keys of the layer that the loader fills from these tensors. Raises NotInPlace if it does anything else."""
    model, layer = destination
    specs = [each.spec for each in held]
    trace = Trace(model, with_scales(specs), pulse)
    touched = [target for target in trace.targets if target.writes or target.fills or target.computed]
    keys = [target.key for target in touched] if layer else []
    if layer:
        has_all_planes = all(set(weight.keys) <= set(keys) for key, weight in layer.weights.items() if key in keys)
        is_sound = has_all_planes and all(target.module is layer.layer.module for target in touched)
    else:
        modules = {each.layer.module for each in layers.layers}
        live = {target.name: target for target in touched if target.module not in modules}
        is_sound = len(live) == len(touched) and all(has_form_of(each.live, each.twin) for each in live.values())
    if not is_sound or trace.rejected or trace.rebound or any(spec.name not in trace.reads for spec in specs):
        raise NotInPlace(f"its loader computes on {some([spec.name for spec in specs], 3)}")
    return keys


def _install_landings(layer: WrittenLayer, keys: Sequence[str]) -> dict[str, torch.Tensor]:
    """Put the memory in which these keys land into the layer, as the parameters that it was built with."""
    planes = {
        key: plane for each in layer.weights.values() for key, plane in zip(each.keys, each.spec.planes, strict=True)
    }
    landed = {key: layer.filler.landings[key].view() for key in keys}
    for key, tensor in landed.items():
        tensor.fill_(padding_value(planes[key], layer.layer.kernel) if key in planes else 0)
        layer.layer.module._parameters[key] = like(layer.layer.loaded[key], tensor)
    return landed


def with_scales(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """`specs`, each followed by its scales if it is in blockwise FP8, as a loader is given them."""
    listed = []
    for spec in specs:
        listed.append(spec)
        if spec.format.block:
            listed.append(TensorSpec(spec.scale_name, spec.scale_shape, FP32))
    return listed


def host_layout(specs: Sequence[TensorSpec], device: torch.device, purpose: str) -> Layout:
    """Room for whole tensors in host memory that kernels on `device` can write."""
    arenas = [Arena(0)]
    held = []
    for spec in specs:
        used = arenas[-1].size
        if used and used + spec.nbytes + _MOST_PADDING > _CHUNK_BYTES:
            arenas.append(Arena(len(arenas)))
        held.append(arenas[-1].hold(Region(spec, spec.box)))
    require_memory(sum(arena.size for arena in arenas), torch.device("cpu"), purpose)
    pinned = device.type == "cuda"
    buffers = [
        torch.empty(each.size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for each in arenas if each.size
    ]
    return Layout(held, lambda: buffers, device)
