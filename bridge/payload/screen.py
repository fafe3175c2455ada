"""Finding a diverged trainer before an engine is touched, in the values that no digest taken ahead will see."""

from collections.abc import Iterable, Sequence

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import DivergedError, some
from fp8sync.bridge.formats import FLOATS, Recipe, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout, Memory
from fp8sync.bridge.payload.feeding import Pass, in_passes
from fp8sync.bridge.protocol.messages import Piece


class Screen:
    """Takes one look at the `sources` of a route's pieces.

    It reads those that the receiver will quantize. A route that makes nothing ahead has it read all.
    """

    def __init__(
        self, pieces: Sequence[Piece], sources: Sequence[Held], layout: Layout, recipe: Recipe, *, reads_all: bool
    ) -> None:
        suspects = []  # each with the type in which it must still be finite
        for piece, source in zip(pieces, sources, strict=True):
            if piece.quantize and piece.format.shared_plane is not None:
                continue  # the search for its amax has refused all that is not finite
            finite_as = _rounded_to(piece, source.spec.format.dtype, recipe)
            if reads_all or (piece.finite and finite_as):
                suspects.append((source, finite_as))
        self.passes: dict[Pass, tuple[list[str], Tiles]] = {}
        for which, work in in_passes(layout, suspects).items():
            types = {number: finite_as for number, (_, finite_as) in enumerate(work) if finite_as}
            regions = [source for source, _ in work]
            self.passes[which] = [held.spec.name for held in regions], Tiles(regions, layout.device, types)
        self._invalid: dict[Pass, list[str]] = {}

    def read(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        if which in self.passes:
            names, tiles = self.passes[which]
            digest = kernels.digest(tiles, tiles.bind(memory.addresses), check=True, pulse=pulse)
            self._invalid[which] = [names[index] for index in digest.invalid]

    def invalid(self) -> list[str]:
        """The tensors in which the last reads found a value that cannot be served."""
        return [name for names in self._invalid.values() for name in names]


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
