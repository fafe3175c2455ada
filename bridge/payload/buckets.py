"""Making a payload a bucket at a time, so that a trainer needs no room for a converted copy of its model."""

import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.payload.feeding import joined, memory_of
from fp8sync.bridge.payload.in_slots import SlotFiller
from fp8sync.bridge.payload.maker import Maker

BUCKET_BYTES = 128 << 20  # for all of a rank's routes together


class BucketWork(NamedTuple):
    """A run of a route's tiles, up to `stop`, and what makes those of them that cannot go as they lie."""

    stop: int
    maker: Maker


class Bucketed(Payload):
    """A payload whose buckets take turns in one buffer. Each is digested when it is first made.

    `memory` has the layout's buffers, and then the route's `own`.
    With `in_slots`, a link's buckets are made where the link wants them, which saves a copy.
    """

    def __init__(
        self,
        tiles: Tiles,
        buckets: Sequence[BucketWork],
        in_slots: SlotFiller | None,
        layout: Layout,
        memory: Memory,
        own: Memory,
        *,
        verify: bool,
    ) -> None:
        super().__init__(tiles, None, memory, None)
        self._buckets = buckets
        self._stops = [bucket.stop for bucket in buckets]
        self._in_slots = in_slots
        self._layout = layout
        self._memory = memory
        self._located = Memory(memory.buffers[: -len(own.buffers)], layout.addresses)
        self._own = own
        self._table = tiles.bind(memory.addresses)  # of which only the current bucket's part can be read
        self._digester = kernels.Digester(tiles, self._table, check=True, pulse=lambda: None) if verify else None
        self._current: int | None = None
        self._carried_over: dict[int, torch.Tensor] = {}  # the fed buffers that reach into the next bucket
        self._made_in_slots: Collection[range] = ()

    def digest(self) -> kernels.Digest | None:
        if self._digester and self._digest is None:
            self._digest_until(len(self.tiles))
            self._digest = self._digester.finish()
        return self._digest

    def buckets(self, limit: int, within: range) -> Iterable[range]:
        if self._in_slots is None or len(within) < len(self.tiles) or not self._in_slots.fits(limit):
            return super().buckets(limit, within)
        self._in_slots.bind(self._memory.addresses, self._table)
        self._made_in_slots = dict.fromkeys(self._in_slots.buckets(limit))
        return self._made_in_slots

    def write(self, span: range, address: int) -> None:
        if self._in_slots is None or span not in self._made_in_slots:
            return super().write(span, address)
        self._digest_until(span.start)
        origins = self._in_slots.fill(span, address)
        if self._digester:
            self._digester.advance(span.stop, origins)

    def not_finite(self) -> list[str]:
        """After all was made: the tensors in which quantizing met an infinity or a NaN."""
        if self._in_slots and self._made_in_slots:
            return self._in_slots.not_finite()
        return [name for bucket in self._buckets for name in bucket.maker.not_finite()]

    def parts(self, span: range) -> Iterator[tuple[Table, range]]:
        start = span.start
        while start < span.stop:
            number = bisect.bisect_right(self._stops, start)
            self._digest_until(self._stops[number])
            self._make(number)
            stop = min(span.stop, self._stops[number])
            yield self._table, range(start, stop)
            start = stop

    def _digest_until(self, stop: int) -> None:
        """The digest takes the tiles in order, so any bucket that was skipped is made for it."""
        while self._digester and self._digester.done < stop:
            number = bisect.bisect_right(self._stops, self._digester.done)
            self._make(number)
            self._digester.advance(self._stops[number])

    @torch.no_grad()  # a link may read on a thread of its own
    def _make(self, number: int) -> None:
        if self._current == number:
            return
        self._current = None
        maker = self._buckets[number].maker
        needed_next = self._buckets[number + 1].maker.fed_buffers if number + 1 < len(self._buckets) else set()
        maker.run(None, self._memory, lambda: None)
        for index, tensor in self._fed(maker.fed_buffers):
            maker.run(index, joined(memory_of(tensor), self._own), lambda: None)
            if index in needed_next:
                self._carried_over[index] = tensor
            del tensor  # before the next is made
        self._current = number

    def _fed(self, wanted: Collection[int]) -> Iterator[tuple[int, torch.Tensor]]:
        """The `wanted` fed buffers: first those carried over, then the others as they are made."""
        at_hand = {index: self._carried_over[index] for index in wanted if index in self._carried_over}
        missing = [index for index in wanted if index not in at_hand]
        self._carried_over = {}
        while at_hand:
            yield at_hand.popitem()
        if missing:
            yield from self._layout.fed(missing, self._located)
