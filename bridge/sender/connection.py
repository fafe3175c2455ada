"""One trainer rank's connection to one engine: its channels, routes and links."""

from collections.abc import Sequence

import torch

from fp8sync.bridge import links
from fp8sync.bridge.errors import SyncError
from fp8sync.bridge.links.base import Budget
from fp8sync.bridge.links.group import SharedBuffer
from fp8sync.bridge.options import Options
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.outlet import Outlet
from fp8sync.bridge.sender.records import Wiring
from fp8sync.bridge.sender.ties import Ties
from fp8sync.transport import files
from fp8sync.transport.errors import TransportError


def dial(addresses: Sequence[str], secret: str | None, options: Options, peers: list[Peer]) -> None:
    """Open a channel to each address, and append it to `peers`, whose owner closes it also after an error."""
    files.require_room_for(len(addresses))
    for address in addresses:
        peers.append(Peer(address, options.network.with_secret(secret), options.timeout))


class Connection:
    """Holds this rank's outlets to one engine, for one session. It is that engine's `Member` in a group.

    The first rank uses its session's `peers`. The others open their own, to the receivers that they serve.
    """

    def __init__(self, wiring: Wiring, rank: int, peers: Sequence[Peer], routes: Routes, options: Options) -> None:
        self.wiring = wiring
        self.session = wiring.session
        self.endpoints = wiring.endpoints
        self.links = wiring.links  # of all trainer ranks
        # Engines that need NCCL share one update, so that no two exchanges run side by side.
        self.in_group = any(links.named(name).group for name in self.links)
        self.amaxes = routes.amaxes_for(wiring.pool)  # None if nothing is quantized with a shared scale
        self.replicas = routes.replicas_for(wiring.replicated, rank)  # None if there are none to compare
        self.peers = dict(enumerate(peers))  # by the receiver's index, as are the routes
        self.routes: dict[int, Route] = {}
        self.outlets: list[Outlet] = []
        self.is_joined = False
        self._rank = rank
        self._all_routes = routes
        self._options = options
        self._own_peers: list[Peer] = []
        self._ties: Ties | None = None
        self._is_lost = False

    async def join(self, engines: int) -> None:
        """Ask each receiver what it wants from this rank. The rank's buffers are split among `engines` engines."""
        options = self._options
        served = {index: end for index, end in enumerate(self.endpoints) if self._rank in end.links}
        if self._rank:
            dial([endpoint.address for endpoint in served.values()], self.wiring.secret, options, self._own_peers)
            self.peers = dict(zip(served, self._own_peers, strict=True))
        answers = await gather(self.peers[index].ask(m.Join(self.session, self._rank)) for index in served)
        sharers = engines * len(served)
        for (index, endpoint), wanted in zip(served.items(), answers, strict=True):
            link = links.named(endpoint.links[self._rank])
            kept = min(options.kept_staging_bytes // sharers, wanted.window)
            budget = Budget(kept, sharers if options.staging_bytes is None else None)
            self.routes[index] = self._all_routes.route_for(wanted.pieces, sharers, link.ends is None, self.amaxes)
            self.outlets.append(
                Outlet(self.peers[index], endpoint, self.wiring.secret, link, self.routes[index], budget)
            )
        self.is_joined = True

    def dial(self, index: int) -> Peer:
        dial([self.endpoints[index].address], self.wiring.secret, self._options, self._own_peers)
        return self._own_peers[-1]

    def share(self, link: str, nbytes: int, device: torch.device) -> SharedBuffer:
        return links.named(link).share(nbytes, device)

    def check_ties(self) -> None:
        if not self.wiring.ties:
            return
        layout = self._all_routes.layout
        if self._ties is None or self._ties.layout is not layout:
            self._ties = Ties(self.wiring.ties, layout)
        self._ties.check(self._all_routes.locate())

    def is_sound(self) -> bool:
        """Whether the session has outlasted the time since the last call."""
        try:
            for peer in {*self.peers.values(), *self._own_peers}:
                peer.require_quiet()
        except (SyncError, TransportError):
            self._is_lost = True
        return not self._is_lost

    def close(self) -> None:
        for peer in self._own_peers:
            peer.channel.close()
        for outlet in self.outlets:
            if outlet.end:
                outlet.end.close()
