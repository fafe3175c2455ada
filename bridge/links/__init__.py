"""How a route's tiles travel. Each link has a file of its name, and one entry in `KINDS`."""

from collections.abc import Mapping
from typing import NamedTuple

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.links import cuda_ipc, forward, local, nccl, shm, tcp
from fp8sync.bridge.links.base import LinkKind, Pair

KINDS: dict[str, LinkKind] = {
    kind.name: kind
    for kind in (
        local.Local(),
        cuda_ipc.CudaIpc(),
        shm.SharedMemory(),
        nccl.Nccl(),
        forward.NcclForward(),
        tcp.Tcp(),
    )
}
LINKS = tuple(KINDS)


class LinkChoice(NamedTuple):
    link: LinkKind
    notes: list[str]  # why a faster link was passed over


def named(name: object) -> LinkKind:
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(f"link must be one of {', '.join(KINDS)}, not {name!r}")
    return KINDS[name]


def choose(pair: Pair, forced: str | None, failed: Mapping[str, str]) -> LinkChoice:
    """The fastest link that works between the two, or `forced`. `failed` has those that were tried, with the error."""
    usable = [kind for kind in KINDS.values() if kind.usable(pair)]
    if forced is not None:
        link = named(forced)
        if link not in usable:
            names = ", ".join(kind.name for kind in usable)
            raise InputError(f"the {forced} link cannot join these two processes; these can: {names}")
        if fault := link.fault(pair):
            raise InputError(f"the {forced} link cannot work: {fault}")
        return LinkChoice(link, [])
    preferences = {kind: rank for kind in usable if (rank := kind.preference(pair)) is not None}
    notes: list[str] = []
    for kind in sorted(preferences, key=preferences.__getitem__):
        fault = failed.get(kind.name) or kind.fault(pair)
        if fault is None:
            return LinkChoice(kind, notes)
        notes.append(f"the {kind.name} link cannot work, so a slower one is used: {fault}")
    raise InputError("; ".join(notes))
