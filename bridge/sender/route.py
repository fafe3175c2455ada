"""A sender's route: the pieces that a receiver wants from this rank, tied to this rank's memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import ALIGNED, FLOATS, Recipe, Region, TensorSpec, fits
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.delta import Base, Change
from fp8sync.bridge.kernels.quantizer import Job
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.links.base import Cargo
from fp8sync.bridge.plan.planner import can_be_made
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender.amaxes import Amaxes
from fp8sync.bridge.sender.bands import WINDOW_BYTES, BandFiller, BandReader, Bands
from fp8sync.bridge.sender.fed import FedPieces
from fp8sync.bridge.sender.infinities import FirstReads, Infinities
from fp8sync.bridge.sender.rescaling import Rescaler, can_rescale
from fp8sync.bridge.sender.scale_reader import ScaleReader
from fp8sync.bridge.sender.screen import Screen, require_none_diverged

# A route appends two buffers of its own to the layout's.
_WINDOW = -2  # for the pieces that are made a band at a time
_SHADOW = -1  # for the pieces that are made in the one pass over the feed, and for scales that are rewritten


class _Snapshot(NamedTuple):
    """A packed copy of all the tiles."""

    buffer: torch.Tensor
    table: Table


class Route:
    """Makes a list of pieces ready to send. Receivers that want the same pieces can share one route.

    `feed` and then `prepare` make `cargo` and `digests` valid until `release`.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        layout: Layout,
        power_of_two: bool,
        compute_dtype: str | None = None,
        *,
        window_bytes: int = WINDOW_BYTES,
        amaxes: Amaxes | None = None,
        first_reads: FirstReads | None = None,
    ) -> None:
        self.pieces = pieces
        self.basis: bytes | None = None  # the digests of the version that `changes` start from
        self.changes: list[Change] = []
        self._recipe = Recipe(power_of_two, compute_dtype)
        layout.check_quantizing(
            {each.name: each.format for each in pieces if each.quantize or each.finite}, self._recipe
        )
        self._window_bytes = window_bytes
        self.amaxes = amaxes
        self._first_reads = {} if first_reads is None else first_reads
        self._excused: set[str] = set()  # the tensors whose infinities belong to the model
        self.compared_scales = b""  # as in `Scales`
        self._base: Base | None = None
        self._snapshot: _Snapshot | None = None
        # These serve one sync.
        self._cargo: Cargo | None = None
        self._digest: Callable[[], kernels.Digest] | None = None  # gives the digests, once all tiles have been made
        self._early: kernels.Digester | None = None  # the digest that `digest_early` has begun
        self._attach(layout)

    def _attach(self, layout: Layout) -> None:
        """Find each piece in `layout`, and give room of its own to each that cannot go as it lies."""
        by_name = defaultdict(list)
        for held in layout.held:
            by_name[held.spec.name].append(held)
        parts = [_find(piece, by_name.get(piece.name, ())) for piece in self.pieces]
        regions = [_as_sent(piece, part) for piece, part in zip(self.pieces, parts, strict=True)]
        fed_again = _fed_again(layout, parts, regions, self._window_bytes)
        shadow = Arena(_SHADOW)
        self._rescaler = Rescaler(shadow)
        pool = self.amaxes.vector if self.amaxes else None
        bands = Bands(_WINDOW, self._window_bytes, layout.device, self._recipe, pool)
        sent: list[Held] = []
        fed: list[Job] = []
        sources: list[Held] = []  # by piece: what it is, or is made from, once the feed is through
        for number, (piece, part, region) in enumerate(zip(self.pieces, parts, regions, strict=True)):
            cells = self._pooled_cells(region) if piece.quantize else None
            is_fed = number in fed_again
            if layout.fed_buffers(part) and not is_fed:
                # Data and scales may come at different times, so they are converted only from the shadow.
                kept = shadow.hold(part.region if part.spec.format.block else region, piece.transposed)
                fed.append(Job(part, kept, cells))
                part = kept
            if piece.rescale:
                part = self._rescaler.add(part, region)
            sources.append(part)
            if is_fed or part.spec.format != region.spec.format or part.transposed != piece.transposed:
                part = bands.add(number, part, region, piece.transposed, cells, is_fed=is_fed)
            sent.append(part)
        self._layout = layout
        self.tiles = Tiles(sent, layout.device)
        self._bands = bands.all
        self._in_slots = bands.slot_filler(self.tiles)
        self._allocate_window = bands.allocate_window
        self._window: torch.Tensor | None = bands.allocate_window()
        self._shadow_arena = shadow
        self._shadow: torch.Tensor | None = None
        self._fed = FedPieces(fed, layout.device, self._recipe, pool)
        compared = [source for piece, source in zip(self.pieces, sources, strict=True) if piece.compared]
        self._compared = ScaleReader(compared, layout.device)
        self._screen = Screen(self.pieces, sources, layout, self._recipe, is_banded=self.is_banded)
        unquantized = {piece.name for piece in self.pieces if not (piece.quantize or piece.finite)}
        self._infinities = Infinities(unquantized, layout, self._first_reads)
        self._dequantizes = any(
            piece.convert and part.spec.format.block for piece, part in zip(self.pieces, parts, strict=True)
        )

    def _pooled_cells(self, region: Region) -> range | None:
        """Where the pool has the amax of a piece that is quantized, if its format needs one."""
        if region.spec.format.shared_plane is None:
            return None
        if self.amaxes is None:
            raise PeerError(f"the receiver's plan names no shared scale for {region.spec.name}")
        return self.amaxes.cells_of(region)

    @property
    def is_banded(self) -> bool:
        """Whether its pieces do not fit the window at once, and so are made while they are sent."""
        return len(self._bands) > 1 or bool(self._bands[0].from_feed)

    def fed_buffers(self, layout: Layout) -> set[int]:
        """The buffers of the layout's feed that must be given to `take`."""
        if layout is not self._layout:
            self._attach(layout)
        return self._fed.buffers | self._screen.fed_buffers

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None:
        self._fed.take(index, tensor, self._own_buffers(), pulse)
        self._screen.take(index, tensor, pulse)
        self._infinities.read(index, [tensor])

    def _own_buffers(self) -> list[torch.Tensor]:
        """The window and the shadow. One that has been freed is allocated again."""
        if self._window is None:
            self._window = self._allocate_window()
        if self._shadow is None:
            self._shadow = self._shadow_arena.allocate(self._layout.device)
        return [self._window, self._shadow]

    def _with_own_addresses(self, addresses: np.ndarray) -> np.ndarray:
        return np.append(addresses, [buffer.data_ptr() for buffer in self._own_buffers()])

    def digest_early(self, layout: Layout, addresses: np.ndarray, count: int, pulse: Pulse) -> None:
        """Before `prepare`: start the digest on the first `count` buffers, which are known to lie at `addresses`."""
        # The tiles of another layout are not cut yet, and bands are digested as they are made.
        if layout is not self._layout or self.is_banded or self._shadow_arena.size:
            return
        if self._early is None:
            table = self.tiles.bind(self._with_own_addresses(addresses))
            self._early = kernels.Digester(self.tiles, table, check=True, pulse=pulse)
        self._early.advance(self.tiles.leading(count))

    def prepare(self, layout: Layout, memory: Memory, *, verify: bool, snapshot: bool, pulse: Pulse) -> None:
        """Refuse invalid values, and make all that can be made ahead. A `snapshot` lets the weights change after."""
        memory = self._make_ready(layout, memory, verify, pulse)
        self._infinities.read(None, memory.buffers)
        self._excused = self._infinities.excused()
        # The screen cannot tell whether an element times its scales overflows, so such bands are also made ahead.
        if not self.is_banded or self._dequantizes:
            self.digests()
        invalid = [*self._fed.infinite(), *self._screen.invalid(memory, pulse)]
        if not self.is_banded:
            invalid += self._bands[0].quantizer.infinite()
        require_none_diverged(name for name in invalid if name not in self._excused)
        self.compared_scales = self._compared.read(memory)
        if snapshot:
            self._take_snapshot(pulse)
        kernels.synchronize(layout.device)

    def rehearse(self, layout: Layout, memory: Memory, *, verify: bool) -> None:
        """Run each kernel of a sync, and leave a `cargo` that says where the tiles lie. It is not to be sent."""
        memory = self._make_ready(layout, memory, verify, lambda: None)
        self._screen.invalid(memory, lambda: None)
        if self.is_banded:
            for _ in self.cargo().read(range(len(self.tiles))):
                pass
        kernels.warm_up(layout.device)

    def _make_ready(self, layout: Layout, located: Memory, verify: bool, pulse: Pulse) -> Memory:
        """Set the cargo and the digest. Returns the `located` memory with the route's own buffers."""
        if layout is not self._layout:
            self._attach(layout)
        own = self._own_buffers()
        memory = Memory([*located.buffers, *own], self._with_own_addresses(located.addresses))
        self._rescaler.run(memory.buffers, pulse)
        table = self.tiles.bind(memory.addresses)
        if self.is_banded:
            filler = BandFiller(self._bands, memory, own, functools.partial(layout.fed, memory=located))
            reader = BandReader(filler, self._in_slots, self.tiles, table, verify)
            self._cargo = Cargo(self.tiles, None, reader.read, memory, maker=reader)
            self._digest = functools.cache(reader.digest) if verify else None
            return memory
        self._bands[0].fill(memory, pulse)
        self._cargo = Cargo.lying_at(self.tiles, table, memory)
        self._digest = None
        if verify:
            digest = self._digester_for(table, pulse).finish()
            self._digest = lambda: digest
        return memory

    def _digester_for(self, table: Table, pulse: Pulse) -> kernels.Digester:
        early = self._early
        self._early = None
        # The early digest is of no use if a later buffer turned out to have moved.
        if early is not None and early.table is table:
            return early
        return kernels.Digester(self.tiles, table, check=True, pulse=pulse)

    def cargo(self, hurry: bool = False) -> Cargo:
        """The route as it was last prepared."""
        assert self._cargo is not None
        return self._cargo._replace(hurry=hurry)

    def digests(self) -> bytes | None:
        """The digests of the pieces, unless verification is off. Raises if one holds an invalid value."""
        if self._digest is None:
            return None
        sums, invalid = self._digest()
        names = (self.pieces[index].name for index in invalid)
        require_none_diverged(name for name in names if name not in self._excused)
        return sums.tobytes()

    def _take_snapshot(self, pulse: Pulse) -> None:
        """Copy the tiles, and send the copy. Its memory is kept for the next sync."""
        if self._snapshot is None:
            buffer = torch.empty(self.tiles.stream_bytes, dtype=torch.uint8, device=self._layout.device)
            self._snapshot = _Snapshot(buffer, self.tiles.packed_in(buffer))
        for table, span in self.cargo().read(range(len(self.tiles))):
            kernels.copy(table, self._snapshot.table, span)
            pulse()
        if self._digest is not None:
            digest = self._digest()
            self._digest = lambda: digest  # which holds none of the trainer's memory
        self._cargo = Cargo.lying_at(self.tiles, self._snapshot.table, self._snapshot.buffer)

    def find_changes(self, on_host: bool, pulse: Pulse) -> None:
        """After `prepare`: sets `basis`, the digests of the version before, and the `changes` from it."""
        table = self.cargo().table
        assert table is not None
        self._base = self._base or Base(self.tiles, on_host)
        self.basis, self.changes = self._base.advance(self.tiles, table, self.digests(), pulse)

    def release(self) -> None:
        """Let go of the trainer's memory, and of all else that served only this sync."""
        self.basis = None
        self.changes = []
        self._cargo = None
        self._digest = None
        self._early = None
        if self._shadow_arena.size > self._window_bytes:
            self._shadow = None

    def free(self) -> None:
        """Between syncs: give back the buffers in which pieces are made."""
        self._window = self._shadow = None


