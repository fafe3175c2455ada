"""Scales that span whole rows or matrices, and so several pieces: of one tensor, or of tensors that are fused.

Where senders quantize, they first pool the largest magnitudes under such a scale. Where they send quantized bytes as
they are, their scales must be equal.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import WHOLE, Box, Format, Region, TensorSpec
from fp8sync.bridge.plan.catalog import Catalog
from fp8sync.bridge.plan.planner import Move, Plan, Problem, Way, can_be_made

AS_THEY_ARE = (Way.EXACT, Way.WIDEN_SCALES, Way.INVERT_SCALE)


class Sharing(msgspec.Struct, frozen=True, array_like=True):
    """A tensor's format in the engine, and the first of the tensors with which it shares its scale, perhaps itself."""

    format: Format
    leader: str


def shared_cells(spec: TensorSpec, box: Box) -> Box:
    """The shared scales that `box` lies under, as a rectangle of their plane."""
    assert spec.format.shared_plane is not None
    return spec.cells(box)[spec.format.shared_plane]


def cell_numbers(spec: TensorSpec, box: Box) -> range:
    """The same, counted row by row. `box` lies within one matrix, unless the plane is one column."""
    cells = shared_cells(spec, box)
    across = shared_cells(spec, spec.box).cols
    return range(cells.top * across + cells.left, (cells.bottom - 1) * across + cells.right)


def sharing_of(specs: Iterable[TensorSpec], fused: Iterable[Sequence[str]]) -> dict[str, Sharing]:
    """By name, for those of an engine's `specs` that have a shared scale. `fused` is as in `Layout`."""
    by_name = {spec.name: spec for spec in specs if spec.format.shared_plane is not None}
    leaders: dict[str, str] = {}
    for group in fused:
        members = sorted(name for name in group if name in by_name and by_name[name].format.planes[-1].spans_a_matrix)
        if len({(by_name[name].format, by_name[name].shape[:-2]) for name in members}) > 1:
            raise RefusedError(f"{some(members)} share a scale, but differ in their format or their number of matrices")
        for name in members:
            if leaders.setdefault(name, members[0]) != members[0]:
                raise RefusedError(f"{name} shares its scale with both {leaders[name]} and {members[0]}")
    return {name: Sharing(spec.format, leaders.get(name, name)) for name, spec in by_name.items()}


def settle(plan: Plan, regions: Sequence[Region], sharing: Mapping[str, Sharing], *, regrid: bool) -> set[str]:
    """Make the moves under each shared scale take one way. Returns the tensors whose scales must be compared.

    With `regrid`, those are requantized instead.
    """
    groups: dict[str, list[int]] = defaultdict(list)  # indices of moves, by leader
    for index, move in enumerate(plan.moves):
        if shared := sharing.get(move.piece.spec.name):
            groups[shared.leader].append(index)
    compared: set[str] = set()
    for indices in groups.values():
        moves = [plan.moves[index] for index in indices]
        names = list(dict.fromkeys(move.piece.spec.name for move in moves))
        ways = {move.way for move in moves}
        if ways == {Way.QUANTIZE_AT_SOURCE}:
            continue
        is_as_it_is = len(ways) == 1 and ways <= set(AS_THEY_ARE)
        if is_as_it_is and not _overlap(moves):
            continue
        if regrid and can_be_made(regions[moves[0].target].spec.format):
            for index in indices:
                plan.moves[index] = plan.moves[index]._replace(way=Way.REGRID)
        elif is_as_it_is:
            compared.update(names)
        else:
            reason = f"the receiver has one scale for {some(names)}, which the trainer stores in different formats"
            plan.problems.append(Problem(names[0], f"{reason}; regrid=True requantizes such tensors"))
    return compared


def _overlap(moves: Sequence[Move]) -> bool:
    """Whether two of the pieces lie under one scale."""
    spans = [cell_numbers(move.piece.spec, move.piece.box) for move in moves]
    end = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start < end:
            return True
        end = span.stop
    return False


class Pooled(msgspec.Struct, frozen=True, array_like=True):
    """Where a tensor's magnitudes start in the pool. Fused tensors start at the same place."""

    name: str
    format: Format
    start: int


class Pool(msgspec.Struct, frozen=True, cache_hash=True):
    """The layout of one vector that holds the largest magnitude under each shared scale that senders quantize with."""

    tensors: tuple[Pooled, ...] = ()
    size: int = 0
    exchanged: int = 0  # so many, from the first on, depend on the values of several ranks


class _Group(NamedTuple):
    size: int
    is_exchanged: bool
    members: list[tuple[str, Format]]


def pool_for(catalog: Catalog, sharing: Mapping[str, Sharing]) -> Pool:
    """The pool for the tensors in `sharing`."""
    groups: dict[str, _Group] = {}
    for entry in catalog.entries if sharing else ():
        if (shared := sharing.get(entry.spec.name)) is None:
            continue
        spec = TensorSpec(entry.spec.name, entry.spec.shape, shared.format)
        size = len(cell_numbers(spec, spec.box))
        # A scale for each row is many numbers, and most often a rank holds whole rows.
        has_whole_rows = shared.format.planes[-1].block == (1, WHOLE) and all(
            share.box.cols == spec.box.cols for share in entry.shares
        )
        group = groups.setdefault(shared.leader, _Group(size, not has_whole_rows, []))
        if group.size != size:
            raise RefusedError(f"{spec.name} cannot share its scale with {shared.leader}")
        group.members.append((spec.name, shared.format))
    tensors: list[Pooled] = []
    size = 0
    for group in sorted(groups.values(), key=lambda group: not group.is_exchanged):
        tensors += [Pooled(name, format, size) for name, format in group.members]
        size += group.size
    return Pool(tuple(tensors), size, sum(group.size for group in groups.values() if group.is_exchanged))
