"""A checkpoint's tensors, one at a time, as an engine in some format would compute with them."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models.fusion import sharing_a_scale
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Format, forward_dtype
from fp8sync.bridge.kernels.values import decode, largest_magnitudes, round_trip


class Weights:
    """Reads from the files each time, and keeps no tensor."""

    def __init__(self, source: CheckpointSource, device: torch.device, power_of_two: bool) -> None:
        self.specs = {spec.name: spec for spec in source.specs}
        self.device = device
        self.errors: dict[tuple[str, Format], float] = {}  # relative, of all that has been rounded so far
        self._power_of_two = power_of_two
        layout = source.layout()
        self._buffers = layout.locate().buffers
        self._held = defaultdict(list)
        for held in layout.held:
            self._held[held.spec.name].append(held)
        self._fused = {name: tuple(names) for names in sharing_a_scale(source.specs) for name in names}
        self._fused_amax = functools.cache(self._amax_of)

    def read(self, name: str, formats: Mapping[str, Format]) -> torch.Tensor:
        """The tensor as one matrix of FP32, rounded to its format if it has one in `formats`."""
        stored = self._stored(name)
        exact = stored.float()
        if name not in formats:
            return exact
        format = formats[name]
        rounded = torch.cat([self._rounded(name, each, format) for each in self._matrices(name, stored)])
        if (name, format) not in self.errors:
            self.errors[name, format] = float((rounded - exact).norm() / exact.norm().clamp_min(1e-30))
        return rounded

    def _stored(self, name: str) -> torch.Tensor:
        parts = [decode(held, self._buffers).to(self.device) for held in self._held[name]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _matrices(self, name: str, stored: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """In the type from which a sync would quantize."""
        if not stored.isfinite().all():
            raise InputError(f"{name} has a NaN or an infinity, so it cannot be quantized")
        spec = self.specs[name]
        dtype = "bfloat16" if spec.format.block else forward_dtype(spec.format.dtype, None)
        return stored.to(getattr(torch, dtype)).split(spec.shape[-2])

    def _rounded(self, name: str, matrix: torch.Tensor, format: Format) -> torch.Tensor:
        amax = None
        if format.shared_plane is not None:
            amax = largest_magnitudes(matrix, format)
            is_for_the_matrix = not any(format.planes[format.shared_plane].block)
            if is_for_the_matrix and name in self._fused:
                amax = self._fused_amax(self._fused[name])
        return round_trip(matrix, format, amax, self._power_of_two)

    def _amax_of(self, names: tuple[str, ...]) -> torch.Tensor:
        matrices = (each for name in names for each in self._matrices(name, self._stored(name)))
        return torch.stack([each.abs().amax().float() for each in matrices]).amax(0, keepdim=True)
