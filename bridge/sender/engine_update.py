"""The update of one engine, or of all that share a group, as every trainer rank runs it.

Each step is work on this rank, then a vote, on which the first rank acts. All ranks follow its verdicts, and
nothing else, so they take the same steps.
"""

import functools
import time

from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol.loop import Async, Wait, each, gather, next_turn
from fp8sync.bridge.report import Stopwatch
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.chains import Chains
from fp8sync.bridge.sender.connections import Connections
from fp8sync.bridge.sender.groups import GroupSteps
from fp8sync.bridge.sender.leader.session import Session
from fp8sync.bridge.sender.participants import Participants
from fp8sync.bridge.sender.preparation import Preparation
from fp8sync.bridge.sender.records import Tally, Trouble

_COURTESY_SECONDS = 1.0


class EngineUpdate:
    """Takes `engines` through one sync. Updates go on side by side."""

    def __init__(
        self,
        engines: Participants,
        call: Call,
        preparation: Preparation,
        routes: Routes,
        connections: Connections,
        chains: Chains,
    ) -> None:
        self.waits_for_group = False  # it has connected an engine that must be updated with the others of its kind
        self._engines = engines
        self._call = call
        self._preparation = preparation
        self._routes = routes
        self._chains = chains
        self._connections = connections
        self._groups = GroupSteps(engines, connections.group_links, routes.layout.device)
        self._clock = Stopwatch()

    async def run(self, *, write: bool) -> None:
        """The table of a sync in docs/contributing/architecture.md. Without `write`, only check that it can run."""
        engines, leader, phase = self._engines, self._engines.leader, self._clock.phase
        names = engines.names
        try:
            with phase("connect"):
                await engines.connect()
                self.waits_for_group = not engines.is_group and self._connections.in_group(names[0])
                if self.waits_for_group or not engines.names:
                    return
                await engines.attempt(self._join)

            # All that can fail without the engine's being at fault comes here, while it still serves.
            with phase("prepare"):
                await self._prepare(write)
            with phase("connect"):
                await self._groups.attach()

            if write:
                with phase("pause"):
                    await self._wait_for_others()
                with self._call.taking_out_of_service():
                    with phase("pause"):
                        await engines.vote(functools.partial(leader.advance, Session.open))
                    with phase("copy"):
                        left = await self._groups.send()
                        await engines.attempt(self._send)
                    with phase("verify"):
                        await engines.attempt(self._read_back)
                    with phase("commit"):
                        await self._commit_and_resume(left)
            else:
                await engines.vote(leader.settle)
            await self._give_back(names)
        except BaseException:  # the call is halted, perhaps in the middle of a message
            self._connections.drop(engines.names)
            raise
        finally:
            self._chains.leave(names)
            self._call.clock.include(self._clock)

    async def _join(self, name: str) -> None:
        connection = self._connections[name]
        if connection.is_joined:
            return
        # A new route takes long to make, and the loop would leave other engines out of service meanwhile.
        deadline = time.monotonic() + _COURTESY_SECONDS
        while self._call.writing and time.monotonic() < deadline:
            await next_turn(Wait())
        await connection.join(self._call.engine_count)

    async def _prepare(self, write: bool) -> None:
        engines = self._engines
        failures = await self._preparation.for_each(engines.names, engines.untroubled, write=write)
        for name, failure in failures.items():
            engines.troubles.setdefault(name, Trouble(failure, in_trainer=True))
        outlets = [(name, outlet) for name in engines.untroubled for outlet in self._connections[name].outlets]
        _, unattached = await each({(name, outlet): outlet.attach() for name, outlet in outlets})
        for (name, outlet), failure in unattached.items():
            engines.troubles.setdefault(name, Trouble(failure, link=outlet.link.name))
        if write:
            await engines.attempt(lambda name: gather(each.send_scales() for each in self._connections[name].outlets))

    async def _wait_for_others(self) -> None:
        """Of the engines that share a group or a chain, none is paused before all have answered."""
        engines = self._engines
        if engines.is_group or any(map(self._chains.may_wait, engines.names)):
            await engines.vote(functools.partial(engines.leader.advance, Session.begin))
            await self._groups.renew()
            if not engines.is_group:
                await gather(map(self._chains.wait_for_others, engines.names))

    def _send(self, name: str) -> Async[object]:
        outlets = self._connections[name].outlets
        self._call.expect_bytes(sum(outlet.route.tiles.stream_bytes for outlet in outlets if outlet.end))
        self._chains.expect(name)
        for outlet in outlets:
            if self._call.method is Method.SYNC and outlet.link.is_worth_polling:
                outlet.peer.hurry()
        return gather(self._chains.send(outlet, self._call.count_bytes) for outlet in outlets)

    async def _read_back(self, name: str) -> None:
        layout = self._routes.layout
        if self._call.is_snapshot_taken:
            return await self._connections.confirm(name)
        self._routes.require_same_revision()  # this takes no time of its own, since the engine is still reading back
        try:
            await self._connections.confirm(name)
        except Exception:
            layout.require_unchanged()  # a file that was overwritten is the cause to name
            raise
        # Digests show a change only if they were all taken before it.
        if not self._call.options.verify or any(each.is_bucketed for each in self._connections[name].routes.values()):
            layout.require_unchanged()

    async def _commit_and_resume(self, left: int) -> None:
        """`left` is the bytes that this rank has sent to the group."""
        engines, call = self._engines, self._call
        if not engines.names:
            return
        outlets = {name: self._connections[name].outlets for name in engines.untroubled}
        sent = {name: sum(outlet.sent_bytes for outlet in own) for name, own in outlets.items()}
        relayed = {name: sum(outlet.relayed_bytes for outlet in own) for name, own in outlets.items()}
        left += sum(outlet.sent_bytes for own in outlets.values() for outlet in own if outlet.end)
        squares = {name: [outlet.route.squares for outlet in own] for name, own in outlets.items()}
        verdict = await engines.vote(engines.leader.commit, Tally({}, sent, relayed, left, squares))
        call.bytes_by_rank = [a + b for a, b in zip(call.bytes_by_rank, verdict.bytes_by_rank, strict=True)]
        for name, committed in verdict.committed.items():
            call.record(name, self._connections[name].wiring, committed, verdict.received[name], verdict.relayed[name])

    async def _give_back(self, names: list[str]) -> None:
        """Free the buffers that were taken for this call. The engine may need that memory as soon as it returns."""
        connected = [name for name in names if name in self._connections.by_name]
        # The update stands whatever happens here. A connection that has failed is found at its next use.
        await gather((outlet.end.give_back() for outlet in self._connections.outlets(connected) if outlet.end), {})
