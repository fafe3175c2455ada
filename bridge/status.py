"""Asking an engine which version it holds. This disturbs no session."""

import contextlib

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport.channel import Dialer
from fp8sync.transport.errors import TransportError


def status_of(engine: Engine, options: Options | None = None) -> m.Status:
    """An engine is whole if all its ranks are, at one version. Version 0 means that it has had no sync."""
    options = options or Options()
    try:
        ranks = [_ask(address, options) for address in engine.locate(options.network, options.timeout)]
    except TransportError as error:
        raise Failure.of(error).error() from None
    version = min(rank.version for rank in ranks)
    whole = all(rank.whole and rank.version == version for rank in ranks)
    return m.Status(version, whole, any(rank.dummy for rank in ranks))


def _ask(address: str, options: Options) -> m.Status:
    with contextlib.closing(Dialer(address, m.Status | Failure, options.network)) as channel:
        channel.send(m.Query())
        reply = channel.receive(options.timeout)
    if isinstance(reply, Failure):
        raise reply.error()
    return reply
