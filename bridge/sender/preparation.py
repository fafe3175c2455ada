"""Making the payloads for some engines, with the votes that this takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fp8sync.bridge.errors import Failure, RefusedError
from fp8sync.bridge.payload.amaxes import Amaxes
from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol.loop import Async
from fp8sync.bridge.sender.agreement import Halted
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.collective import Collective
from fp8sync.bridge.sender.connections import Connections

T = TypeVar("T")


class Preparation:
    """Serves one call. All ranks make the same calls on it, and what is done once is not done again."""

    def __init__(self, call: Call, collective: Collective, routes: Routes, connections: Connections) -> None:
        self._call = call
        self._collective = collective
        self._routes = routes
        self._connections = connections
        self._agreed: set[tuple[str, object]] = set()  # sessions, each with its amaxes or replicas

    async def for_all(self, names: Sequence[str], *, snapshot: bool) -> None:
        """Read the weights for all these engines, before any is touched. An error ends the call on all ranks."""
        with self._call.clock.phase("prepare"):
            for failure in (await self._agree_on_amaxes(names)).values():
                raise Halted(failure)
            self._read(names, snapshot=snapshot)
            for failure in (await self._compare_replicas(names)).values():
                raise Halted(failure)

    async def for_each(self, names: Sequence[str], joined: Sequence[str], *, write: bool) -> dict[str, Failure]:
        """Make sure of the engines that this rank has `joined`, which are among `names`. Returns their failures."""
        failures = await self._agree_on_amaxes(names) if write else {}
        for name in joined:
            try:
                if name not in failures:
                    self._prepare(name, write)
            except Exception as error:
                failure = Failure.of(error)
                failures[name] = failure if isinstance(error, RefusedError) else self._collective.here(failure)
        return (await self._compare_replicas(names) if write else {}) | failures

    def _prepare(self, name: str, write: bool) -> None:
        if write:
            self._read([name])
        elif self._call.method is Method.CONNECT:
            self._routes.warm_up(self._connections[name].routes.values())
        if not self._call.is_snapshot_taken:
            self._connections[name].check_ties()

    def _read(self, names: Sequence[str], *, snapshot: bool = False) -> None:
        outlets = list(self._connections.outlets(names))
        replicas = [each for name in names if (each := self._connections[name].replicas)]
        self._routes.prepare([outlet.route for outlet in outlets], replicas, snapshot=snapshot)
        self._routes.find_changes(outlet.route for outlet in outlets if outlet.link.takes_patches)

    def _agree_on_amaxes(self, names: Sequence[str]) -> Async[dict[str, Failure]]:
        def agree(amaxes: Amaxes, name: str) -> Async[Failure | None]:
            failure = None
            try:
                self._routes.measure(amaxes)
            except Exception as error:
                failure = self._collective.here(Failure.of(error))
            return amaxes.agree(self._collective.team, name, failure)

        return self._agree_once({name: self._connections[name].amaxes for name in names}, agree)

    def _compare_replicas(self, names: Sequence[str]) -> Async[dict[str, Failure]]:
        by_engine = {name: self._connections[name].replicas for name in names}
        return self._agree_once(by_engine, lambda replicas, name: replicas.compare(self._collective.team, name))

    async def _agree_once(
        self, by_engine: Mapping[str, T | None], agree: Callable[[T, str], Async[Failure | None]]
    ) -> dict[str, Failure]:
        """Engines that share a subject share its vote. All ranks get the same failures."""
        failures: dict[str, Failure] = {}
        outcomes: dict[T, Failure | None] = {}
        for name, subject in by_engine.items():
            key = self._connections[name].session, subject
            if subject is None or key in self._agreed:
                continue
            if subject not in outcomes:
                outcomes[subject] = await agree(subject, name)
            if failure := outcomes[subject]:
                failures[name] = failure
            else:
                self._agreed.add(key)
        return failures
