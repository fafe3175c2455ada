"""Dropping old versions from a store, and what killed publishers have left."""

import contextlib

from fp8sync.adapters.store.records import DamagedError, unseal
from fp8sync.adapters.store.versions import LEASE_SECONDS, Versions, manifest_key, side_by_side
from fp8sync.bridge.heartbeat import Pulse

_ORPHAN_SECONDS = 3600  # until then, an object that no manifest names may be a version's that is being written


def drop_old(versions: Versions, keep: int, pulse: Pulse) -> None:
    """Keep the newest `keep` versions, those that are being read, and all that they build on."""
    storage = versions.storage
    numbers = versions.numbers()
    now = max((stat.modified for stat in versions.listed.values()), default=0.0)
    kept = {*numbers[-keep:], *_leased(versions, now)}
    readable = list(versions.readable(reversed(numbers)))
    for version in readable:
        if version.number in kept and version.base is not None:
            kept.add(version.base)
    # The newest goes first, so that none is ever listed without its base.
    for number in sorted(set(numbers) - kept, reverse=True):
        storage.delete(manifest_key(number))
        pulse()

    named = {blob.key for version in readable for blob in version.blobs}
    needed = {blob.key for version in readable if version.number in kept for blob in version.blobs}
    orphans = {key for key, stat in storage.list("objects").items() if now - stat.modified > _ORPHAN_SECONDS}
    side_by_side(storage.delete, (named | orphans) - needed, lambda _: pulse())


def _leased(versions: Versions, now: float) -> set[int]:
    """Also deletes the leases that have run out."""
    numbers = set()
    for key, stat in versions.storage.list("leases").items():
        if now - stat.modified > LEASE_SECONDS:
            versions.storage.delete(key)
            continue
        with contextlib.suppress(FileNotFoundError, DamagedError):
            numbers.add(unseal(key, versions.storage.get(key), int))
    return numbers
