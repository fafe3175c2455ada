"""How a trainer learns the addresses of an engine's workers. vLLM drops what they return, so they call back."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.threads import background
from fp8sync.transport.address import Network, any_port
from fp8sync.transport.channel import Dialer, Listener


@dataclass
class Call:
    """The `init_info` of the one RPC that fp8sync makes: with `loan` to lend the worker's thread, else to call back."""

    loan: str = ""
    rendezvous: str = ""
    token: str = ""
    timeout: float = 60.0
    reload: bool = False


class Announcement(msgspec.Struct, frozen=True):
    token: str
    rank: int
    ranks: int  # of this data-parallel replica
    address: str = ""
    multimodal: bool = False
    clears_cache: bool = False  # its scheduler does so by itself after a write
    failure: Failure | None = None
    holds_idle: bool = False  # while it is idle, its scheduler does all that a pause would
    guarded: bool = False
    has_connector: bool = False
    coupled_replicas: int = 1  # data-parallel replicas that compute together, as those of a MoE model do
    has_siblings: bool = False  # it is one of several replicas, whose number only the front end knows
    balanced_outside: bool = False  # some of those have other front ends


def unreached(fact: str) -> PeerError:
    return PeerError(
        f"{fact}. If they run on other machines, set FP8SYNC_HOST in the trainer to an address that they can reach; "
        "and give both sides the same FP8SYNC_SECRET"
    )


def announce(call: Call, announcement: Announcement, network: Network) -> None:
    channel = Dialer(call.rendezvous, bool, network)
    try:
        channel.send(announcement)
        channel.receive(call.timeout / 2)  # leaves the trainer time to explain a failure
    finally:
        channel.close()


def roll_call(rpc: Callable[[Call], None], network: Network, timeout: float, reload: bool) -> list[Announcement]:
    """Each worker waits for its answer inside the RPC, so all have called once that returns."""
    listener, token = Listener(any_port(network.host), Announcement, network), secrets.token_hex(16)
    workers: dict[int, Announcement] = {}
    try:
        done = background(rpc, Call(rendezvous=listener.address, token=token, timeout=timeout, reload=reload))
        while not done.done():
            peer, message, _ = listener.receive(0.005) or (b"", None, None)
            if isinstance(message, Announcement) and message.token == token:
                workers[message.rank] = message
                listener.send(peer, True)
        done.result()
    finally:
        listener.close()
    for worker in workers.values():
        if worker.failure:
            raise worker.failure.error()
    if not workers or len(workers) % next(iter(workers.values())).ranks:
        raise unreached(f"not all of the engine's workers reached the trainer at {listener.address}")
    return [workers[rank] for rank in sorted(workers)]
