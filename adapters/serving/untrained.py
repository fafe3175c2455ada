"""Watching the parameters that no sync writes: towers and drafts that the trainer lacks."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, bytes_held


class Untrained:
    """Digests `candidates` as they were loaded. A sleep may discard them, and leave no sign that it did."""

    def __init__(self, candidates: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._tensors = {name: t for name, t in candidates.items() if t.numel() and t.device == device}
        self._tiles = Tiles([_bytes_of(index, *item) for index, item in enumerate(self._tensors.items())], device)
        self._loaded = self._digest() if self._tensors else np.zeros(0, np.uint64)
        self._watched = np.zeros(len(self._tensors), bool)

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are the ones that stay as loaded."""
        chosen = set(map(id, tensors))
        self._watched = np.array([id(tensor) in chosen for tensor in self._tensors.values()], bool)

    def require_unchanged(self) -> None:
        if not self._watched.any():
            return
        names = list(self._tensors)
        if lost := [names[index] for index in np.flatnonzero(self._watched & (self._digest() != self._loaded))]:
            raise RefusedError(
                f"the trainer lacks {some(lost, 3)}, which are no longer as loaded; sleep level 2 discards them. "
                "Restart the engine, and sleep at level 1 or name them in --sleep-preserve-parameter-names"
            )

    def _digest(self) -> np.ndarray:
        addresses = np.array([tensor.data_ptr() for tensor in self._tensors.values()], np.int64)
        return kernels.digest(self._tiles, self._tiles.bind(addresses)).sums


def _bytes_of(buffer: int, name: str, tensor: torch.Tensor) -> Held:
    """All the memory from the tensor's first element to its last."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bytes_held(name, buffer, elements * tensor.element_size())
