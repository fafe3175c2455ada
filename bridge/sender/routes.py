"""One rank's routes. Receivers that want the same pieces share one, and each is prepared once in a sync."""

import weakref
from collections.abc import Iterable

import numpy as np
import torch

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender.connection import Outlet
from fp8sync.bridge.sender.route import Route, feed


class Routes:
    """Set `layout` at the start of each call, and `release` at its end."""

    layout: Layout = Layout([], list, torch.device("cpu"))

    def __init__(self, options: Options, recipe: Recipe, pulse: Pulse) -> None:
        self._options = options
        self._recipe = recipe
        self._pulse = pulse
        self._by_pieces: weakref.WeakValueDictionary[tuple[Piece, ...], Route] = weakref.WeakValueDictionary()
        self._memory: Memory | None = None
        self._started: set[Route] = set()
        self._prepared: set[Route] = set()
        self._compared: set[Route] = set()  # with the version before
        self._is_closed = False  # the weights cannot be read again in this call

    def route_for(self, pieces: list[Piece]) -> Route:
        key = tuple(pieces)
        route = self._by_pieces.get(key)
        if route is None:
            route = self._by_pieces[key] = patiently(lambda: Route(key, self.layout, *self._recipe), self._pulse)
        return route

    def forget(self) -> None:
        """The source holds other tensors than before, so equal pieces are no longer equal routes."""
        self._by_pieces.clear()

    def locate(self) -> Memory:
        """The trainer's memory, as it was found in this call."""
        if self._memory is None:
            self._memory = self.layout.locate(self._digest_early)
        return self._memory

    def _digest_early(self, addresses: np.ndarray, count: int) -> None:
        if self._options.verify:
            for route in self._started:
                route.digest_early(self.layout, addresses, count, self._pulse)

    def prepare(self, outlets: Iterable[Outlet], *, snapshot: bool = False) -> None:
        """Make the routes of `outlets` ready to send. After a `snapshot` or a collective feed, no other can be."""
        outlets = list(outlets)
        routes = {outlet.route for outlet in outlets} - self._prepared
        if routes and self._is_closed:
            raise PeerError("it changed its layout during the sync")
        self._started |= routes
        is_last = not self._is_closed and (snapshot or self.layout.feed.is_collective)
        self._is_closed |= is_last
        if routes or is_last:
            memory = self.locate()
            feed(routes, self.layout, self._pulse)
            for route in routes:
                route.prepare(self.layout, memory, verify=self._options.verify, snapshot=snapshot, pulse=self._pulse)
            self.layout.require_unchanged()  # from here on, the digests show any change
        self._prepared |= routes
        if self._options.delta:
            for route in {outlet.route for outlet in outlets if outlet.link.takes_patches} - self._compared:
                route.find_changes(self._options.delta_base_on_host, self._pulse)
                self._compared.add(route)

    def release(self) -> None:
        """Stop holding the trainer's storage."""
        for route in self._started:
            route.release()
        self._memory = None
        self._started, self._prepared, self._compared = set(), set(), set()
        self._is_closed = False
