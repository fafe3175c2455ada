"""Finding a diverged trainer before an engine is touched, in the values that no digest taken ahead will see."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import DivergedError, some
from fp8sync.bridge.formats import FLOATS, Recipe, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout, Memory
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender import fed


class _Suspect(NamedTuple):
    """A region that the screen reads."""

    source: Held
    finite_as: str | None  # the type that it is rounded to, if it will be quantized


class _Pass:
    """One look at regions that are all in memory at once."""

    def __init__(self, suspects: Sequence[_Suspect], device: torch.device) -> None:
        self._names = [each.source.spec.name for each in suspects]
        finite_as = {number: each.finite_as for number, each in enumerate(suspects) if each.finite_as}
        self._tiles = Tiles([each.source for each in suspects], device, finite_as)

    def invalid(self, memory: Memory, pulse: Pulse) -> list[str]:
        """The tensors that hold a value which cannot be served."""
        if not self._names:
            return []
        digest = kernels.digest(self._tiles, self._tiles.bind(memory.addresses), check=True, pulse=pulse)
        return [self._names[index] for index in digest.invalid]


class Screen:
    """One pass over the `sources` of a route's pieces. Those in `fed_buffers` are read when `take` is given them.

    It reads those that the receiver will quantize. If the route is banded, nothing is made ahead, so it reads all.
    """

    def __init__(
        self, pieces: Sequence[Piece], sources: Sequence[Held], layout: Layout, recipe: Recipe, *, is_banded: bool
    ) -> None:
        self._is_banded = is_banded
        in_memory: list[_Suspect] = []
        by_fed_buffer: dict[int, list[_Suspect]] = defaultdict(list)
        for piece, source in zip(pieces, sources, strict=True):
            if piece.quantize and piece.format.shared_plane is not None:
                continue  # the search for its amax has refused all that is not finite
            dtype = source.spec.format.dtype
            is_quantized_later = dtype in FLOATS and (piece.finite or (piece.quantize and is_banded))
            finite_as = forward_dtype(dtype, recipe.compute_dtype) if is_quantized_later else None
            if source.data.buffer in layout.feed.buffers:
                by_fed_buffer[source.data.buffer].append(_Suspect(fed.alone(source), finite_as))
            elif is_quantized_later or is_banded:
                in_memory.append(_Suspect(source, finite_as))
        self._in_memory = _Pass(in_memory, layout.device)
        self._fed = {index: _Pass(suspects, layout.device) for index, suspects in by_fed_buffer.items()}
        self._invalid_in_fed: dict[int, list[str]] = {}
        self.fed_buffers = self._fed.keys()

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None:
        """Read the fed buffer `index`, and note what `require_finite` must refuse."""
        if index in self._fed:
            self._invalid_in_fed[index] = self._fed[index].invalid(fed.memory_of(tensor), pulse)

    def require_finite(self, memory: Memory, known: list[str], pulse: Pulse) -> None:
        """Raise if the pass finds a value that cannot be served, or if tensors are `known` to hold an infinity."""
        names = list(known)
        for invalid in self._invalid_in_fed.values():
            names += invalid
        names += self._in_memory.invalid(memory, pulse)
        if names:
            what = (
                "NaN or infinite values, or invalid scales,"
                if self._is_banded
                else "infinite values, which cannot be quantized,"
            )
            raise DivergedError(f"{what} in {some(list(dict.fromkeys(names)))}")
