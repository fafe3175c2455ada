"""A sender's route: the pieces that a receiver wants from this rank, tied to this rank's memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.delta import Base, Change
from fp8sync.bridge.errors import DivergedError, PeerError, some
from fp8sync.bridge.formats import BLOCK, FLOATS, FP8, Region, TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.messages import Piece
from fp8sync.bridge.tiles import Table, Tiles

_SHADOW = -1  # appended to the layout's buffers


class Route:
    """Receivers that want the same pieces share one. `prepare` makes `table` and `digests` valid until `release`."""

    table: Table

    def __init__(self, pieces: Sequence[Piece], layout: Layout, power_of_two: bool) -> None:
        self.pieces, self._power_of_two = pieces, power_of_two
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
        arena, parts, jobs = Arena(_SHADOW), [], []
        for piece in self.pieces:
            part = _find(piece, by_name.get(piece.name, ()))
            if piece.quantize:
                jobs.append((part, arena.hold(Region(TensorSpec(piece.name, part.spec.shape, FP8), piece.box))))
            parts.append(jobs[-1][1] if piece.quantize else part)
        self._layout, self.tiles, self._quantizes = layout, Tiles(parts, layout.device), bool(jobs)
        self._shadow = arena.allocate(layout.device)
        self._quantizer = Quantizer(jobs, layout.device, self._power_of_two)

    def digest_early(self, layout: Layout, addresses: np.ndarray, count: int, pulse: Pulse) -> None:
        """Before `prepare`: start on the first `count` buffers, which are known to lie at `addresses`."""
        if layout is not self._layout or self._quantizes:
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
        self._quantizer.run(memory, pulse)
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
        if snapshot:
            if self._snapshot is None:
                buffer = torch.empty(self.tiles.stream_bytes, dtype=torch.uint8, device=layout.device)
                self._snapshot = buffer, self.tiles.packed_in(buffer)
            kernels.copy(self.table, self._snapshot[1])
            self.keepalive, self.table = self._snapshot
        kernels.synchronize(layout.device)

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
