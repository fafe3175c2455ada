"""The last step of a forwarded route: from the trainer rank on a receiver's GPU to that receiver."""

from collections.abc import Mapping

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.links.forward_rounds import Flow, FlowBucket
from fp8sync.bridge.links.group import SharedBuffer
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.protocol.peer import Peer


class HandOver:
    """Speaks to one receiver in the name of each flow's sender, on a channel for each.

    The receiver takes the buckets as that sender's. The seal comes from the sender itself, on its own channel.
    """

    def __init__(self, peers: Mapping[Flow, Peer], slots: SharedBuffer) -> None:
        self.slots = slots
        self.failure: Failure | None = None  # after one, buckets are thrown away
        self._peer_of = peers

    async def attach(self) -> None:
        """Join for each sender, and have the receiver map the slots."""
        attach = m.Attach(segment=self.slots.name)
        await gather(peer.pipeline(m.Join(flow.session, flow.sender), attach) for flow, peer in self._peer_of.items())

    def post(self, bucket: FlowBucket, offset: int) -> None:
        """Tell the receiver that `bucket` lies at `offset` in the slots."""
        if self.failure:
            return
        message = m.Bucket(bucket.span.start, bucket.span.stop, offset)
        try:
            self._peer_of[bucket.flow].post(message)
        except Exception as error:
            self.failure = Failure.of(error)

    async def confirm(self, flow: Flow, but_last: int) -> None:
        """Wait until the receiver has read the buckets of `flow`, or has failed."""
        if self.failure:
            return
        try:
            await self._peer_of[flow].confirm(but_last)
        except Exception as error:
            self.failure = Failure.of(error)
