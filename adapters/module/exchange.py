"""What trainer ranks hand each other before a sync: the rows of blocks that their shards cut."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8sync.adapters.module.flat import FlatShard
from fp8sync.bridge.formats import SAFE_CUT, Box, ceil_div


class Run(NamedTuple):
    """Some elements of a flattened tensor."""

    name: str
    span: range


class Division(NamedTuple):
    """The bands that one rank sends to the engines. A band is a row of blocks."""

    inner: range  # those that lie in its own shard
    edges: list[range]  # those that it puts together from several ranks' shards


def _band_around(element: int, shape: tuple[int, ...]) -> tuple[int, int]:
    """The boundaries between bands at or before `element`, and at or after it. Each matrix of a stack starts anew."""
    matrix_size = shape[-2] * shape[-1]
    within = element % matrix_size
    start = element - within % (SAFE_CUT * shape[-1])
    if start == element:
        return element, element
    return start, min(start + SAFE_CUT * shape[-1], element - within + matrix_size)


def _nearest_boundary(element: int, shape: tuple[int, ...]) -> int:
    before, after = _band_around(element, shape)
    return before if element - before <= after - element else after


def divide(shape: torch.Size, start: int, stop: int) -> Division:
    """The part of the rank that holds the elements from `start` to `stop`. A band goes to the holder of its middle."""
    _, after_start = _band_around(start, shape)
    before_stop, _ = _band_around(stop, shape)
    first = _nearest_boundary(start, shape)
    last = _nearest_boundary(stop, shape)
    if after_start >= before_stop:
        inner, edges = range(0), [range(first, last)]
    else:
        inner, edges = range(after_start, before_stop), [range(first, after_start), range(before_stop, last)]
    return Division(inner, [edge for edge in edges if edge])


def boxes_of_rows(shape: tuple[int, ...], ranks: int) -> list[Box]:
    """What each of FSDP2's `ranks` sends of a tensor of this shape. Some boxes may be empty."""
    size = math.prod(shape)
    room = ceil_div(shape[0], ranks) * (size // shape[0])
    cuts = [min(rank * room, size) for rank in range(ranks + 1)]
    if len(shape) < 2:
        return [Box(0, start, 1, stop) for start, stop in itertools.pairwise(cuts)]
    rows = [_nearest_boundary(cut, shape) // shape[-1] for cut in cuts]
    return [Box(top, 0, bottom, shape[-1]) for top, bottom in itertools.pairwise(rows)]


def _shared(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


class CutBands:
    """Puts each band that several ranks hold together on one of them, which can then quantize it.

    `shards` have one group and one type, and at least two dimensions. `run` fills `buffer` with this rank's `edges`.
    """

    def __init__(self, shards: Mapping[str, FlatShard], device: torch.device) -> None:
        some_shard = next(iter(shards.values()))
        self._group = some_shard.group
        self._device = device
        ranks = range(self._group.size())
        own_rank = self._group.rank()
        self.inner: dict[str, range] = {}
        self.edges: list[Run] = []
        self.is_needed = False  # by any rank
        self._outgoing: list[list[Run]] = [[] for _ in ranks]  # by rank
        self._starts = {name: shard.span.start for name, shard in shards.items()}
        self._incoming: list[tuple[int, int]] = []  # each part's rank and size, in the order of `buffer`
        for name, shard in shards.items():
            spans = [range(*cuts) for cuts in itertools.pairwise(map(shard.cut, range(len(ranks) + 1)))]
            divisions = [divide(shard.shape, span.start, span.stop) for span in spans]
            self.is_needed |= any(division.edges for division in divisions)
            for outgoing, division in zip(self._outgoing, divisions, strict=True):
                outgoing += [Run(name, part) for edge in division.edges if (part := _shared(edge, spans[own_rank]))]
            self.inner[name] = divisions[own_rank].inner
            for edge in divisions[own_rank].edges:
                self.edges.append(Run(name, edge))
                self._incoming += [(rank, len(part)) for rank in ranks if (part := _shared(edge, spans[rank]))]
        self.buffer = torch.empty(sum(len(edge.span) for edge in self.edges), dtype=some_shard.dtype, device=device)
        self._part_sizes: list[list[int]] = [[] for _ in ranks]  # of the incoming parts, by rank
        for rank, size in self._incoming:
            self._part_sizes[rank].append(size)
        self._receive_sizes = [sum(sizes) for sizes in self._part_sizes]
        self._send_sizes = [sum(len(run.span) for run in runs) for runs in self._outgoing]

    def run(self, local: Mapping[str, torch.Tensor]) -> None:
        """Exchanges the cut bands of this rank's `local` parts. Every rank of the group must call it."""
        if not self.is_needed:
            return
        parts = [self.buffer[:0]]  # since `cat` takes no empty list
        for name, span in itertools.chain(*self._outgoing):
            start = span.start - self._starts[name]
            parts.append(local[name].view(-1)[start : start + len(span)].to(self._device))
        received = torch.empty_like(self.buffer)
        dist.all_to_all_single(received, torch.cat(parts), self._receive_sizes, self._send_sizes, self._group)
        # They have come in the order of the ranks.
        from_ranks = received.split(self._receive_sizes)
        by_rank = [iter(each.split(sizes)) for each, sizes in zip(from_ranks, self._part_sizes, strict=True)]
        if self._incoming:
            torch.cat([next(by_rank[rank]) for rank, _ in self._incoming], out=self.buffer)
