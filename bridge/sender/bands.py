"""Making a route's pieces a band at a time, so that a trainer needs no room for a quantized copy of its model."""

import bisect
from collections.abc import Iterator, Sequence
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

WINDOW_BYTES = 128 << 20  # for all of a rank's routes together


@dataclass
class Band:
    """A run of a route's pieces, and the work that makes those of them that cannot go as they lie."""

    first_piece: int
    arena: Arena
    device: torch.device
    recipe: Recipe
    pool: torch.Tensor | None
    quantizes: list[Job] = field(default_factory=list)
    transposes: list[tuple[Held, Held]] = field(default_factory=list)

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.quantizes, self.device, *self.recipe, self.pool)

    def fill(self, memory: Memory, pulse: Pulse) -> None:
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

    def add(self, piece: int, source: Held, region: Region, transposed: bool, cells: range | None) -> Held:
        """Room for the piece number `piece`, which is `region`, made from `source`. `cells` is as in a `Job`."""
        band = self.all[-1]
        if band.arena.size and band.arena.size + region.nbytes > self._limit:
            band = Band(piece, Arena(band.arena.buffer), band.device, band.recipe, band.pool)
            self.all.append(band)
        target = band.arena.hold(region, transposed)
        if region.spec.format == source.spec.format:
            band.transposes.append((source, target))
        else:
            band.quantizes.append(Job(source, target, cells))
            # A kernel checks itself now: the band may first be filled while an engine is out of service.
            fused_variant(band.quantizes[-1], band.device, band.recipe.compute_dtype)
        return target

    def allocate_window(self) -> torch.Tensor:
        largest = max(self.all, key=lambda band: band.arena.size)
        return largest.arena.allocate(largest.device)


class BandReader:
    """One sync's way through a route of several bands. Each is digested when it is first made.

    `table` has the tiles of all bands, of which only those of the band in the window can be read.
    """

    def __init__(self, bands: Sequence[Band], tiles: Tiles, table: Table, memory: Memory, verify: bool) -> None:
        self._bands = bands
        self._table = table
        self._memory = memory
        self._edges = [*tiles.first_of(np.array([band.first_piece for band in bands])).tolist(), len(tiles)]
        self._digester = kernels.Digester(tiles, table, check=True, pulse=lambda: None) if verify else None
        self._digested = 0  # bands
        self._in_window: int | None = None

    def read(self, span: range) -> Iterator[tuple[Table, range]]:
        """The tiles in `span`, in parts. Queue the reading of each before asking for the next."""
        start = span.start
        while start < span.stop:
            number = bisect.bisect_right(self._edges, start) - 1
            self._bring(number)
            stop = min(span.stop, self._edges[number + 1])
            yield self._table, range(start, stop)
            start = stop

    def digest(self) -> kernels.Digest:
        """The digests of all pieces, also of those that no link has read."""
        assert self._digester is not None
        if self._digested < len(self._bands):
            self._bring(len(self._bands) - 1)
        return self._digester.finish()

    def _bring(self, number: int) -> None:
        """Have this band in the window. The digest takes the bands in order, so any that were skipped come first."""
        while self._digester and self._digested <= number:
            self._fill(self._digested)
            self._digested += 1
            self._digester.advance(self._edges[self._digested])
        if self._in_window != number:
            self._fill(number)

    def _fill(self, number: int) -> None:
        self._in_window = None
        self._bands[number].fill(self._memory, lambda: None)
        self._in_window = number
