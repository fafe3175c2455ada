"""The messages between senders and receivers. docs/contributing/protocol.md gives their order."""

from typing import Annotated, Literal

import msgspec

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.formats import FLOATS, FP8, Box, Format
from fp8sync.bridge.plan.catalog import Catalog
from fp8sync.bridge.plan.shared_scales import Sharing
from fp8sync.transport.site import Site

Link = str  # a key of `links.KINDS`
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
Token = Annotated[str, msgspec.Meta(max_length=64)]
Staging = Literal["no", "if_room", "yes"]
MAX_TIMEOUT = 86400.0
Seconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)]
MIN_STAGING_BYTES, MAX_STAGING_BYTES = 1 << 20, 4 << 30
EARLY_LOAN = "early-"  # starts the token of a loan that may come before the `Begin` that names it


class Message(msgspec.Struct, tag=True):
    pass


class Alive(Message):
    """Either way, unanswered: the other side is still at work, so deadlines start over."""


class Done(Message):
    request: str


class Query(Message):
    """From anyone, at any time."""


class Status(Message):
    version: Count
    whole: bool
    dummy: bool = False  # it holds random weights, and has had no sync
    step: int | None = None  # the trainer's own label for this version


class Hello(Message):
    """Starts a session, and ends the one before it. `loan` names the loan under which the receiver will plan."""

    session: Token
    loan: Token
    timeout: Seconds
    probe: bool = False  # the session writes to scratch memory, and runs beside the other


class Welcome(Message):
    site: Site
    keeps_files: bool
    checks_config: bool  # its plan holds only for the config that it was shown
    about: dict[str, str] = {}  # for a probe: its build, formats and kernels


class Terms(msgspec.Struct, frozen=True):
    regrid: bool
    power_of_two: bool
    delta: bool
    staging_bytes: Annotated[int, msgspec.Meta(ge=MIN_STAGING_BYTES, le=MAX_STAGING_BYTES)]
    compute_dtype: Annotated[str, msgspec.Meta(pattern=f"^({'|'.join(FLOATS)})$")] | None = None


class TrainerInfo(msgspec.Struct, frozen=True):
    """What a sink is told about the trainer before it plans."""

    config: bytes | None = None  # the model's config.json, if the source has one
    accept_config: tuple[str, ...] = ()  # the keys in which it may differ from the engine's


class Claims(msgspec.Struct, frozen=True):
    """What one rank's plan takes for granted, and only the trainer can check."""

    partial: dict[str, list[Box]] = {}  # tensors of which it reads just these parts; other ranks read the rest
    ties: dict[str, str] = {}  # tensors that it leaves out as copies of others, with those others


class Offer(Message):
    catalog: Catalog
    links: Annotated[list[Link], msgspec.Meta(max_length=1 << 16)]  # by trainer rank
    near: list[Count]  # the trainer ranks on the receiver's own GPU
    terms: Terms
    trainer: TrainerInfo = TrainerInfo()


class Planned(Message):
    inflows: dict[Count, Count]  # packed bytes, by trainer rank
    twins: str  # equal for receivers that take the same pieces from the same ranks over NCCL
    converted: dict[str, str]
    unclaimed: list[Count]  # indices into the catalog
    notes: list[str]
    claims: Claims = Claims()
    unverified: list[str] = []  # tensors whose bytes in service are not the ones that are read back
    pooled: dict[str, Sharing] = {}  # tensors that senders quantize with a scale that spans whole rows or matrices


class Join(Message):
    session: Token
    rank: Count


