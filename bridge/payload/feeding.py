"""Reading a source whose buffers do not all exist at once; see `Feed`.

Work on such a layout is split into passes: one for each fed buffer, and a last one for the memory that stays.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

import numpy as np
import torch

from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Held, Layout, Memory

T = TypeVar("T")

Pass = int | None  # a fed buffer's index, or None for the other buffers
_FED = 0  # the index under which a pass sees its fed buffer


class Reader(Protocol):
    """Something that reads the trainer's weights once in a sync."""

    def start(self, layout: Layout) -> Iterable[Pass]:
        """Get ready for this layout. Returns the passes that it needs."""

    def read(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        """Do one pass, which may be another reader's. Keep nothing of a fed buffer."""


def read_weights(readers: Collection[Reader], layout: Layout, memory: Memory, pulse: Pulse) -> None:
    """Serve all `readers` with one run of the layout's feed, and then with the other buffers."""
    wanted = {which for reader in readers for which in reader.start(layout) if which is not None}
    if wanted or layout.feed.is_collective:
        for index, tensor in layout.fed(wanted, memory):
            for reader in readers:
                reader.read(index, memory_of(tensor), pulse)
            del tensor  # before the next is made
            pulse()
    for reader in readers:
        reader.read(None, memory, pulse)


def in_passes(layout: Layout, work: Iterable[tuple[Held, T]]) -> dict[Pass, list[tuple[Held, T]]]:
    """Sort work on regions into passes. A fed region has one plane, and comes back as its pass sees it."""
    passes: dict[Pass, list[tuple[Held, T]]] = defaultdict(list)
    for held, task in work:
        if held.data.buffer in layout.feed.buffers:
            passes[held.data.buffer].append((held._replace(data=held.data._replace(buffer=_FED)), task))
        else:
            passes[None].append((held, task))
    return dict(passes)


def memory_of(*buffers: torch.Tensor) -> Memory:
    return Memory(buffers, np.array([buffer.data_ptr() for buffer in buffers], np.int64))


def joined(first: Memory, second: Memory) -> Memory:
    """Both as one, in which the buffers of `second` are counted from the end."""
    return Memory([*first.buffers, *second.buffers], np.append(first.addresses, second.addresses))
