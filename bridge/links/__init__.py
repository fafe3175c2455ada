"""How a route's tiles travel. Each module holds both ends of its links."""

from typing import get_args

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.site import Site

LINKS: tuple[Link, ...] = get_args(Link)


def choose(sender: Site, receiver: Site, *, forced: Link | None, networked: bool, nccl: bool) -> Link:
    """The fastest link that can join the two, or `forced`. `nccl` says if the receiver may join a communicator."""
    same_host = sender.host == receiver.host
    possible: dict[Link, bool] = {
        "local": sender.process == receiver.process and sender.gpu == receiver.gpu,
        "cuda_ipc": same_host and sender.process != receiver.process and sender.gpu in receiver.reach,
        "nccl": bool(sender.gpu and receiver.gpu),
        "shm": same_host,
        "tcp": True,
    }
    if forced is not None:
        if not possible[forced]:
            usable = ", ".join(link for link in possible if possible[link])
            raise InputError(f"the {forced} link cannot join these two processes; these can: {usable}")
        return forced
    possible["cuda_ipc"] &= sender.gpu == receiver.gpu or not nccl
    possible["nccl"] &= nccl
    possible["shm"] &= not networked
    return next(link for link in possible if possible[link])
