"""What the trainer's ranks tell each other during a call. Engines go by name."""

import msgspec

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.formats import Region
from fp8sync.bridge.links.group import Endpoint
from fp8sync.bridge.plan.replicas import ReplicaGroup
from fp8sync.bridge.plan.shared_scales import Pool
from fp8sync.transport.site import Site


class Manifest(msgspec.Struct):
    """What one rank holds, and where it is."""

    regions: list[Region]
    site: Site
    converted: dict[str, str] = {}  # what its source has done to tensors


class Listing(msgspec.Struct, frozen=True):
    """One of the handles that a rank was given."""

    name: str
    serial: int  # differs if a handle of this name is removed and another added
    in_process: bool
    parts: int
    shares_process: bool  # it generates in the trainer's process


class Arrival(msgspec.Struct):
    """A rank's vote at the start of a call."""

    engines: list[Listing]
    sessions: list[str]  # those whose connections have outlasted the time since the last call
    step: int | None
    method: str
    chosen: list[str] | None = None  # None: the call is for all engines
    manifest: Manifest | None = None  # None if the last one holds
    failure: Failure | None = None  # its source could not be read


class Roster(msgspec.Struct):
    engines: list[str]  # those that the call is for
    connected: list[str]  # among all, those whose sessions go on
    count: int  # of all
    has_in_process_engine: bool
    weight_version: int


class Wiring(msgspec.Struct, frozen=True, tag=True):
    """What the first rank has agreed with an engine."""

    session: str
    endpoints: list[Endpoint]
    converted: dict[str, str]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    ties: dict[str, str]  # tensors left out as copies of others, with those others
    unverified: tuple[str, ...]
    pool: Pool
    replicated: tuple[ReplicaGroup, ...]  # of the tensors that it takes
    secret: str | None = None  # of its receivers, if that is not the bridge's

    @property
    def links(self) -> list[str]:
        return sorted({link for endpoint in self.endpoints for link in endpoint.links.values()})


class Trouble(msgspec.Struct, frozen=True):
    """Why one rank cannot go on with an engine."""

    failure: Failure
    link: str | None = None  # this link could not be set up
    in_exchange: bool = False  # the engine may only have been in a failed exchange with the culprit
    in_trainer: bool = False  # the engine is not at fault, and its session can go on


class Tally(msgspec.Struct):
    """A rank's vote after a step of an update."""

    troubles: dict[str, Trouble]
    sent: dict[str, int] = {}  # payload by engine
    relayed: dict[str, int] = {}  # likewise, of what other receivers have handed on for this rank
    left: int = 0  # the bytes that left this rank
    squares: dict[str, list[tuple[float, float]]] = {}  # by engine: those of each route
    needs_rendezvous: bool = False  # it has no communicator for these engines


class Committed(msgspec.Struct, frozen=True):
    version: int
    paused_seconds: float
    max_errors: dict[str, float]
    rewritten: list[str]
    resume_failure: Failure | None = None
    quantization_error: float = 0.0


class Outcome(msgspec.Struct):
    """The first rank's answer to the tallies. An engine with a failure takes no further part in this update."""

    failures: dict[str, Failure] = {}
    dropped: list[str] = []  # their sessions have ended
    again: list[str] = []  # those of them that get a new session in this call
    committed: dict[str, Committed] = {}
    received: dict[str, int] = {}  # from the trainer
    relayed: dict[str, int] = {}
    bytes_by_rank: list[int] = []
    rendezvous: bytes | None = None  # for a new communicator