class Piece(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    name: str
    box: Box
    convert: bool  # send it in `format`, not as it is held
    transposed: bool = False  # send it column by column
    finite: bool = False  # the receiver will quantize it, so it must be finite in the forward pass's type
    format: Format = FP8
    compared: bool = False  # other pieces share its scale, which therefore goes ahead in a `Scales`
    rescale: bool = False  # send its data as it is, and its scales as `format` has them

    @property
    def quantize(self) -> bool:
        """Whether the sender quantizes it."""
        return self.convert and self.format.block is not None


class Wanted(Message):
    pieces: list[Piece]
    window: Count  # the most bytes that this sender may have in flight


class Scales(Message):
    """Before each `Begin`: the shared scales of this rank's pieces that are `compared`, in order, in FP32."""

    values: bytes


class Begin(Message):
    """Starts an update."""

    loan: Token
    files: list[str]  # the names of this version's files, which came as `File` messages in this session
    staging: Staging = "no"


class File(Message):
    """A part of one of the files beside the weights. The parts come in order."""

    name: str
    offset: Count
    content: bytes


class Pausing(Message):
    """Whether the engine's pause is fp8sync's to lift. The receiver remembers that for a later sender."""

    owed: bool


class Draining(Message):
    """Is the engine still at work on its requests?"""


class Drained(Message):
    steps: int | None  # changes with each of the engine's steps, if the sink can tell


class Attach(Message):
    """Map the sender's slots, which `segment` names, or its own memory.

    For the latter, `table` has an allocation, an offset and a stride for each tile.
    """

    segment: bytes | None = None
    handles: list[bytes] = []
    table: bytes | None = None


class Ready(Message):
    version: Count
    whole: bool
    owes_resume: bool
    resumed_itself: bool = False  # since the last `Pausing`, which voids the other ranks' records
    staged: bool = False
    idle: bool = False  # a moment ago
    loan_is_over: bool = False  # it came early, and has been given back already


class Open(Message):
    """Take the weights out of service.

    With `if_idle` there was no pause. If the engine has work after all, the loan ends and `Begin` comes again.
    """

    if_idle: bool = False


class Opened(Message):
    opened: bool


class Grant(Message):
    """Read the route from the sender's memory, as `Attach` has mapped it. Within a process, `token` names it."""

    token: Token | None = None


class Bucket(Message):
    """The tiles from `start` to `stop`, packed: in the attachment, or at `offset` in the sender's slots."""

    start: Count
    stop: Count
    offset: Count = 0


class Basis(Message):
    """Does the receiver still hold the version with these digests?"""

    digests: bytes


class Matches(Message):
    matches: bool


class Patch(Message):
    """Stands for a `Bucket` of the same tiles. The attachment holds their changes."""

    start: Count
    stop: Count


class Successor(msgspec.Struct, frozen=True):
    """The next receiver in a chain. It is left behind once it has held this one up for `patience` seconds."""

    address: str
    secret: str | None
    token: Token
    patience: Seconds


class Relay(Message):
    """In this update, take this rank's data also from a peer that shows `token`, and hand all on to `successor`."""

    token: Token | None
    successor: Successor | None


class Relayed(Message):
    """From one receiver to the next: data, or only a sign of life. The answer is a `Matches` for the token."""

    token: Token
    data: Bucket | Patch | None = None


class AwaitRelay(Message):
    """Is answered once the peer has brought all, has failed, or has been silent for `patience` seconds."""

    patience: Seconds


class Arrived(Message):
    tiles: Count  # the rest must come from the trainer
    nbytes: Count


class Seat(msgspec.Struct, frozen=True):
    """A receiver's part in a NCCL exchange. It takes its bytes from `upstream` if there is one, else from `senders`."""

    unique: bytes
    rank: Count
    size: Annotated[int, msgspec.Meta(ge=2, le=1 << 20)]
    rounds: Annotated[int, msgspec.Meta(ge=1, le=1 << 22)]
    senders: dict[Count, Count]  # NCCL ranks, by trainer rank
    upstream: Count | None
    downstream: Count | None


class TakeSeat(Message):
    """Join the communicator, and try its connections."""

    seat: Seat


class Exchange(Message):
    """Take this update's bytes over the communicator."""


class Seal(Message):
    """The route is complete. `digests` holds a little-endian uint64 per piece, unless verification is off.

    If they differ, the session ends. Only if a peer has brought data is the answer a `Matches` of false, and all
    must then come again.
    """

    digests: bytes | None


class Finish(Message):
    pass


class Finished(Message):
    errors: dict[str, float]  # the largest change in each re-gridded tensor
    rewritten: list[str] = []  # tensors that the sink changed after they were verified


class Commit(Message):
    version: Count
    weight_version: Annotated[int, msgspec.Meta(ge=-(1 << 60), le=1 << 60)]
    step: int | None = None


class Unmap(Message):
    """Let go of the sender's own memory or, with `slots`, of its slots."""

    slots: bool = False


class Goodbye(Message):
    """Ends the session, and any update in it."""


Request = (
    Alive | Query | Hello | Offer | Join | Begin | Open | Grant | Bucket | Exchange | Seal | Finish | Commit
    | Basis | Patch | Unmap | Goodbye | File | Pausing | Draining | Attach | TakeSeat | Scales
    | Relay | Relayed | AwaitRelay
)  # fmt: skip
Reply = (
    Alive | Done | Status | Welcome | Planned | Wanted | Ready | Opened | Matches | Drained | Finished | Arrived
    | Failure
)  # fmt: skip

ANSWERS: dict[type[Message], type[Message]] = {
    Hello: Welcome, Offer: Planned, Join: Wanted, Begin: Ready, Draining: Drained, Open: Opened, Basis: Matches,
    Finish: Finished, AwaitRelay: Arrived, Seal: Matches,
}  # fmt: skip
"""The answer to each request in a session, unless that is `Done`."""
