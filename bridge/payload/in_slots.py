"""Quantizing or casting a route's pieces straight into a link's slots or a snapshot, which saves a copy."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.kernels.jobs import is_digested
from fp8sync.bridge.kernels.quantizer import Job, Quantizer, fused_variant
from fp8sync.bridge.kernels.tiles import ADDRESS, ROWS, TABLE_COLUMNS, TAG_PIECE, Table, Tiles
from fp8sync.bridge.layout import Held, Place

_STREAM = -1  # the buffer that stands for the packed stream, which starts at address 0
_PIECES_IN_A_SLOT = 4  # with fewer, buckets of whole pieces would leave too much of each slot empty


class _Rest(NamedTuple):
    """What it takes to digest the tiles that the quantizer leaves, all on the device."""

    origins: Table  # is written anew for each bucket
    pieces: torch.Tensor  # by job
    is_digested: torch.Tensor  # by job: whether the quantizer digests its data
    is_converted: torch.Tensor  # by tile
    in_slot: torch.Tensor  # the packed stream, in which the tiles that the quantizer digests have no rows
    address_column: torch.Tensor  # a row of a table, with 1 for the address


class SlotFiller:
    """Fills buckets of a route. Its `jobs`, by the number of their piece, are converted; all else is copied."""

    def __init__(self, jobs: Mapping[int, Job], tiles: Tiles, recipe: Recipe, pool: torch.Tensor | None) -> None:
        self._jobs = jobs
        self._tiles = tiles
        self._recipe = recipe
        self._pool = pool
        pieces = np.array(list(jobs), np.int64)
        # By job: its first tile, and the tile after its last.
        self._starts = tiles.first_of(pieces)
        self._stops = tiles.first_of(pieces + 1)
        self._is_converted = np.isin(tiles.tags[:, TAG_PIECE], pieces)  # by tile

    def fits(self, slot_bytes: int) -> bool:
        """Whether it can fill slots of this size."""
        least = min(self._largest_piece * _PIECES_IN_A_SLOT, self._tiles.stream_bytes)
        return least <= slot_bytes and self._quantizer is not None

    @cached_property
    def _largest_piece(self) -> int:
        return int((self._tiles.positions[self._stops] - self._tiles.positions[self._starts]).max(initial=0))

    @cached_property
    def _quantizer(self) -> Quantizer | None:
        """None unless kernels can do all the jobs. Torch's code needs a tensor to write to, and a slot is none."""
        device = self._tiles.device
        jobs = []
        for piece, job in self._jobs.items():
            positions = self._tiles.packed_planes(piece)
            if positions is None or fused_variant(job, device, self._recipe) is None:
                return None
            target = job.target
            places = [Place(_STREAM, at, old.stride) for at, old in zip(positions, target.places, strict=True)]
            jobs.append(job._replace(target=Held.at(target.region, places, target.transposed)))
        return Quantizer(jobs, device, *self._recipe, self._pool)

    def buckets(self, slot_bytes: int) -> list[range]:
        """All tiles, in runs that fit a slot and cut no piece that is converted."""
        spans = []
        start = 0
        while start < len(self._tiles):
            stop = next(self._tiles.buckets(slot_bytes, range(start, len(self._tiles)))).stop
            job = int(self._stops.searchsorted(stop, "right"))  # the first that does not end in this bucket
            if job < len(self._starts):
                stop = min(stop, int(self._starts[job]))
            spans.append(range(start, stop))
            start = stop
        return spans

    def bind(self, addresses: np.ndarray, table: Table) -> None:
        """In each sync: the trainer's buffers lie at `addresses`, and the tiles that are only copied as in `table`."""
        assert self._quantizer is not None
        self._quantizer.bind(np.append(addresses, 0))
        self._table = table

    def fill(self, span: range, address: int, digester: kernels.Digester | None) -> None:
        """Pack one of the `buckets` at `address`. A `digester` must have come just as far as that bucket."""
        assert self._quantizer is not None
        position, _ = self._tiles.extent(span)
        base = address - position
        jobs = slice(*self._starts.searchsorted([span.start, span.stop]).tolist())
        sums = self._quantizer.run_part(range(jobs.start, jobs.stop), base)
        kernels.copy(self._table, self._copied, span, target_base=base)
        if digester is None:
            return
        # Each tile is digested where it was made, so that the digest also covers the copy.
        rest = self._rest
        part = slice(span.start, span.stop)
        in_slot = rest.in_slot[part].add(rest.address_column, alpha=base)
        torch.where(rest.is_converted[part], in_slot, self._table.tensor[part], out=rest.origins.tensor[part])
        digester.advance(span.stop, rest.origins)
        digester.include(rest.pieces[jobs], sums * rest.is_digested[jobs])

    def not_finite(self) -> list[str]:
        """The tensors in which quantizing has met an infinity or a NaN since `bind`."""
        assert self._quantizer is not None
        return self._quantizer.infinite()

    @cached_property
    def _rest(self) -> _Rest:
        tiles = self._tiles
        pieces = np.array(list(self._jobs), np.int64)
        digested = np.array([is_digested(job.target) for job in self._jobs.values()], bool)
        in_slot = tiles.packed.array.copy()
        in_slot[np.isin(tiles.tags[:, TAG_PIECE], pieces[digested]) & tiles.are_data, ROWS] = 0
        address_column = (np.array(TABLE_COLUMNS) == ADDRESS).astype(np.int64)
        arrays = pieces, digested, self._is_converted[:, None], in_slot, address_column
        on_device = (torch.from_numpy(array).to(tiles.device) for array in arrays)
        return _Rest(Table(in_slot.copy(), tiles.device), *on_device)

    @cached_property
    def _copied(self) -> Table:
        """The packed stream, in which the tiles that are converted have no rows, so that a copy skips them."""
        array = self._tiles.packed.array.copy()
        array[self._is_converted, ROWS] = 0
        return Table(array, self._tiles.device)
