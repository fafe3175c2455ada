"""Finding a diverged trainer before an engine is touched, in the values that no digest taken ahead will see."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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
    finite_as: str | None  # the type that it is rounded to, if it will be converted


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
        in_memory: list[_Suspect] = []
        by_fed_buffer: dict[int, list[_Suspect]] = defaultdict(list)
        for piece, source in zip(pieces, sources, strict=True):
            if piece.quantize and piece.format.shared_plane is not None:
                continue  # the search for its amax has refused all that is not finite
            finite_as = _rounded_to(piece, source.spec.format.dtype, recipe)
            if source.data.buffer in layout.feed.buffers:
                by_fed_buffer[source.data.buffer].append(_Suspect(fed.alone(source), finite_as))
            elif is_banded or (piece.finite and finite_as):
                in_memory.append(_Suspect(source, finite_as))
        self._in_memory = _Pass(in_memory, layout.device)
        self._fed = {index: _Pass(suspects, layout.device) for index, suspects in by_fed_buffer.items()}
        self._invalid_in_fed: dict[int, list[str]] = {}
        self.fed_buffers = self._fed.keys()

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None:
        """Read the fed buffer `index`, and note what `invalid` must name."""
        if index in self._fed:
            self._invalid_in_fed[index] = self._fed[index].invalid(fed.memory_of(tensor), pulse)

    def invalid(self, memory: Memory, pulse: Pulse) -> list[str]:
        """The tensors that hold a value which cannot be served."""
        return [
            name for names in (*self._invalid_in_fed.values(), self._in_memory.invalid(memory, pulse)) for name in names
        ]


def _rounded_to(piece: Piece, dtype: str, recipe: Recipe) -> str | None:
    """The type in which the values of `piece`, which are held as `dtype`, must still be finite."""
    if dtype not in FLOATS:
        return None
    if piece.finite or piece.quantize:
        return forward_dtype(dtype, recipe.compute_dtype)
    return piece.format.dtype if piece.convert else None


def require_none_diverged(names: Iterable[str]) -> None:
    if diverged := list(dict.fromkeys(names)):
        what = "NaN or infinite values, values that overflow when rounded, or invalid scales,"
        raise DivergedError(f"{what} in {some(diverged)}")
