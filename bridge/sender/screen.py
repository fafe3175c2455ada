"""Finding a diverged trainer before an engine is touched, in the values that no digest taken ahead will see."""

from collections.abc import Sequence

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import DivergedError, some
from fp8sync.bridge.formats import FLOATS, Recipe, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Memory
from fp8sync.bridge.protocol.messages import Piece


class Screen:
    """One pass over the `sources` of a route's pieces.

    It reads those that the receiver will quantize. If the route is banded, nothing is made ahead, so it reads all.
    """

    def __init__(
        self, pieces: Sequence[Piece], sources: Sequence[Held], device: torch.device, recipe: Recipe, *, is_banded: bool
    ) -> None:
        self._is_banded = is_banded
        screened: list[Held] = []
        finite_as: dict[int, str] = {}
        for piece, source in zip(pieces, sources, strict=True):
            dtype = source.spec.format.dtype
            is_quantized_later = dtype in FLOATS and (piece.finite or (piece.quantize and is_banded))
            if is_quantized_later:
                finite_as[len(screened)] = forward_dtype(dtype, recipe.compute_dtype)
            if is_quantized_later or is_banded:
                screened.append(source)
        self._names = [source.spec.name for source in screened]
        self._tiles = Tiles(screened, device, finite_as)

    def require_finite(self, memory: Memory, known: list[str], pulse: Pulse) -> None:
        """Raise if the pass finds a value that cannot be served, or if tensors are `known` to hold an infinity."""
        names = list(known)
        if self._names:
            digest = kernels.digest(self._tiles, self._tiles.bind(memory.addresses), check=True, pulse=pulse)
            names += [self._names[index] for index in digest.invalid]
        if names:
            what = (
                "NaN or infinite values, or invalid scales,"
                if self._is_banded
                else "infinite values, which cannot be quantized,"
            )
            raise DivergedError(f"{what} in {some(list(dict.fromkeys(names)))}")
