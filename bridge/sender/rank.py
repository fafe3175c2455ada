"""What one trainer rank keeps from call to call: its handles, connections and routes."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.links.base import Cohort
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import each
from fp8sync.bridge.sender.amaxes import Amaxes
from fp8sync.bridge.sender.call import Call
from fp8sync.bridge.sender.collective import Collective
from fp8sync.bridge.sender.connection import Connection, Outlet
from fp8sync.bridge.sender.coordinator import Coordinator
from fp8sync.bridge.sender.forwarding import Forwarding
from fp8sync.bridge.sender.handles import Handles
from fp8sync.bridge.sender.records import Manifest
from fp8sync.bridge.sender.replicas import Replicas
from fp8sync.bridge.sender.routes import Routes
from fp8sync.transport.errors import TransportError


class Rank:
    """Making it is a collective call on `group`. After that, only the bridge's worker thread uses it."""

    def __init__(self, group: "dist.ProcessGroup | None", options: Options, recipe: Recipe) -> None:
        self.options = options
        self.connections: dict[str, Connection] = {}
        self.manifest: Manifest | None = None  # the one that the first rank is known to have
        self._cohort: tuple[list[str], Cohort] | None = None  # with its members' sessions
        self.coordinator = Coordinator(options, recipe, self._request, lambda: self.collective.pulse())
        self.collective = Collective(group, options, lambda request: self.handles.serve(request), self._beat)
        team = self.collective.team
        self.number = team.rank
        self.handles = Handles(team.rank, team.size, options.network, team.host)
        self.routes = Routes(options, recipe, self.collective.pulse)
        self.forwarding = Forwarding(options, self.collective)

    def _request(self, rank: int, request: Sequence[Any]) -> Future:
        return self.collective.team.request(rank, request) if rank else self.handles.serve(request)

    def _beat(self) -> None:
        """Tell the receivers that this rank is at work. The first rank has a channel to each."""
        peers = [peer for session in self.coordinator.sessions for peer in session.peers]
        for peer in peers or (outlet.peer for outlet in self.outlets()):
            peer.tell(m.Alive())

    def outlets(self, names: Collection[str] | None = None) -> Iterator[Outlet]:
        for name in self.connections if names is None else names:
            yield from self.connections[name].outlets.values()

    async def join(self, name: str, call: Call) -> None:
        connection = self.connections[name]
        if not connection.is_joined:
            await connection.join(self.options, len(call.engines), self.routes.route_for)

    async def agree_on_amaxes(self, names: Sequence[str], call: Call) -> dict[str, Failure]:
        """Before these engines' routes are prepared. All ranks call it alike, and get the same failures, by engine."""
        failures: dict[str, Failure] = {}
        outcomes: dict[Amaxes, Failure | None] = {}
        for name in names:
            connection = self.connections[name]
            amaxes = connection.amaxes
            if amaxes is None or connection.wiring.session in call.sessions_with_amaxes:
                continue
            if amaxes not in outcomes:
                outcomes[amaxes] = await amaxes.agree(self.collective.team, name, self._measure(amaxes))
            if failure := outcomes[amaxes]:
                failures[name] = failure
            else:
                call.sessions_with_amaxes.add(connection.wiring.session)
        return failures

    def _measure(self, amaxes: Amaxes) -> Failure | None:
        try:
            self.routes.measure(amaxes)
        except Exception as error:
            return self.collective.here(Failure.of(error))
        return None

    def prepare(self, names: Sequence[str], *, snapshot: bool = False) -> None:
        """Read the weights for these engines."""
        replicas = [each for name in names if (each := self.connections[name].replicas)]
        self.routes.prepare(self.outlets(names), replicas, snapshot=snapshot)

    async def compare_replicas(self, names: Sequence[str], call: Call) -> dict[str, Failure]:
        """After `prepare`. All ranks call it alike, and get the same failures, by engine."""
        failures: dict[str, Failure] = {}
        outcomes: dict[Replicas, Failure | None] = {}
        for name in names:
            connection = self.connections[name]
            replicas = connection.replicas
            if replicas is None or connection.wiring.session in call.sessions_with_equal_replicas:
                continue
            if replicas not in outcomes:
                outcomes[replicas] = await replicas.compare(self.collective.team, name)
            if failure := outcomes[replicas]:
                failures[name] = failure
            else:
                call.sessions_with_equal_replicas.add(connection.wiring.session)
        return failures

    def drop(self, names: Collection[str]) -> None:
        """Close the connections to these engines, and the cohort if one of them is in it."""
        for name in names:
            if connection := self.connections.pop(name, None):
                if self._cohort and connection.wiring.session in self._cohort[0]:
                    self.close_cohort()
                connection.close()
        if not any(connection.is_forwarded for connection in self.connections.values()):
            self.forwarding.close()

    @property
    def cohort(self) -> Cohort:
        assert self._cohort is not None
        return self._cohort[1]

    def has_cohort(self, names: Sequence[str]) -> bool:
        return self._cohort is not None and self._cohort[0] == self._sessions(names)

    def set_cohort(self, names: Sequence[str], cohort: Cohort) -> None:
        self.close_cohort()
        self._cohort = self._sessions(names), cohort

    def close_cohort(self) -> None:
        if self._cohort:
            self._cohort[1].close()
        self._cohort = None

    def _sessions(self, names: Sequence[str]) -> list[str]:
        return [self.connections[name].wiring.session for name in names]

    def unmap(self, only_if_freed: bool) -> None:
        """Ask receivers to let go of this rank's memory. An engine's mapping pins what the trainer has freed."""
        for outlet in self.outlets():
            try:
                if outlet.end:
                    outlet.end.unmap(only_if_freed)
            except TransportError:  # the next call finds the connection lost
                continue

    def release(self) -> None:
        """`unmap` all, wait until that is done, and free the routes' buffers."""
        self.unmap(only_if_freed=False)
        _, failures = self.collective.run(each({name: self._confirm(name) for name in self.connections}))
        self.drop(failures)
        for outlet in self.outlets():
            outlet.route.free()

    async def _confirm(self, name: str) -> None:
        for outlet in self.outlets([name]):
            await outlet.peer.confirm()

    def remove(self, name: str) -> bool:
        """Returns whether this rank had such a handle."""
        known = self.handles.remove(name)
        if known is not None and self.number == 0:  # the other ranks hear of it in the next call
            self.collective.run(self.coordinator.remove([known]))
            self.drop([known])
        return known is not None

    def close(self) -> None:
        self.handles.close()
        self.collective.run(self.coordinator.close())
        self.drop(list(self.connections))
        self.collective.close()
