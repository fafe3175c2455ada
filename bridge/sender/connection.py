"""One trainer rank's connection to one engine: its channels, routes and links."""

from collections.abc import Callable, Sequence

from fp8sync.bridge import links
from fp8sync.bridge.errors import SyncError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.base import Budget, LinkKind, Member, Sent
from fp8sync.bridge.links.forward import Flow
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.amaxes import Amaxes
from fp8sync.bridge.sender.claims import Ties
from fp8sync.bridge.sender.hand_over import HandOver
from fp8sync.bridge.sender.records import Wiring
from fp8sync.bridge.sender.replicas import Replicas
from fp8sync.bridge.sender.route import Route
from fp8sync.transport import files
from fp8sync.transport.errors import TransportError

RouteFor = Callable[[list[m.Piece], int, bool, Amaxes | None], Route]


def dial(addresses: Sequence[str], secret: str | None, options: Options, peers: list[Peer]) -> None:
    """Open a channel to each address, and append it to `peers`, whose owner closes it also after an error."""
    files.require_room_for(len(addresses))
    for address in addresses:
        peers.append(Peer(address, options.network.with_secret(secret), options.timeout))


class Outlet:
    """This rank's route to one receiver."""

    def __init__(self, peer: Peer, link: LinkKind, route: Route, budget: Budget) -> None:
        self.peer = peer
        self.link = link
        self.route = route
        self.end = link.ends[0](peer, route.tiles, budget) if link.ends else None  # None in a cohort

    async def send_scales(self) -> None:
        """Send the scales that the receiver compares before an update, if it has asked for any."""
        if self.route.compared_scales:
            await self.peer.do(m.Scales(self.route.compared_scales))

    async def send(self, hurry: bool, sent: Sent) -> int:
        """Send the data, or in a cohort nothing, and the seal right behind. Returns the payload's size.

        The read-back is still under way; `peer.confirm` waits for it.
        """
        payload_bytes = self.route.tiles.nbytes
        if self.end:
            payload_bytes = await self.end.send(self.route.cargo(hurry), await self._changes(), sent)
        self.peer.post(m.Seal(self.route.digests()))
        await self.peer.confirm(but_last=1)
        return payload_bytes

    async def _changes(self) -> list[Change]:
        """The patches from the last version, if the receiver still holds that; else all tiles."""
        basis = self.route.basis if self.link.takes_patches else None
        if basis and (await self.peer.ask(m.Basis(basis), m.Matches)).matches:
            return self.route.changes
        return [Change(range(len(self.route.tiles)), None)]


class Connection:
    """The first rank uses its session's `peers`. The others open their own, to the receivers that they serve."""

    def __init__(
        self, wiring: Wiring, rank: int, peers: Sequence[Peer], amaxes: Amaxes | None, replicas: Replicas | None
    ) -> None:
        self.wiring = wiring
        self.amaxes = amaxes  # None if nothing is quantized with a shared scale
        self.replicas = replicas  # None if there are none to compare
        self.peers = dict(enumerate(peers))  # by the receiver's index, as are the outlets
        self.outlets: dict[int, Outlet] = {}
        self.is_joined = False
        self._rank = rank
        self._own_peers: list[Peer] = []
        self._ties: Ties | None = None
        self.is_forwarded = any(endpoint.forwarder for endpoint in wiring.endpoints)  # by any rank
        self._flows = [flow for flow in wiring.flows() if rank in flow.ends]
        self.hand_overs = [
            HandOver(endpoint, [flow for flow in self._flows if flow.receiver == index])
            for index, endpoint in enumerate(wiring.endpoints)
            if endpoint.forwarder and endpoint.forwarder.rank == rank
        ]

    @property
    def in_cohort(self) -> bool:
        """Whether it needs NCCL. Such engines share one update, so that no two exchanges run side by side."""
        return self.is_forwarded or self.cohort_link is not None

    @property
    def far_routes(self) -> dict[Flow, Route]:
        """This rank's routes that another rank forwards."""
        return {flow: self.outlets[flow.receiver].route for flow in self._flows if flow.sender == self._rank}

    @property
    def _hand_over_peers(self) -> list[Peer]:
        return [peer for hand_over in self.hand_overs for peer in hand_over.peers]

    @property
    def cohort_link(self) -> LinkKind | None:
        """The link, if any trainer rank has one to this engine, on which engines succeed or fail together."""
        return next((link for link in map(links.named, self.wiring.links) if link.cohort), None)

    async def join(self, options: Options, engines: int, route_for: RouteFor) -> None:
        """Ask each receiver what it wants from this rank. The rank's buffers are split among `engines` engines."""
        served = {index: end for index, end in enumerate(self.wiring.endpoints) if self._rank in end.links}
        if self._rank:
            dial([endpoint.address for endpoint in served.values()], self.wiring.secret, options, self._own_peers)
            self.peers = dict(zip(served, self._own_peers, strict=True))
        request = m.Join(self.wiring.session, self._rank)
        answers = await gather(self.peers[index].ask(request, m.Wanted) for index in served)
        for (index, endpoint), wanted in zip(served.items(), answers, strict=True):
            peer = self.peers[index]
            link = links.named(endpoint.links[self._rank])
            sharers = engines * len(served)
            kept = min(options.kept_staging_bytes // sharers, wanted.window)
            budget = Budget(kept, sharers if options.staging_bytes is None else None)
            route = route_for(wanted.pieces, sharers, link.ends is None, self.amaxes)
            self.outlets[index] = Outlet(peer, link, route, budget)
        self.is_joined = True

    def members(self) -> dict[int, Member]:
        """Its receivers that take part in a cohort, by index."""
        members = {}
        for index, endpoint in enumerate(self.wiring.endpoints):
            inflows = {r: size for r, size in endpoint.inflows.items() if links.named(endpoint.links[r]).cohort}
            if inflows:
                tiles = self.outlets[index].route.tiles if self._rank in inflows else None
                members[index] = Member(inflows, endpoint.twins, self.peers.get(index), tiles)
        return members

    def check_ties(self, layout: Layout, locate: Callable[[], Memory]) -> None:
        if not self.wiring.ties:
            return
        if self._ties is None or self._ties.layout is not layout:
            self._ties = Ties(self.wiring.ties, layout)
        self._ties.check(locate())

    def is_sound(self) -> bool:
        """Whether the session has outlasted the time since the last call."""
        try:
            for peer in (*self.peers.values(), *self._hand_over_peers):
                peer.require_quiet()
        except (SyncError, TransportError):
            return False
        return True

    def close(self) -> None:
        for peer in (*self._own_peers, *self._hand_over_peers):
            peer.channel.close()
        for outlet in self.outlets.values():
            if outlet.end:
                outlet.end.close()
