"""One trainer rank's connection to one engine: its channels, routes and links."""

from collections.abc import Callable, Sequence

import msgspec

from fp8sync.bridge.errors import SyncError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.cuda_ipc import Exporter, grant_locally
from fp8sync.bridge.links.slots import Packer
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Peer, Talk
from fp8sync.bridge.sender.claims import Ties
from fp8sync.bridge.sender.route import Route
from fp8sync.transport.errors import TransportError


class Endpoint(msgspec.Struct, frozen=True):
    """One receiver. The mappings are by trainer rank, and hold only the ranks that send to it."""

    address: str
    links: dict[int, m.Link]
    inflows: dict[int, int]
    twins: str


class Wiring(msgspec.Struct, frozen=True):
    """What the first rank has agreed with an engine, as told to all ranks."""

    session: str
    endpoints: list[Endpoint]
    converted: dict[str, str]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    ties: dict[str, str]  # tensors left out as copies of others, with those others
    unverified: tuple[str, ...]


class Outlet:
    """This rank's route to one receiver."""

    def __init__(self, peer: Peer, link: m.Link, route: Route, window: int) -> None:
        self.peer, self.link, self.route, self._window = peer, link, route, window
        self.exporter = Exporter()
        self._grant: m.Grant | None = None
        self._packer: Packer | None = None

    def prepare(self) -> None:
        """After the route's own, and before the engine pauses."""
        self._grant = self.exporter.grant(self.route.table) if self.link == "cuda_ipc" else None

    def send(self, share: int, sent: Callable[[int], None]) -> Talk[int]:
        """Returns the payload's size. `share` is this outlet's part of the rank's staging memory."""
        tiles = self.route.tiles
        if self.link == "local":
            yield from grant_locally(self.peer, self.route)
        elif self._grant:
            self.peer.channel.send(self._grant)
            self.peer.channel.send(m.Seal(self.route.digests))  # so that the read-back follows the copy at once
            yield from self.peer.confirmation(m.Grant)
            self.exporter.granted()
        else:
            self._packer = self._packer or Packer(self.link, tiles, min(share, self._window))
            route, changes = self.route, [Change(range(len(tiles)), None)]
            if (
                route.basis
                and self.link != "cuda_ipc"
                and (yield from self.peer.ask(m.Basis(route.basis), m.Matches)).matches
            ):
                changes = route.changes
            return (yield from self._packer.send(self.peer, route, changes, sent))
        sent(tiles.stream_bytes)
        return tiles.nbytes

    def seal(self) -> Talk[None]:
        if not self._grant:
            self.peer.channel.send(m.Seal(self.route.digests))
        yield from self.peer.confirmation(m.Seal)

    def unmap(self) -> Talk[None]:
        self.exporter.forget()
        yield from self.peer.do(m.Unmap())

    def close(self) -> None:
        if self._packer:
            self._packer.close()


class Connection:
    """`peers` are the first rank's open channels; other ranks open their own, to the receivers that they serve."""

    def __init__(self, wiring: Wiring, rank: int, peers: Sequence[Peer]) -> None:
        self.wiring, self._rank = wiring, rank
        self.peers = dict(enumerate(peers))
        self.outlets: dict[int, Outlet] = {}
        self._ties: Ties | None = None

    def check_ties(self, layout: Layout, memory: Memory) -> None:
        if self._ties is None or self._ties.layout is not layout:
            self._ties = Ties(self.wiring.ties, layout)
        self._ties.check(memory)

    def join(self, options: Options, route_for: Callable[[list[m.Piece]], Route]) -> Talk[None]:
        def join_one(index: int, endpoint: Endpoint) -> Talk[None]:
            if index not in self.peers:
                self.peers[index] = Peer(endpoint.address, options.network, options.timeout)
            peer = self.peers[index]
            wanted = yield from peer.ask(m.Join(self.wiring.session, self._rank), m.Wanted)
            self.outlets[index] = Outlet(peer, endpoint.links[self._rank], route_for(wanted.pieces), wanted.window)

        yield [join_one(*item) for item in enumerate(self.wiring.endpoints) if self._rank in item[1].links]

    def is_sound(self) -> bool:
        """Whether the session has outlasted the time since the last sync."""
        try:
            for peer in self.peers.values():
                peer.require_quiet()
        except (SyncError, TransportError):
            return False
        return True

    def close(self) -> None:
        for peer in self.peers.values():
            peer.channel.close()
        for outlet in self.outlets.values():
            outlet.close()
