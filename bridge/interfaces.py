"""What an adapter implements: a source of weights, a sink for them, or a handle on an engine."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import torch

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FLOATS, Recipe, TensorSpec, dtype_name
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol.messages import Claims, Link, Offer, TrainerInfo
from fp8sync.bridge.protocol.peer import query
from fp8sync.transport.address import Network

InFlight = Literal["keep", "continue", "wait", "abort"]


class Source(abc.ABC):
    """One trainer rank's weights."""

    group: "torch.distributed.ProcessGroup | None" = None
    """All trainer ranks, if there are several. It is used once, to pass on the first rank's address."""
    power_of_two = True
    """The kind of scale to use where fp8sync quantizes."""
    compute_dtype: torch.dtype | None = None
    """What weights are rounded to before they are quantized. If None, FP32 goes to BF16 and the rest stay."""

    @abc.abstractmethod
    def layout(self) -> Layout:
        """Called at the start of each sync, on every rank. Return the same object while nothing but values changed."""

    def files(self) -> Mapping[str, bytes]:
        """Files that belong beside the weights, for receivers that store them. Engines check `config.json`."""
        return {}


def recipe_of(source: Source) -> Recipe:
    """How to quantize the weights of `source`."""
    if source.compute_dtype is None:
        return Recipe(bool(source.power_of_two))
    name = dtype_name(source.compute_dtype)
    if name not in FLOATS:
        raise InputError(f"compute_dtype must be one of {', '.join(FLOATS)}, not {source.compute_dtype!r}")
    return Recipe(bool(source.power_of_two), name)


class Sink(abc.ABC):
    """One rollout rank's weights. The receiver calls `begin`, writes, then `finish` and `commit`, or `abort`."""

    device = torch.device("cpu")
    version = 0
    weight_version = 0
    """Set before each `commit`: the label that all engines give these weights. It is the sync's step, if it has one."""
    update_name = ""
    """Set before each `begin`: a random name for the update, which is the same on all ranks of the engine."""
    keeps_files = False
    in_place = True
    """Whether writes land on the version in service. If so, it is not whole from `begin` until a `commit`."""
    starts_on_dummy_weights = False
    """Whether it holds random values until its first commit."""
    unverified: Sequence[str] = ()
    """Read after `layout`: the tensors whose places are not the memory that the engine computes with."""
    checks_config = False
    """Whether `meet` must see the trainer's config again whenever that changes."""
    may_rewrite = False
    """Whether `finish` may change bytes that were verified. They are then digested again, and changes reported."""
    rearranged: Collection[str] = ()
    """Read after `layout`: the tensors that `finish` turns into another form in their places, and checks itself."""

    def is_idle(self) -> bool:
        """Whether the engine has no work, and would start none from `begin` until a `commit`.

        While the engine's thread is lent, it must be certain, and the same on all ranks.
        """
        return False

    def steps(self) -> int | None:
        """A number that changes whenever the engine runs a batch, if the sink can tell."""
        return None

    def hold_idle(self) -> None:  # noqa: B027
        """The engine is idle, and `begin` follows with no pause."""

    def resume(self) -> bool:
        """Put the engine back in service: the trainer that paused it is gone, and this rank is whole.

        The engine must still hold its requests while another of its ranks is not whole.
        Returns whether it was paused. If not, and the trainer's pause may still be on its way, this is called again
        for one timeout. It runs on the receiver's thread, and must not wait.
        """
        return False

    def meet(self, trainer: TrainerInfo) -> list[str]:
        """Called before `layout`. Raises RefusedError for a trainer of another model, and returns notes."""
        return []

    def see_offer(self, offer: Offer) -> None:  # noqa: B027
        """Called after `meet`, for a sink whose layout depends on which trainer rank holds what."""

    def describe(self) -> dict[str, str]:
        """What a probe shows of it, such as its build, formats and kernels. It runs while the engine serves."""
        return {"engine": type(self).__name__}

    def claims(self) -> Claims:
        """Called after `layout`: what the trainer must check for that layout to be right."""
        return Claims()

    @abc.abstractmethod
    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        """The regions to fill. Changes no weight. Its buffers are asked for only after `begin`."""

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:  # noqa: B027
        """Make the buffers writable, or raise. Nothing has been written yet."""

    def recall(self, pulse: Pulse) -> None:  # noqa: B027
        """A delta may follow: if `begin` made new buffers, copy the last version into them."""

    def finish(self, pulse: Pulse) -> None:  # noqa: B027
        """Every region is written and verified. Do all that can still fail."""

    def commit(self, version: int) -> None:
        self.version = version

    def abort(self) -> None:  # noqa: B027
        """The update that `begin` started will not be committed."""


