"""The last step of a forwarded route: from the trainer rank on a receiver's GPU to that receiver."""

from collections.abc import Sequence

from fp8sync.bridge import links
from fp8sync.bridge.errors import Failure
from fp8sync.bridge.links.base import SharedBuffer
from fp8sync.bridge.links.forward import Flow, Frame
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.records import Endpoint


class HandOver:
    """Has a channel to the receiver for each of `flows`, and speaks on it in the name of that flow's sender.

    The receiver takes the frames as that sender's. The seal comes from the sender itself, on its own channel.
    """

    def __init__(self, endpoint: Endpoint, flows: Sequence[Flow]) -> None:
        assert endpoint.forwarder is not None
        self.endpoint = endpoint
        self.flows = flows
        self.link = links.named(endpoint.forwarder.link)
        self.peers: list[Peer] = []  # by flow, once they are dialled
        self.slots: SharedBuffer | None = None  # set once it is attached
        self.failure: Failure | None = None  # after one, frames are thrown away
        self._peer_of: dict[Flow, Peer] = {}

    async def attach(self, slots: SharedBuffer) -> None:
        """Join for each sender, and have the receiver map the slots."""
        self._peer_of = dict(zip(self.flows, self.peers, strict=True))
        await gather(peer.ask(m.Join(flow.session, flow.sender), m.Wanted) for flow, peer in self._peer_of.items())
        await gather(peer.do(m.Attach(segment=slots.name)) for peer in self.peers)
        self.slots = slots

    def post(self, frame: Frame, offset: int) -> None:
        """Tell the receiver that `frame` lies at `offset` in the slots."""
        if self.failure:
            return
        message = m.Frame(frame.span.start, frame.span.stop, offset)
        try:
            self._peer_of[frame.flow].post(message)
        except Exception as error:
            self.failure = Failure.of(error)

    async def confirm(self, flow: Flow, but_last: int) -> None:
        """Wait until the receiver has read the frames of `flow`, or has failed."""
        if self.failure:
            return
        try:
            await self._peer_of[flow].confirm(but_last)
        except Exception as error:
            self.failure = Failure.of(error)
