"""Choosing how to fill a kind of layer, by holding each way against the engine's post-processing of random weights.

It works on copies, when the engine starts: the KV cache has not yet taken the memory, and no weight is asleep.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.kernel_layouts.comparing import differ
from fp8sync.adapters.serving.layers import activations, rerun
from fp8sync.adapters.serving.layers.fillers import Direct, Filler, Packed, PostProcessed
from fp8sync.adapters.serving.layers.loaded import Layer
from fp8sync.bridge.formats import BLOCK, E2M1, E4M3, E8M0, FP8
from fp8sync.bridge.formats.elements import E8M0_BIAS, VALID_DATA

log = logging.getLogger("fp8sync")
_SIGN = 0x80
_NEARLY_LARGEST = 0x7D  # 416 in E4M3: a block with this amax keeps its scale, however the division is rounded
_TINY_SCALE = 2.0**-60
_LARGEST_FLOOR = 2.0**-20
_FIRST_WITH_E8M0 = (10, 0)  # Blackwell
# For each of the two seeds. They have other ranges, so that not even a largest scale is the same in both.
_ACTIVATION_SCALES = 0.25, 0.5
_FLOATS = (0.5, 2), (4, 8)
_SCALE_BYTES = {E8M0: ((E8M0_BIAS - 20, E8M0_BIAS + 20), (E8M0_BIAS - 9, E8M0_BIAS)), E4M3: ((0, 0x70), (0x20, 0x7F))}

MakeFiller = Callable[[Layer, torch.device], Filler]


class Filling(NamedTuple):
    """What a trial has shown for a kind of layer."""

    filler: MakeFiller
    verified: Collection[str]
    keepers: dict[str, activations.Keeper]
    constants: Collection[str] = ()  # the keys of the layer's tensors that no weight changes, such as strides


def try_out(layer: Layer, device: torch.device) -> Filling:
    """Raises NotInPlace if not even the engine's post-processing can bring the live tensors up to date."""
    filling = _try_on(_random(layer, device, 0), layer, device)
    # Some kernels have blockwise FP8 encoded again with powers of two for scales, and change nothing else. Only a GPU
    # with instructions for such scales needs that: the others multiply by any FP32.
    takes_any_scale = device.type != "cuda" or torch.cuda.get_device_capability(device) < _FIRST_WITH_E8M0
    if filling.filler is PostProcessed and takes_any_scale and _block_scales(layer):
        return _try_on(_encoded_with_powers_of_two(_random(layer, device, 0), layer), layer, device)
    return filling


def _try_on(loaded: dict[str, torch.Tensor], layer: Layer, device: torch.device) -> Filling:
    with rerun.post_processed(layer, {key: tensor.clone() for key, tensor in loaded.items()}, device) as expected:
        rerun.pairs(layer.module, expected)
        keepers = activations.find_keepers(layer, expected, _ACTIVATION_SCALES[0])
        # The trial starts from other weights, so whatever a filler leaves out shows.
        with rerun.post_processed(layer, _random(layer, device, 1), device) as trial:
            rerun.pairs(layer.module, trial)  # a kernel may choose its tensors' shapes by their values
            ours, theirs = rerun.tensors_of(layer, trial), rerun.tensors_of(layer, expected)
            constants = [key for key in ours.keys() - layer.loaded.keys() if not differ(ours[key], theirs[key])]
            for make in _candidates(layer, _floor_in(expected, layer)):
                try:
                    filler = make(dataclasses.replace(layer, module=trial), device)
                    if _equals(filler, loaded, expected):
                        return Filling(make, filler.verified, keepers, constants)
                    fault = "its bytes differ"
                except Exception as error:
                    fault = repr(error)
    if layer.layout:  # it was the last to be tried
        log.warning("fp8sync: its layout of %s fails for %s: %s", layer.kernel.name, layer.name, fault)
    return Filling(PostProcessed, (), keepers)


def _candidates(layer: Layer, floor: float) -> Iterator[MakeFiller]:
    yield functools.partial(Direct, floor=floor)
    if any(key.startswith("w13_") for key in layer.loaded):
        yield functools.partial(Direct, floor=floor, swaps=True)
    if layer.layout:
        yield functools.partial(Packed, layer.layout)


def _block_scales(layer: Layer) -> list[str]:
    """The keys of the layer's scales in blockwise FP8."""
    return [weight.keys[1] for weight in layer.weights if weight.spec.format == FP8]


def _floor_in(made: Any, layer: Layer) -> float:
    """What post-processing has raised the tiny one among the random scales to, if it has."""
    planes = [getattr(made, key, None) for key in _block_scales(layer)]
    least = min((float(each.min()) for each in planes if each is not None and each.dtype == torch.float32), default=0)
    return least if _TINY_SCALE < least < _LARGEST_FLOOR else 0.0


def _encoded_with_powers_of_two(loaded: dict[str, torch.Tensor], layer: Layer) -> dict[str, torch.Tensor]:
    """Make `loaded` such that quantizing its values again gives the same bytes."""
    for _, (data, scales), _ in layer.weights:
        loaded[scales].clamp_(min=_FLOATS[0][0]).log2_().round_().exp2_()
        values = loaded[data].view(torch.uint8)
        values.masked_fill_((values & (_SIGN - 1)) > _NEARLY_LARGEST, 0)
        values[..., ::BLOCK, ::BLOCK] = _NEARLY_LARGEST
    return loaded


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
    for key in _block_scales(layer):
        loaded[key].view(-1)[seed :: loaded[key].numel()] = _TINY_SCALE
    return loaded
