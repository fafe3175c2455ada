"""One rank's routes. Receivers that want the same pieces share one, and each is prepared once in a sync."""

import contextlib
import functools
import weakref
from collections.abc import Iterable

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError, SyncError
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.base import Cargo
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.replicas import ReplicaGroup
from fp8sync.bridge.plan.shared_scales import Pool
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender import bands
from fp8sync.bridge.sender.amaxes import Amaxes
from fp8sync.bridge.sender.connection import Outlet
from fp8sync.bridge.sender.infinities import FirstReads
from fp8sync.bridge.sender.replicas import Replicas
from fp8sync.bridge.sender.revision import Revision, write_counts
from fp8sync.bridge.sender.route import FeedReader, Route, feed


class Routes:
    """Set `layout` at the start of each call, and `release` at its end."""

    layout: Layout = Layout([], list, torch.device("cpu"))

    def __init__(self, options: Options, recipe: Recipe, pulse: Pulse) -> None:
        self._options = options
        self._recipe = recipe
        self._pulse = pulse
        self._by_pieces: weakref.WeakValueDictionary[object, Route] = weakref.WeakValueDictionary()
        self._by_pool: weakref.WeakValueDictionary[Pool, Amaxes] = weakref.WeakValueDictionary()
        self._by_groups: weakref.WeakValueDictionary[object, Replicas] = weakref.WeakValueDictionary()
        self._first_reads: FirstReads = {}
        self._memory: Memory | None = None
        self._revision: Revision | None = None
        self._measured: set[Amaxes] = set()
        self._digested: set[Replicas] = set()
        self._started: set[Route] = set()
        self._prepared: set[Route] = set()
        self._compared: set[Route] = set()  # with the version before
        self._is_closed = False  # the weights cannot be read again in this call

    def route_for(self, pieces: list[Piece], sharers: int, in_cohort: bool, amaxes: Amaxes | None) -> Route:
        """The route of one of this rank's `sharers` outlets."""
        key = tuple(pieces), in_cohort, amaxes
        route = self._by_pieces.get(key)
        if route is None:
            window = bands.WINDOW_BYTES // sharers
            make = functools.partial(
                Route,
                pieces,
                self.layout,
                *self._recipe,
                window_bytes=window,
                amaxes=amaxes,
                first_reads=self._first_reads,
            )
            route = patiently(make, self._pulse)
            # Links that read at their own pace would keep pushing each other's band out of a shared window.
            if in_cohort or not route.is_banded or self._options.delta:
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
        if not (groups and self._options.verify):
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
        """Whether another layout of the same regions needs the same bands.

        Otherwise a route that receivers share could get several, and they would use its one window at once.
        """
        return _needs_of_bands(layout) == _needs_of_bands(self.layout)

    def forget(self) -> None:
        """The source holds other tensors than before, so equal pieces are no longer equal routes."""
        self._by_pieces.clear()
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
        if self._options.verify:
            for route in self._started:
                route.digest_early(self.layout, addresses, count, self._pulse)

    def prepare(self, outlets: Iterable[Outlet], replicas: Iterable[Replicas], *, snapshot: bool = False) -> None:
        """Make the routes of `outlets` ready to send, and digest `replicas`.

        After a `snapshot` or a collective feed, no others can be.
        """
        outlets = list(outlets)
        routes = {outlet.route for outlet in outlets} - self._prepared
        unread = set(replicas) - self._digested
        readers: list[FeedReader] = [*routes, *unread]
        if readers and self._is_closed:
            raise PeerError("it changed its layout during the sync")
        self._started |= routes
        is_last = not self._is_closed and (snapshot or self.layout.feed.is_collective)
        self._is_closed |= is_last
        if readers or is_last:
            memory = self.locate()
            feed(readers, self.layout, memory, self._pulse)
            for each in unread:
                each.read(memory)
            self._digested |= unread
            for route in routes:
                # A delta compares whole versions.
                is_copied = snapshot or (self._options.delta and route.is_banded)
                route.prepare(self.layout, memory, verify=self._options.verify, snapshot=is_copied, pulse=self._pulse)
            self.layout.require_unchanged()  # from here on, the digests show any change
        self._prepared |= routes
        if self._options.delta:
            for route in {outlet.route for outlet in outlets if outlet.link.takes_patches} - self._compared:
                route.find_changes(self._options.delta_base_on_host, self._pulse)
                self._compared.add(route)

    def rehearse(self, outlets: Iterable[Outlet]) -> None:
        """While connecting: compile the kernels and make the tables of a first sync, if the weights can be read now."""
        if not kernels.compiles(self.layout.device):
            return
        for route in {outlet.route for outlet in outlets} - self._started:
            self._started.add(route)
            # The weights may be offloaded, or not loaded yet. If they still are in a sync, that sync will say so.
            with contextlib.suppress(SyncError):
                patiently(functools.partial(self._rehearse, route), self._pulse)

    def _rehearse(self, route: Route) -> None:
        route.rehearse(self.layout, self.locate(), verify=self._options.verify)
        self._prepared.add(route)
        if route.amaxes and not self.layout.feed.buffers:
            self.measure(route.amaxes)

    def cargo_if_prepared(self, route: Route) -> Cargo | None:
        return route.cargo() if route in self._prepared else None

    def release(self) -> None:
        """Stop holding the trainer's storage."""
        for route in self._started:
            route.release()
        for replicas in self._digested:
            replicas.release()
        self._memory = self._revision = None
        for done in (self._measured, self._digested, self._started, self._prepared, self._compared):
            done.clear()
        self._is_closed = False


def _needs_of_bands(layout: Layout) -> object:
    """All that a route's bands depend on in a layout, besides its regions."""
    transposed = [held.transposed for held in layout.held]
    fed = [bool(layout.fed_buffers(held)) for held in layout.held] if layout.feed.buffers else []
    return transposed, fed, layout.feed.can_be_banded
