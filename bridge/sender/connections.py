"""All of one trainer rank's connections, and its ends of the links that they share."""

from collections.abc import Collection, Iterator, Sequence

from fp8sync.bridge import links
from fp8sync.bridge.options import Options
from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol.loop import each, gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.protocol.votes import Votes
from fp8sync.bridge.sender.connection import Connection
from fp8sync.bridge.sender.outlet import Outlet
from fp8sync.bridge.sender.records import Wiring
from fp8sync.transport.errors import TransportError


class Connections:
    """Opens and closes a rank's connections. Engines go by name."""

    def __init__(self, votes: Votes, routes: Routes, options: Options) -> None:
        self.by_name: dict[str, Connection] = {}
        self.group_links = {
            name: kind.group(votes, options.kept_staging_bytes, options.timeout)
            for name, kind in links.KINDS.items()
            if kind.group
        }
        self._rank = votes.rank
        self._routes = routes
        self._options = options

    def __getitem__(self, name: str) -> Connection:
        return self.by_name[name]

    def add(self, name: str, wiring: Wiring, peers: Sequence[Peer]) -> None:
        self.by_name[name] = Connection(wiring, self._rank, peers, self._routes, self._options)

    def in_group(self, name: str) -> bool:
        """Whether the engine is connected, and needs a group's link."""
        return name in self.by_name and self.by_name[name].in_group

    def outlets(self, names: Collection[str] | None = None) -> Iterator[Outlet]:
        for name in self.by_name if names is None else names:
            yield from self.by_name[name].outlets

    def drop(self, names: Collection[str]) -> None:
        dropped = [self.by_name.pop(name) for name in list(names) if name in self.by_name]
        for link in self.group_links.values() if dropped else ():
            link.keep_only([connection.session for connection in self.by_name.values()])
        for connection in dropped:
            connection.close()

    def unmap(self, only_if_freed: bool) -> None:
        """Ask receivers to let go of this rank's memory. An engine's mapping pins what the trainer has freed."""
        for outlet in self.outlets():
            try:
                if outlet.end:
                    outlet.end.unmap(only_if_freed)
            except TransportError:  # the next call finds the connection lost
                continue

    async def release(self) -> None:
        """`unmap` all, wait until that is done, and free the routes' buffers."""
        self.unmap(only_if_freed=False)
        _, failures = await each({name: self.confirm(name) for name in self.by_name})
        self.drop(failures)
        for outlet in self.outlets():
            outlet.route.free()

    async def confirm(self, name: str) -> None:
        """Wait for the engine's answers to all that this rank has sent it."""
        await gather(outlet.peer.confirm() for outlet in self[name].outlets)
