"""What a link is: one way for a route's tiles to get from a trainer rank to a receiver."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.links.group import GroupEnd, GroupLink, SharedBuffer
from fp8sync.bridge.payload.base import Payload
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.transport.site import Site

Sent = Callable[[int], None]
"""Is told each further number of packed bytes that are on their way."""


class Pair(NamedTuple):
    """A trainer rank and a receiver, as far as the choice of their link depends on them."""

    sender: Site
    receiver: Site
    networked: bool = False  # the engine asks for the network even on one machine
    gpu_is_shared: bool = False  # a trainer rank or another engine uses the receiver's GPU
    wants_patches: bool = False
    forwarder: Site | None = None  # a trainer rank on the receiver's GPU, whose memory the receiver can read


class Budget(NamedTuple):
    """What the buffers of one end may take."""

    nbytes: int
    # Set if the user gave no bound: for one sync, the end may take its part of the free memory, among this many ends.
    shares_free_memory_with: int | None = None


class Accept(Protocol):
    def __call__(self, span: range) -> Table:
        """The table to write the tiles in `span` to. Raises unless they are the next that are due."""


class SendEnd(abc.ABC):
    """A trainer rank's end. Its buffers stay within `budget`."""

    def __init__(self, peer: Peer, tiles: Tiles, budget: Budget) -> None:
        self.peer = peer
        self.tiles = tiles
        self.budget = budget
        self.largest_bucket: int | None = None  # for the next `send`, if it is to be smaller than the link's own

    async def attach(self, payload: Payload | None) -> None:  # noqa: B027
        """Do all that can fail for want of a resource, on both sides, while the engine still serves.

        It is called when connecting, perhaps with no payload, and before each update. An error rules the link out.
        """

    @abc.abstractmethod
    async def send(self, payload: Payload, changes: Sequence[Change], sent: Sent) -> int:
        """Post the data and return the payload's size. The caller waits for the last confirmations.

        `changes` cover all tiles. They hold patches only if the link takes those.
        """

    async def give_back(self) -> None:  # noqa: B027
        """The call is over: free what `attach` took for this call alone, on both sides."""

    def unmap(self, only_if_freed: bool) -> None:  # noqa: B027
        """If the receiver maps the trainer's memory, post the request to let go of it."""

    def close(self) -> None:  # noqa: B027
        """Free the buffers."""


class ReceiveEnd(abc.ABC):
    """A receiver's end."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles

    def attach(self, message: m.Attach) -> None:  # noqa: B027
        """Map the memory that the sender shares."""

    @abc.abstractmethod
    def take(self, message: Any, attachment: memoryview | None, accept: Accept) -> None:
        """Write the tiles of one of the link's `messages`. On return, the sender may reuse their memory."""

    def unmap(self, message: m.Unmap) -> None:  # noqa: B027
        """Let go of the trainer's own memory, or of its slots."""

    def close(self) -> None:  # noqa: B027
        """Let go of all shared memory."""


class LinkKind(abc.ABC):
    """Says where a link can be used. It has `ends` for each pair of ranks, or a `group` that all ranks work at once."""

    name: ClassVar[str]
    why: ClassVar[str]  # it is chosen, for users
    messages: ClassVar[tuple[type[m.Message], ...]] = ()  # those that carry its data to a `ReceiveEnd`
    takes_patches: ClassVar[bool] = False
    may_be_slow: ClassVar[bool] = False  # so slow that engines should serve while they receive
    relays: ClassVar[bool] = False  # its messages hold their data, so a receiver can hand them on
    reads_in_place: ClassVar[bool] = False  # the receiver reads the trainer's memory, so the nearest replica sends
    is_worth_polling: ClassVar[bool] = False  # its answers come so soon that sleeping for them would show
    is_forwarded: ClassVar[bool] = False  # the receiver is offered the forwarder's link in its place
    ends: ClassVar[tuple[type[SendEnd], type[ReceiveEnd]] | None] = None
    group: ClassVar[type[GroupLink] | None] = None
    group_end: ClassVar[type[GroupEnd] | None] = None  # if receivers take part in the group

    @abc.abstractmethod
    def usable(self, pair: Pair) -> bool:
        """Whether it can join the two at all."""

    @abc.abstractmethod
    def preference(self, pair: Pair) -> int | None:
        """Among usable links, the lowest is taken. None: only if the user asks for it."""

    def fault(self, pair: Pair) -> str | None:
        """Why it would fail between these two, though usable. The user is told, since that can be mended."""
        return None

    def share(self, nbytes: int, device: torch.device) -> SharedBuffer:
        """Slots for forwarded buckets. Every link that reads in place has this."""
        raise NotImplementedError
