"""Quantizing or casting a route's pieces straight into a link's slots or a snapshot, which saves a copy."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.kernels.quantizer import Job, Quantizer, fused_variant
from fp8sync.bridge.kernels.tiles import ADDRESS, ROWS, TAG_PIECE, Table, Tiles
from fp8sync.bridge.layout import Held, Place

_STREAM = -1  # the buffer that stands for the packed stream, which starts at address 0
_PIECES_IN_A_SLOT = 4  # with fewer, buckets of whole pieces would leave too much of each slot empty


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

    def fill(self, span: range, address: int) -> Table:
        """Pack one of the `buckets` at `address`.

        Returns where to digest the bucket: each tile where it was made, so that the digest also covers the copy.
        """
        assert self._quantizer is not None
        position, _ = self._tiles.extent(span)
        base = address - position
        first_job, stop_job = self._starts.searchsorted([span.start, span.stop]).tolist()
        self._quantizer.run_part(range(first_job, stop_job), base)
        kernels.copy(self._table, self._copied, span, target_base=base)

        part = slice(span.start, span.stop)
        in_slot = self._tiles.packed.tensor[part].clone()
        in_slot[:, ADDRESS].add_(base)
        torch.where(self._is_in_slot[part], in_slot, self._table.tensor[part], out=self._origins.tensor[part])
        return self._origins

    def not_finite(self) -> list[str]:
        """The tensors in which quantizing has met an infinity or a NaN since `bind`."""
        assert self._quantizer is not None
        return self._quantizer.infinite()

    @cached_property
    def _origins(self) -> Table:
        return Table(self._tiles.packed.array.copy(), self._tiles.device)

    @cached_property
    def _is_in_slot(self) -> torch.Tensor:
        return torch.from_numpy(self._is_converted[:, None]).to(self._tiles.device)

    @cached_property
    def _copied(self) -> Table:
        """The packed stream, in which the tiles that are converted have no rows, so that a copy skips them."""
        array = self._tiles.packed.array.copy()
        array[self._is_converted, ROWS] = 0
        return Table(array, self._tiles.device)