class FeedReader(Protocol):
    """What needs some of a layout's fed buffers in each sync."""

    def fed_buffers(self, layout: Layout) -> Collection[int]: ...

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None: ...


def feed(readers: Collection[FeedReader], layout: Layout, memory: Memory, pulse: Pulse) -> None:
    """Give `readers` what they need of the layout's feed, in one pass over it."""
    wanted = {index for reader in readers for index in reader.fed_buffers(layout)}
    if not wanted and not layout.feed.is_collective:
        return
    for index, tensor in layout.fed(wanted, memory):
        for reader in readers:
            reader.take(index, tensor, pulse)
        del tensor  # before the next is made
        pulse()


def _as_sent(piece: Piece, part: Held) -> Region:
    """The region of `piece` in the format in which it travels."""
    if piece.rescale:
        return Region(TensorSpec(piece.name, part.spec.shape, piece.format), piece.box, part.grid)
    if not piece.convert:
        return part.region
    return Region(TensorSpec(piece.name, part.spec.shape, piece.format), piece.box)


def _fed_again(layout: Layout, parts: Sequence[Held], regions: Sequence[Region], window_bytes: int) -> set[int]:
    """The numbers of the fed pieces that are made in bands, because their shadow would be larger than the window."""
    if not layout.feed.can_be_banded:
        return set()
    # The planes of a quantized piece may come in different buffers, and could not be screened one buffer at a time.
    numbers = {number for number, part in enumerate(parts) if layout.fed_buffers(part) and not part.spec.format.block}
    return numbers if sum(regions[number].nbytes for number in numbers) > window_bytes else set()


