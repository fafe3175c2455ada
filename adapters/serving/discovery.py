"""How a trainer learns the addresses of an engine's workers. The engine drops what they return, so they call back."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.threads import background
from fp8sync.transport.address import Network, any_port
from fp8sync.transport.channel import Dialer, Listener
from fp8sync.transport.errors import VersionError

_POLL_SECONDS = 0.005


@dataclass
class WorkerCall:
    """The `init_info` of fp8sync's one RPC: with `loan` to lend the worker's thread, else to call back."""

    loan: str = ""
    rendezvous: str = ""  # the address to call back
    token: str = ""  # tells this roll call's answers from those to an earlier one
    timeout: float = 60.0
    reload: bool = False
    continues: bool = False  # running requests keep their KV cache over this loan's write
    pauses_by_sleep: bool = False  # the handle pauses with a sleep at level 0, so other pauses are not its own
    secret: str = field(default="", repr=False)  # for a side that has none; it comes from the server's API key

    def protecting(self, network: Network) -> Network:
        """`network`, with this call's secret if it has none of its own."""
        return replace(network, secret=self.secret) if self.secret and not network.secret else network

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Announcement(msgspec.Struct, frozen=True):
    """What a worker says when it calls back."""

    token: str
    rank: int
    ranks: int  # of this data-parallel replica
    address: str = ""  # of its receiver
    multimodal: bool = False
    clears_cache: bool = False  # its scheduler does so by itself after a write
    failure: Failure | None = None
    holds_idle: bool = False  # while it is idle, its scheduler does all that a pause would
    guarded: bool = False
    has_connector: bool = False
    coupled_replicas: int = 1  # data-parallel replicas that compute together, as those of a MoE model do
    has_siblings: bool = False  # it is one of several replicas, whose number only the front end knows
    balanced_outside: bool = False  # some of those have other front ends
    misses_guard: bool = False  # it is the first of its replica, and is not guarded
    secret: str | None = None  # of its receiver, if a call gave it that


def unreached(fact: str) -> PeerError:
    """The error for workers that did not call back, with the usual remedies."""
    return PeerError(
        f"{fact}. If they run on other machines, set FP8SYNC_HOST in the trainer to an address that they can reach; "
        "and give both sides the same FP8SYNC_SECRET"
    )


def announce(call: WorkerCall, announcement: Announcement, network: Network) -> None:
    """In a worker: call the trainer back, and wait until it has heard."""
    channel = Dialer(call.rendezvous, bool, network)
    try:
        channel.send(announcement)
        channel.receive(call.timeout / 2)  # leaves the trainer time to explain a failure
    finally:
        channel.close()


def roll_call(rpc: Callable[[WorkerCall], None], network: Network, call: WorkerCall) -> list[Announcement]:
    """Have the workers call back. Returns those that did, by rank: at least one, but perhaps not all."""
    listener = Listener(any_port(network.host), Announcement, call.protecting(network))
    token = secrets.token_hex(16)
    workers: dict[int, Announcement] = {}
    strangers: list[VersionError] = []
    try:
        done = background(rpc, replace(call, rendezvous=listener.address, token=token))
        while not done.done():  # each worker waits for its answer inside the RPC, so none calls after that
            envelope = listener.receive(_POLL_SECONDS)
            if envelope is None:
                continue
            message = envelope.message
            if isinstance(message, VersionError):
                strangers.append(message)
                listener.send(envelope.peer, True)  # it cannot read this, and stops waiting
            elif isinstance(message, Announcement) and message.token == token:
                workers[message.rank] = message
                listener.send(envelope.peer, True)
        done.result()
    finally:
        listener.close()
    if strangers:
        raise Failure.of(strangers[0]).error()
    for worker in workers.values():
        if worker.failure:
            raise worker.failure.error()
    if not workers:
        raise unreached(f"not all of the engine's workers reached the trainer at {listener.address}")
    return [workers[rank] for rank in sorted(workers)]
