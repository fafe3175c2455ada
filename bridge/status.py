"""Asking an engine which version it holds. This disturbs no session."""

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.messages import Status
from fp8sync.bridge.protocol.peer import query
from fp8sync.transport.errors import TransportError


def status_of(engine: Engine, options: Options | None = None) -> Status:
    """An engine is whole if all its ranks are, at one version. Version 0 means that it has had no sync."""
    options = options or Options()
    try:
        addresses = engine.locate(options.network, options.timeout)
        network = options.network.with_secret(engine.secret)
        ranks = [query(address, network, options.timeout) for address in addresses]
    except TransportError as error:
        raise Failure.of(error).error() from None
    oldest = min(ranks, key=lambda rank: rank.version)
    whole = all(rank.whole and rank.version == oldest.version for rank in ranks)
    return Status(oldest.version, whole, dummy=any(rank.dummy for rank in ranks), step=oldest.step)
