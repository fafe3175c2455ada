"""One trainer rank's way to one receiver."""

import time
from collections.abc import Sequence

from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.links.base import Budget, LinkKind, Sent
from fp8sync.bridge.links.group import Endpoint
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer

_MEMORY_SECONDS = 600


class Outlet:
    """Sends this rank's route to the receiver at `endpoint`, which has `secret`."""

    def __init__(
        self, peer: Peer, endpoint: Endpoint, secret: str | None, link: LinkKind, route: Route, budget: Budget
    ) -> None:
        self.peer = peer
        self.endpoint = endpoint
        self.secret = secret
        self.link = link
        self.route = route
        self.end = link.ends[0](peer, route.tiles, budget) if link.ends else None  # None on a group's link
        # Of the last payload: what this rank sent, and what another receiver handed on.
        self.sent_bytes = 0
        self.relayed_bytes = 0
        self._mishaps: list[float] = []

    async def attach(self) -> None:
        if self.end:
            await self.end.attach(self.route.payload if self.route.has_payload else None)

    async def send_scales(self) -> None:
        """Send the scales that the receiver compares before an update, if it has asked for any."""
        if self.route.compared_scales:
            await self.peer.ask(m.Scales(self.route.compared_scales))

    async def start(self) -> Sequence[Change]:
        """Start an update. Returns the patches from the last version, if the receiver still holds that."""
        self.sent_bytes = 0 if self.end else self.route.tiles.nbytes
        self.relayed_bytes = 0
        basis = self.route.basis if self.link.takes_patches else None
        if basis and (await self.peer.ask(m.Basis(basis))).matches:
            return self.route.changes
        return self.everything

    @property
    def everything(self) -> Sequence[Change]:
        return [Change(range(len(self.route.tiles)), None)]

    async def send(self, changes: Sequence[Change], sent: Sent, largest_bucket: int | None = None) -> None:
        """Post the data, unless a group has."""
        if self.end:
            self.end.largest_bucket = largest_bucket
            self.sent_bytes += await self.end.send(self.route.payload, changes, sent)

    async def seal(self) -> None:
        """Right behind the data. The read-back is still under way; `peer.confirm` waits for it."""
        self.peer.post(m.Seal(self.route.digests()))
        await self.peer.confirm(but_last=1)

    def note_mishap(self) -> None:
        """A relay to or from this receiver has failed."""
        self._mishaps = [*self._mishaps[-1:], time.monotonic()]

    @property
    def recent_mishaps(self) -> int:
        return sum(time.monotonic() - moment < _MEMORY_SECONDS for moment in self._mishaps)
