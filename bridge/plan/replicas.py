"""Which rectangles several trainer ranks hold, so that their copies can be compared."""

from collections import defaultdict
from collections.abc import Collection

import msgspec

from fp8sync.bridge.formats import Box
from fp8sync.bridge.plan.catalog import Catalog


class ReplicaGroup(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """Trainer ranks, and the rectangles of tensors that each of them holds."""

    ranks: tuple[int, ...]
    shares: tuple[tuple[str, Box], ...]


def replica_groups(catalog: Catalog, left_out: Collection[str] = ()) -> tuple[ReplicaGroup, ...]:
    """All that more than one rank offers, but for the tensors that are `left_out`."""
    shares: dict[int, list[tuple[str, Box]]] = defaultdict(list)
    for entry in catalog.entries:
        if entry.spec.name in left_out:
            continue
        for share in entry.shares:
            if len(catalog.groups[share.holders]) > 1:
                shares[share.holders].append((entry.spec.name, share.box))
    return tuple(ReplicaGroup(catalog.groups[holders], tuple(each)) for holders, each in shares.items())
