"""What the first rank and the others tell each other."""

from typing import Any

import msgspec

from fp8sync.bridge.errors import Failure

ARRIVAL = "arrival"  # the topic of a call's first agreement
NO_CALL = -1


class RankMessage(msgspec.Struct, tag=True):
    call: int  # as the other rank counts its calls; the first rank's count is never sent


class Vote(RankMessage):
    token: str
    rank: int
    topic: str
    body: msgspec.Raw


class Verdict(RankMessage):
    topic: str
    body: msgspec.Raw


class Beat(RankMessage):
    """The rank is at work. It is not at work on what it has `sent`, so a lost message still ends in a timeout."""

    sent: set[str]


class Busy(RankMessage):
    """The answer to a `Beat` between calls: the rank is alive, and its trainer has yet to make this call."""


class Halt(RankMessage):
    failure: Failure


class Over(RankMessage):
    """The first rank has left the call, and the engines are as they will stay."""

    failure: Failure | None


class Request(RankMessage):
    number: int
    body: Any


class Reply(RankMessage):
    number: int
    body: Any
    failure: Failure | None


ToFirstRank = Vote | Beat | Busy | Halt | Reply
FromFirstRank = Verdict | Beat | Busy | Over | Request


def raw(value: Any) -> msgspec.Raw:
    """`value` as the body of a vote or verdict, which the other side decodes once it knows the type."""
    return msgspec.Raw(msgspec.msgpack.encode(value))
