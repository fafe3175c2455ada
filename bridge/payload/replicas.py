"""Comparing the copies of ranks that offer the same tensor. They share its sending, so unequal ones would be mixed."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, RefusedError, some
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout, Memory, bytes_held
from fp8sync.bridge.payload.feeding import Pass, in_passes
from fp8sync.bridge.plan.replicas import ReplicaGroup
from fp8sync.bridge.protocol.votes import Votes

_Vote = dict[int, bytes]  # by group; empty from a rank that could not read its weights


class Replicas:
    """Digests this rank's shares in `groups`. In each sync it is a `Reader`; then `compare`, and `release`.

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
        self._passes: dict[Pass, tuple[Tiles, np.ndarray]] = {}  # planes, and the number of each one's share
        self._is_read = False

    def _attach(self, layout: Layout) -> None:
        by_name = defaultdict(list)
        for held in layout.held:
            by_name[held.spec.name].append(held)
        self._scalings = np.zeros_like(self._digests)
        factors: dict[int, tuple[Held, int]] = {}  # by buffer; each counts with the first share that it updates
        planes = []  # data and scales may lie in different fed buffers, which come at different times
        for number, (name, box) in enumerate(share for group in self._spans for share in self._groups[group].shares):
            held = next(held for held in by_name[name] if held.box.overlap(box) == box)
            source, update = layout.unmerged(held.part(box))
            planes += [(plane, number) for plane in source.by_plane()]
            if update:  # equal bases and updates give equal sums
                self._scalings[number] = np.float64(update.scaling).view(np.uint64)
                for factor in update.left, update.right:
                    factors.setdefault(factor.buffer, (bytes_held(name, factor.buffer, factor.nbytes), number))
        self._passes = {
            which: (Tiles([plane for plane, _ in work], layout.device), np.array([number for _, number in work]))
            for which, work in in_passes(layout, [*planes, *factors.values()]).items()
        }
        self._layout = layout

    def start(self, layout: Layout) -> Iterable[Pass]:
        if layout is not self._layout:
            patiently(lambda: self._attach(layout), self._pulse)
        self._digests[:] = self._scalings
        return self._passes

    def read(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        if which in self._passes:
            tiles, shares = self._passes[which]
            np.add.at(self._digests, shares, kernels.digest(tiles, tiles.bind(memory.addresses), pulse=pulse).sums)
        self._is_read = which is None  # the last pass

    async def compare(self, team: Votes, label: str) -> Failure | None:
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