class Probing(NamedTuple):
    """What a probe must know of the real syncs, to choose the links that they would."""

    wants_patches: bool


class Engine(abc.ABC):
    """A handle on one rollout engine, called by one trainer rank. Each call gets a thread of its own.

    Handles of one name on several ranks stand for one engine, and the lowest rank's is used.
    """

    name: str
    link: Link | None = None
    """Overrides the bridge's choice of link for this engine."""
    secret: str | None = None
    """The secret of its receivers, if that is not the bridge's. Read after `locate`."""
    networked = False
    """Whether to use TCP instead of shared memory even on one machine."""
    skips_idle_pause = False
    """Whether to leave out `is_running`, `pause` and `resume` when all its sinks are idle. Read after `locate`."""
    calls_may_overlap = False
    """Whether a sync may resume the engine, and end, while the answer to `lend` is still on its way."""
    in_process = False
    """Whether the engine lives in this rank's process. Then it is this rank's own, whatever its name."""
    part_of: str | None = None
    """For an in-process engine that spans several trainer ranks: a name that all its parts give."""
    parts = 1
    """The number of those parts."""
    generates = True
    """If it does not, training may go on during its sync even though it is `in_process`."""

    _probing: Probing | None = None  # if set, its sessions write to scratch memory
    _stock_class: ClassVar["type[Engine] | None"] = None  # fp8sync's own handle, of which this may be a subclass

    def __init_subclass__(cls, *, stock: bool = False, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if stock:
            cls._stock_class = cls

    def take_place(self, rank: int, ranks: int) -> None:  # noqa: B027
        """Called when it is added to a bridge, with this trainer rank's number and the count of ranks."""

    @abc.abstractmethod
    def locate(self, network: Network, timeout: float) -> list[str]:
        """The addresses of the engine's receivers, one per rank."""

    def probe(self, network: Network, timeout: float) -> None:
        """Return if the engine answers at all. It is called over and over, beside the syncs, while one is silent."""
        for address in self.locate(network, timeout):
            query(address, network.with_secret(self.secret), timeout)

    def is_running(self, timeout: float) -> bool:
        """Whether the engine must be resumed after the update."""
        return False

    def pause(self, running: bool, in_flight: InFlight, timeout: float) -> None:
        """Stop serving, if `running`, and then `clear_caches`, unless `in_flight` is "continue".

        It is that only if `why_not_continue` has returned None.
        """
        if in_flight != "continue":
            self.clear_caches(timeout)

    def clear_caches(self, timeout: float) -> None:  # noqa: B027
        """Drop all that was computed from the old weights. Where the caller pauses, only this is called."""

    def lend(self, loan: str) -> None:  # noqa: B027
        """Have each rank call `Receiver.lend(loan)` on the thread that runs its model; return when all have."""

    def why_not_continue(self) -> str | None:
        """Called after `locate`: why `in_flight="continue"` cannot be had. The engine then gets "keep", with a note.

        To return None is to promise that no new request will use what the old weights computed, though the bridge
        does not call `clear_caches`. A handle with its own `pause`, `clear_caches` or `lend` has to say so itself.
        """
        if self._overrides("pause", "clear_caches", "lend"):
            return f"{type(self).__name__} has methods of its own that may not know that value"
        return None

    def _overrides(self, *methods: str) -> bool:
        """Whether any of these is other code than fp8sync's."""
        stock = self._stock_class or Engine
        return any(getattr(getattr(self, name), "__func__", None) is not getattr(stock, name) for name in methods)

    def lend_continuing(self, loan: str) -> None:
        """Called in place of `lend` where running requests keep their caches."""
        self.lend(loan)

    def resume(self, timeout: float) -> None:  # noqa: B027
        """Undo `pause`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Remote(Engine):
    """Standalone receivers, such as `fp8sync receive`. Several addresses are the ranks of one engine."""

    def __init__(self, address: str, *more: str, link: Link | None = None) -> None:
        self.addresses = [address, *more]
        self.name = address
        self.link = link
        self.networked = address.startswith("tcp://")

    def locate(self, network: Network, timeout: float) -> list[str]:
        return self.addresses
