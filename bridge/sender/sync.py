"""One call on one rank, from the arrival to the report."""

import logging

import torch
import torch.distributed as dist

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, InputError, RefusedError, some
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.report import Stopwatch, SyncReport
from fp8sync.bridge.sender.agreement import Halted
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.collective import nothing
from fp8sync.bridge.sender.connection import Connection
from fp8sync.bridge.sender.engine_update import EngineUpdate
from fp8sync.bridge.sender.rank import Rank
from fp8sync.bridge.sender.records import Arrival, Manifest, Roster, Wiring
from fp8sync.transport import site

log = logging.getLogger("fp8sync")


class Sync:
    """Runs on the bridge's worker thread."""

    def __init__(self, rank: Rank, call: Call) -> None:
        self._rank = rank
        self._call = call
        self._team = rank.collective.team
        self._latecomers: list[str] = []  # to the cohort, of which there is one at a time
        self._has_in_process_engine = False

    def run(self) -> SyncReport | None:
        """Returns the report, unless the call only connects."""
        call, rank = self._call, self._rank
        device = call.layout.device if call.layout else torch.device("cpu")
        try:
            with torch.no_grad(), kernels.working_on(device, call.stream):
                rank.collective.call(self._work, rank.coordinator.abandon, self._check_cancelled)
        finally:
            rank.routes.release()
        if call.method is Method.CONNECT:
            self._check_connected()
            return None
        return self._report()

    def _check_cancelled(self) -> None:
        if self._call.cancelled:
            raise KeyboardInterrupt

    async def _work(self) -> None:
        call = self._call
        with call.clock.phase("connect"):
            connected = await self._arrive()
        routes = self._rank.routes
        if call.method is Method.CONNECT:
            routes.exchange()
            await self._update_all(connected, write=False)
        elif call.method is Method.SYNC and not routes.layout.feed.is_collective:
            self._anticipate(connected)
            with call.clock.phase("prepare"):
                routes.exchange()
            await self._prepare(connected, snapshot=False)
            await self._update_all(connected, write=True)
        else:
            routes.exchange()
            await self._read_once(connected)
            await self._update(self._sound(call.engines), write=True)
            await self._update_latecomers(write=True)

    async def _arrive(self) -> list[str]:
        """Meet the other ranks. Returns the engines that are still connected."""
        call, rank = self._call, self._rank
        arrival = Arrival(rank.handles.listings, [], call.step, call.method.value)
        manifest = rank.manifest
        if call.layout is None:
            assert call.source_error is not None
            arrival.failure = rank.collective.describe(call.source_error)
        else:
            manifest = self._follow_source(call.layout)
            arrival.manifest = manifest if rank.manifest is None else None
        arrival.sessions = [each.wiring.session for each in rank.connections.values() if each.is_sound()]

        async def admit(arrivals: list[Arrival]) -> Roster:
            return rank.coordinator.admit(arrivals, call.files)

        roster: Roster = await self._team.arrive(arrival, Arrival, admit, Roster)
        rank.manifest = manifest
        rank.drop([name for name in rank.connections if name not in roster.connected])
        call.engines = roster.engines
        self._has_in_process_engine = roster.has_in_process_engine
        call.bytes_by_rank = [0] * self._team.size
        return roster.connected

    def _follow_source(self, layout: Layout) -> Manifest:
        """What this rank holds. If that has changed, or its routes no longer fit, all its connections end."""
        rank = self._rank
        if rank.manifest is not None and layout is rank.routes.layout:
            return rank.manifest
        manifest = Manifest([held.region for held in layout.held], site.here(layout.device), layout.converted)
        if manifest != rank.manifest or not rank.routes.can_follow(layout):
            rank.manifest = None
            rank.drop(list(rank.connections))
            rank.routes.forget()
        rank.routes.layout = layout
        return manifest

    def _anticipate(self, names: list[str]) -> None:
        """Let these engines get ready meanwhile. One in a cohort may not leave service before all have answered."""
        rank = self._rank
        for name in names:
            if rank.number == 0 and not rank.connections[name].in_cohort:
                rank.coordinator.session_of(name).anticipate()

    async def _prepare(self, names: list[str], *, snapshot: bool) -> None:
        """Digest for all these engines before any is touched. An error here ends the call on all ranks."""
        with self._call.clock.phase("prepare"):
            for failure in (await self._rank.agree_on_amaxes(names, self._call)).values():
                raise Halted(failure)
            self._rank.prepare(names, snapshot=snapshot)
            for failure in (await self._rank.compare_replicas(names, self._call)).values():
                raise Halted(failure)

    async def _read_once(self, connected: list[str]) -> None:
        """Connect all engines first, so that one pass over the weights serves them all."""
        call = self._call
        await self._update_all(connected, write=False)
        names = self._sound(call.engines)
        await self._prepare(names, snapshot=call.method is Method.START_SYNC)
        self._rank.routes.require_same_revision()
        await self._team.agree("snapshot", None, None, nothing, None)
        if call.method is Method.START_SYNC:
            self._let_training_go_on(names)

    def _let_training_go_on(self, names: list[str]) -> None:
        """Every rank has its snapshot."""
        call = self._call
        call.is_snapshot_taken = True
        if self._has_in_process_engine:
            call.notes.append("start_sync waited for the whole sync, since an engine shares the trainer's process")
            return
        in_cohort = any(self._rank.connections[name].in_cohort for name in names)
        if in_cohort and (self._team.size > 1 or (dist.is_initialized() and dist.get_world_size() > 1)):
            # Two communicators whose kernels start in different orders on different ranks can deadlock.
            call.notes.append("start_sync waited for the whole sync, since training has collectives of its own")
            return
        if call.stream is not None:
            torch.cuda.set_stream(torch.cuda.Stream())
        call.release_trainer()

    def _sound(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self._call.failures]

    async def _update_all(self, connected: list[str], *, write: bool) -> None:
        """Update the engines that are connected while the others connect."""
        others = [name for name in self._call.engines if name not in connected]
        await gather([self._update(connected, write=write), *(self._connect_and_update(n, write) for n in others)])
        await self._update_latecomers(write=write)

    async def _update_latecomers(self, *, write: bool) -> None:
        while self._latecomers:
            # Ranks may have seen them connect in different orders.
            names = [name for name in self._call.engines if name in self._latecomers]
            self._latecomers = []
            await self._update(names, write=write)

    async def _update(self, names: list[str], *, write: bool) -> None:
        """Each engine on its own, but for those that share the cohort."""
        cohort = [name for name in names if self._rank.connections[name].in_cohort]
        groups = [[name] for name in names if name not in cohort]
        await gather(self._update_group(group, write) for group in [*groups, cohort] if group)

    async def _update_group(self, names: list[str], write: bool) -> None:
        is_cohort = self._rank.connections[names[0]].in_cohort
        update = EngineUpdate(self._rank, self._call, names)
        await update.run(write=write)
        if is_cohort:
            await gather(map(self._connect, update.again))
            await self._update(self._sound(update.again), write=write)
        else:
            await gather(self._connect_and_update(name, write) for name in update.again)

    async def _connect_and_update(self, name: str, write: bool) -> None:
        if not await self._connect(name):
            return
        if self._rank.connections[name].in_cohort:
            self._latecomers.append(name)
        else:
            await self._update_group([name], write)

    async def _connect(self, name: str) -> bool:
        """Have the first rank start a session. Returns whether it did."""
        call, rank = self._call, self._rank
        clock = Stopwatch()
        with clock.phase("connect"):
            result: Wiring | Failure = await self._team.agree(
                f"connect {name}", None, None, lambda _: rank.coordinator.connect(name), Wiring | Failure
            )
        call.clock.include(clock)
        if isinstance(result, Failure):
            call.failures[name] = result
            return False
        call.failures.pop(name, None)
        peers = rank.coordinator.session_of(name).peers if rank.number == 0 else []
        replicas = rank.routes.replicas_for(result.replicated, rank.number)
        rank.connections[name] = Connection(result, rank.number, peers, rank.routes.amaxes_for(result.pool), replicas)
        if rank.number == 0:
            _log_notes(name, result)
        return True

    def _check_connected(self) -> None:
        """An engine that does not fit is an error. One that does not answer is not, while another does."""
        call = self._call
        misfits = [name for name, why in call.failures.items() if isinstance(why.error(), InputError | RefusedError)]
        if misfits or not self._sound(call.engines):
            raise call.error(misfits or call.failures)

    def _report(self) -> SyncReport:
        call = self._call
        if not call.reports or (call.failures and self._rank.options.require_all):
            raise call.error(call.failures)
        report = call.report()
        if self._rank.number == 0:
            log.info("%s", report)
            for engine in report.engines:
                if engine.error is not None:
                    log.warning("%s was not updated: %s", engine.name, engine.error)
                elif engine.still_paused:
                    log.warning("%s: %s", engine.name, engine.notes[-1])
        return report


def _log_notes(name: str, wiring: Wiring) -> None:
    for note in wiring.notes:
        log.warning("%s: %s", name, note)
    if wiring.left_out:
        log.warning("%s: it has no place for %s", name, some(list(wiring.left_out)))
