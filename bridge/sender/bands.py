"""Making a route's pieces a band at a time, so that a trainer needs no room for a converted copy of its model."""

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import Recipe, Region
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.quantizer import Job, Quantizer, fused_variant
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Arena, Held, Memory
from fp8sync.bridge.sender.fed import FedPieces
from fp8sync.bridge.sender.in_slots import SlotFiller

WINDOW_BYTES = 128 << 20  # for all of a rank's routes together
MakeFed = Callable[[Collection[int]], Iterator[tuple[int, torch.Tensor]]]


@dataclass
class Band:
    """A run of a route's pieces, and the work that makes those of them that cannot go as they lie."""

    first_piece: int
    arena: Arena
    device: torch.device
    recipe: Recipe
    pool: torch.Tensor | None
    conversions: list[Job] = field(default_factory=list)
    transposes: list[tuple[Held, Held]] = field(default_factory=list)
    from_feed: list[Job] = field(default_factory=list)

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.conversions, self.device, *self.recipe, self.pool)

    @cached_property
    def fed(self) -> FedPieces:
        return FedPieces(self.from_feed, self.device, self.recipe, self.pool)

    def fill(self, memory: Memory, pulse: Pulse) -> None:
        """Make the pieces that are not fed."""
        self.quantizer.run(memory, pulse)
        for source, target in self.transposes:
            for read, written in zip(source.views(memory.buffers), target.views(memory.buffers), strict=True):
                written.copy_(read)
            pulse()


class Bands:
    """Cuts a route into bands that take turns in one window, which is the buffer number `buffer`.

    A band's pieces take at most `limit` bytes of it, unless one piece alone is larger.
    """

    def __init__(
        self, buffer: int, limit: int, device: torch.device, recipe: Recipe, pool: torch.Tensor | None
    ) -> None:
        self._limit = limit
        self.all = [Band(0, Arena(buffer), device, recipe, pool)]
        self._conversions: dict[int, Job] = {}  # by piece

    def add(
        self, piece: int, source: Held, region: Region, transposed: bool, cells: range | None, *, is_fed: bool
    ) -> Held:
        """Room for the piece number `piece`, which is `region`, made from `source`. `cells` is as in a `Job`."""
        band = self.all[-1]
        if band.arena.size and band.arena.size + region.nbytes > self._limit:
            band = Band(piece, Arena(band.arena.buffer), band.device, band.recipe, band.pool)
            self.all.append(band)
        target = band.arena.hold(region, transposed)
        job = Job(source, target, cells)
        is_converted = region.spec.format != source.spec.format
        if is_converted:
            # A kernel checks itself now: the band may first be filled while an engine is out of service.
            fused_variant(job, band.device, band.recipe)
        if is_fed:
            band.from_feed.append(job)
        elif is_converted:
            band.conversions.append(job)
            self._conversions[piece] = job
        else:
            band.transposes.append((source, target))
        return target

    def slot_filler(self, tiles: Tiles) -> SlotFiller | None:
        """What makes the pieces with no window, if there are several bands and they only convert."""
        if len(self.all) == 1 or any(band.transposes or band.from_feed for band in self.all):
            return None
        return SlotFiller(self._conversions, tiles, self.all[0].recipe, self.all[0].pool)

    def allocate_window(self) -> torch.Tensor:
        largest = max(self.all, key=lambda band: band.arena.size)
        return largest.arena.allocate(largest.device)


class BandFiller:
    """Makes a route's bands in one sync. `memory` ends with the route's `own` buffers."""

    def __init__(self, bands: Sequence[Band], memory: Memory, own: Sequence[torch.Tensor], make_fed: MakeFed) -> None:
        self.bands = bands
        self.memory = memory
        self._own = own
        self._make_fed = make_fed
        self._kept: dict[int, torch.Tensor] = {}  # the fed buffers that reach into the next band

    def fill(self, number: int) -> None:
        """Make all pieces of this band in the window."""
        band = self.bands[number]
        band.fill(self.memory, lambda: None)
        if band.from_feed:
            is_last = number + 1 == len(self.bands)
            needed_next = () if is_last else self.bands[number + 1].fed.buffers
            self._fill_from_feed(band.fed, needed_next)

    @torch.no_grad()  # a link may read on a thread of its own
    def _fill_from_feed(self, pieces: FedPieces, needed_next: Collection[int]) -> None:
        for index, tensor in self._fed(pieces.buffers):
            pieces.take(index, tensor, self._own, lambda: None)
            if index in needed_next:
                self._kept[index] = tensor
            del tensor  # before the next is made

    def _fed(self, wanted: Collection[int]) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the `wanted` fed buffers: first those kept from the last band, then the others as they are made."""
        at_hand = {index: self._kept[index] for index in wanted if index in self._kept}
        missing = [index for index in wanted if index not in at_hand]
        self._kept = {}
        while at_hand:
            yield at_hand.popitem()
        if missing:
            yield from self._make_fed(missing)


class BandReader:
    """One sync's way through a route of several bands. Each tile is digested when it is first made.

    `table` has the tiles of all bands, of which only those of the band in the window can be read.
    With `in_slots`, it is also a `Maker`.
    """

    def __init__(
        self, filler: BandFiller, in_slots: SlotFiller | None, tiles: Tiles, table: Table, verify: bool
    ) -> None:
        self._filler = filler
        self._in_slots = in_slots
        self._table = table
        self._edges = [*tiles.first_of(np.array([band.first_piece for band in filler.bands])).tolist(), len(tiles)]
        self._digester = kernels.Digester(tiles, table, check=True, pulse=lambda: None) if verify else None
        self._in_window: int | None = None

    def read(self, span: range) -> Iterator[tuple[Table, range]]:
        """The tiles in `span`, in parts. Queue the reading of each before asking for the next."""
        start = span.start
        while start < span.stop:
            number = self._band_of(start)
            self._digest_until(self._edges[number + 1])
            self._bring(number)
            stop = min(span.stop, self._edges[number + 1])
            yield self._table, range(start, stop)
            start = stop

    def frames(self, slot_bytes: int) -> list[range] | None:
        if self._in_slots is None or not self._in_slots.fits(slot_bytes):
            return None
        self._in_slots.bind(self._filler.memory.addresses, self._table)
        return self._in_slots.frames(slot_bytes)

    def make_at(self, span: range, address: int) -> None:
        assert self._in_slots is not None
        self._digest_until(span.start)
        origins = self._in_slots.fill(span, address)
        if self._digester:
            self._digester.advance(span.stop, origins)

    def digest(self) -> kernels.Digest:
        """The digests of all pieces, also of those that no link has read."""
        assert self._digester is not None
        self._digest_until(len(self._table))
        return self._digester.finish()

    def _band_of(self, tile: int) -> int:
        return bisect.bisect_right(self._edges, tile) - 1

    def _digest_until(self, stop: int) -> None:
        """The digest takes the tiles in order, so any band that was skipped is made for it."""
        while self._digester and self._digester.done < stop:
            number = self._band_of(self._digester.done)
            self._bring(number)
            self._digester.advance(self._edges[number + 1])

    def _bring(self, number: int) -> None:
        """Have this band in the window."""
        if self._in_window != number:
            self._in_window = None
            self._filler.fill(number)
            self._in_window = number
