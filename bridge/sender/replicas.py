"""Comparing the copies of ranks that offer the same tensor. They share its sending, so unequal ones would be mixed."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, RefusedError, some
from fp8sync.bridge.formats import Format, TensorSpec
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout, Memory, Plane
from fp8sync.bridge.plan.replicas import ReplicaGroup
from fp8sync.bridge.sender import fed
from fp8sync.bridge.sender.agreement import Team

_BYTES = Format("uint8")
_Vote = dict[int, bytes]  # by group; empty from a rank that could not read its weights


class _Pass(NamedTuple):
    """The planes that are in memory at one time."""

    tiles: Tiles
    shares: np.ndarray  # for each plane, the number of its share


class Replicas:
    """One rank's digests of its shares in `groups`. In each sync, `feed` it, `read`, `compare`, and `release`.

    It costs one read of those shares, and one vote of a few bytes.
    """

    def __init__(self, groups: Sequence[ReplicaGroup], rank: int, pulse: Pulse) -> None:
        self._groups = groups
        self._pulse = pulse
        self._spans: dict[int, slice] = {}  # by group of this rank: its shares, in one numbering for all
        count = 0
        for number, group in enumerate(groups):
            if rank in group.ranks:
                self._spans[number] = slice(count, count + len(group.shares))
                count += len(group.shares)
        self._digests = np.zeros(count, np.uint64)
        self._layout: Layout | None = None
        self._passes: dict[int | None, _Pass] = {}  # by fed buffer
        self._is_read = False

    def _attach(self, layout: Layout) -> None:
        by_name = defaultdict(list)
        for held in layout.held:
            by_name[held.spec.name].append(held)
        planes: dict[int | None, list[Held]] = defaultdict(list)
        numbers: dict[int | None, list[int]] = defaultdict(list)
        for number, (name, box) in enumerate(share for group in self._spans for share in self._groups[group].shares):
            held = next(held for held in by_name[name] if held.box.overlap(box) == box)
            # Data and scales may lie in different fed buffers, which come at different times.
            for plane in held.part(box).planes():
                buffer = plane.place.buffer if plane.place.buffer in layout.feed.buffers else None
                planes[buffer].append(_as_bytes(plane) if buffer is None else fed.alone(_as_bytes(plane)))
                numbers[buffer].append(number)
        self._passes = {key: _Pass(Tiles(planes[key], layout.device), np.array(numbers[key])) for key in planes}
        self._layout = layout

    def fed_buffers(self, layout: Layout) -> Collection[int]:
        """Start a sync. Returns the buffers of the layout's feed that must be given to `take`."""
        if layout is not self._layout:
            patiently(lambda: self._attach(layout), self._pulse)
        self._digests[:] = 0
        return [index for index in self._passes if index is not None]

    def take(self, index: int, tensor: torch.Tensor, pulse: Pulse) -> None:
        self._digest(index, fed.memory_of(tensor))

    def read(self, memory: Memory) -> None:
        """Digest the shares that are not fed."""
        self._digest(None, memory)
        self._is_read = True

    def _digest(self, fed_buffer: int | None, memory: Memory) -> None:
        if fed_buffer in self._passes:
            tiles, shares = self._passes[fed_buffer]
            np.add.at(
                self._digests, shares, kernels.digest(tiles, tiles.bind(memory.addresses), pulse=self._pulse).sums
            )

    async def compare(self, team: Team, label: str) -> Failure | None:
        """All ranks call it, and get the same refusal. A rank that could not `read` has a failure of its own."""
        digests = {group: self._digests[span].tobytes() for group, span in self._spans.items() if self._is_read}
        hashes = {group: hashlib.sha256(each).digest() for group, each in digests.items()}
        topic = f"replicas {label}"
        unequal: list[int] = await team.agree(topic, hashes, _Vote, self._unequal_groups, list[int])
        if not unequal:
            return None
        vote = {group: digests[group] for group in unequal if group in digests}
        failure: Failure = await team.agree(topic, vote, _Vote, self._refusal, Failure)
        return failure

    def release(self) -> None:
        """The next sync needs digests of its own."""
        self._is_read = False

    async def _unequal_groups(self, votes: list[_Vote]) -> list[int]:
        return [
            number
            for number, group in enumerate(self._groups)
            if len({votes[rank][number] for rank in group.ranks if number in votes[rank]}) > 1
        ]

    async def _refusal(self, votes: list[_Vote]) -> Failure:
        lines: dict[str, str] = {}  # by tensor
        for number, group in enumerate(self._groups):
            digests = {r: np.frombuffer(votes[r][number], np.uint64) for r in group.ranks if number in votes[r]}
            first = min(digests, default=0)
            for rank, its_own in digests.items():
                for share in np.flatnonzero(its_own != digests[first]):
                    name, _ = group.shares[share]
                    lines.setdefault(name, f"{name} (ranks {first} and {rank})")
        error = RefusedError(
            f"trainer ranks hold different values of {some(list(lines.values()))}. Replicas must be equal: broadcast "
            "them from one rank, or offer shards as shards. leave_out skips a tensor that the engine does not need"
        )
        return Failure.of(error)


def _as_bytes(plane: Plane) -> Held:
    spec = TensorSpec("replica", (plane.rows, plane.width), _BYTES)
    return Held(spec, spec.box, plane.place)
