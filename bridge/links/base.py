"""What a link is: one way for a route's tiles to get from a trainer rank to a receiver."""

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import Table, Tiles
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


class Maker(Protocol):
    """Makes a route's tiles straight in a link's slots, on the cargo's device."""

    def frames(self, slot_bytes: int) -> list[range] | None:
        """Get ready for slots of this size, and cut all tiles into frames. None if it cannot fill such slots."""

    def make_at(self, span: range, address: int) -> None:
        """As `Cargo.pack_at`, for one of those frames."""


class Cargo(NamedTuple):
    """One version of a route, ready to go."""

    tiles: Tiles
    table: Table | None  # None if its tiles are made a band at a time, while they are read
    read: Callable[[range], Iterable[tuple[Table, range]]]  # these tiles in parts, each valid until the next is taken
    keepalive: object  # the memory that the tables point into
    hurry: bool = False  # the trainer is waiting, so a core may be spent on polling
    maker: Maker | None = None  # a shorter way than `read`, for tiles that do not exist yet

    @classmethod
    def lying_at(cls, tiles: Tiles, table: Table, keepalive: object) -> "Cargo":
        """A cargo whose tiles all exist at once."""
        return cls(tiles, table, lambda span: [(table, span)], keepalive)

    def copy_to(self, target: Table, span: range, base: int = 0) -> None:
        """Copy the tiles in `span` to their places in `target`, whose addresses `base` is added to."""
        for table, part in self.read(span):
            kernels.copy(table, target, part, target_base=base)

    def pack_at(self, span: range, address: int) -> None:
        """Put the tiles in `span` side by side, in memory on the cargo's device."""
        position, _ = self.tiles.extent(span)
        self.copy_to(self.tiles.packed, span, address - position)


class SharedBuffer(NamedTuple):
    """Memory of a trainer rank that a receiver maps by `name`, and reads frames from."""

    address: int
    name: bytes
    free: Callable[[], object]


class Target(Protocol):
    def __call__(self, span: range) -> Table:
        """The table to write the tiles in `span` to. Raises unless they are the next that are due."""


class SendEnd(abc.ABC):
    """A trainer rank's end. Its buffers stay within `budget`."""

    def __init__(self, peer: Peer, tiles: Tiles, budget: Budget) -> None:
        self.peer = peer
        self.tiles = tiles
        self.budget = budget

    async def attach(self, cargo: Cargo | None) -> None:  # noqa: B027
        """Do all that can fail for want of a resource, on both sides, while the engine still serves.

        It is called when connecting, perhaps with no cargo, and before each update. An error rules the link out.
        """

    @abc.abstractmethod
    async def send(self, cargo: Cargo, changes: Sequence[Change], sent: Sent) -> int:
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
    def take(self, message: Any, payload: memoryview | None, target: Target) -> None:
        """Write the tiles of one of the link's `messages`. On return, the sender may reuse their memory."""

    def unmap(self, message: m.Unmap) -> None:  # noqa: B027
        """Let go of the trainer's own memory, or of its slots."""

    def close(self) -> None:  # noqa: B027
        """Let go of all shared memory."""


class Member(NamedTuple):
    """One receiver of a cohort, as each trainer rank knows it."""

    inflows: Mapping[int, int]  # packed bytes, by trainer rank
    twins: str  # equal for receivers that want the same bytes
    peer: Peer | None  # None on a rank that has no channel to it
    tiles: Tiles | None  # what this rank sends it


class Cohort(abc.ABC):
    """A trainer rank's part in one exchange with many receivers, which succeeds or fails for all of them."""

    @abc.abstractmethod
    def __init__(
        self, rendezvous: bytes, members: Mapping[Hashable, Member], rank: int, budget: int, timeout: float
    ) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def new_rendezvous() -> bytes:
        """Called on the first rank. All ranks then make their `Cohort` from the result."""

    @abc.abstractmethod
    async def attach(self) -> None:
        """As `SendEnd.attach`."""

    @abc.abstractmethod
    async def send(self, cargo: Mapping[Hashable, Cargo]) -> int:
        """Run the exchange. Returns the bytes that left this rank."""

    @abc.abstractmethod
    def close(self) -> None: ...


class CohortEnd(abc.ABC):
    """A receiver's part in such an exchange. `legs` are the tiles that it takes, by trainer rank."""

    @abc.abstractmethod
    def __init__(self, legs: Mapping[int, Tiles], timeout: float, watch: Pulse) -> None:
        """Call `watch` during each wait. It raises if the session has ended."""

    @abc.abstractmethod
    def attach(self, seat: m.Seat) -> None: ...

    @abc.abstractmethod
    def take(self, seat: m.Seat, targets: Sequence[Table]) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class LinkKind(abc.ABC):
    """A link has ends, one for each pair of ranks, or has a cohort, or is forwarded."""

    name: ClassVar[str]
    messages: ClassVar[tuple[type[m.Message], ...]] = ()  # those that carry its data to a `ReceiveEnd`
    takes_patches: ClassVar[bool] = False
    reads_in_place: ClassVar[bool] = False  # the receiver reads the trainer's memory, so the nearest replica sends
    is_forwarded: ClassVar[bool] = False  # the receiver is offered the forwarder's link in its place
    ends: ClassVar[tuple[type[SendEnd], type[ReceiveEnd]] | None] = None
    cohort: ClassVar[tuple[type[Cohort], type[CohortEnd]] | None] = None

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
        """Slots for forwarded frames. Every link that reads in place has this."""
        raise NotImplementedError
