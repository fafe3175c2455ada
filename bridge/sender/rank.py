"""The parts of one trainer rank, put together. They last from call to call."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.options import Options
from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.sender.collective import Collective
from fp8sync.bridge.sender.connections import Connections
from fp8sync.bridge.sender.handles import Handles
from fp8sync.bridge.sender.leader.coordinator import Coordinator
from fp8sync.bridge.sender.sync import Sync


class Rank:
    """Does all of a bridge's work. Making it is a collective call on `group`; after that, only the worker uses it."""

    def __init__(self, group: "dist.ProcessGroup | None", options: Options, recipe: Recipe) -> None:
        self._leader = Coordinator(options, recipe, self._request, lambda: self._collective.pulse())
        self._collective = Collective(group, options, lambda request: self.handles.serve(request), self._beat)
        self.team = self._collective.team
        self.handles = Handles(self.team.rank, self.team.size, options.network, self.team.host)
        self._routes = Routes(
            recipe,
            self._collective.pulse,
            verify=options.verify,
            delta=options.delta,
            delta_base_on_host=options.delta_base_on_host,
            staging_bytes=options.staging_bytes,
        )
        self.connections = Connections(self.team, self._routes, options)
        self.sync = Sync(self._collective, self._leader, self.handles, self._routes, self.connections)

    def _request(self, rank: int, request: Sequence[Any]) -> Future:
        return self.team.request(rank, request) if rank else self.handles.serve(request)

    def _beat(self) -> None:
        """Tell the receivers that this rank is at work. The first rank has a channel to each."""
        peers = [peer for session in self._leader.sessions for peer in session.peers]
        for peer in peers or (outlet.peer for outlet in self.connections.outlets()):
            peer.tell(m.Alive())

    def stand_by(self) -> None:
        """Between calls: let go of what the trainer has freed, and show waiting ranks that this one is alive."""
        with kernels.working_on(self._routes.layout.device, None):
            self.connections.unmap(only_if_freed=True)
        self.team.stand_by()

    def release(self) -> None:
        with kernels.working_on(self._routes.layout.device, None):
            self._collective.run(self.connections.release())

    def disconnected(self) -> list[str]:
        sound = {name for name, connection in self.connections.by_name.items() if connection.is_sound()}
        return [listing.name for listing in self.handles.listings if listing.name not in sound]

    def remove(self, name: str) -> bool:
        """Returns whether this rank had such a handle."""
        known = self.handles.remove(name)
        if known is not None and self.team.rank == 0:  # the other ranks hear of it in the next call
            self._collective.run(self._leader.remove([known]))
            self.connections.drop([known])
        return known is not None

    def close(self) -> None:
        self.handles.close()
        self._collective.run(self._leader.close())
        self.connections.drop(self.connections.by_name)
        self._collective.close()
