"""A sender's route: the pieces that a receiver wants from this rank, tied to this rank's memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import DivergedError, PeerError, some
from fp8sync.bridge.formats import BLOCK, DTYPES, FLOATS, FP8, Recipe, Region, TensorSpec, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.delta import Base, Change
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.protocol.messages import Piece

_SHADOW = -1  # appended to the layout's buffers


class Route:
    """Receivers that want the same pieces share one. `prepare` makes `table` and `digests` valid until `release`."""

    table: Table

    def __init__(
        self, pieces: Sequence[Piece], layout: Layout, power_of_two: bool, compute_dtype: str | None = None
    ) -> None:
        self.pieces = pieces
        self._recipe = Recipe(power_of_two, compute_dtype)
        self.digests: bytes | None = None
        self.keepalive: object = None  # the memory that `table` points into
        self.basis: bytes | None = None
        self.changes: list[Change] = []
        self._base: Base | None = None
        self._snapshot: tuple[torch.Tensor, Table] | None = None
        self._early: kernels.Digester | None = None
        self._attach(layout)

    def _attach(self, layout: Layout) -> None:
        by_name = defaultdict(list)
        for held in layout.held:
            by_name[held.spec.name].append(held)
        arena = Arena(_SHADOW)
        sent: list[Held] = []
        quantizes: list[tuple[Held, Held]] = []
        self._transposes: list[tuple[Held, Held]] = []
        self._quantized_on_arrival: list[Held] = []
        for piece in self.pieces:
            part = _find(piece, by_name.get(piece.name, ()))
            if piece.finite and part.spec.format.dtype in FLOATS:
                self._quantized_on_arrival.append(part)
            if piece.quantize:
                region = Region(TensorSpec(piece.name, part.spec.shape, FP8), piece.box)
                sent.append(arena.hold(region, piece.transposed))
                quantizes.append((part, sent[-1]))
            elif piece.transposed != part.transposed:
                sent.append(arena.hold(part.region, piece.transposed))
                self._transposes.append((part, sent[-1]))
            else:
                sent.append(part)
        self._layout = layout
        self.tiles = Tiles(sent, layout.device)
        self._shadow = arena.allocate(layout.device)
        self._quantizer = Quantizer(quantizes, layout.device, self._recipe.power_of_two, self._recipe.compute_dtype)

    def digest_early(self, layout: Layout, addresses: np.ndarray, count: int, pulse: Pulse) -> None:
        """Before `prepare`: start on the first `count` buffers, which are known to lie at `addresses`."""
        if layout is not self._layout or self._shadow.numel():
            return
        if self._early is None:
            table = self.tiles.bind(np.append(addresses, self._shadow.data_ptr()))
            self._early = kernels.Digester(self.tiles, table, True, pulse)
        self._early.advance(self.tiles.leading(count))

    def prepare(self, layout: Layout, memory: Memory, *, verify: bool, snapshot: bool, pulse: Pulse) -> None:
        """Quantize what needs it, digest, and refuse invalid values. A `snapshot` lets the weights change after."""
        if layout is not self._layout:
            self._attach(layout)
        memory = Memory([*memory.buffers, self._shadow], np.append(memory.addresses, self._shadow.data_ptr()))
        self._fill_shadow(memory, pulse)
        self.table, self.keepalive, self.digests = self.tiles.bind(memory.addresses), memory, None
        if verify:
            digester, self._early = self._early, None
            if digester is None or digester.table is not self.table:  # a later buffer has moved
                digester = kernels.Digester(self.tiles, self.table, True, pulse)
            sums, invalid = digester.finish()
            if len(invalid):
                names = list(dict.fromkeys(self.pieces[index].name for index in invalid))
                raise DivergedError(f"NaN values, or scales that are NaN, infinite or negative, in {some(names)}")
            self.digests = sums.tobytes()
        self._require_finite(memory)
        if snapshot:
            if self._snapshot is None:
                buffer = torch.empty(self.tiles.stream_bytes, dtype=torch.uint8, device=layout.device)
                self._snapshot = buffer, self.tiles.packed_in(buffer)
            kernels.copy(self.table, self._snapshot[1])
            self.keepalive, self.table = self._snapshot
        kernels.synchronize(layout.device)

    def _fill_shadow(self, memory: Memory, pulse: Pulse) -> None:
        """Make the pieces that cannot be sent as they lie in the trainer's memory."""
        self._quantizer.run(memory, pulse)
        for source, target in self._transposes:
            for read, written in zip(source.views(memory.buffers), target.views(memory.buffers), strict=True):
                written.copy_(read)
            pulse()

    def _require_finite(self, memory: Memory) -> None:
        """Refuse an infinity in what either side quantizes: the engine would serve it as 448."""
        names = self._quantizer.infinite()
        flags = []
        for part in self._quantized_on_arrival:
            (values,) = part.views(memory.buffers)
            dtype = DTYPES[forward_dtype(part.spec.format.dtype, self._recipe.compute_dtype)]
            flags.append(torch.stack(values.aminmax()).to(dtype).isinf().any())
        if flags:
            infinite = np.flatnonzero(torch.stack(flags).cpu().numpy())
            names += [self._quantized_on_arrival[index].spec.name for index in infinite]
        if names:
            raise DivergedError(f"infinite values, which FP8 cannot hold, in {some(list(dict.fromkeys(names)))}")

    def find_changes(self, on_host: bool, pulse: Pulse) -> None:
        """After `prepare`: sets `basis`, the digests of the version before, and the `changes` from it."""
        self._base = self._base or Base(self.tiles, on_host)
        self.basis, self.changes = self._base.advance(self.tiles, self.table, self.digests, pulse)

    def release(self) -> None:
        self.keepalive, self.basis, self.changes, self._early = None, None, [], None


def _find(piece: Piece, candidates: Sequence[Held]) -> Held:
    """A receiver gets nothing but what was offered."""
    for held in candidates:
        if held.box.overlap(piece.box) == piece.box:
            whole_blocks = len(held.spec.shape) > 1 and not (piece.box.top % BLOCK or piece.box.left % BLOCK)
            if not piece.quantize or (whole_blocks and held.spec.format.dtype in FLOATS):
                return held.part(piece.box)
    raise PeerError(f"the receiver asks for {piece.name} {piece.box}, which was not offered")
