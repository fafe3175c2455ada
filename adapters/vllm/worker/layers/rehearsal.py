"""Choosing how to fill a kind of layer, by holding each way against vLLM's own post-processing of random weights.

It works on copies, when the engine starts: the KV cache has not yet taken the memory, and no weight is asleep.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.vllm.worker.kernel_layouts import LAYOUTS, KernelLayout
from fp8sync.adapters.vllm.worker.kernel_layouts.comparing import differ
from fp8sync.adapters.vllm.worker.layers import activations, rerun
from fp8sync.adapters.vllm.worker.layers.fillers import Direct, Filler, Packed, PostProcessed
from fp8sync.adapters.vllm.worker.layers.loaded import Layer
from fp8sync.bridge.formats import E2M1, E4M3, E8M0
from fp8sync.bridge.formats.elements import E8M0_BIAS, VALID_DATA

log = logging.getLogger("fp8sync")
_SIGN = 0x80
# For each of the two seeds. They have other ranges, so that not even a largest scale is the same in both.
_ACTIVATION_SCALES = 0.25, 0.5
_FLOATS = (0.5, 2), (4, 8)
_SCALE_BYTES = {E8M0: ((E8M0_BIAS - 20, E8M0_BIAS + 20), (E8M0_BIAS - 9, E8M0_BIAS)), E4M3: ((0, 0x70), (0x20, 0x7F))}

MakeFiller = Callable[[Layer, torch.device], Filler]


class Way(NamedTuple):
    """What a rehearsal has shown for a kind of layer."""

    filler: MakeFiller
    verified: Collection[str]
    keepers: dict[str, activations.Keeper]
    constants: Collection[str] = ()  # the keys of the layer's tensors that no weight changes, such as strides


def rehearse(layer: Layer, device: torch.device) -> Way:
    """Raises NotInPlace if not even vLLM's post-processing can bring the live tensors up to date."""
    loaded = _random(layer, device, 0)
    with rerun.post_processed(layer, {key: tensor.clone() for key, tensor in loaded.items()}, device) as expected:
        rerun.pairs(layer.module, expected)
        keepers = activations.find_keepers(layer, expected, _ACTIVATION_SCALES[0])
        # The trial starts from other weights, so whatever a way leaves out shows.
        with rerun.post_processed(layer, _random(layer, device, 1), device) as trial:
            rerun.pairs(layer.module, trial)  # a kernel may choose its tensors' shapes by their values
            ours, theirs = rerun.tensors_of(trial), rerun.tensors_of(expected)
            constants = [key for key in ours.keys() - layer.loaded.keys() if not differ(ours[key], theirs[key])]
            for make in _candidates(layer):
                try:
                    filler = make(dataclasses.replace(layer, module=trial), device)
                    if _equals(filler, loaded, expected):
                        return Way(make, filler.verified, keepers, constants)
                    fault = "its bytes differ"
                except Exception as error:
                    fault = repr(error)
                if make is not Direct:
                    log.warning("fp8sync: its layout of %s fails for %s: %s", layer.kernel, layer.name, fault)
    return Way(PostProcessed, (), keepers)


def _candidates(layer: Layer) -> Iterator[MakeFiller]:
    yield Direct
    if layout := layout_for(layer):
        yield functools.partial(Packed, layout)


def layout_for(layer: Layer) -> type[KernelLayout] | None:
    layouts = LAYOUTS if layer.weights else []
    return next((each for each in layouts if each.matches(layer.module, layer.weights[0].spec.format)), None)


def _equals(filler: Filler, loaded: Mapping[str, torch.Tensor], expected: Any) -> bool:
    """Whether `filler` makes `expected` from `loaded`, as in a sync."""
    layer = filler.layer
    filler.land(loaded)
    faults = filler.fill({key: loaded[key] for key in layer.activation_scales})
    faults += [differ(*pair) for pair in rerun.pairs(layer.module, expected)]
    return not any(faults)


def _random(layer: Layer, device: torch.device, seed: int) -> dict[str, torch.Tensor]:
    """A valid loaded form. Fused parts share their scale."""
    generator = torch.Generator(device).manual_seed(seed)
    loaded = {key: scale.to(device) for key, scale in activations.uniform(layer, _ACTIVATION_SCALES[seed]).items()}
    for key, record in layer.loaded.items():
        loaded.setdefault(key, torch.empty(record.shape, dtype=record.dtype, device=device))
        if key not in layer.activation_scales and record.element_size() > 1:
            loaded[key].uniform_(*_FLOATS[seed], generator=generator)
    for key, matrices in layer.tensor_scales.items():
        parts = loaded[key].view(matrices, -1)
        parts.copy_(parts[:, :1].clone())
    for spec, (data, scales, *_), _ in layer.weights:
        values = loaded[data].view(torch.uint8).random_(generator=generator)
        if spec.format.dtype != E2M1:
            values.masked_fill_(((values & (_SIGN - 1)) > VALID_DATA[E4M3].largest) | (values == _SIGN), 0)  # NaN, -0
        if spec.format.scale in _SCALE_BYTES:
            loaded[scales].view(torch.uint8).random_(*_SCALE_BYTES[spec.format.scale][seed], generator=generator)
    return loaded
