"""One rank's routes. Receivers that want the same pieces share one, and each is prepared once in a sync."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError, SyncError
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.memory import room_on
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.payload.amaxes import Amaxes
from fp8sync.bridge.payload.feeding import Reader, read_weights
from fp8sync.bridge.payload.infinities import FirstReads
from fp8sync.bridge.payload.replicas import Replicas
from fp8sync.bridge.payload.revision import Revision, write_counts
from fp8sync.bridge.payload.route import Route, Twins
from fp8sync.bridge.plan.replicas import ReplicaGroup
from fp8sync.bridge.plan.shared_scales import Pool
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.transport.errors import TransportError

_LEFT_ON_GPU = 8 << 30  # for the batches of an engine that serves on it meanwhile
_SHARE_OF_HOST = 2  # of what is spare there, since other ranks may want it too


class Routes:
    """Set `layout` at the start of each call, and `release` at its end. The flags are as in `Options`."""

    layout: Layout = Layout([], list, torch.device("cpu"))

    def __init__(
        self,
        recipe: Recipe,
        pulse: Pulse,
        *,
        verify: bool,
        delta: bool,
        delta_base_on_host: bool,
        staging_bytes: int | None,
    ) -> None:
        self._staging_bytes = staging_bytes
        self._recipe = recipe
        self._pulse = pulse
        self._verify = verify
        self._delta = delta
        self._delta_base_on_host = delta_base_on_host
        self._by_pieces: weakref.WeakValueDictionary[object, Route] = weakref.WeakValueDictionary()
        self._twins: weakref.WeakValueDictionary[object, Twins] = weakref.WeakValueDictionary()
        self._by_pool: weakref.WeakValueDictionary[Pool, Amaxes] = weakref.WeakValueDictionary()
        self._by_groups: weakref.WeakValueDictionary[object, Replicas] = weakref.WeakValueDictionary()
        self._first_reads: FirstReads = {}

        # These serve one call.
        self._memory: Memory | None = None
        self._revision: Revision | None = None
        self._measured: set[Amaxes] = set()
        self._digested: set[Replicas] = set()
        self._started: set[Route] = set()
        self._prepared: set[Route] = set()
        self._compared: set[Route] = set()  # with the version before
        self._snapshots: dict[Twins, Route] = {}  # the routes whose payloads their twins can send
        self._is_closed = False  # the weights cannot be read again in this call

    def route_for(self, pieces: list[Piece], sharers: int, in_group: bool, amaxes: Amaxes | None) -> Route:
        """The route to one of the `sharers` receivers that this rank sends to."""
        key = tuple(pieces), in_group, amaxes
        route = self._by_pieces.get(key)
        if route is None:
            arguments = pieces, self.layout, self._recipe, buckets.BUCKET_BYTES // sharers, amaxes, self._first_reads
            route = patiently(lambda: Route(*arguments, verify=self._verify), self._pulse)
            route.twins = self._twins.setdefault((key[0], amaxes), route.twins)
            # Links that read at their own pace would keep pushing each other's bucket out of a shared buffer.
            if in_group or not route.is_bucketed or self._delta:
                self._by_pieces[key] = route
        return route

    def amaxes_for(self, pool: Pool) -> Amaxes | None:
        """Engines with the same pool share one."""
        if not pool.size:
            return None
        amaxes = self._by_pool.get(pool)
        if amaxes is None:
            amaxes = self._by_pool[pool] = Amaxes(pool, self.layout.device, self._recipe.compute_dtype)
        return amaxes

    def replicas_for(self, groups: tuple[ReplicaGroup, ...], rank: int) -> Replicas | None:
        """Engines that take the same tensors share one."""
        if not (groups and self._verify):
            return None
        replicas = self._by_groups.get(groups)
        if replicas is None:
            replicas = self._by_groups[groups] = Replicas(groups, rank, self._pulse)
        return replicas

    def measure(self, amaxes: Amaxes) -> None:
        """Find this rank's magnitudes, once in a call."""
        if amaxes in self._measured:
            return
        if self._is_closed:
            raise PeerError("it changed its layout during the sync")
        amaxes.measure(self.layout, self.locate(), self._pulse)
        self._measured.add(amaxes)

    def can_follow(self, layout: Layout) -> bool:
        """Whether another layout of the same regions needs the same buckets.

        Otherwise a route that receivers share could get several, and they would use its one buffer at once.
        """
        return _needs_of_buckets(layout) == _needs_of_buckets(self.layout)

    def forget(self) -> None:
        """The source holds other tensors than before, so equal pieces are no longer equal routes."""
        self._by_pieces.clear()
        self._twins.clear()
        self._by_pool.clear()
        self._by_groups.clear()

    def exchange(self) -> None:
        """Run the source's collectives, which are the first to read the weights in a call."""
        if self.layout.revision:
            self._revision = Revision(self.layout.revision)
        self.layout.exchange()

    def locate(self) -> Memory:
        """The trainer's memory, as it was found in this call."""
        if self._memory is None:
            self._memory = self.layout.locate(self._digest_early)
            self._revision = self._revision or Revision(write_counts(self._memory.buffers))
        return self._memory

    def require_same_revision(self) -> None:
        """Raises if the trainer has stepped since this call began to read its weights."""
        if self._revision:
            self._revision.require_unchanged()

    def _digest_early(self, addresses: np.ndarray, count: int) -> None:
        for route in self._started:
            route.digest_early(self.layout, addresses, count, self._pulse)

    def prepare(self, routes: Iterable[Route], replicas: Iterable[Replicas], *, snapshot: bool = False) -> None:
        """Make the payloads of `routes`, and digest `replicas`. None can follow a `snapshot` or a collective feed.

        `routes` has an entry for each receiver. If there is room for a copy, what several want is quantized once.
        """
        routes = [route for route in routes if route not in self._prepared]
        self._started.update(routes)
        receivers = Counter(route.twins for route in routes)
        firsts = {route.twins: route for route in reversed(routes) if route.twins not in self._snapshots}
        copied = {
            twins: route
            for twins, route in firsts.items()
            if self._reserves_snapshot(route, receivers[twins], is_asked_for=snapshot)
        }
        snapshots = self._snapshots | copied
        own = {route for route in routes if snapshots.get(route.twins, route) is route}
        self._read(own, set(replicas) - self._digested, is_last=snapshot)
        for route in set(routes) - own:
            route.follow(snapshots[route.twins])
        if routes:
            self.layout.require_unchanged()  # from here on, the digests show any change
        self._snapshots = snapshots
        self._prepared.update(routes)

    def _reserves_snapshot(self, route: Route, receivers: int, *, is_asked_for: bool) -> bool:
        if is_asked_for or (self._delta and route.is_bucketed):  # a delta compares whole versions
            route.reserve_snapshot(for_one_call=False)
            return True
        # On a GPU even one receiver gains: the weights are read once, and before the engine is paused.
        gains = receivers > 1 or kernels.uses_triton(self.layout.device)
        if route.is_bucketed and gains and self._has_room_for(route):
            with contextlib.suppress(TransportError):  # another process was quicker
                route.reserve_snapshot(for_one_call=True)
                return True
        return False

    def _read(self, routes: Collection[Route], replicas: Collection[Replicas], *, is_last: bool) -> None:
        """One pass over the weights."""
        readers: list[Reader] = [*replicas, *routes]
        if readers and self._is_closed:
            raise PeerError("it changed its layout during the sync")
        is_last = not self._is_closed and (is_last or self.layout.feed.is_collective)
        self._is_closed |= is_last
        if readers or is_last:
            read_weights(readers, self.layout, self.locate(), self._pulse)
            self._digested.update(replicas)
            for route in routes:
                route.prepare(self._pulse)

    def _has_room_for(self, route: Route) -> bool:
        if self._staging_bytes is not None:
            return route.tiles.stream_bytes <= self._staging_bytes
        room = room_on(self.layout.device)
        spare = room.free - _LEFT_ON_GPU if self.layout.device.type == "cuda" else room.spare // _SHARE_OF_HOST
        return route.tiles.stream_bytes <= spare

    def find_changes(self, routes: Iterable[Route]) -> None:
        """With deltas, compare these prepared routes with the version before, once in a call."""
        for route in set(routes) - self._compared if self._delta else ():
            route.find_changes(self._delta_base_on_host, self._pulse)
            self._compared.add(route)

    def warm_up(self, routes: Iterable[Route]) -> None:
        """While connecting: compile the kernels and make the tables of a first sync, if the weights can be read now."""
        if not kernels.compiles(self.layout.device):
            return
        for route in set(routes) - self._started:
            self._started.add(route)
            # The weights may be offloaded, or not loaded yet. If they still are in a sync, that sync will say so.
            with contextlib.suppress(SyncError):
                patiently(functools.partial(self._warm_up, route), self._pulse)

    def _warm_up(self, route: Route) -> None:
        route.warm_up(self.layout, self.locate())
        if route.amaxes and not self.layout.feed.buffers:
            self.measure(route.amaxes)

    def release(self) -> None:
        """Stop holding the trainer's storage."""
        for route in self._started:
            route.release()
        for replicas in self._digested:
            replicas.release()
        self._memory = self._revision = None
        self._snapshots.clear()
        for done in (self._measured, self._digested, self._started, self._prepared, self._compared):
            done.clear()
        self._is_closed = False


def _needs_of_buckets(layout: Layout) -> object:
    """All that a route's buckets depend on in a layout, besides its regions."""
    transposed = [held.transposed for held in layout.held]
    fed = [bool(layout.fed_buffers(held)) for held in layout.held] if layout.feed.buffers else []
    return transposed, fed, layout.feed.can_be_bucketed, set(layout.feed.merges)
