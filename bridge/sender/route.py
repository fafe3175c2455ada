"""A sender's route: the pieces that a receiver wants from this rank, tied to this rank's memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import DivergedError, PeerError, some
from fp8sync.bridge.formats import DTYPES, FLOATS, FP8, Box, Recipe, Region, TensorSpec, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.delta import Base, Change
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender.fed import FedPieces

# The shadow holds the pieces that are fed, quantized or transposed. It is appended to the layout's buffers.
_SHADOW = -1


class _Snapshot(NamedTuple):
    """A packed copy of all the tiles."""

    buffer: torch.Tensor
    table: Table


class Route:
    """Makes a list of pieces ready to send. Receivers that want the same pieces share one route.

    `feed` and then `prepare` make `table` and `digests` valid until `release`.
    """

    table: Table

    def __init__(
        self, pieces: Sequence[Piece], layout: Layout, power_of_two: bool, compute_dtype: str | None = None
    ) -> None:
        self.pieces = pieces
        self._recipe = Recipe(power_of_two, compute_dtype)
        self.digests: bytes | None = None
        self.keepalive: object = None  # the memory that `table` points into
        self.basis: bytes | None = None  # the digests of the version that `changes` start from
        self.changes: list[Change] = []
        self._base: Base | None = None
        self._snapshot: _Snapshot | None = None
        self._early: kernels.Digester | None = None  # the digest that `digest_early` has begun
        self._attach(layout)

    def _attach(self, layout: Layout) -> None:
        """Find each piece in `layout`, and give room in the shadow to those that cannot go as they lie."""
        by_name = defaultdict(list)
        for held in layout.held:
            by_name[held.spec.name].append(held)
        arena = Arena(_SHADOW)
        sent: list[Held] = []
        quantizes: list[tuple[Held, Held]] = []
        fed: list[tuple[Held, Held]] = []
        self._transposes: list[tuple[Held, Held]] = []
        self._quantized_on_arrival: list[Held] = []
        for piece in self.pieces:
            part = _find(piece, by_name.get(piece.name, ()))
            region = Region(TensorSpec(piece.name, part.spec.shape, FP8), piece.box) if piece.quantize else part.region
            if layout.fed_buffers(part):
                outgoing = arena.hold(region, piece.transposed)
                fed.append((part, outgoing))
            elif piece.quantize:
                outgoing = arena.hold(region, piece.transposed)
                quantizes.append((part, outgoing))
            elif piece.transposed != part.transposed:
                outgoing = arena.hold(region, piece.transposed)
                self._transposes.append((part, outgoing))
            else:
                outgoing = part
            if piece.finite and outgoing.spec.format.dtype in FLOATS:
                self._quantized_on_arrival.append(outgoing)
            sent.append(outgoing)
        self._layout = layout
        self.tiles = Tiles(sent, layout.device)
        self._shadow = arena.allocate(layout.device)
        self._quantizer = Quantizer(quantizes, layout.device, self._recipe.power_of_two, self._recipe.compute_dtype)
        self._fed = FedPieces(fed, layout.device, self._recipe)

    def fed_buffers(self, layout: Layout) -> set[int]:
        """The buffers of the layout's feed that must be given to `take`."""
        if layout is not self._layout:
            self._attach(layout)
        return self._fed.buffers

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None:
        self._fed.take(index, tensor, self._shadow, pulse)

    def digest_early(self, layout: Layout, addresses: np.ndarray, count: int, pulse: Pulse) -> None:
        """Before `prepare`: start the digest on the first `count` buffers, which are known to lie at `addresses`."""
        # The tiles of another layout are not cut yet, and the shadow is not filled yet.
        if layout is not self._layout or self._shadow.numel():
            return
        if self._early is None:
            table = self.tiles.bind(np.append(addresses, self._shadow.data_ptr()))
            self._early = kernels.Digester(self.tiles, table, check=True, pulse=pulse)
        self._early.advance(self.tiles.leading(count))

    def prepare(self, layout: Layout, memory: Memory, *, verify: bool, snapshot: bool, pulse: Pulse) -> None:
        """Quantize what needs it, digest, and refuse invalid values. A `snapshot` lets the weights change after."""
        if layout is not self._layout:
            self._attach(layout)
        memory = Memory([*memory.buffers, self._shadow], np.append(memory.addresses, self._shadow.data_ptr()))
        self._fill_shadow(memory, pulse)
        self.table = self.tiles.bind(memory.addresses)
        self.keepalive = memory
        self.digests = None
        if verify:
            self.digests = self._digest(pulse)
        self._require_finite(memory)
        if snapshot:
            self._take_snapshot()
        kernels.synchronize(layout.device)

    def _digest(self, pulse: Pulse) -> bytes:
        """The digests of the pieces. Raises if one holds an invalid value."""
        digester = self._early
        self._early = None
        # The early digest is of no use if a later buffer turned out to have moved.
        if digester is None or digester.table is not self.table:
            digester = kernels.Digester(self.tiles, self.table, check=True, pulse=pulse)
        sums, invalid = digester.finish()
        if len(invalid):
            names = list(dict.fromkeys(self.pieces[index].name for index in invalid))
            raise DivergedError(f"NaN values, or scales that are NaN, infinite or negative, in {some(names)}")
        return sums.tobytes()

    def _take_snapshot(self) -> None:
        """Copy the tiles, and point `table` at the copy. Its memory is kept for the next sync."""
        if self._snapshot is None:
            buffer = torch.empty(self.tiles.stream_bytes, dtype=torch.uint8, device=self._layout.device)
            self._snapshot = _Snapshot(buffer, self.tiles.packed_in(buffer))
        kernels.copy(self.table, self._snapshot.table)
        self.table = self._snapshot.table
        self.keepalive = self._snapshot.buffer

    def _fill_shadow(self, memory: Memory, pulse: Pulse) -> None:
        """Make the pieces that cannot be sent as they lie in the trainer's memory."""
        self._quantizer.run(memory, pulse)
        for source, target in self._transposes:
            for read, written in zip(source.views(memory.buffers), target.views(memory.buffers), strict=True):
                written.copy_(read)
            pulse()

    def _require_finite(self, memory: Memory) -> None:
        """Refuse an infinity in what either side quantizes: the engine would serve it as 448."""
        names = self._quantizer.infinite() + self._fed.infinite()
        flags = []
        for part in self._quantized_on_arrival:
            (values,) = part.views(memory.buffers)
            dtype = DTYPES[forward_dtype(part.spec.format.dtype, self._recipe.compute_dtype)]
            # Rounding to the compute type can overflow too, and the extremes tell whether it does.
            extremes = torch.stack(values.aminmax())
            flags.append(extremes.to(dtype).isinf().any())
        if flags:
            # All flags come to the host at once, so that the GPU is waited for only once.
            infinite = np.flatnonzero(torch.stack(flags).cpu().numpy())
            names += [self._quantized_on_arrival[index].spec.name for index in infinite]
        if names:
            raise DivergedError(f"infinite values, which FP8 cannot hold, in {some(list(dict.fromkeys(names)))}")

    def find_changes(self, on_host: bool, pulse: Pulse) -> None:
        """After `prepare`: sets `basis`, the digests of the version before, and the `changes` from it."""
        self._base = self._base or Base(self.tiles, on_host)
        self.basis, self.changes = self._base.advance(self.tiles, self.table, self.digests, pulse)

    def release(self) -> None:
        """Let go of the trainer's memory, and of all else that served only this sync."""
        self.keepalive = None
        self.basis = None
        self.changes = []
        self._early = None


def feed(routes: Collection[Route], layout: Layout, pulse: Pulse) -> None:
    """Give `routes` what they need of the layout's feed, in one pass over it."""
    wanted = {index for route in routes for index in route.fed_buffers(layout)}
    if not wanted and not layout.feed.is_collective:
        return
    for index, tensor in layout.fed(wanted):
        for route in routes:
            route.take(index, tensor, pulse)
        del tensor  # before the next is made
        pulse()


def _find(piece: Piece, candidates: Sequence[Held]) -> Held:
    """The memory of `piece` among the regions of its tensor. A receiver gets nothing but what was offered."""
    for held in candidates:
        if held.box.overlap(piece.box) != piece.box:
            continue
        if not piece.quantize or _can_quantize(held.spec, piece.box):
            return held.part(piece.box)
    raise PeerError(f"the receiver asks for {piece.name} {piece.box}, which was not offered")


def _can_quantize(spec: TensorSpec, box: Box) -> bool:
    return len(spec.shape) > 1 and spec.format.dtype in FLOATS and box.starts_on_a_block
