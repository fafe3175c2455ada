"""One engine's update, or one cohort's, as every trainer rank runs it. Updates go on side by side.

Each step is work on this rank, then a vote, on which the first rank acts. All ranks follow its verdicts, and
nothing else, so they take the same steps.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fp8sync.bridge.errors import Failure, RefusedError
from fp8sync.bridge.links.forward import NcclForward
from fp8sync.bridge.protocol.loop import Async, Wait, each, gather, next_turn
from fp8sync.bridge.report import EngineReport, Stopwatch
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.connection import Outlet
from fp8sync.bridge.sender.exchanges import Exchanges
from fp8sync.bridge.sender.participants import Participants
from fp8sync.bridge.sender.records import Committed, Tally, Trouble
from fp8sync.bridge.sender.session import Session

if TYPE_CHECKING:
    from fp8sync.bridge.sender.rank import Rank

_COURTESY_SECONDS = 1.0


class EngineUpdate:
    """`names` are connected engines: one, or all that share a cohort."""

    def __init__(self, rank: "Rank", call: Call, names: list[str]) -> None:
        self._rank = rank
        self._call = call
        self._all_names = names
        self._is_cohort = rank.connections[names[0]].in_cohort
        self._engines = Participants(rank, call, names, "cohort" if self._is_cohort else f"engine {names[0]}")
        self._exchanges = Exchanges(rank, self._engines)
        self._clock = Stopwatch()

    @property
    def again(self) -> list[str]:
        """The engines that failed in a way that a new session may mend."""
        return self._engines.again

    async def run(self, *, write: bool) -> None:
        """Without `write`, only make sure that the engines could be written."""
        try:
            await self._get_ready(write)
            if write:
                await self._write()
            else:
                await self._engines.settle()
            await self._give_back()
        except BaseException:  # the call is halted, perhaps in the middle of a message
            self._rank.drop(self._engines.names)
            raise
        self._call.clock.include(self._clock)

    def _outlets(self, name: str) -> list[Outlet]:
        return list(self._rank.connections[name].outlets.values())

    async def _get_ready(self, write: bool) -> None:
        """All that can fail without the engine's being at fault comes here, while it still serves."""
        engines = self._engines
        with self._clock.phase("connect"):
            if not all(self._rank.connections[name].is_joined for name in engines.names):
                await self._let_others_finish()
            await engines.attempt(lambda name: self._rank.join(name, self._call))
        with self._clock.phase("prepare"):
            if write:
                for name, failure in (await self._rank.agree_on_amaxes(engines.names, self._call)).items():
                    engines.troubles.setdefault(name, Trouble(failure, in_trainer=True))
            for name in engines.untroubled:
                self._prepare(name, write)
            if write:
                for name, failure in (await self._rank.compare_replicas(engines.names, self._call)).items():
                    engines.troubles.setdefault(name, Trouble(failure, in_trainer=True))
            await gather(self._attach(name) for name in engines.untroubled)
            if write:
                await engines.attempt(lambda name: gather(outlet.send_scales() for outlet in self._outlets(name)))
        with self._clock.phase("connect"):
            await self._exchanges.connect()

    async def _let_others_finish(self) -> None:
        """A new route takes long to make, and the loop would leave other engines out of service meanwhile."""
        deadline = time.monotonic() + _COURTESY_SECONDS
        while self._call.writing and time.monotonic() < deadline:
            await next_turn(Wait())

    def _prepare(self, name: str, write: bool) -> None:
        routes = self._rank.routes
        try:
            if write:
                self._rank.prepare([name])
            elif self._call.method is Method.CONNECT:
                routes.rehearse(self._outlets(name))
            if not self._call.is_snapshot_taken:
                self._rank.connections[name].check_ties(routes.layout, routes.locate)
        except Exception as error:
            failure = Failure.of(error)
            failure = failure if isinstance(error, RefusedError) else self._rank.collective.here(failure)
            self._engines.troubles[name] = Trouble(failure, in_trainer=True)

    async def _attach(self, name: str) -> None:
        cargo_of = self._rank.routes.cargo_if_prepared
        outlets = {outlet: outlet.end for outlet in self._outlets(name) if outlet.end}
        _, failures = await each({outlet: end.attach(cargo_of(outlet.route)) for outlet, end in outlets.items()})
        for outlet, failure in failures.items():
            self._engines.troubles.setdefault(name, Trouble(failure, link=outlet.link.name))
        try:
            await self._rank.forwarding.attach(self._rank.connections[name], self._rank.routes.layout.device)
        except Exception as error:
            self._engines.troubles.setdefault(name, Trouble(Failure.of(error), link=NcclForward.name))

    async def _write(self) -> None:
        self._call.writing += 1
        try:
            with self._clock.phase("pause"):
                await self._open()
            if self._engines.names:
                await self._send_and_commit()
        finally:
            self._call.writing -= 1

    async def _open(self) -> None:
        """Start the update, and take the engines out of service."""
        files = self._call.files
        if not self._is_cohort:
            await self._advance(lambda session: session.begin_and_admit(files))
            return
        # No member of a cohort is paused before all have answered, and those that did have their communicator.
        await self._advance(lambda session: session.begin(files))
        await self._exchanges.seat_cohort()
        await self._advance(Session.admit_data)

    async def _advance(self, step: Callable[[Session], Async[None]]) -> None:
        await self._engines.vote(lambda tallies: self._rank.coordinator.advance(tallies, self._engines.names, step))

    async def _send_and_commit(self) -> None:
        coordinator, call, engines = self._rank.coordinator, self._call, self._engines
        with self._clock.phase("copy"):
            tally = await self._copy()
        with self._clock.phase("verify"):
            await self._engines.attempt(self._read_back)
        with self._clock.phase("commit"):
            verdict = await engines.vote(lambda tallies: coordinator.commit(tallies, engines.names, call.step), tally)
        call.bytes_by_rank = [a + b for a, b in zip(call.bytes_by_rank, verdict.bytes_by_rank, strict=True)]
        for name, committed in verdict.committed.items():
            call.reports[name] = self._report(name, committed, verdict.received[name])

    async def _copy(self) -> Tally:
        tally = Tally({}, {}, left=await self._exchanges.run())
        await self._engines.attempt(lambda name: self._send(name, tally))
        return tally

    async def _send(self, name: str, tally: Tally) -> None:
        call, outlets = self._call, self._outlets(name)
        call.expect_bytes(sum(outlet.route.tiles.stream_bytes for outlet in outlets if outlet.end))
        sizes = await gather(outlet.send(call.method is Method.SYNC, call.count_bytes) for outlet in outlets)
        tally.sent[name] = sum(sizes)
        tally.left += sum(size for outlet, size in zip(outlets, sizes, strict=True) if outlet.end)

    async def _read_back(self, name: str) -> None:
        outlets = self._outlets(name)
        if not self._call.is_snapshot_taken:  # this takes no time of its own, since the engine is still reading back
            self._rank.routes.require_same_revision()
        try:
            await gather(outlet.peer.confirm() for outlet in outlets)
        except Exception:
            if not self._call.is_snapshot_taken:
                self._rank.routes.layout.require_unchanged()  # a file that was overwritten is the cause to name
            raise
        # Digests show a change only if they were all taken before it.
        is_digested_ahead = self._rank.options.verify and not any(outlet.route.is_banded for outlet in outlets)
        if not is_digested_ahead and not self._call.is_snapshot_taken:
            self._rank.routes.layout.require_unchanged()

    async def _give_back(self) -> None:
        """Free the buffers that were taken for this call. The engine may need that memory as soon as it returns."""

        async def give_back(name: str) -> None:
            await gather(outlet.end.give_back() for outlet in self._outlets(name) if outlet.end)

        # The update stands whatever happens here. A connection that has failed is found at its next use.
        await each({name: give_back(name) for name in self._all_names if name in self._rank.connections})

    def _report(self, name: str, committed: Committed, received: int) -> EngineReport:
        wiring = self._rank.connections[name].wiring
        notes = [*self._rank.routes.layout.notes, *wiring.notes, *self._call.notes]
        if committed.resume_failure:
            notes.append(f"it is updated, but still paused: {committed.resume_failure.message}")
        unverified = (*wiring.unverified, *committed.rewritten)
        return EngineReport(
            name=name,
            version=committed.version,
            links=tuple(wiring.links),
            bytes_received=received,
            paused_seconds=committed.paused_seconds,
            converted=wiring.converted | dict.fromkeys(committed.rewritten, "post-processed"),
            max_errors=committed.max_errors,
            left_out=wiring.left_out,
            notes=tuple(notes),
            unverified=unverified,
            verified=self._rank.options.verify and not unverified,
            still_paused=committed.resume_failure is not None,
        )
