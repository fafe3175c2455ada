"""Calibrated activation scales: the trainer's if it has them, else those that the engine loaded from its checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.layers.loaded import Layer
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import E2M1, FP32, TensorSpec
from fp8sync.bridge.layout import Held, Place

_WITHOUT_FP4_SCALES = (
    'weight-only NVFP4 ("quant_algo": "W4A16_NVFP4", or in compressed-tensors "input_activations": null)'
)
_WITHOUT_FP8_SCALES = 'dynamic activations ("quant_method": "fp8", "activation_scheme": "dynamic")'


class Keeper(NamedTuple):
    """The live tensor in which an activation scale outlasts the engine's post-processing."""

    key: str
    is_reciprocal: bool


def uniform(layer: Layer, value: float) -> dict[str, torch.Tensor]:
    """Scales of this value if the layer needs any, else those that the engine takes for none."""
    if not layer.needs_activation_scales:
        value = torch.nan if layer.activation_scales == ["input_scale"] else 1.0
    return {key: torch.full_like(layer.loaded[key], value, device="cpu") for key in layer.activation_scales}


def find_keepers(layer: Layer, made: Any, value: float) -> dict[str, Keeper]:
    """`made` is the layer, post-processed with `uniform` scales of `value`, a power of two other than 1."""
    keepers = {}
    for key in layer.activation_scales if layer.needs_activation_scales else ():
        for keeper in (Keeper(key, False), Keeper(f"{key}_inv", False), Keeper(key, True)):
            tensor = getattr(made, keeper.key, None)
            if (
                tensor is not None
                and tensor.numel()
                and (tensor == (1 / value if keeper.is_reciprocal else value)).all()
            ):
                keepers[key] = keeper
                break
    return keepers


def recover(layer: Layer, keepers: Mapping[str, Keeper]) -> dict[str, torch.Tensor]:
    """Scales that post-process to the live ones, as far as those tell. They are in host memory."""
    scales = {}
    for key, keeper in keepers.items():
        live = getattr(layer.module, keeper.key).data.float().cpu().flatten()
        live = 1 / live if keeper.is_reciprocal else live
        shape = layer.loaded[key].shape
        if (live == live[0]).all():
            live = live[:1]
        if len(live) in (1, shape[0], shape.numel()):  # The engine takes the largest of all, or of each expert's
            scales[key] = live.repeat_interleave(shape.numel() // len(live)).view(shape)
    return scales


class ActivationScales:
    """One layer's. `kept` has those that the engine loaded, and is None on dummy weights."""

    def __init__(
        self, layer: Layer, targets: Sequence[Target], kept: Mapping[str, torch.Tensor] | None, device: torch.device
    ) -> None:
        self._layer = layer
        self._slots: dict[TensorSpec, int] = {}  # in `arrived`
        self._gathers: dict[str, torch.Tensor] = {}  # for each element of a parameter, its slot
        self._fixed = {} if layer.needs_activation_scales else uniform(layer, 1.0)
        self.stays_as_loaded = False
        for target in targets:
            if target.writes:
                self._gathers[target.key] = self._slots_of(target).to(device)
            elif kept and target.key in kept:
                self._fixed[target.key] = kept[target.key]
                self.stays_as_loaded = True
            elif layer.needs_activation_scales:
                raise self._lack(target, on_dummy_weights=kept is None)
        self.live = torch.zeros(max(1, len(self._slots)), dtype=torch.float32, device=device)

    def _slots_of(self, target: Target) -> torch.Tensor:
        slots = torch.full(target.twin.shape, -1, device="cpu")
        for source, _, written in target.writes:
            spec = TensorSpec(source.name, source.shape, FP32)
            if spec.nbytes != FP32.itemsize:
                raise RefusedError(f"{spec.name} {list(spec.shape)} is not one number, as an activation scale must be")
            slots.view(-1)[written.offset] = self._slots.setdefault(spec, len(self._slots))
        if (slots < 0).any():
            raise RefusedError(f"the trainer has only some of the activation scales in {target.name}: give all or none")
        return slots

    def _lack(self, target: Target, on_dummy_weights: bool) -> RefusedError:
        why = "it started on dummy weights" if on_dummy_weights else "its kernel does not keep those that it loaded"
        is_fp4 = self._layer.weights[0].spec.format.dtype == E2M1
        return RefusedError(
            f"the engine needs the calibrated activation scale {target.name}: the trainer has none, and {why}. "
            f"Start it with {_WITHOUT_FP4_SCALES if is_fp4 else _WITHOUT_FP8_SCALES}"
            + (", or from a calibrated checkpoint" if on_dummy_weights else "")
        )

    def regions(self, buffer: int) -> Iterator[Held]:
        """The places of the trainer's scales, where `live` is a layout's buffer number `buffer`."""
        for spec, slot in self._slots.items():
            yield Held(spec, spec.box, Place(buffer, slot * FP32.itemsize, FP32.itemsize))

    def current(self) -> dict[str, torch.Tensor]:
        """In the loaded form."""
        return self._fixed | {key: self.live[slots] for key, slots in self._gathers.items()}
