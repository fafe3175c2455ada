"""Links on which all trainer ranks act together, as NCCL needs them to."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from typing import NamedTuple, Protocol

import msgspec
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, SessionOver
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import finishes
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.protocol.votes import Votes
from fp8sync.bridge.threads import background
from fp8sync.transport.site import Site

CANCELLED = "the exchange was cancelled, because another part of it has failed"
_CHECK_SECONDS = 0.02


class Forwarder(msgspec.Struct, frozen=True):
    """The trainer rank on a receiver's GPU, and the link over which it hands over what far ranks send."""

    rank: int
    link: str
    senders: list[int]


class Endpoint(msgspec.Struct, frozen=True):
    """One receiver, as all trainer ranks know it. The mappings are by trainer rank, for the ranks that send to it."""

    address: str
    scope: str  # of the address, as the trainer sees it
    site: Site
    links: dict[int, str]
    inflows: dict[int, int]  # packed bytes
    twins: str  # equal for receivers that want the same bytes
    forwarder: Forwarder | None = None  # None if nothing is forwarded to it
    about: dict[str, str] = {}  # as in `Welcome`


class SharedBuffer(NamedTuple):
    """Memory of a trainer rank that a receiver maps by `name`, and reads buckets from."""

    address: int
    name: bytes
    free: Callable[[], object]


class Member(Protocol):
    """One engine in a group, as this trainer rank is connected to it. Its receivers go by their index."""

    session: str
    endpoints: list[Endpoint]
    peers: dict[int, Peer]
    routes: dict[int, Route]

    def dial(self, index: int) -> Peer:
        """One more channel to a receiver, which lasts as long as the session."""

    def share(self, link: str, nbytes: int, device: torch.device) -> SharedBuffer:
        """Memory that its receivers can read over `link`."""


Members = Mapping[str, Member]  # by the engine's name


class Carried(NamedTuple):
    nbytes: int  # that have left this rank
    failures: dict[str, Failure]  # of single engines, which have not disturbed the others


class GroupLink(abc.ABC):
    """A trainer rank's end of such a link, kept from call to call. All ranks call `attach` and `send` together.

    An error that they raise is a failure of all members.
    """

    def __init__(self, votes: Votes, staging_bytes: int, timeout: float) -> None:
        self.votes = votes
        self.staging_bytes = staging_bytes
        self.timeout = timeout
        self.device = torch.device("cpu")
        self.sessions: list[str] = []  # those that its communicator was made for
        self._is_cancelled = False

    @abc.abstractmethod
    def serves(self, members: Members) -> bool:
        """Whether `send` can do without a new `attach`."""

    @abc.abstractmethod
    async def attach(self, rendezvous: bytes, members: Members) -> dict[str, Failure]:
        """Make a communicator on `device`, and try each of its connections. Returns the failures of single engines."""

    @abc.abstractmethod
    async def send(self, members: Members) -> Carried:
        """Carry the payloads of all the members' routes that use this link."""

    @abc.abstractmethod
    def keep_only(self, sessions: Collection[str]) -> None:
        """All other sessions have ended: free what is of no more use."""

    @abc.abstractmethod
    def close(self) -> None:
        """Give up the communicator at once, so that those who wait for this rank give up too."""

    async def beside_the_loop(self, work: Callable[[], None], check: Callable[[], None] = lambda: None) -> None:
        """NCCL's waits poll, so they get a thread. An error in `check`, or a cancellation, makes `watch` end them."""
        stream = kernels.current_stream(self.device)

        def on_this_stream() -> None:
            with torch.no_grad(), kernels.working_on(self.device, stream):
                work()

        self._is_cancelled = False
        working = background(on_this_stream)
        try:
            while not await finishes(working, _CHECK_SECONDS):
                check()
        finally:
            self._is_cancelled = True
            wait([working])
        working.result()

    def watch(self) -> None:
        if self._is_cancelled:
            raise SessionOver(CANCELLED)


class GroupEnd(abc.ABC):
    """A receiver's end of such a link. `legs` are the tiles that it takes, by trainer rank."""

    @abc.abstractmethod
    def __init__(self, legs: Mapping[int, Tiles], timeout: float, watch: Pulse) -> None:
        """Call `watch` during each wait. It raises if the session has ended."""

    @abc.abstractmethod
    def attach(self, seat: m.Seat) -> None: ...

    @abc.abstractmethod
    def take(self, targets: Sequence[Table]) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...
