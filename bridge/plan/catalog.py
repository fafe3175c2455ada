"""What the trainer offers: each region once, with the rank that sends it."""

import fnmatch
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.formats import SAFE_CUT, Box, Grid, Region, TensorSpec

MAX_TENSORS = 1 << 20
MAX_SHARES = 1 << 22
MAX_TOTAL_BYTES = 2 << 40
MAX_NAME_LENGTH = 1024
_SHARES_PER_REPLICA = 16  # no share outweighs this fraction of a replica's fair load, where blocks allow


class Share(msgspec.Struct, frozen=True, array_like=True):
    """A rectangle of a tensor, the ranks that hold it, and the one of them that sends it by default."""

    box: Box
    grid: Grid
    holders: int  # an index into Catalog.groups
    sender: int


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A tensor, and the shares in which the trainer holds it."""

    spec: TensorSpec
    shares: list[Share]


class Catalog(msgspec.Struct, frozen=True):
    """All that the trainer offers. Every receiver plans from the same one."""

    entries: list[Entry]
    groups: list[tuple[int, ...]]  # sets of ranks that hold the same bytes

    def validate(self, senders: int) -> None:
        """Refuse a peer's catalog that is inconsistent or over a limit."""
        specs = [entry.spec for entry in self.entries]
        names = [tensor.name for spec in specs for tensor in spec.file_tensors]
        names += [spec.name for spec in specs if spec.spelling and spec.spelling[0].suffix]
        longest_name = max(map(len, names), default=0)
        _require_at_most(MAX_TENSORS, len(specs), "tensors")
        _require_at_most(MAX_SHARES, sum(len(entry.shares) for entry in self.entries), "regions")
        _require_at_most(MAX_TOTAL_BYTES, sum(spec.nbytes for spec in specs), "bytes")
        _require_at_most(MAX_NAME_LENGTH, longest_name, "characters in a name")

        if len(set(names)) != len(names):
            raise RefusedError("the sender offers two tensors under one name")
        if any(not 0 <= rank < senders for group in self.groups for rank in group):
            raise RefusedError("the offer names a rank that does not exist")
        for entry in self.entries:
            whole = entry.spec.box
            for share in entry.shares:
                is_sound = (
                    share.box.overlap(whole) == share.box
                    and all(0 <= offset < SAFE_CUT for offset in share.grid)
                    and not Region(entry.spec, share.box, share.grid).splits_a_block
                    and 0 <= share.holders < len(self.groups)
                    and 0 <= share.sender < senders
                )
                if not is_sound:
                    raise RefusedError(f"the offer of {entry.spec.name} is malformed")


def _require_at_most(limit: int, amount: int, what: str) -> None:
    if amount > limit:
        raise RefusedError(f"the sender offers {amount:,} {what}; the limit is {limit:,}")


def build_catalog(manifests: Sequence[Sequence[Region]]) -> Catalog:
    """Merge the regions of all trainer ranks, and deal out those with replicas so that ranks send equal bytes."""
    specs, regions_by_group = _merge(manifests)
    entries = {name: Entry(spec, []) for name, spec in specs.items()}
    loads = [0] * len(manifests)  # the bytes that each rank sends so far
    groups = sorted(regions_by_group, key=len)  # the ranks with least choice are loaded first
    for index, group in enumerate(groups):
        # The largest portion that is left goes to the rank with the least load.
        queue = [(loads[rank], rank) for rank in group]
        heapq.heapify(queue)
        portions = _portions(regions_by_group[group], len(group))
        for size, region, box in sorted(portions, key=lambda portion: -portion.nbytes):
            _, rank = queue[0]
            loads[rank] += size
            heapq.heapreplace(queue, (loads[rank], rank))
            entries[region.spec.name].shares.append(Share(box, region.grid, index, rank))
    return Catalog(list(entries.values()), groups)


def _merge(manifests: Sequence[Sequence[Region]]) -> tuple[dict[str, TensorSpec], dict[tuple[int, ...], list[Region]]]:
    """The tensors by name, and each distinct region under the group of ranks that hold it."""
    specs: dict[str, TensorSpec] = {}
    holders: dict[tuple[str, Box, Grid], list[int]] = defaultdict(list)
    for rank, regions in enumerate(manifests):
        for region in regions:
            spec = region.spec
            known = specs.setdefault(spec.name, spec)
            if known != spec:
                raise InputError(
                    f"trainer ranks disagree on {spec.name}: "
                    f"{list(known.shape)} {known.format} against {list(spec.shape)} {spec.format}"
                )
            if region.splits_a_block:
                raise InputError(
                    f"trainer rank {rank} holds {spec.name} {region.box}, which splits {spec.format} blocks"
                )
            if region.box.rows and region.box.cols:
                ranks = holders[spec.name, region.box, region.grid]
                if not ranks or ranks[-1] != rank:  # a rank may list one region twice
                    ranks.append(rank)
    regions_by_group: dict[tuple[int, ...], list[Region]] = defaultdict(list)
    for (name, box, grid), ranks in holders.items():
        regions_by_group[tuple(ranks)].append(Region(specs[name], box, grid))
    return specs, regions_by_group


def without(catalog: Catalog, patterns: Sequence[str]) -> tuple[Catalog, list[str]]:
    """`catalog` less the tensors that match one of the globs in `patterns`, and the names of those."""
    names = [entry.spec.name for entry in catalog.entries]
    removed: dict[str, None] = {}
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise InputError(f"leave_out names {pattern!r}, which matches none of the source's tensors")
        removed |= dict.fromkeys(matches)
    entries = [entry for entry in catalog.entries if entry.spec.name not in removed]
    return Catalog(entries, catalog.groups), list(removed)


class _Portion(NamedTuple):
    """The rectangle `box` of a region, which one rank will send."""

    nbytes: int
    region: Region
    box: Box


def _portions(regions: list[Region], replicas: int) -> Iterator[_Portion]:
    """Cut large regions between blocks, so that they can be dealt out evenly."""
    sizes = [region.nbytes for region in regions]
    largest = max(1, sum(sizes) // (replicas * _SHARES_PER_REPLICA))
    for region, size in zip(regions, sizes, strict=True):
        box = region.box
        if replicas == 1 or size <= largest:
            yield _Portion(size, region, box)
            continue
        rows_that_fit = box.rows * largest // size
        step = max(1, rows_that_fit // SAFE_CUT) * SAFE_CUT
        # The cuts follow the region's own grid, so that no block is split between two senders.
        grid_row, _ = region.grid
        first_block = box.top - (box.top - grid_row) % SAFE_CUT
        for top in range(first_block, box.bottom, step):
            part = Box(max(top, box.top), box.left, min(top + step, box.bottom), box.right)
            yield _Portion(region.spec.bytes_of(part, region.grid), region, part)