def _find(piece: Piece, candidates: Sequence[Held]) -> Held:
    """The memory of `piece` among the regions of its tensor. A receiver gets nothing but what was offered."""
    for held in candidates:
        if held.box.overlap(piece.box) != piece.box:
            continue
        if _can_give(held.spec, piece):
            return held.part(piece.box)
    raise PeerError(f"the receiver asks for {piece.name} {piece.box}, which was not offered")


def _can_give(spec: TensorSpec, piece: Piece) -> bool:
    """Whether `piece` can be read, or converted, from a region of `spec` that holds it."""
    box = piece.box
    if piece.rescale and (piece.convert or not can_rescale(spec.format, piece.format)):
        return False
    if not piece.convert:
        return not Region(spec, box).splits_a_block and (spec.format.shared_plane is not None or not piece.compared)
    format = piece.format
    if not piece.quantize:
        has_values = spec.format.dtype in FLOATS or spec.format.block is not None
        return has_values and format.dtype in FLOATS and not (piece.compared or Region(spec, box).splits_a_block)
    if spec.format.dtype not in FLOATS or piece.compared or not (can_be_made(format) and fits(spec.shape, format)):
        return False
    if format.shared_plane is not None and len(list(spec.by_matrix(box))) > 1:
        return False
    region = Region(TensorSpec(spec.name, spec.shape, format), box)
    return format.grid_at(box.top, box.left) == ALIGNED and not region.splits_a_block
