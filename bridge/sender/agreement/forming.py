"""Making a team of the ranks in a process group."""

import secrets
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from fp8sync.bridge.errors import Failure, InputError
from fp8sync.bridge.sender.agreement import messages
from fp8sync.bridge.sender.agreement.first_rank import FirstRank
from fp8sync.bridge.sender.agreement.other_rank import OtherRank
from fp8sync.bridge.sender.agreement.team import Alone, Patience, Serve, Team
from fp8sync.transport.address import Network, any_port
from fp8sync.transport.channel import Dialer, Listener
from fp8sync.transport.errors import TransportError

_INVITATION_BYTES = 1024


class _Invitation(msgspec.Struct):
    address: str = ""
    token: str = ""
    failure: Failure | None = None


def make_team(group: "dist.ProcessGroup | None", network: Network, timeout: float, serve: Serve) -> Team:
    """If `group` has several ranks, this is a collective call on it: the first rank broadcasts its address."""
    if group is None or group.size() == 1:
        return Alone(Patience(timeout, timeout))
    patience = Patience(timeout, max(timeout, _timeout_of(group)))
    invitation = _Invitation(token=secrets.token_hex(16))
    listener = None
    if group.rank() == 0:
        try:
            listener = Listener(any_port(network.host), messages.ToFirstRank, network)
            invitation.address = listener.address
        except TransportError as error:
            invitation.failure = Failure.of(error)
    invitation = _broadcast(invitation, group)
    if invitation.failure:
        raise invitation.failure.error()
    if listener:
        return FirstRank(listener, invitation.token, group.size(), patience)
    try:
        dialer = Dialer(invitation.address, messages.FromFirstRank, network)
    except TransportError as error:
        raise InputError(f"trainer rank {group.rank()} cannot reach the first: {error}") from None
    return OtherRank(dialer, invitation.token, group.rank(), group.size(), patience, serve)


def _timeout_of(group: "dist.ProcessGroup") -> float:
    """How long the trainer's own collectives wait for a rank. torch has no public name for it."""
    devices = getattr(group, "_device_types", None)  # a backend that is used as a group has none
    backend: Any = group._get_backend(devices[0]) if devices else group
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout).total_seconds()


def _broadcast(invitation: _Invitation, group: "dist.ProcessGroup") -> _Invitation:
    text = bytearray(msgspec.json.encode(invitation).ljust(_INVITATION_BYTES))
    on_gpu = "gloo" not in group.name() and torch.cuda.is_available()
    buffer = torch.frombuffer(text, dtype=torch.uint8).to("cuda" if on_gpu else "cpu")
    # As a sum, since a broadcast may let the first rank go on before the others have come.
    buffer *= group.rank() == 0
    group.allreduce([buffer]).wait()
    return msgspec.json.decode(buffer.cpu().numpy().tobytes(), type=_Invitation)
