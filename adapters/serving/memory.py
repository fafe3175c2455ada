"""The GPU memory that syncs need in a worker, beside its weights."""

from typing import NamedTuple

import torch

from fp8sync.adapters.serving.layers.catalog import Layers
from fp8sync.adapters.serving.layers.fillers import Direct, PostProcessed
from fp8sync.bridge.receiver.out_of_memory import refused_without_memory

_COPIES_TO_PACK = 2  # of a layer: its loaded form, and what is read back
_COPIES_TO_POST_PROCESS = 4


class LayerNeeds(NamedTuple):
    """The bytes that it takes to bring layers into their kernels' forms: none, if those are the loaded ones."""

    copy: int = 0  # of the largest such layer
    peak: int = 0  # while one layer is worked on
    kept: int = 0  # for the tensors that are larger as they arrive than as their kernel holds them

    @classmethod
    def of(cls, layers: Layers, device: torch.device) -> "LayerNeeds":
        copy = peak = kept = 0
        for tried in layers.by_module.values():
            filler = tried.filling.filler(tried.layer, device)
            kept += sum(landing.own.nbytes for landing in filler.landings.values() if landing.own is not None)
            if not isinstance(filler, Direct):
                size = sum(tensor.nbytes for tensor in tried.layer.loaded.values())
                copies = _COPIES_TO_POST_PROCESS if isinstance(filler, PostProcessed) else _COPIES_TO_PACK
                copy = max(copy, size)
                peak = max(peak, copies * size)
        return cls(copy, peak, kept)

    def require_room(self, device: torch.device) -> None:
        """Refuse, before the write, if another program has taken the room for a layer's copy."""
        if self.copy:
            with refused_without_memory(f"a copy of one layer, of {self.copy:,} bytes"):
                torch.empty(self.copy, dtype=torch.uint8, device=device)
