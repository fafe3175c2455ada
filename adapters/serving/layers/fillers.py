"""The three ways from a layer's loaded form, which a sync writes and verifies, to what its kernel reads."""

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.kernel_layouts import KernelLayout
from fp8sync.adapters.serving.kernel_layouts.comparing import bits, differ
from fp8sync.adapters.serving.layers import rerun
from fp8sync.adapters.serving.layers.loaded import Layer


class Landing(NamedTuple):
    """Where a sync writes one tensor of a loaded form: the live parameter's memory or, if that is too small, `own`."""

    layer: Layer
    key: str
    shape: tuple[int, ...]
    own: torch.Tensor | None

    @property
    def live(self) -> torch.Tensor:
        """A tensor that starts there. Each sync asks for it, so it makes none."""
        return _live_tensor(self.layer, self.key) if self.own is None else self.own

    def view(self) -> torch.Tensor:
        """That memory in the shape and type of the loaded form."""
        live = self.live
        view = torch.empty(0, dtype=self.layer.loaded[self.key].dtype, device=live.device)
        offset = live.storage_offset() * live.element_size() // view.element_size()
        return view.set_(live.untyped_storage(), int(offset), (math.prod(self.shape),), (1,)).view(self.shape)


def _live_tensor(layer: Layer, key: str) -> Any:
    """The live tensor for a key of the loaded form, or None if post-processing has dropped it."""
    if not hasattr(layer.module, key):
        key = key.removesuffix("_packed")  # vLLM 0.24 renames compressed-tensors' 4-bit values
    return getattr(layer.module, key, None)


def _landings(layer: Layer, device: torch.device) -> dict[str, Landing]:
    """Fused parts land with one scale for the matrix. Activation scales do not land."""
    landings = {}
    taken = set()
    for key, record in layer.loaded.items():
        if key in layer.activation_scales:
            continue
        shape = (layer.tensor_scales[key],) if key in layer.tensor_scales else tuple(record.shape)
        due = torch.empty(shape, dtype=record.dtype, device="meta")
        live = _live_tensor(layer, key)
        own = None
        if live is not None and live.device == device and _room_in(live) >= due.nbytes and live.data_ptr() not in taken:
            taken.add(live.data_ptr())
        else:
            own = torch.zeros_like(due, device=device)
        landings[key] = Landing(layer, key, shape, own)
    return landings


def _room_in(tensor: torch.Tensor) -> int:
    """Its bytes, if they lie together."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.nbytes if span == tensor.numel() else 0


class Filler(abc.ABC):
    """Brings one layer from its loaded form into its kernel's."""

    verified: Collection[str] = ()
    """The keys of the loaded form that are verified as far as the memory that the kernel reads."""

    swapped: Collection[str] = ()
    """Those that land with their halves swapped."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer = layer
        self.device = device
        self.landings = _landings(layer, device)

    @abc.abstractmethod
    def fill(self, activation_scales: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The loaded form has landed: make the live tensors from it. Returns flags, any of which shows a fault."""

    def recall(self) -> None:  # noqa: B027
        """Bring back what landed last, if possible. A delta is sent only if the digests show that it is there."""

    def land(self, loaded: Mapping[str, torch.Tensor]) -> None:
        """Put these tensors of a loaded form where a sync would."""
        for key in loaded.keys() & self.landings.keys():
            place = self.landings[key].view()
            place.copy_(loaded[key].view(len(place), -1)[:, 0] if key in self.layer.tensor_scales else loaded[key])

    def landed(self) -> dict[str, torch.Tensor]:
        """The loaded form where it has landed, without the activation scales."""
        loaded = {}
        for key, landing in self.landings.items():
            landed = landing.view()
            shape = self.layer.loaded[key].shape
            if key in self.layer.tensor_scales:
                landed = landed.repeat_interleave(shape.numel() // len(landed))
            loaded[key] = landed.view(shape)
        return loaded

    def _in_scratch(self, activation_scales: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A copy of the whole loaded form."""
        loaded = {**activation_scales, **self.landed()}
        return {key: tensor.to(self.device, copy=True) for key, tensor in loaded.items()}


class Direct(Filler):
    """The kernel reads the loaded form where it lands.

    With `swaps`, each expert's two halves of `w13` land in each other's places. No block scale may be below `floor`.
    """

    def __init__(self, layer: Layer, device: torch.device, *, swaps: bool = False, floor: float = 0.0) -> None:
        super().__init__(layer, device)
        self.verified = [key for key, landing in self.landings.items() if landing.own is None]
        self.swapped = [key for key in self.landings.keys() - layer.tensor_scales if swaps and key.startswith("w13_")]
        self.floor = floor

    def land(self, loaded: Mapping[str, torch.Tensor]) -> None:
        super().land({key: _swapped(each) if key in self.swapped else each for key, each in loaded.items()})

    def fill(self, activation_scales: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        for key, scale in activation_scales.items():
            getattr(self.layer.module, key).data.copy_(scale.max())
        for weight in self.layer.weights if self.floor else ():
            self.landings[weight.keys[1]].live.data.clamp_(min=self.floor)
        return []


def _swapped(stack: torch.Tensor) -> torch.Tensor:
    return bits(stack).unflatten(1, (2, -1)).flip(1).flatten(1, 2).view(stack.dtype)


class Packed(Filler):
    """The kernel has a known layout."""

    def __init__(self, layout: type[KernelLayout], layer: Layer, device: torch.device) -> None:
        super().__init__(layer, device)
        self._layout = layout(layer.module, layer.weights[0].spec.format, layer.loaded)
        self._has_packed = False

    def fill(self, activation_scales: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        loaded = self._in_scratch(activation_scales)
        self._layout.pack(loaded)
        self._has_packed = True
        parts = list(self._layout.read_back(loaded))
        self.verified = {part.key for part in parts}
        return [part.differs for part in parts]

    def recall(self) -> None:
        found = self._layout.unpack() if self._has_packed else {}
        overwritten = [key for key, landing in self.landings.items() if landing.own is None]
        if set(overwritten) <= found.keys():
            self.land({key: found.pop(key).clone() for key in overwritten})  # they may be views of the places


class PostProcessed(Filler):
    """The engine post-processes a copy. The live kernel objects stay, since CUDA graphs have captured their tensors."""

    def fill(self, activation_scales: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        with (
            torch.inference_mode(False),
            rerun.post_processed(self.layer, self._in_scratch(activation_scales), self.device) as made,
        ):
            pairs = rerun.pairs(self.layer.module, made)
        for live, result in pairs:
            live.copy_(result)
        return [differ(live, result) for live, result in pairs]  # live tensors might overlap
