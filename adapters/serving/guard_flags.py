"""A few shared bytes through which workers tell their scheduler about the weights, and it tells them of its work."""

import mmap
import os
import struct

# The offsets in the memory. Each flag is a byte of its own, so that no write needs a lock.
_DIRTY = 0
_MUST_CLEAR = 1
_IDLE = 2
_HOLDS = 3
_UNFILLED = 4
_CHANGED = 5
_PAUSED = 6
_STEPS = 8
_COMMIT = 16
_COUNTER = struct.Struct("Q")
_VERSIONS = struct.Struct("Qq")  # the engine's own count of commits, and the trainer's label
_SIZE = _COMMIT + _VERSIONS.size


def why_not_serve(*, dirty: bool, unfilled: bool) -> str | None:
    if dirty:
        return "its weights are partly written, by a sync that has failed or is under way"
    if unfilled:
        return "it has had no sync since it started on dummy weights, or since a sleep discarded its weights"
    return None


class Marker:
    """The flags. All ranks are marked before any is written, and none commits before all are, so one speaks for all."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SIZE)
        self._bytes = mmap.mmap(descriptor, _SIZE)

    @property
    def why_not_serve(self) -> str | None:
        """Why no request may run on these weights."""
        return why_not_serve(dirty=self.dirty, unfilled=self.unfilled)

    @property
    def dirty(self) -> bool:
        """Whether the weights may be partly written."""
        return bool(self._bytes[_DIRTY])

    def mark(self) -> None:
        """A write begins."""
        self._bytes[_DIRTY] = True
        self._bytes[_CHANGED] = True

    def demand_clearing(self) -> None:
        """No KV block may outlast this write, not even a running request's. No later write takes that back."""
        self._bytes[_MUST_CLEAR] = True

    @property
    def versions(self) -> tuple[int, int]:
        """Of the last commit: the engine's version, which is 0 before the first, and the weight version."""
        return _VERSIONS.unpack_from(self._bytes, _COMMIT)

    def commit(self, version: int, weight_version: int) -> None:
        _VERSIONS.pack_into(self._bytes, _COMMIT, version, weight_version)
        self._bytes[_DIRTY] = False
        self._bytes[_HOLDS] = False
        self.unfilled = False

    @property
    def unfilled(self) -> bool:
        """Whether the weights are noise: the dummy loader's, or what a sleep at level 2 leaves."""
        return bool(self._bytes[_UNFILLED])

    @unfilled.setter
    def unfilled(self, unfilled: bool) -> None:
        self._bytes[_UNFILLED] = unfilled

    @property
    def paused(self) -> bool:
        """Whether someone has paused the scheduler."""
        return bool(self._bytes[_PAUSED])

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._bytes[_PAUSED] = paused

    def take_change(self) -> bool:
        """Whether the weights were written since the last call."""
        return self._take(_CHANGED)

    def take_demand_to_clear(self) -> bool:
        """Whether any write since the last call has demanded that."""
        return self._take(_MUST_CLEAR)

    def _take(self, flag: int) -> bool:
        is_set = bool(self._bytes[flag])
        if is_set:
            self._bytes[flag] = False
        return is_set

    @property
    def idle(self) -> bool:
        """No request and no batch. The scheduler's thread waits for each RPC, so this cannot change during one."""
        return bool(self._bytes[_IDLE])

    @idle.setter
    def idle(self, idle: bool) -> None:
        self._bytes[_IDLE] = idle

    @property
    def holds(self) -> bool:
        """Whether the mark stands in for a pause."""
        return self.dirty and bool(self._bytes[_HOLDS])

    def hold(self) -> None:
        """The write that follows has no pause around it."""
        self._bytes[_HOLDS] = True

    @property
    def steps(self) -> int:
        """How many of the scheduler's steps have run tokens."""
        return int(_COUNTER.unpack_from(self._bytes, _STEPS)[0])

    def count_step(self) -> None:
        _COUNTER.pack_into(self._bytes, _STEPS, self.steps + 1)
